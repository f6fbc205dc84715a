"""What is compiled when: at once what a request waits for, and the rest while decoding goes on."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax

from specjax.decoding.budget import Budget, CostCurve, Load
from specjax.decoding.programs import TIMED_PASS, Key
from specjax.decoding.runner import Runner, Weights
from specjax.hardware import usable_cores
from specjax.models.replicas import agree

_CURVE_SECONDS = 24 * 3600  # So that a curve timed on a busy machine does not last.


class Precompiler:
    def __init__(self, runner: Runner, budget: Budget, patience: int) -> None:
        """Nothing is compiled ahead in the first `patience` steps."""
        self._runner, self._programs, self._budget = runner, runner.programs, budget
        self._patience = patience
        mesh, sizes = runner.programs.mesh, runner.programs.sizes
        self._threads = agree(mesh, min(max(usable_cores() // 4, 1), 8))
        self._urgent: Sequence[Key] = ()
        self._wishes: list[Key] = []
        self._prefill_wish: list[Key] = []
        self._is_lacking = False
        self._waited = self._waiting_since = 0.0
        self._lacks_curve = budget.adapts and sizes.on_cpu and mesh is None
        self._timing: Iterator[None] | None = None

    @property
    def clock(self) -> float:
        """Runs only while the engine stands still for want of a program."""
        return self._waited + (self._waiting_since and time.perf_counter() - self._waiting_since)

    @property
    def is_done(self) -> bool:
        programs = self._programs
        is_timing = self._timing is not None and TIMED_PASS in programs.ready
        settled = (key in programs.ready or key in programs.failed for key in self._wishes)
        return not (programs.pending or is_timing) and (programs.is_exiting or all(settled))

    def require(self, keys: Sequence[Key]) -> list[Key]:
        """Starts on those that are missing, and returns those that have failed."""
        programs = self._programs
        missing = [key for key in keys if key not in programs.ready and key not in programs.failed]
        self._is_lacking = bool(missing)
        # One call's at a time, so that the first answer does not share its cores with the next.
        if missing and not any(key in programs.pending for key in self._urgent):
            self._urgent = missing
            for key in missing:
                programs.request(key, is_needed=True)
        return [] if missing else [key for key in keys if key in programs.failed]

    def expect(self, load: Load, limit: int, weights: Weights) -> None:
        """Takes note of a step's load, whose texts end by the length `limit`."""
        self._patience -= 1
        if self._patience >= 0:
            return
        if self._lacks_curve:
            self._lacks_curve, self._timing = False, self._find_curve(weights)
        if load.unread:
            self._prefill_wish = [self._budget.best_prefill(load)]
        (best, *others), later = self._budget.wishes(load, limit)
        timed = [TIMED_PASS] if self._timing else []
        self._wishes = [best, *timed, *others, *self._prefill_wish, *later]

    def note_activity(self, is_running: bool) -> None:
        stands_still = self._is_lacking and not is_running
        self._waited, self._waiting_since = self.clock, time.perf_counter() if stands_still else 0.0

    def work(self, finish_step: Callable[[], object], is_running: bool) -> bool:
        """Starts the next programs, or times one pass on an idle device and returns True."""
        programs = self._programs
        for key in self._wishes if is_running and programs.failed else ():
            # The engine can do without what the device refuses, but a broken drafter must show.
            if not isinstance(programs.failed.get(key), jax.errors.JaxRuntimeError | None):
                raise programs.failed.pop(key)
        if self._timing and TIMED_PASS in programs.ready and not programs.pending:
            finish_step()
            if next(self._timing, False) is False:
                self._timing = None
            return True
        if not any(key in programs.pending for key in self._urgent):
            for key in self._wishes:
                if len(programs.pending) < self._threads and key not in programs.failed:
                    programs.request(key, is_needed=is_running)
        return False

    def _find_curve(self, weights: Weights) -> Iterator[None] | None:
        """Takes the cost curve from disk. Returns the passes that time it anew, if that is due."""

        def measure() -> Iterator[None]:
            seconds = yield from CostCurve.measure(partial(self._runner.time_pass, weights))
            self._programs.stored("cost curve", (time.time(), seconds))
            self._budget.set_curve(CostCurve(seconds))

        measured_at, seconds = self._programs.stored("cost curve") or (0.0, None)
        if seconds:
            self._budget.set_curve(CostCurve(seconds))
        return measure() if time.time() > measured_at + _CURVE_SECONDS else None
