"""Continuous batching: which requests each call of the step serves, and with what size."""

from collections import deque
from collections.abc import Sequence
from itertools import count, islice
from operator import itemgetter

import jax
import numpy as np

from specjax.decoding.budget import Plan, free_prices
from specjax.decoding.planner import Planner
from specjax.decoding.replica import Limits, Replica
from specjax.decoding.request import Request
from specjax.decoding.runner import Runner
from specjax.decoding.shapes import fixed_shape, history_bucket, prefill_shape, row_bucket
from specjax.decoding.step import Controls, Outcome, Rows
from specjax.sampling import SamplingBatch
from specjax.structures import SpeculativeProposals

# How long the device may run before the host looks: for text that someone waits on, and otherwise.
_WATCHED_SECONDS, _UNWATCHED_SECONDS = 0.04, 0.5


class Scheduler:
    """Serves one call's requests. It may be suspended between any two calls of `advance`."""

    def __init__(
        self,
        runner: Runner,
        planner: Planner,
        limits: Limits,
        requests: Sequence[Request],
        *,
        streaming: bool = False,
    ) -> None:
        self._runner, self._planner, self._limits = runner, planner, limits
        self._waiting = deque(requests)
        self._replicas: list[Replica] = []
        self._size = row_bucket(-(-len(requests) // runner.replicas), runner.sizes.rows)
        watched = streaming or any(request.params.stop for request in requests)
        self._patience = _WATCHED_SECONDS if watched else _UNWATCHED_SECONDS
        self._step_seconds = self._patience

    @property
    def running(self) -> list[Request]:
        return [request for replica in self._replicas for request in replica.running]

    @property
    def done(self) -> bool:
        return not self._waiting and not self.running

    def suspend(self) -> None:
        """Gives back every seat and page. The requests go on from their cached prefixes."""
        for replica in self._replicas:
            for request in reversed(list(replica.running)):
                replica.unseat(request)
                self._waiting.appendleft(request)
        self._replicas = []

    def advance(self) -> list[Request]:
        """Calls the device once, and returns the requests that ended."""
        runner = self._runner
        started, compiled = runner.clock(), runner.compile_seconds
        first = self._waiting[0] if self._waiting else self.running[0]
        self._planner.prepare(self._size, first.sampling, len(first.tokens))
        self._fill_seats()
        served = [(request, bool(request.step_lengths)) for request in self.running]
        if any(request.unread for request in self.running):
            expected = min(self._live() + len(self._waiting), self._size)
            self._prefill(self._planner.budget(self._size).plan(expected).drafts_cheaply)
        else:
            self._decode()
        for replica in self._replicas:
            for request in [request for request in replica.running if request.finish_reason]:
                replica.unseat(request)
        seconds, compiled = runner.clock() - started, runner.compile_seconds - compiled
        for request, decoding in served:
            request.charge(seconds, compiled, decoding=decoding)
        return [request for request, _ in served if request.finish_reason]

    def propose(self, drafts: int) -> SpeculativeProposals:
        """Reads the one request, which `only_proposes`, and returns the drafts after it."""
        self._fill_seats()
        while self.running[0].unread:
            self._prefill(drafting=True)
        shape = fixed_shape(1, drafts)
        inputs = self._inputs(Plan(shape, free_prices(shape), 1), drafting=True)
        return self._runner.propose(shape, inputs)[0]

    def _fill_seats(self) -> None:
        if not self._replicas:
            self._replicas = [Replica(pool, self._limits) for pool in self._runner.pools]
        for replica in self._replicas:
            self._waiting.extendleft(replica.reserve())
        # Only as many as the next step can read, so that later ones find their prefixes cached.
        chunk = prefill_shape(self._size, self._limits.max_length, 0).tokens
        for request in list(islice(self._waiting, 4 * self._size * len(self._replicas))):
            if any(replica.is_prefilling(request.prompt) for replica in self._replicas):
                continue
            index, replica = min(enumerate(self._replicas), key=lambda x: len(x[1].running))
            busy = sum(other.unread or 1 for other in replica.running) >= chunk
            if busy or len(replica.running) == self._size:
                break
            if (page_copy := replica.admit(request)) is None:
                break
            self._waiting.remove(request)
            self._runner.seat(index, request.seat, page_copy)

    def _prefill(self, drafting: bool) -> None:
        unread = max(sum(r.unread for r in replica.running) for replica in self._replicas)
        # Prompt chunks leave no arithmetic to spare, so only a fixed budget drafts beside them.
        drafts = (self._planner.fixed_drafts or 0) if self._size > 1 else 0
        shape = prefill_shape(self._size, unread, drafts)
        self._run(Plan(shape, free_prices(shape), 1), drafting)

    def _decode(self) -> None:
        live = self._live()
        size = self._size if self._waiting else min(self._planner.smallest_ready(live), self._size)
        budget = self._planner.budget(size)
        plan = budget.plan(live)
        outcomes, seconds = self._run(plan, drafting=plan.shape.drafts > 0)
        steps = int(outcomes[0].steps)
        tokens = sum(int(outcome.verdicts.counts.sum()) for outcome in outcomes)
        budget.record(plan, live, steps, tokens / len(self.running), seconds)
        self._step_seconds = seconds / steps

    def _run(self, plan: Plan, drafting: bool) -> tuple[list[Outcome], float]:
        inputs = self._inputs(plan, drafting)
        outcomes, seconds = self._runner.run(plan.shape, inputs)
        for replica, (rows, _), outcome in zip(self._replicas, inputs, outcomes):
            replica.hand_out(rows, outcome)
        return outcomes, seconds

    def _live(self) -> int:
        return max(len(replica.running) for replica in self._replicas)

    def _inputs(self, plan: Plan, drafting: bool) -> list[tuple[Rows, Controls]]:
        shape, size = plan.shape, plan.shape.rows
        steps = max(min(plan.max_steps, int(self._patience / self._step_seconds)), 1)
        controls = Controls(plan.prices, np.int32(steps), np.bool_(drafting))
        longest = max(replica.longest() for replica in self._replicas)
        width = history_bucket(longest, self._limits.max_length)
        # Stacked together, so that every replica gets the same shapes.
        sampling = SamplingBatch.stack(
            [
                replica.running[row].sampling if row < len(replica.running) else None
                for replica in self._replicas
                for row in range(size)
            ]
        )
        inputs = []
        for start, replica in zip(count(step=size), self._replicas):
            own = jax.tree.map(itemgetter(slice(start, start + size)), sampling)
            reads = replica.reads(shape.tokens - shape.total_drafts)
            inputs.append((replica.rows(reads, own, width), controls))
        return inputs
