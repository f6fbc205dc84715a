"""How much to speculate: from the measured cost of a token and the speed that results."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from specjax.decoding.shapes import StepShape

PROBE_SHARE = 0.01  # Of the time, at most, is lost to retrying sizes that were slower.
MEMORY_STEPS = 24  # A size's speed is averaged over about this many of its steps.
TRIAL_STEPS = 6  # A size is not judged on fewer.
HOPELESS_PRICE = 0.75  # Where even the first draft costs this many tokens, none is tried.
CHEAP_PRICE = 0.25  # Only where the first draft costs less do prompts get extra work for drafters.
MOST_SAVINGS = 8.0  # The plain steps that a size may lose in a dry spell, if it gained them before.
MARGIN = 1.015  # Plain decoding must win by more than the clock's noise.


@dataclass(frozen=True)
class Plan:
    """A compiled size, the price of each further draft token in it, and how long to keep to it."""

    shape: StepShape
    prices: np.ndarray
    max_steps: int

    @property
    def drafts_cheaply(self) -> bool:
        return bool(self.prices.size and self.prices[0] < CHEAP_PRICE)


class Budget(ABC):
    @abstractmethod
    def plan(self, live_rows: int) -> Plan: ...

    def record(self, plan: Plan, live_rows: int, steps: int, gain: float, seconds: float) -> None:
        """Takes note that `steps` steps of `plan` gave each row `gain` tokens on average."""
        return

    def reset(self) -> None:
        """Forgets what was recorded."""
        return


class FixedBudget(Budget):
    """Verifies every draft that fits one size."""

    def __init__(self, shape: StepShape) -> None:
        self._plan = Plan(shape, free_prices(shape), shape.max_steps)

    def plan(self, live_rows: int) -> Plan:
        return self._plan


def free_prices(shape: StepShape) -> np.ndarray:
    return np.full(shape.total_drafts, -1, np.float32)


class CostCurve:
    """Seconds of a target pass by its tokens: the convex hull under some measurements, extended."""

    def __init__(self, seconds: Mapping[int, float]) -> None:
        tokens, times = np.array(sorted(seconds.items())).T
        # Noise only ever adds time, so no pass costs more than a larger one was seen to.
        times = np.minimum.accumulate(times[::-1])[::-1]
        corners, self._last_slope = [0], 0.0
        while (at := corners[-1]) < len(tokens) - 1:
            slopes = (times[at + 1 :] - times[at]) / (tokens[at + 1 :] - tokens[at])
            corners.append(at + 1 + int(slopes.argmin()))
            self._last_slope = slopes.min()
        self._tokens, self._times = tokens[corners], times[corners]

    def __call__(self, tokens: int) -> float:
        return float(self._seconds(np.array(tokens)))

    def marginal(self, tokens: int, count: int) -> np.ndarray:
        """What each of `count` tokens adds to a pass that already holds `tokens`."""
        return np.diff(self._seconds(tokens + np.arange(count + 1)))

    def _seconds(self, tokens: np.ndarray) -> np.ndarray:
        beyond = self._last_slope * np.maximum(tokens - self._tokens[-1], 0)
        return np.interp(tokens, self._tokens, self._times) + beyond


@dataclass
class _Arm:
    """One compiled size, and its recent speed as a multiple of the ideal plain step's."""

    shape: StepShape
    curve: CostCurve
    steps: int = 0
    work: float = 0.0  # The seconds that ideal plain steps would have taken.
    seconds: float = 0.0
    last_step_seconds: float = 0.0
    rested_seconds: float = 0.0
    savings: float = 1.0  # In plain steps. One is lent, for a drafter whose tables start empty.

    @property
    def speed(self) -> float:
        speed = self.work / self.seconds if self.steps else 1.0
        return speed if self.shape.drafts else speed / MARGIN


class AdaptiveBudget(Budget):
    """Runs the fastest size, plain decoding included, and retries the others now and then.

    Within a size, a draft is verified if its chance of being accepted beats the tokens that the
    engine would otherwise make in the time that it adds to the pass.
    """

    def __init__(self, curves: Mapping[StepShape, CostCurve]) -> None:
        self._curves = curves
        self.reset()

    def reset(self) -> None:
        self._arms = {shape: _Arm(shape, curve) for shape, curve in self._curves.items()}
        [self._plain] = (arm for arm in self._arms.values() if not arm.shape.drafts)

    def plan(self, live_rows: int) -> Plan:
        arm, steps = self._choose(live_rows)
        return Plan(arm.shape, max(arm.speed, 1.0) * self._prices(arm, live_rows), steps)

    def record(self, plan: Plan, live_rows: int, steps: int, gain: float, seconds: float) -> None:
        for other in self._arms.values():
            other.rested_seconds += seconds
        arm = self._arms[plan.shape]
        # What a size did before a long rest says little about the present text.
        rested_steps = (arm.rested_seconds - seconds) * steps / seconds
        kept = np.exp(-(steps + rested_steps) / MEMORY_STEPS)
        plain_seconds = self._plain.curve(live_rows)
        saved = gain - seconds / plain_seconds * min(self._plain.speed * MARGIN, 1)
        arm.savings = min(max(arm.savings + saved, 0), MOST_SAVINGS)
        arm.work = kept * arm.work + gain * plain_seconds
        arm.seconds = kept * arm.seconds + seconds
        arm.steps += steps
        arm.last_step_seconds, arm.rested_seconds = seconds / steps, 0.0

    def _prices(self, arm: _Arm, live_rows: int) -> np.ndarray:
        """The tokens that plain decoding makes in the time that each further draft takes."""
        marginal = arm.curve.marginal(live_rows, arm.shape.total_drafts)
        return (marginal * live_rows / self._plain.curve(live_rows)).astype(np.float32)

    def _choose(self, live_rows: int) -> tuple[_Arm, int]:
        drafting = [
            arm
            for arm in self._arms.values()
            if arm.shape.drafts and self._prices(arm, live_rows)[0] < HOPELESS_PRICE
        ]
        for arm in drafting:
            if arm.steps < TRIAL_STEPS:
                return arm, TRIAL_STEPS - arm.steps
        arms = [self._plain, *drafting]
        best = max(arms, key=lambda arm: arm.speed)
        if best is self._plain and (saver := next((a for a in drafting if a.savings), None)):
            return saver, 2
        # Plain decoding that never ran needs no retry: its estimate is already its best case.
        for arm in arms:
            loss = arm.last_step_seconds * (1 - arm.speed / best.speed)
            if arm is not best and arm.steps and arm.rested_seconds * PROBE_SHARE > loss:
                return arm, 1
        return best, best.shape.max_steps if best.speed > 1.25 else TRIAL_STEPS
