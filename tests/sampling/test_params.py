import dataclasses
import math
import pickle

import jax
import numpy as np
import pytest

from specjax.sampling import SamplingBatch, SamplingParams
from tests.sampling.cases import settings

SAMPLING_MODEL = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": None}
BAD_VALUES = {
    "max_new_tokens": [0, -1, 2.5, "8", True],
    "min_new_tokens": [-1],
    "temperature": [-0.1, math.nan, math.inf, "hot", [1.0], 10**400],
    "top_k": [-2, 1.5],
    "top_p": [0, 1.01, math.nan],
    "min_p": [-0.1, 1.1],
    "repetition_penalty": [0, -1, math.inf],
    "presence_penalty": [math.nan],
    "frequency_penalty": [-math.inf],
    "logit_bias": [
        [1],
        {-1: 1},
        {100: 1},
        {"a": 1},
        {1: math.nan},
        {1: math.inf},
        {1: "x"},
        {5: -(10**400)},
        {5: -(10**5000)},
    ],
    "seed": [-1, 0.5, "1"],
    "n": [0, 10**9],
    "stop": ["", ["a", ""], [1], b"a"],
    "stop_token_ids": [[100], [-1], ["a"], "12"],
    "ignore_eos": ["no"],
    "logprobs": [-1, 101, True],
    "logprobs_mode": ["other"],
    "prompt_logprobs": [3],
}


def resolved(config=None, **options):
    return SamplingParams(**options).resolve(config or {}, 100, [2])


@pytest.mark.parametrize("name", BAD_VALUES)
def test_bad_values_are_refused_by_name(name):
    for value in BAD_VALUES[name]:
        with pytest.raises(ValueError, match=f"{name}.* must .*; got"):
            resolved(**{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"max_tokens": 1}, "Did you mean 'max_new_tokens'"),
        ({"xyz": 1}, "Unknown sampling setting 'xyz'. Use max_new_tokens"),
        ({"min_new_tokens": 3, "max_new_tokens": 2}, "at most max_new_tokens"),
        ({"logit_bias": dict.fromkeys(range(100), -math.inf)}, "bans every token"),
        (
            {
                "logit_bias": dict.fromkeys(range(99), -math.inf),
                "stop_token_ids": [99],
                "min_new_tokens": 1,
            },
            "all that min_new_tokens allows",
        ),
        ({"config": {"top_p": 7}}, "generation_config.json: top_p"),
    ],
)
def test_messages_say_what_would_work(options, message):
    with pytest.raises(ValueError, match=message):
        resolved(**options)


def test_takes_values_as_people_have_them():
    params = SamplingParams(
        temperature=np.float32(0.5),
        top_k=np.int64(5),
        seed=2**200,
        stop="\n",
        stop_token_ids=np.array([3, 4]),
        logit_bias={"7": -1, np.int32(8): -math.inf},
        ignore_eos=np.True_,
    )
    assert (params.stop, params.stop_token_ids) == (("\n",), (3, 4))
    assert params.logit_bias == {7: -1, 8: -math.inf}
    assert pickle.loads(pickle.dumps(params)) == params
    assert hash(params) == hash(dataclasses.replace(params))
    assert repr(SamplingParams(top_k=None, n=2)) == "SamplingParams(top_k=None, n=2)"


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        ({}, {}, (0, 0, 1)),
        ({"temperature": 0.6, "top_k": 20}, {}, (0, 0, 1)),
        ({}, {"top_k": None, "top_p": None, "repetition_penalty": 1.2}, (0, 0, 1)),
        ({}, {"top_k": -1}, (0, 0, 1)),
        ({}, {"seed": 0}, (0, 0, 1)),
        (SAMPLING_MODEL, {"seed": 0}, (0.6, 20, 0.95)),
        ({}, {"n": 2}, (1, 0, 1)),
        ({}, {"min_p": 0.1}, (1, 0, 1)),
        ({}, {"top_k": 10**12}, (1, 0, 1)),
        ({"temperature": 0.6}, {"top_p": 0.5}, (0.6, 0, 0.5)),
        ({"do_sample": True}, {}, (1, 0, 1)),
        (SAMPLING_MODEL, {}, (0.6, 20, 0.95)),
        (SAMPLING_MODEL, {"top_k": None, "top_p": None}, (0.6, 0, 1)),
        (SAMPLING_MODEL, {"top_k": 0}, (0.6, 0, 0.95)),
        (SAMPLING_MODEL, {"temperature": 0, "seed": 1}, (0, 0, 1)),
        (SAMPLING_MODEL, {"temperature": 1e-30}, (0, 0, 1)),
    ],
)
def test_defaults_come_from_the_model_and_nowhere_else(config, options, expected):
    params = resolved(config, **options)
    assert (params.temperature, params.top_k, params.top_p) == expected


def test_limits_and_end_tokens():
    assert resolved(stop_token_ids=[5]).stop_token_ids == (5, 2)
    assert resolved(stop_token_ids=[5], ignore_eos=True).stop_token_ids == (5,)
    assert resolved().max_new_tokens is None
    assert resolved({"max_new_tokens": 9}, max_new_tokens=None).max_new_tokens is None
    assert resolved({"max_new_tokens": 9}, min_new_tokens=20).max_new_tokens == 20
    assert resolved({"min_new_tokens": 9}, max_new_tokens=4).min_new_tokens == 4
    assert settings(9, max_new_tokens=10**30).max_lengths.tolist() == [16]


def test_keys_follow_seed_prompt_and_sample():
    def key(seed, **place):
        row = SamplingBatch.for_request(resolved(seed=seed), prompt_length=1, max_length=9, **place)
        return row.key.tobytes()

    assert key(1, entropy=5) == key(1, entropy=6)
    others = [key(2**64 + 1), key(1, prompt_index=1), key(1, sample_index=1)]
    assert len({key(1), *others, key(None, entropy=5), key(None, entropy=6)}) == 6


def test_other_settings_have_the_same_shapes_until_a_bucket_overflows():
    def shapes(**options):
        batch = SamplingBatch.stack([settings(999, **options), None, None, None])
        return jax.tree.map(lambda array: (array.shape, array.dtype), batch)

    assert shapes() == shapes(top_p=0.5, logit_bias={1: 1}, stop_token_ids=[3], logprobs=20)
    assert shapes(logit_bias=dict.fromkeys(range(600), 1)).bias_ids[0] == (4, 1024)
    assert shapes(logprobs=21).top_width == 32
