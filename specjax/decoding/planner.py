"""An engine's draft budgets, one for each number of rows, and the measurements behind them."""

from dataclasses import replace

import jax
import numpy as np

from specjax.decoding.budget import AdaptiveBudget, Budget, CostCurve, FixedBudget, free_prices
from specjax.decoding.replica import Limits, Replica
from specjax.decoding.runner import Runner
from specjax.decoding.shapes import StepShape, drafting_shapes, fixed_shape, history_bucket
from specjax.decoding.step import Controls, Rows
from specjax.sampling import SamplingBatch, TokenHistory

# A smaller model's step is shorter than the clock's jitter, so it always drafts in full.
UNTIMED_MODEL_BYTES = 4 * 2**20
_REPEATS = 2
_TIMED_TOKENS = (1, *(base << shift for shift in range(9) for base in (4, 6)))


class Planner:
    def __init__(self, runner: Runner, limits: Limits, fixed_drafts: int | None) -> None:
        self.fixed_drafts = fixed_drafts
        self._runner, self._limits = runner, limits
        self._budgets: dict[int, Budget] = {}

    def budget(self, rows: int) -> Budget:
        return self._budgets[rows]

    def smallest_ready(self, live_rows: int) -> int:
        """The fewest rows, of at least `live_rows`, that an earlier call has prepared."""
        return min(rows for rows in self._budgets if rows >= live_rows)

    def prepare(self, rows: int, sampling: SamplingBatch, length: int) -> None:
        """Makes the budget for `rows`. An adaptive one compiles and times each of its sizes."""
        if rows in self._budgets:
            return
        runner = self._runner
        if self.fixed_drafts is not None:
            self._budgets[rows] = FixedBudget(fixed_shape(rows, self.fixed_drafts))
            return
        shapes = drafting_shapes(rows, self._limits.max_drafts)
        if sum(x.nbytes for x in jax.tree.leaves(runner.target)) < UNTIMED_MODEL_BYTES:
            self._budgets[rows] = FixedBudget(fixed_shape(rows, shapes[0].drafts))
            return
        with runner.compiling():
            blank = self._blank_rows(SamplingBatch.stack([sampling] * rows), length)
            curves = {s: self._measure(s, blank) for s in (fixed_shape(rows, 0), *shapes)}
        self._budgets[rows] = AdaptiveBudget(curves)

    def reset(self) -> None:
        for budget in self._budgets.values():
            budget.reset()

    def _blank_rows(self, sampling: SamplingBatch, length: int) -> Rows:
        """Rows of varied tokens that all write to page 0."""
        self._runner.forget_prefixes()
        width = history_bucket(length, self._limits.max_length)
        rows = Replica(self._runner.pools[0], self._limits).rows([], sampling, width)
        tokens = np.arange(rows.history.tokens.size, dtype=np.int32).reshape(-1, width)
        tokens %= self._runner.target.config.vocab_size
        return replace(rows, history=replace(rows.history, tokens=tokens))

    def _measure(self, shape: StepShape, blank: Rows) -> CostCurve:
        """Times ever larger passes, spread over the rows, until arithmetic sets their cost."""
        controls = Controls(free_prices(shape), np.int32(1), np.bool_(False))
        seconds: dict[int, float] = {}
        for count in sorted({min(n, shape.tokens) for n in _TIMED_TOKENS}):
            reads = np.bincount(np.arange(count) % shape.rows, minlength=shape.rows)
            reads = np.minimum(reads, self._limits.max_length).astype(np.int32)
            history = TokenHistory(blank.history.tokens, *[np.maximum(reads, 1)] * 2)
            inputs = [(replace(blank, history=history, reads=reads), controls)]
            # The first passes of a new program are slow, and all speeds are relative to these.
            repeats = _REPEATS if seconds or shape.drafts else 2 * _REPEATS
            runs = (self._runner.run(shape, inputs * self._runner.replicas) for _ in range(repeats))
            seconds[count] = min(time for _, time in runs)
            if seconds[count] > 2 * seconds[1] and len(seconds) > 3:
                break
        return CostCurve(seconds)
