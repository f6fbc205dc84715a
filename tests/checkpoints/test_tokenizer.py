"""Tokenizers, chat templates and streamed decoding."""

import json
from datetime import datetime

import pytest
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from specjax.checkpoints import Checkpoint, Tokenizer
from tests.support import hub_model

HELLO = [{"role": "user", "content": "Hello"}]
TEXT = "a naïve 東京 👩‍🚀 b"


def byte_level():
    """Like the tokenizers of Llama 3 and Qwen."""
    vocabulary = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: i for i, t in enumerate(vocabulary)}, [])
    )
    backend.add_special_tokens(["<s>"])
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.decoder = decoders.ByteLevel()
    return backend


def byte_fallback():
    """Like those of Llama 2 and Mistral, which drop a text's first space."""
    vocabulary = ["▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({t: i for i, t in enumerate(vocabulary)}, [], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    backend.decoder = decoders.Sequence(steps)
    return backend


def from_folder(folder, **config):
    backend = byte_level()
    backend.enable_truncation(3)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text("{}")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer.from_checkpoint(Checkpoint(folder))


def render(template, messages=HELLO, **extras):
    return Tokenizer(byte_level(), {}, {"default": template}).render_chat(messages, **extras)


@pytest.mark.parametrize("backend", [byte_level, byte_fallback])
def test_streaming_never_splits_a_character(backend):
    tokenizer = Tokenizer(backend())
    decoder = tokenizer.incremental_decoder()
    pieces = [decoder.add([token]) for token in tokenizer.encode(TEXT)]
    assert "".join(pieces) == TEXT and decoder.flush() == ""
    assert {"東", "京", "👩"} <= set(pieces)


@pytest.mark.parametrize("backend", [byte_level, byte_fallback])
def test_an_unfinished_character_comes_with_the_flush(backend):
    tokenizer = Tokenizer(backend())
    decoder = tokenizer.incremental_decoder()
    assert decoder.add(tokenizer.encode("東京")[:-1]) == "東"
    assert set(decoder.flush()) == {"\N{REPLACEMENT CHARACTER}"}


@pytest.mark.parametrize("prompt", ["a", "東京東"])
def test_the_prompt_keeps_the_first_space_of_its_continuation(prompt):
    tokenizer = Tokenizer(byte_fallback())
    decoder = tokenizer.incremental_decoder(tokenizer.encode(prompt))
    assert decoder.add(tokenizer.encode("b")) == " b"


def test_a_chat_gets_one_bos_and_is_never_cut(tmp_path):
    template = "{{ bos_token }}{{ messages[0].content }}"
    tokenizer = from_folder(tmp_path, chat_template=template, bos_token={"content": "<s>"})
    assert tokenizer.encode_chat(HELLO) == tokenizer.encode("Hello")
    assert len(tokenizer.encode("Hello")) == 6
    assert tokenizer.special_token_id("bos_token") == 0


def test_named_templates_and_template_files(tmp_path):
    named = [{"name": name, "template": name} for name in ("default", "tool_use")]
    tokenizer = from_folder(tmp_path, chat_template=named)
    assert tokenizer.render_chat(HELLO) == "default"
    assert tokenizer.render_chat(HELLO, tools=[{}]) == "tool_use"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbffrom\r\nfile")
    assert from_folder(tmp_path, chat_template=named).render_chat(HELLO, tools=[{}]) == "from\nfile"


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("  {% generation %}\nbody{% endgeneration %}", "body"),
        ("{% for i in [1, 2] %}{{ i }}{% break %}{% endfor %}", "1"),
        (
            "{{ undefined }}{{ tools }} {{ add_generation_prompt }} {{ thinking }}",
            "None True False",
        ),
        ("{{ strftime_now('%C') }}", datetime.now().strftime("%C")),
    ],
)
def test_what_templates_expect(template, text):
    assert render(template, thinking=False) == text


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", HELLO, "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", HELLO, "unsafe"),
        ("{{ messages.append(1) }}", HELLO, "unsafe"),
        ("{% if %}", HELLO, "the chat template failed"),
        ("", [], "pass a list"),
        ("", "Hello", "pass a list"),
        ("", [{"role": "user"}], "message 0"),
    ],
)
def test_refusals(template, messages, message):
    with pytest.raises(ValueError, match=message):
        render(template, messages)


def test_no_template_a_broken_file_and_broken_text(tmp_path):
    tokenizer = from_folder(tmp_path)
    assert not tokenizer.has_chat_template
    with pytest.raises(ValueError, match="no default chat template"):
        tokenizer.render_chat(HELLO)
    with pytest.raises(ValueError, match="valid Unicode"):
        tokenizer.encode("\ud83d")
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(ValueError, match=r"tokenizer\.json is not a valid tokenizer"):
        Tokenizer.from_checkpoint(Checkpoint(tmp_path))


def test_a_published_template():
    tokenizer = Tokenizer.from_checkpoint(Checkpoint(hub_model()))
    ending = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.render_chat(HELLO).endswith(ending)
    assert tokenizer.encode_chat(HELLO)[-7:] == [19556, 2, 198, 1, 520, 9531, 198]


def test_tokens_that_only_the_config_lists(tmp_path):
    added = {"258": {"content": "<x>", "special": True}, "257": {"content": "<think>"}}
    tokenizer = from_folder(
        tmp_path, added_tokens_decoder=added, extra_special_tokens={"tool_token": "<y>"}
    )
    assert tokenizer.encode("<think><x><y>") == [0, 257, 258, 259]
    assert tokenizer.decode([257, 258, 259]) == "<think>"
    assert tokenizer.special_token_id("tool_token") == 259
    demoted = from_folder(tmp_path, added_tokens_decoder={"0": {"content": "<s>"}})
    assert demoted.decode([0]) == "<s>"


def test_the_older_files_count_only_without_that_list(tmp_path):
    (tmp_path / "added_tokens.json").write_text('{"<think>": 257, "<end>": 258}')
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<end>"}}')
    older = from_folder(tmp_path, eos_token="<s>")
    assert older.special_token_id("eos_token") == 258 and older.decode([257, 258]) == "<think>"
    newer = from_folder(tmp_path, eos_token="<s>", added_tokens_decoder={})
    assert newer.special_token_id("eos_token") == 0 and "<think>" not in newer.vocabulary()


def test_special_tokens_may_be_split_and_a_space_put_in_front(tmp_path):
    assert len(from_folder(tmp_path, split_special_tokens=True).encode("<s>", False)) == 3
    spaced = from_folder(tmp_path, tokenizer_class="GPT2Tokenizer", add_prefix_space=True)
    assert spaced.decode(spaced.encode("a")) == " a"


@pytest.mark.parametrize(
    ("config", "tokens"),
    [({}, "▁a<s>b"), ({"legacy": True}, "▁a<s>▁b"), ({"add_prefix_space": False}, "a<s>b")],
)
def test_llamas_tokenizer_takes_its_spaces_from_the_config(tmp_path, config, tokens):
    byte_fallback().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    config = config | {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer.from_checkpoint(Checkpoint(tmp_path))
    assert "".join(map(tokenizer.backend.id_to_token, tokenizer.encode("a<s>b"))) == tokens


@pytest.mark.parametrize("listed", [[1], {"x": "a"}, {"3": {}}, {"3": {"content": 1}}])
def test_a_damaged_list_of_tokens_is_refused(tmp_path, listed):
    with pytest.raises(ValueError, match=r"tokenizer_config\.json"):
        from_folder(tmp_path, added_tokens_decoder=listed)
