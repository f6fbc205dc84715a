"""Drafts change the number of steps and nothing else."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from tests.decoding.bigram import constant_table, write_model
from tests.support import TARGETS

TARGET = TARGETS / "llama"
PROMPT = load_file(TARGET / "expected.safetensors")["input_ids"][0].tolist()
SETTINGS = [
    {"temperature": 0},
    {"seed": 1, "temperature": 1},
    {"seed": 2, "temperature": 0.7, "top_p": 0.9, "frequency_penalty": 0.4},
    {"seed": 3, "top_k": 4, "logprobs_mode": "processed"},
]


def run(engine, **sampling):
    return engine.generate([PROMPT], max_new_tokens=25, ignore_eos=True, logprobs=3, **sampling)[0]


@pytest.fixture(scope="module")
def plain():
    engine = specjax.load(TARGET, None)
    return [run(engine, **sampling) for sampling in SETTINGS]


@pytest.mark.parametrize("drafts", [1, 3, pytest.param(7, marks=pytest.mark.slow)])
def test_the_target_as_its_own_drafter_has_every_draft_accepted(plain, drafts):
    chain = specjax.load_drafter(TARGET, depth=drafts, top_k=1)
    engine = specjax.load(TARGET, chain, draft_tokens=drafts)
    every_draft = [drafts + 1] * (24 // (drafts + 1))
    for sampling, expected in zip(SETTINGS, plain):
        answer = run(engine, **sampling)
        assert answer.token_ids == expected.token_ids
        assert answer.stats.accepted_lengths == every_draft
        assert answer.logprobs == pytest.approx(expected.logprobs, abs=2e-4)
        assert answer.top_logprobs == [pytest.approx(x, abs=2e-4) for x in expected.top_logprobs]
    assert run(engine, temperature=1).stats.accepted_lengths == every_draft
    assert engine.propose([PROMPT]).proposal_token_ids.tolist() == [plain[0].token_ids[:drafts]]


@pytest.mark.parametrize(
    ("verifier", "tokens_per_step"),
    [
        (None, 51 / 25),
        pytest.param("rejection", 49 / 25, marks=pytest.mark.slow),
        pytest.param("gumbel", 3871 / 2025, marks=pytest.mark.slow),
    ],
)
def test_unseeded_chains_keep_the_distribution(tmp_path, monkeypatch, verifier, tokens_per_step):
    monkeypatch.setattr("secrets.randbits", lambda bits: 0)
    p = [0.5, 0.3, 0.2]
    target = write_model(tmp_path / "target", constant_table(p))
    drafter = write_model(tmp_path / "drafter", constant_table([0.3, 0.1, 0.6]))
    chain = specjax.load_drafter(drafter, depth=2, top_k=1)
    engine = specjax.load(target, chain, draft_tokens=2, verifier=verifier, batch_size=1)
    answers = engine.generate([[0]], n=40, temperature=1, max_new_tokens=250)
    tokens = np.array([answer.token_ids for answer in answers])
    pairs = np.bincount((3 * tokens[:, :-1] + tokens[:, 1:]).ravel()) / tokens[:, 1:].size
    np.testing.assert_allclose(pairs, np.outer(p, p).ravel(), atol=0.015)
    lengths = [length for answer in answers for length in answer.stats.accepted_lengths[:-2]]
    assert np.mean(lengths) == pytest.approx(tokens_per_step, abs=0.035)
