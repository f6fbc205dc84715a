"""Continuous batching: one loop, on its own thread, that serves every call of an engine.

Each turn takes the callers' commands, seats waiting requests, launches a step, and only then reads
the step before it.
"""

import bisect
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, islice
from operator import attrgetter, is_
from typing import Any, NamedTuple

from specjax.decoding.budget import Budget, Extent, Load
from specjax.decoding.calls import Call
from specjax.decoding.precompiler import Precompiler
from specjax.decoding.programs import ADMIT, START, Key
from specjax.decoding.request import Request
from specjax.decoding.runner import Arrival, Runner
from specjax.decoding.seating import Launched, Seating
from specjax.decoding.sizes import StepShape
from specjax.report import LOG
from specjax.runtime.fork import is_forked_child
from specjax.runtime.worker import Worker
from specjax.sampling import SamplingNeeds

_VERSION = attrgetter("version")
_GROWTH = 1.3  # A larger program is asked for once the rows are this close to outgrowing theirs.
_DROPPED = (
    "The drafter proposed malformed drafts, which were dropped; the output is unaffected. Ids must"
    " be in the vocabulary, with -1 only after a row's last draft. In `parents`, 0 is the root and"
    " i + 1 is draft i, which must come before its children. This is reported once."
)


class _Flight(NamedTuple):
    """A step that has been launched and not yet read."""

    shape: StepShape
    launched: Launched
    outputs: Any
    launch_seconds: float
    has_logprobs: bool
    is_typical: bool
    """Its time says something about its program's speed."""


class Scheduler(Worker):
    """Other threads use only `submit`, `cancel`, `compiling` and the methods of `Worker`."""

    def __init__(self, runner: Runner, budget: Budget, precompiler: Precompiler) -> None:
        self.runner, self.budget, self._precompiler = runner, budget, precompiler
        self._programs, self._sizes = runner.programs, runner.programs.sizes
        self._seats = self._sizes.rows * self._sizes.replicas
        self._forget_prefixes()
        self._queue: list[Call] = []  # Those with waiting requests, the oldest weights first.
        self._calls: set[Call] = set()  # Those with running requests.
        self._version = 0
        self._reported_drops = False
        self._flight: _Flight | None = None
        self._last_shape: StepShape | None = None
        self._step_clock = self._mark = 0.0
        super().__init__(runner.programs, runner.programs.mesh)

    @property
    def running(self) -> list[Request]:
        return list(self.seating.running)

    @property
    def compiling(self) -> bool:
        return bool(self._programs.pending)

    def submit(self, call: Call) -> None:
        self.send(partial(self._enqueue, call))

    def cancel(self, call: Call) -> None:
        if not is_forked_child():  # There a stream that is dropped has nothing to cancel.
            self.send(partial(self.drop, call))

    def drop(self, call: Call) -> None:
        """Ends what is left of a call. A step in flight may still compute its rows, in vain."""
        for request in [request for request in self.running if request in call.running]:
            self._unseat(request, is_exact=False)
            request.done = True
        if call in self._queue:
            self._queue.remove(call)
        call.close()

    def release(self, *, keep_learned: bool) -> None:
        """Frees the caches. Requests that were running read their text again and go on."""
        self._preempt(lambda request: True)
        self._forget_prefixes()
        self.runner.release(keep_learned=keep_learned)
        if not keep_learned:
            self.budget.reset()

    def has_work(self) -> bool:
        return bool(self._queue or self._calls)

    def is_settled(self) -> bool:
        return self._precompiler.is_done

    def turn(self) -> bool:
        self._reserve_pages()
        retries = self._seat_waiting()
        self._precompiler.note_activity(bool(self._calls))
        flight = self._launch()
        landed = self._land()
        self._flight = flight
        running = self.running
        # Until there is a first token, nothing else competes for the cores.
        is_starting = running and not any(request.step_lengths for request in running)
        timed = not is_starting and self._precompiler.work(self._land, bool(running))
        return retries or timed or landed or flight is not None

    def fail(self, error: BaseException) -> None:
        """A step took the state with it. Waiting requests are spared, unless they are the cause."""
        self._flight, running = None, self.running
        for request in running:
            request.error = error
            self._finish(request)
        self._fail_waiting([] if running else list(self._queue), error)
        self.release(keep_learned=False)

    def _forget_prefixes(self) -> None:
        self.seating = Seating(self._sizes)

    def _enqueue(self, call: Call) -> None:
        for request in call.waiting:
            request.compile_seconds = -self._precompiler.clock
        if call.waiting:
            bisect.insort(self._queue, call, key=_VERSION)

    def _reserve_pages(self) -> None:
        while newest := self.seating.reserve():
            if not self._land():
                self._preempt(partial(is_, newest))

    def _preempt(self, chosen: Callable[..., bool]) -> None:
        """Sends requests back to the queue, from where they prefill again."""
        self._land()
        for request in reversed(list(filter(chosen, self.running))):
            self._unseat(request, is_exact=True)
            if not request.call.waiting:
                bisect.insort_left(self._queue, request.call, key=_VERSION)
            request.call.waiting.appendleft(request)

    def _seat_waiting(self) -> bool:
        """Returns whether to try again at once. A batch has one version of the weights."""
        calls = self._next_calls()
        calls = [call for call in calls if call.version == calls[0].version]
        failed = self._precompiler.require(self._programs_for(calls))
        if failed and (stuck := [call for call in calls if not self._can_start(call)]):
            self._fail_waiting(stuck, [self._programs.failed.pop(key) for key in failed][-1])
            return True
        if failed and self._calls and not self.seating.extent().fits(self._stand_ins(self._calls)):
            raise [self._programs.failed.pop(key) for key in failed][-1]
        if not calls:
            return False
        if calls[0].version != self._version and not self._calls:
            self._version = calls[0].version
            self._forget_prefixes()
        arrivals: list[Arrival] = []
        # The calls with the fewest rows go first.
        calls.sort(key=lambda call: (len(call.running), len(call.waiting)))
        has_room = calls[0].version == self._version and all(self._seat(c, arrivals) for c in calls)
        if arrivals:
            self.runner.admit(self.running[0].call.weights, arrivals)
        elif not has_room and any(call.paused for call in self._calls):
            self._preempt(lambda request: request.call.paused)
            return True
        return False

    def _next_calls(self) -> list[Call]:
        return list(islice((call for call in self._queue if not call.paused), self._seats))

    def _stand_ins(self, calls: Collection[Call]) -> list[StepShape]:
        if not all(key in self._programs.ready for key in self._side_programs(calls)):
            return []
        return self.budget.stand_ins(self._programs.steps, _needs(calls))

    def _can_start(self, call: Call) -> bool:
        return self.seating.extent_with(call.waiting[0], None).fits(self._stand_ins([call]))

    def _side_programs(self, calls: Iterable[Call]) -> list[Key]:
        return [START, ADMIT, *(self.budget.propose_shape() for call in calls if call.proposes)]

    def _programs_for(self, calls: list[Call]) -> list[Key]:
        """What these calls need in order to join, and the running rows in order to grow."""
        if not calls and not (self._calls and self._sizes.counts_blocks):
            return []
        keys, needs = self._side_programs(calls), _needs([*calls, *self._calls])
        rows, blocks, longest = self._demand(_GROWTH)
        extent = Extent(self._sizes.row_bucket(rows), blocks, self._sizes.lasting_width(longest))
        if not extent.fits(self.budget.stand_ins(self._programs.steps, needs)):
            unread = sum(len(r.tokens) for call in calls for r in islice(call.waiting, extent.rows))
            keys.append(self.budget.first_shape(Load(rows, 0, unread, longest, needs, blocks)))
        return keys

    def _seat(self, call: Call, arrivals: list[Arrival]) -> bool:
        """Seats what it can of a call. Returns False if there is no room for any other."""
        stand_ins, seating = self._stand_ins([call, *self._calls]), self.seating
        if not (extent := seating.extent()).fits(stand_ins):
            return True
        for request in list(islice(call.waiting, 4 * self._seats)):
            replica = int(seating.rows.argmin())
            is_full = seating.rows[replica] == self._sizes.rows
            # No more than the next step can read, so that later ones find their prefixes cached.
            if is_full or seating.unread[replica] >= self.budget.chunk:
                return False
            larger = Extent(*map(max, extent, seating.extent_with(request, replica)))
            if not larger.fits(stand_ins):
                break
            if request.prompt_key in seating.new_prompts:
                continue
            if (arrival := seating.admit(request, replica)) is None:
                return False
            extent = larger
            arrivals.append(arrival)
            self.runner.set_settings(replica, request.seat, request.sampling)
            request.charged_until = self._step_clock
            call.running.add(request)
            self._calls.add(call)
            call.waiting.remove(request)
        if not call.waiting:
            self._queue.remove(call)
        return True

    def _launch(self) -> _Flight | None:
        if not (running := self.running):
            return None
        calls, weights, budget = self._calls, running[0].call.weights, self.budget
        seating = self.seating
        rows, blocks = int(seating.rows.max()), int(seating.blocks.max())
        load = Load(
            rows=rows,
            decoding=int((seating.rows - seating.reading).max()),
            unread=int(seating.unread.max()),
            longest=seating.longest,
            needs=_needs(calls),
            blocks=blocks,
        )
        proposing = None
        if any(call.proposes for call in calls):
            proposing = next((r for r in running if r.call.proposes and not r.unread), None)
            if self._flight is not None:  # Or its drafts might be proposed twice.
                return None
        shape = budget.propose_shape() if proposing else budget.choose(self._programs.steps, load)
        if shape is None:
            self._precompiler.note_activity(False)
            return None
        inputs = self._programs.blank_rows(shape)
        inputs.prices[:] = budget.prices(shape, load)
        launched = seating.fill(inputs, shape.reads, proposing)
        started = time.perf_counter()
        outputs = self.runner.launch(shape, weights, inputs)
        now = time.perf_counter()
        # Where a launch blocks, its time belongs to its own step and not to the one in flight.
        self._mark = self._mark + (now - started) if self._flight else now
        # A program's first step in a row may catch a drafter up, and compiling takes a CPU's cores.
        is_typical = shape == self._last_shape and not (self._sizes.on_cpu and self.compiling)
        is_typical &= budget.adapts and shape.kind == "decode"
        self._last_shape = shape
        if not proposing:
            rows, blocks, _ = self._demand(1) if load.unread else (rows, blocks, 0)
            expected = load._replace(rows=rows, blocks=blocks)
            self._precompiler.expect(expected, max(call.limit for call in calls), weights)
        has_logprobs = "logprobs" in load.needs.stages
        return _Flight(shape, launched, outputs, now - started, has_logprobs, is_typical)

    def _land(self) -> bool:
        """Reads the step in flight, if there is one."""
        if (flight := self._flight) is None:
            return False
        self._flight, outputs = None, flight.outputs
        if flight.shape.kind != "propose" and not flight.has_logprobs:
            verdict = replace(outputs.verdict, logprobs=(), top_ids=(), top_logprobs=())
            outputs = outputs._replace(verdict=verdict)
        result = self.runner.fetch(outputs)
        now = time.perf_counter()
        seconds, self._mark = now - self._mark + flight.launch_seconds, now
        self._step_clock += seconds
        self._report_drops(result.notes if flight.shape.kind == "propose" else result.dropped)
        for request in self.seating.hand_out(flight.launched, result):
            request.charge(self._step_clock)
            if request.finish_reason or request.error or request.proposals:
                self._finish(request)
            else:
                request.call.report(request)
        if flight.is_typical and not result.lags.any() and (counts := result.verdict.counts).any():
            rows = (counts > 0).sum(axis=1)
            record = partial(self.budget.record, flight.shape, int(rows.max()))
            self.once_agreed(partial(record, float(counts.sum() / rows.sum())), seconds)
        return True

    def _report_drops(self, dropped: Any) -> None:
        if not self._reported_drops and dropped is not None and dropped.any():
            self._reported_drops = True
            LOG.warning(_DROPPED)

    def _finish(self, request: Request) -> None:
        self._unseat(request, request.ended_on_device)
        request.compile_seconds += self._precompiler.clock
        request.done = True
        request.call.report(request)

    def _unseat(self, request: Request, is_exact: bool) -> None:
        self.seating.unseat(request, is_exact)
        request.charge(self._step_clock)
        request.call.running.remove(request)
        if not request.call.running:
            self._calls.remove(request.call)

    def _fail_waiting(self, calls: list[Call], error: BaseException) -> None:
        for call in calls:
            self._queue.remove(call)
            while call.waiting:
                request = call.waiting.popleft()
                request.error, request.done = error, True
                call.report(request)

    def _demand(self, growth: float) -> tuple[int, int, int]:
        """The busiest replica's rows, blocks and longest text, with seats for all, after growth."""
        sizes, seating, calls = self._sizes, self.seating, self._next_calls()
        running = len(seating.running)
        total = min(running + sum(len(call.waiting) for call in calls), self._seats)
        rows = max(-(-total // sizes.replicas), int(seating.rows.max()))
        if not sizes.counts_blocks:
            return rows, 0, 0
        queued = chain.from_iterable(call.waiting for call in calls)
        waiting, blocks = list(islice(queued, total - running)), int(seating.blocks.max())
        each = list(map(seating.blocks_needed, waiting))
        more = max([sum(each) // sizes.replicas, *each])
        whole_pool = sizes.blocks_for(sizes.num_pages) + sizes.rows
        blocks = max(int(growth * blocks), min(blocks + more, whole_pool))
        longest = max([int(growth * seating.longest), *(len(r.tokens) for r in waiting)])
        return rows, min(blocks, sizes.block_bucket(sizes.row_bucket(rows), blocks)), longest


def _needs(calls: Iterable[Call]) -> SamplingNeeds:
    return reduce(SamplingNeeds.union, {call.needs for call in calls}, SamplingNeeds())
