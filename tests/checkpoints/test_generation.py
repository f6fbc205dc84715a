"""A checkpoint's generation settings and end tokens, through to the answer."""

import json
import math

import pytest

import specjax
from specjax import SamplingParams
from tests.decoding.bigram import EOS, TEMPLATE, path_table, write_model
from tests.models.cases import write_checkpoint

END, CALL = 257, 258


def resolved(config, **options):
    return SamplingParams(**options).resolve(config, 100, [2])


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Says "a<call>b<end>cdefgh" after ">". Only its tokenizer knows that <end> ends a turn."""
    table = path_table([*b">a", CALL, *b"b", END, *b"cdefgh"])
    folder = write_model(tmp_path_factory.mktemp("fine-tune"), table)
    added = {END: {"content": "<end>"}, CALL: {"content": "<call>", "special": True}}
    config = {"chat_template": TEMPLATE, "eos_token": "<end>", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    generation = {"max_length": 7, "stop_strings": ["ef"], "num_beams": 4}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return specjax.load(folder, None, batch_size=1, generation_config={"num_beams": None})


@pytest.mark.parametrize(
    ("prompt", "settings", "text", "reason"),
    [
        (">", {}, "ab", "stop"),
        (">", {"skip_special_tokens": False}, "a<call>b", "stop"),
        (">", {"stop": "<call>"}, "a", "stop"),
        (">", {"ignore_eos": True}, "abcd", "length"),
        (">", {"ignore_eos": True, "max_new_tokens": 9}, "abcdefg", "length"),
        ("c", {}, "d", "stop"),
    ],
)
def test_where_an_answer_ends(engine, prompt, settings, text, reason):
    [answer] = engine.generate(prompt, **settings)
    assert (answer.text, answer.finish_reason) == (text, reason)
    assert "".join(engine.stream(prompt, **settings)) == text


def test_a_prompt_past_the_models_max_length_needs_max_new_tokens(engine):
    assert engine.model.info.eos_token_ids == (EOS, END)
    with pytest.raises(ValueError, match=r"generation_config\.json, 7\. Pass max_new_tokens"):
        engine.generate("1234567")


def test_banned_and_biased_tokens_join_the_calls_own():
    config = {
        "suppress_tokens": [3, 4, 500],
        "bad_words_ids": [[5], [2]],
        "sequence_bias": [[[6], 1.5], [[3], 1.0]],
    }
    expected = {3: -math.inf, 4: 0, 5: -math.inf, 6: 1.5}
    assert resolved(config, logit_bias={4: 0}).logit_bias == expected
    assert resolved({"stop_strings": "x"}, stop="y").stop == ("y", "x")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("no_repeat_ngram_size", 3),
        ("num_beams", 2),
        ("forced_eos_token_id", 0),
        ("begin_suppress_tokens", [0]),
        ("bad_words_ids", [[3, 4]]),
        ("sequence_bias", [[[3, 4], 1.0]]),
        ("sequence_bias", [3]),
        ("suppress_tokens", "all"),
        ("stop_strings", [1]),
        ("typical_p", 0.9),
        ("min_length", 5),
        ("max_length", "long"),
        ("num_return_sequences", 2),
        ("do_sample", "false"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_with_the_way_to_override(key, value):
    with pytest.raises(ValueError, match=f"{key}.*generation_config={{'{key}': None}}"):
        resolved({key: value}, temperature=1)
    resolved({key: None}, temperature=1)


def test_keys_without_effect_pass():
    neutral = {"num_beams": 1, "no_repeat_ngram_size": 0, "min_length": 0, "token_healing": False}
    assert resolved(neutral | {"typical_p": 0.9, "use_cache": False}) == resolved({})
    assert resolved({"min_length": 5, "num_return_sequences": 2}, min_new_tokens=None, n=3).n == 3


def test_without_the_file_the_config_holds_the_settings(tmp_path):
    folder = write_checkpoint(tmp_path, "llama", repetition_penalty=1.3, max_length=20, num_beams=2)
    stated = specjax.load_model(folder).info.generation_config
    assert stated == {"repetition_penalty": 1.3, "num_beams": 2, "eos_token_id": 2}
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="num_beams is 2"):
        specjax.load(folder)
    with pytest.raises(ValueError, match="has the key 'num_beam'"):
        specjax.load(folder, generation_config={"num_beam": None})
    with pytest.raises(ValueError, match="which its stop_strings need"):
        specjax.load_model(folder, random_weights=True, generation_config={"stop_strings": "x"})
