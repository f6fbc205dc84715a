"""The adaptive budget, on a simulated device."""

import numpy as np
import pytest

from specjax.decoding.budget import AdaptiveBudget, CostCurve
from specjax.decoding.shapes import StepShape

PLAIN, DRAFTING = StepShape(16, 16), StepShape(16, 32, 8)
CURVE = CostCurve({1: 0.06, 8: 0.06, 16: 0.068, 32: 0.132})


def simulate(budget, gain, overhead, steps=400):
    """Speed as a multiple of plain decoding's, if a drafting step gives `gain` tokens."""
    tokens = seconds = done = 0
    while done < steps:
        plan = budget.plan(1)
        each, cost = (gain, 0.06 * (1 + overhead)) if plan.shape.drafts else (1, 0.06)
        count = plan.max_steps
        budget.record(plan, 1, count, count * each, count * cost)
        tokens, seconds, done = tokens + count * each, seconds + count * cost, done + count
    return tokens / seconds * 0.06


@pytest.fixture
def budget():
    return AdaptiveBudget({PLAIN: CURVE, DRAFTING: CURVE})


def test_a_useless_drafter_is_switched_off_and_comes_back(budget):
    assert simulate(budget, gain=1, overhead=0.4) > 0.98
    simulate(budget, gain=3, overhead=0.4, steps=100)
    assert simulate(budget, gain=3, overhead=0.4) > 0.98 * 3 / 1.4


def test_prices_rise_with_the_cost_of_a_token(budget):
    prices = budget.plan(1).prices
    np.testing.assert_allclose(prices, [0] * 7 + [1 / 60] * 8 + [4 / 60], atol=1e-6)


def test_a_saturated_device_does_not_draft(budget):
    assert budget.plan(16).shape == PLAIN
    assert [budget.plan(rows).drafts_cheaply for rows in (1, 12, 16)] == [True, True, False]


def test_noise_does_not_bend_the_cost_curve():
    curve = CostCurve({1: 0.09, 8: 0.06, 16: 0.2, 32: 0.12})
    marginal = curve.marginal(1, 31)
    assert curve(1) == 0.06
    assert marginal.min() >= 0
    assert np.diff(marginal).min() > -1e-12


def test_the_cost_curve_goes_on_past_its_last_measurement():
    assert CostCurve({1: 0.1, 4: 0.1, 12: 0.26})(32) == pytest.approx(0.66)


def test_a_cheap_drafter_outlasts_a_dry_spell_on_what_it_gained(budget):
    simulate(budget, gain=1.3, overhead=0.05, steps=100)
    simulate(budget, gain=1, overhead=0.05, steps=100)
    assert budget.plan(1).shape == DRAFTING
    simulate(budget, gain=1, overhead=0.05, steps=100)
    assert simulate(budget, gain=1, overhead=0.05) > 0.985
