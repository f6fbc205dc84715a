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
