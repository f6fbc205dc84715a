"""The adaptive budget, on a simulated device."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from specjax.decoding.budget import Budget, CostCurve, Load
from specjax.decoding.sizes import Sizes
from specjax.sampling import SamplingNeeds

SIZES = Sizes(64, 10**4, 64, 1, 32768, 31, 31, 1, on_cpu=True, branches=True)
CURVE = CostCurve({1: 0.06, 8: 0.06, 16: 0.068, 32: 0.132})
BOTH, LOOKUP, PLAIN = (0, 1), (1,), ()


def load(rows=1, longest=100, unread=0):
    return Load(rows, rows, unread, longest, SamplingNeeds())


def make_budget(*line_ups):
    budget = Budget(SIZES, SimpleNamespace(line_ups=lambda: list(line_ups)), False, False)
    budget.set_curve(CURVE)
    return budget


def simulate(budget, arms, steps=1000, seed=0):
    """The speed over plain decoding, and each line-up's share of the steps.

    `arms` has each line-up's mean tokens a step and its time in plain steps. As in the engine, a
    step is chosen before the last is recorded, and a program's first step in a row is not.
    """
    arms, random = arms | {PLAIN: (1, 1)}, np.random.default_rng(seed)
    ready, runs = budget.wishes(load(), 100)[0], Counter()
    tokens, seconds, last, in_flight = 0, 0, None, None
    for _ in range(steps):
        shape = budget.choose(ready, load())
        mean, cost = arms[shape.members]
        gain = random.geometric(1 / mean)
        if in_flight:
            budget.record(*in_flight)
        in_flight, last = (shape, 1, gain, 0.06 * cost) if shape == last else None, shape
        tokens, seconds = tokens + mean, seconds + cost
        runs[shape.members] += 1 / steps
    return tokens / seconds, runs


def test_a_useless_drafter_is_switched_off_and_comes_back():
    budget = make_budget(LOOKUP)
    assert simulate(budget, {LOOKUP: (1, 1.4)})[0] > 0.985
    simulate(budget, {LOOKUP: (3, 1.4)}, steps=200)
    assert simulate(budget, {LOOKUP: (3, 1.4)})[0] > 0.985 * 3 / 1.4
    simulate(budget, {LOOKUP: (1, 1.4)}, steps=200)
    assert simulate(budget, {LOOKUP: (1, 1.4)})[0] > 0.985


def test_a_member_that_adds_only_time_is_switched_off():
    _, runs = simulate(make_budget(BOTH, LOOKUP), {BOTH: (2, 1.6), LOOKUP: (2, 1.1)}, steps=2000)
    assert runs[LOOKUP] > 0.85


def test_bad_luck_does_not_switch_off_a_member_that_pays():
    arms = {BOTH: (5, 1.7), LOOKUP: (2.2, 1.1)}
    speeds = [simulate(make_budget(BOTH, LOOKUP), arms, 300, seed)[0] for seed in range(30)]
    assert np.mean(speeds) > 0.96 * 5 / 1.7


def test_a_cheap_drafter_outlasts_a_dry_spell():
    budget = make_budget(LOOKUP)
    simulate(budget, {LOOKUP: (1.5, 1.05)}, steps=100)
    assert simulate(budget, {LOOKUP: (1, 1.05)}, steps=100)[1][LOOKUP] > 0.8


def test_prices_rise_with_the_cost_of_a_token_and_the_engines_speed():
    budget = make_budget(LOOKUP)
    drafting, plain = budget.wishes(load(), 100)[0]
    expected = np.array([0] * 7 + [1 / 60] * 8 + [4 / 60] * 16)
    np.testing.assert_allclose(budget.prices(drafting, load()), expected, atol=1e-6)
    budget.record(plain, 1, 1, 0.06)
    budget.record(drafting, 1, 3, 0.09)
    np.testing.assert_allclose(budget.prices(drafting, load()), 2 * expected, atol=1e-5)


def test_a_saturated_device_compiles_and_runs_no_drafter():
    budget = make_budget(LOOKUP)
    ready = budget.wishes(load(12), 100)[0]
    assert [budget.choose(ready, load(rows)).members for rows in (12, 16)] == [LOOKUP, PLAIN]
    assert [shape.members for shape in budget.wishes(load(16), 100)[0]] == [PLAIN]


def test_a_longer_text_finds_a_stand_in_until_its_own_program_is_ready():
    budget = make_budget(LOOKUP)
    now, later = budget.wishes(load(longest=1500), 9000)
    first = budget.first_shape(load(unread=9))
    assert budget.choose([first, *now], load(longest=2040)) == first
    assert budget.choose([first, *now, *later], load(longest=2040)).width == 8192
    assert budget.choose([first, *later, *now], load(longest=1500)).width == 2048


def test_a_gpu_compiles_ahead_for_a_draining_batch():
    budget = Budget(
        replace(SIZES, on_cpu=False), SimpleNamespace(line_ups=lambda: [LOOKUP]), False, False
    )
    ready = [shape for shapes in budget.wishes(load(64), 100) for shape in shapes]
    assert [budget.choose(ready, load(rows)).rows for rows in (64, 17, 16, 3, 1)] == [
        64,
        64,
        16,
        4,
        1,
    ]


def test_noise_does_not_bend_the_cost_curve():
    curve = CostCurve({1: 0.09, 8: 0.06, 16: 0.2, 32: 0.12})
    marginal = np.diff(curve(np.arange(1, 33)))
    assert curve(1) == 1
    assert marginal.min() >= 0
    assert np.diff(marginal).min() > -1e-12


def test_the_cost_curve_goes_on_past_its_last_measurement():
    assert CostCurve({1: 0.1, 4: 0.1, 12: 0.26})(32) == pytest.approx(6.6)
