import dataclasses
import json

import jax
import numpy as np
import pytest

from specjax.sampling import SamplingBatch, gumbel_noise
from specjax.structures import SpeculativeProposals
from tests.sampling import cases
from tests.sampling.cases import (
    P,
    Q,
    assert_follows,
    history_of,
    many,
    padded,
    score,
    settings,
)
from tests.support import shared_file

VOCAB, EOS, ROWS = 100, 2, 20_000
BINARY_TREE = np.array([0, 0, 1, 1, 2, 2])


def step(*arguments, **options):
    """The verdict with branches, once the branch-free one is known to equal it."""
    logits, proposals, sampling, *rest = arguments
    branching, straight = (
        cases.step(logits, proposals, form, *rest, **options)
        for form in (sampling, cases.branch_free(sampling))
    )
    for name, value in vars(branching).items():
        rows = sampling.wants_logprobs if name.endswith(("logprobs", "top_ids")) else slice(None)
        np.testing.assert_allclose(vars(straight)[name][rows], value[rows], atol=1e-5, err_msg=name)
    return branching


def chains(drafts, width=3):
    return SpeculativeProposals(padded(drafts, width), None, np.array(list(map(len, drafts))))


def peaked(tops):
    """Logits with each slot's given token first, and token 15 just behind."""
    logits = np.full((len(tops), 4, VOCAB), -100, np.float32)
    np.put_along_axis(logits, padded(tops, 4, fill=0)[..., None], 100, axis=-1)
    logits[..., 15] = np.maximum(logits[..., 15], 99)
    return logits


def one_row(drafts, logits, **options):
    sampling = settings(VOCAB, eos=[EOS], **options)
    verdict = step(logits, chains([drafts]), sampling, history_of([[1]]))
    return jax.tree.map(lambda array: array[0].tolist(), verdict)


def test_greedy_cases_match_vllm():
    vectors = json.loads(shared_file("golden/vllm_vectors.json").read_text())
    for case in vectors["greedy"]["cases"] + vectors["greedy_with_processors"]["cases"]:
        for row, drafts in enumerate(case["draft"]):
            given = {name: values[row] for name, values in case.items() if name != "name"}
            sampling = settings(
                VOCAB,
                frequency_penalty=given.get("frequency_penalty"),
                logit_bias=dict.fromkeys(given.get("banned", []), -np.inf),
            )
            history = history_of([given.get("prompt", [0])], [given.get("previous_output", [])])
            logits = peaked([given.get("target_top") or given["target_argmax"]])
            verdict = step(logits, chains([drafts]), sampling, history)
            assert verdict.token_ids.tolist() == padded([given["expected"]], 4).tolist()


@pytest.mark.parametrize(
    ("drafts", "tops", "options", "tokens", "stopped"),
    [
        ([5, EOS, 8], [5, EOS, 8, 9], {}, [5, EOS], True),
        ([5, EOS, 8], [5, EOS, 8, 9], {"ignore_eos": True}, [5, EOS, 8, 9], False),
        ([5, EOS, 8], [5, 6, 8, 9], {}, [5, 6], False),
        ([5, 6, 8], [5, 6, 8, 9], {"stop_token_ids": [9]}, [5, 6, 8, 9], True),
        ([3, 4, 1], [3, 4, 1, 9], {"max_new_tokens": 2}, [3, 4], False),
        ([15, 15, EOS], [EOS] * 4, {"min_new_tokens": 2}, [15, 15, EOS], True),
        ([5, 6, 6], [5, 6, 6, 6], {"logit_bias": {6: -100}}, [5, 15], False),
        ([5, 10**6, -7], [5, 6, 6, 6], {"repetition_penalty": 1.001}, [5, 6], False),
    ],
)
def test_stops_limits_and_bans_hold_inside_a_run(drafts, tops, options, tokens, stopped):
    verdict = one_row(drafts, peaked([tops]), **options)
    assert verdict.token_ids == padded([tokens], 4)[0].tolist()
    assert (verdict.counts, verdict.stopped) == (len(tokens), stopped)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_non_finite_logits_give_no_token_unless_their_draft_is_rejected(bad):
    logits = peaked([[5, 6, 7, 8]])
    logits[0, 2, 40] = bad
    failed, spared = one_row([5, 6, 7], logits), one_row([5, 9, 7], logits)
    assert (failed.finite, failed.counts, failed.token_ids) == (False, 0, [-1] * 4)
    assert (spared.finite, spared.token_ids) == (True, [5, 6, -1, -1])


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_each_accepted_token_has_its_own_slots_logprobs(mode):
    logits = np.random.default_rng(0).normal(size=(1, 4, VOCAB)).astype(np.float32)
    logits[0, range(4), [5, 6, 7, 8]] = 12
    verdict = one_row([5, 6, 7], logits, logprobs=3, logprobs_mode=mode, temperature=0.5, seed=0)
    expected = np.asarray(jax.nn.log_softmax(logits[0] * (2 if mode == "processed" else 1)))
    np.testing.assert_allclose(verdict.logprobs, expected[range(4), [5, 6, 7, 8]], atol=1e-6)
    np.testing.assert_array_equal(verdict.top_ids, np.argsort(-expected)[:, :20])
    np.testing.assert_allclose(verdict.top_logprobs, -np.sort(-expected)[:, :20], atol=1e-5)


def test_scores_pad_later_slots_and_agree_with_the_verdict():
    logits = np.random.default_rng(0).normal(size=(1, 4, VOCAB)).astype(np.float32)
    sampling = settings(VOCAB, seed=3, top_k=5)
    scores = jax.jit(score)(logits, chains([[4]]), sampling, history_of([[1]]))
    np.testing.assert_allclose(scores.probs.sum(-1), [[1, 1, 0, 0]], atol=1e-6)
    assert np.isfinite(scores.logprobs).sum(-1).tolist() == [[5, 5, 0, 0]]
    first, second, *rest = scores.token_ids[0].tolist()
    assert rest == [-1, -1]
    assert one_row([first], logits, seed=3, top_k=5).token_ids == [first, second, -1, -1]


MIXED = [
    {},
    {"temperature": 0.7, "seed": 1, "logprobs": 2},
    {"temperature": 1, "seed": 2, "top_p": 0.9, "frequency_penalty": 0.6, "max_new_tokens": 7},
    {"temperature": 2, "seed": 3, "min_new_tokens": 5, "stop_token_ids": [0], "min_p": 0.1},
]


def decode(rows, drafts):
    """Decode a bigram model of three tokens to the end, with random trees of `drafts` nodes."""
    table = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)
    random, outputs, steps = np.random.default_rng(1), [[] for _ in rows], 0
    active = np.ones(len(rows), bool)
    while active.any():
        ids = random.integers(0, 3, (len(rows), drafts))
        parents = random.integers(0, np.arange(drafts) // 2 + 1, ids.shape)
        proposals = SpeculativeProposals(ids, None, np.full(len(rows), drafts), parents=parents)
        roots = np.array([[output[-1] if output else 1] for output in outputs])
        history = history_of([[1]] * len(rows), outputs)
        logits = table[np.hstack([roots, ids])]
        verdict = jax.device_get(
            step(logits, proposals, SamplingBatch.stack(rows), history, active)
        )
        for row, count in enumerate(verdict.counts):
            tokens = verdict.token_ids[row, :count].tolist()
            assert ids[row, verdict.slots[row, 1:count] - 1].tolist() == tokens[:-1]
            outputs[row] += tokens
        active, steps = (verdict.counts > 0) & ~verdict.stopped, steps + 1
    return outputs, steps


def test_any_tree_in_any_batch_gives_each_row_its_plain_tokens():
    rows = [settings(3, **options) for options in MIXED]
    alone, plain_steps = zip(*(decode([row], 0) for row in rows))
    together, steps = decode([*rows, None, None], 12)
    assert together == [output for [output] in alone] + [[], []]
    assert steps < 0.7 * max(plain_steps)


def run_many(sampling, ids, *, p=P, q=None, parents=None, rule=None):
    """One step of many requests whose target gives `p` at every slot."""
    rows, drafts = ids.shape
    proposals = SpeculativeProposals(
        ids,
        None if q is None else np.tile(q, (rows, drafts, 1)),
        np.full(rows, drafts),
        parents=None if parents is None else np.tile(parents, (rows, 1)),
    )
    logits = np.tile(np.log(p), (rows, drafts + 1, 1)).astype(np.float32)
    return jax.device_get(step(logits, proposals, sampling, history_of([[0]] * rows), rule=rule))


def ranked_by_drafter(sampling):
    """The drafter's tokens at depths 1 and 2, best first, under the rows' noise."""
    noise = gumbel_noise(sampling, np.array([[[1], [2]]]), np.arange(3)[None, None])
    return np.argsort(-np.log(Q) - noise, axis=-1)


@pytest.mark.parametrize(
    ("rule", "seed", "tokens_per_step"),
    [("rejection", None, 49 / 25), (None, None, 51 / 25), (None, 0, 3871 / 2025)],
    ids=["token-wise", "block", "shared noise"],
)
def test_sampled_chains_follow_the_target(rule, seed, tokens_per_step):
    sampling = many(settings(3, temperature=1, seed=seed), ROWS)
    drafts = ranked_by_drafter(sampling.for_sampled_drafts(np.ones(ROWS, int)))[..., 0]
    verdict = run_many(sampling, drafts, q=Q, rule=rule)
    assert_follows(verdict.token_ids[:, 0], P)
    assert verdict.counts.mean() == pytest.approx(tokens_per_step, abs=0.02)


@pytest.mark.parametrize(
    ("noisy", "first_acceptance", "tokens_per_step"),
    [(False, 7 / 10, 219 / 100), (True, 423 / 455, 578419 / 207025)],
)
def test_trees_follow_the_target(noisy, first_acceptance, tokens_per_step):
    sampling = many(settings(3, temperature=1), ROWS)
    ranked = ranked_by_drafter(sampling) if noisy else np.tile([2, 0, 1], (ROWS, 2, 1))
    ids = np.hstack([ranked[:, 0, :2], ranked[:, 1, :2], ranked[:, 1, :2]])
    # A ratio rule is wrong for a tree, so the probabilities must go unused.
    verdict = run_many(sampling, ids, q=Q, parents=BINARY_TREE)
    assert_follows(verdict.token_ids[:, 0], P)
    assert (verdict.counts > 1).mean() == pytest.approx(first_acceptance, abs=0.01)
    assert verdict.counts.mean() == pytest.approx(tokens_per_step, abs=0.02)


@pytest.mark.parametrize("rule", ["rejection", None])
def test_min_p_acts_on_every_slot_of_a_ratio_rule(rule):
    sampling = many(settings(3, min_p=0.2), ROWS)
    drafts, q = np.full((ROWS, 2), 2), np.eye(3, dtype=np.float32)[2]
    verdict = run_many(sampling, drafts, p=[0.7, 0.25, 0.05], q=q, rule=rule)
    assert (verdict.counts == 1).all()
    assert_follows(verdict.token_ids[:, 0], [14 / 19, 5 / 19, 0])


def test_a_ratio_rule_stops_at_an_accepted_end_token():
    sampling = many(settings(3, temperature=1, stop_token_ids=[1]), ROWS)
    sampling = dataclasses.replace(sampling, max_lengths=np.resize(np.int32([9, 2]), ROWS))
    verdict = run_many(sampling, np.resize([0, 1, 0, 0], (ROWS, 2)), q=P)
    assert {*map(tuple, verdict.token_ids[::2].tolist())} == {(0, 1, -1)}
    assert {*map(tuple, verdict.token_ids[1::2].tolist())} == {(0, -1, -1)}
    assert verdict.stopped.tolist() == [True, False] * (ROWS // 2)
