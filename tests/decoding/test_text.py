import numpy as np
import pytest
import tokenizers

from specjax.checkpoints import Tokenizer
from specjax.checkpoints.text import TextBuilder


@pytest.mark.parametrize(("may_stop", "text"), [(True, "a"), (False, "a.é")])
def test_a_stop_string_counts_in_a_token_that_ends_inside_a_character(may_stop, text):
    # As byte-level tokens, "é" is "Ã" and then "©".
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a.Ã": 0, "©": 1}, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    builder = TextBuilder(Tokenizer(backend, {}, {}), ["."], ())
    assert builder.add(0, may_stop=may_stop) == may_stop
    assert may_stop or not builder.add(1, may_stop=True)
    assert builder.text == "".join(builder.pieces()) == text


@pytest.mark.parametrize("decoder", ["ByteLevel", "Metaspace", "BPEDecoder", "WordPiece"])
def test_an_answer_decoded_at_its_end_has_the_pieces_of_its_stream(decoder):
    words = ["a", "▁b", "c</w>", "##d", "Ã", "©", "Ġe", ".", "<s>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, []))
    backend.decoder = getattr(tokenizers.decoders, decoder)()
    backend.add_special_tokens(["<s>"])
    tokenizer = Tokenizer(backend)
    for ids in np.random.default_rng(0).integers(len(words), size=(200, 8)).tolist():
        at_once, streamed = (TextBuilder(tokenizer, (), ids[: ids[0] % 2]) for _ in range(2))
        for token in ids[1:]:
            streamed.add(token, may_stop=True)
        streamed.finish([], stop_token=False)
        at_once.finish(ids[1:], stop_token=False)
        assert (at_once.text, at_once.pieces()) == (streamed.text, streamed.pieces())


@pytest.mark.parametrize(
    ("stop", "skip", "text"),
    [
        ("<s>", True, "ab"),
        ("b<s>c", True, "a"),
        ("<s>cd", True, "ab"),
        ("<s>a", True, "abcd"),
        ("bc", True, "a"),
        ("s", True, "abcd"),
        ("<s>", False, "ab"),
        ("d", False, "ab<s>c"),
    ],
)
def test_a_stop_string_may_hold_a_special_token(stop, skip, text):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"ab": 0, "<s>": 1, "c": 2, "d": 3}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(["<s>"])
    builder = TextBuilder(Tokenizer(backend), [stop], (), skip)
    for token in range(4):
        if builder.add(token, may_stop=True):
            break
        assert text.startswith(builder.settled())
    assert builder.text == "".join(builder.pieces()) == text
