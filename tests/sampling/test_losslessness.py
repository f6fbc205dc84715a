"""The ratio rules, checked by enumerating every draft and every outcome of their tests."""

import collections
import functools
import itertools
import math

import jax
import numpy as np
import pytest

from specjax.sampling import verify_chain
from tests.sampling.cases import P, Q, padded

VOCAB, DEPTH, TOKENS = 3, 3, 4
PATTERNS = np.array(list(itertools.product([True, False], repeat=DEPTH)))
run_rule = jax.jit(verify_chain, static_argnums=0)


def random_model(seed):
    """A rational distribution for every prefix, a third of them with a zero."""

    @functools.cache
    def model(prefix):
        random = np.random.default_rng([seed, len(prefix), *prefix])
        weights = random.integers(1, 6, VOCAB) * (np.arange(VOCAB) != random.integers(3 * VOCAB))
        return weights / weights.sum()

    return model


def one_hot(model):
    return lambda prefix: np.eye(VOCAB)[model(prefix).argmax()]


def drafts_of(drafter, prefix, goes_on, draft=(), chance=1.0):
    if not goes_on(draft):
        yield draft, chance
        return
    for token, probability in enumerate(drafter(prefix + draft)):
        if probability:
            yield from drafts_of(drafter, prefix, goes_on, (*draft, token), chance * probability)


def step_law(rule, target, drafter, prefix=(), *, goes_on, claimed=None, keep=lambda draft: draft):
    """The chance of each run of tokens that one step emits. The verifier is told `claimed`."""
    found = [(keep(draft), chance) for draft, chance in drafts_of(drafter, prefix, goes_on)]
    found += [((), 0.0)] * (VOCAB**DEPTH - len(found))

    def rows(model, slots):
        table = [[model(prefix + draft[:i]) for i in range(slots)] for draft, _ in found]
        return np.repeat(np.array(table, np.float32), len(PATTERNS), axis=0)

    drafts = np.repeat(padded([draft for draft, _ in found], DEPTH), len(PATTERNS), axis=0)
    passes = np.tile(PATTERNS, (len(found), 1))
    q, p = rows(claimed or drafter, DEPTH), rows(target, DEPTH + 1)
    accepted, residuals, thresholds = jax.device_get(run_rule(rule, drafts, q, p, 1.0 - passes))

    law = collections.Counter()
    chances = np.repeat([chance for _, chance in found], len(PATTERNS))
    chances *= np.where(passes, thresholds, 1 - thresholds).prod(-1)
    for row in np.flatnonzero(chances):
        for token, probability in enumerate(residuals[row]):
            law[(*drafts[row, : accepted[row]].tolist(), token)] += chances[row] * probability
    return law


def worst_error(rule, target, drafter, **options):
    """Over all sequences of four tokens, the largest error of chained steps."""
    reached = collections.Counter({(): 1.0})
    for length in range(TOKENS):
        for prefix in [prefix for prefix in reached if len(prefix) == length]:
            for run, chance in step_law(rule, target, drafter, prefix, **options).items():
                reached[(prefix + run)[:TOKENS]] += reached[prefix] * chance
    return max(
        abs(reached[tokens] - math.prod(target(tokens[:i])[tokens[i]] for i in range(TOKENS)))
        for tokens in itertools.product(range(VOCAB), repeat=TOKENS)
    )


def up_to(depth):
    return lambda draft: len(draft) < depth


LENGTHS = {
    "none": up_to(0),
    "one": up_to(1),
    "three": up_to(3),
    "by earlier tokens": lambda draft: len(draft) < DEPTH and draft[-1:] != (1,),
}


@pytest.mark.parametrize("rule", ["rejection", "block"])
@pytest.mark.parametrize("length", LENGTHS)
def test_output_follows_the_target(rule, length):
    target, other = random_model(0), random_model(1)
    for drafter in (other, one_hot(other), target):
        assert worst_error(rule, target, drafter, goes_on=LENGTHS[length]) < 1e-6


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_a_draft_without_probabilities_counts_as_chosen(rule):
    drafter, nothing = one_hot(random_model(1)), lambda prefix: np.zeros(VOCAB)
    assert worst_error(rule, random_model(0), drafter, goes_on=up_to(3), claimed=nothing) < 1e-6


def target(prefix):
    return P


def drafter(prefix):
    return Q


def drop_unlikely(draft):
    return tuple(itertools.takewhile(lambda token: Q[token] >= 0.5, draft))


@pytest.mark.parametrize("rule", ["rejection", "block"])
@pytest.mark.parametrize(
    ("wrong", "first_token"),
    [
        ({"drafter": one_hot(drafter), "claimed": drafter}, [1 / 3, 1 / 3, 1 / 3]),
        ({"drafter": drafter, "keep": drop_unlikely}, [2 / 5, 8 / 25, 7 / 25]),
    ],
    ids=["an argmax tested against soft probabilities", "a draft dropped for being unlikely"],
)
def test_wrong_rules_fail(rule, wrong, first_token):
    law = step_law(rule, target, goes_on=up_to(1), **wrong)
    found = np.bincount([run[0] for run in law], weights=list(law.values()))
    np.testing.assert_allclose(found, first_token, atol=1e-6)
    assert worst_error(rule, target, goes_on=up_to(3), **wrong) > 1e-2


@pytest.mark.parametrize(
    ("rule", "proposer", "first_acceptance", "tokens_per_step", "residual"),
    [
        ("rejection", drafter, 3 / 5, 49 / 25, [1 / 2, 1 / 2, 0]),
        ("rejection", one_hot(drafter), 1 / 5, 31 / 25, [5 / 8, 3 / 8, 0]),
        ("block", drafter, 3 / 5, 51 / 25, [1 / 2, 1 / 2, 0]),
    ],
)
def test_exact_examples(rule, proposer, first_acceptance, tokens_per_step, residual):
    one, two = (step_law(rule, target, proposer, goes_on=up_to(depth)) for depth in (1, 2))
    rejected = [one[(token,)] for token in range(VOCAB)]
    np.testing.assert_allclose(rejected, (1 - first_acceptance) * np.array(residual), atol=1e-6)
    assert sum(len(run) * chance for run, chance in two.items()) == pytest.approx(tokens_per_step)


def test_block_verification_goes_on_past_a_failed_test():
    q, p = np.tile(Q, (1, 2, 1)), np.tile(P, (1, 3, 1))
    outcome = run_rule("block", np.array([[2, 0]]), q, p, np.array([[0.5, 0.5]]))
    np.testing.assert_allclose(outcome.thresholds, [[0, 5 / 9]], atol=1e-6)
    assert outcome.accepted.tolist() == [2]
