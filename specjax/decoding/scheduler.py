"""Continuous batching: one loop, on its own thread, that serves every call of an engine.

Each turn takes the callers' commands, seats waiting requests, launches a step, and only then reads
the step before it.
"""

import bisect
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, islice
from operator import attrgetter
from typing import Any, NamedTuple

from specjax.decoding.budget import Budget, Load
from specjax.decoding.calls import Call
from specjax.decoding.precompiler import Precompiler
from specjax.decoding.programs import ADMIT, START, Key
from specjax.decoding.replica import Launched, Replica
from specjax.decoding.request import Request
from specjax.decoding.runner import Arrival, Runner
from specjax.decoding.sizes import StepShape
from specjax.runtime.worker import Worker
from specjax.sampling import SamplingNeeds

_VERSION = attrgetter("version")


class _Flight(NamedTuple):
    """A step that has been launched and not yet read."""

    shape: StepShape
    rows: list[Launched]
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
        self._flight: _Flight | None = None
        self._last_shape: StepShape | None = None
        self._step_clock = self._mark = 0.0
        super().__init__(runner.programs, runner.programs.mesh)

    @property
    def running(self) -> list[Request]:
        return list(chain.from_iterable(replica.running for replica in self.replicas))

    @property
    def compiling(self) -> bool:
        return bool(self._programs.pending)

    def submit(self, call: Call) -> None:
        self.send(partial(self._enqueue, call))

    def cancel(self, call: Call) -> None:
        self.send(partial(self.drop, call))

    def drop(self, call: Call) -> None:
        """Ends what is left of a call. A step in flight may still compute its rows, in vain."""
        for request in [request for request in self.running if request in call.running]:
            self._unseat(request)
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
        self.replicas = [Replica(self._sizes) for _ in range(self._sizes.replicas)]

    def _enqueue(self, call: Call) -> None:
        for request in call.waiting:
            request.compile_seconds = -self._precompiler.clock
        if call.waiting:
            bisect.insort(self._queue, call, key=_VERSION)

    def _reserve_pages(self) -> None:
        for replica in self.replicas:
            while not replica.reserve():
                if not self._land():
                    self._preempt(lambda request, last=replica.running[-1]: request is last)

    def _preempt(self, chosen: Callable[..., bool]) -> None:
        """Sends requests back to the queue, from where they prefill again."""
        self._land()
        for request in reversed(list(filter(chosen, self.running))):
            self._unseat(request)
            request.compile_seconds -= self._precompiler.clock
            if not request.call.waiting:
                bisect.insort_left(self._queue, request.call, key=_VERSION)
            request.call.waiting.appendleft(request)

    def _seat_waiting(self) -> bool:
        """Returns whether to try again at once. A batch has one version of the weights."""
        calls = list(islice((call for call in self._queue if not call.paused), self._seats))
        calls = [call for call in calls if call.version == calls[0].version]
        failed = self._precompiler.require(self._programs_for(calls))
        if failed and (stuck := [call for call in calls if not self._room([call])]):
            self._fail_waiting(stuck, [self._programs.failed.pop(key) for key in failed][-1])
            return True
        if not calls:
            return False
        if calls[0].version != self._version and not self._calls:
            self._version = calls[0].version
            self._forget_prefixes()
        arrivals: list[list[Arrival]] = [[] for _ in self.replicas]
        # The calls with the fewest rows go first.
        calls.sort(key=lambda call: (len(call.running), len(call.waiting)))
        has_room = calls[0].version == self._version and all(self._seat(c, arrivals) for c in calls)
        if any(arrivals):
            self.runner.admit(self.running[0].call.weights, arrivals)
        elif not has_room and any(call.paused for call in self._calls):
            self._preempt(lambda request: request.call.paused)
            return True
        return False

    def _room(self, calls: list[Call]) -> int:
        """The most rows of these calls that ready programs can run to their ends."""
        if not all(key in self._programs.ready for key in self._side_programs(calls)):
            return 0
        return self.budget.room(self._programs.steps, _needs(calls))

    def _side_programs(self, calls: list[Call]) -> list[Key]:
        return [START, ADMIT, *(self.budget.propose_shape() for call in calls if call.proposes)]

    def _programs_for(self, calls: list[Call]) -> list[Key]:
        """What these calls need in order to join. The rows that run go on meanwhile."""
        if not calls:
            return []
        keys, needs = self._side_programs(calls), _needs([*calls, *self._calls])
        rows = self._sizes.row_bucket(self._demand())
        if self.budget.room(self._programs.steps, needs) < rows:
            unread = sum(len(r.tokens) for call in calls for r in islice(call.waiting, rows))
            keys.append(self.budget.first_shape(Load(rows, 0, unread, 0, needs)))
        return keys

    def _seat(self, call: Call, arrivals: list[list[Arrival]]) -> bool:
        """Seats what it can of a call. Returns False if there is no room for any other."""
        room = self._room([call, *self._calls])
        if room < max(len(replica.running) for replica in self.replicas):
            return True
        for request in list(islice(call.waiting, 4 * self._seats)):
            index, replica = min(enumerate(self.replicas), key=lambda pair: len(pair[1].running))
            # No more than the next step can read, so that later ones find their prefixes cached.
            if len(replica.running) == self._sizes.rows or replica.unread >= self.budget.chunk:
                return False
            if len(replica.running) >= room:
                break
            if any(request.prompt_key in other.new_prompts for other in self.replicas):
                continue
            if (arrival := replica.admit(request)) is None:
                return False
            arrivals[index].append(arrival)
            self.runner.set_settings(index, request.seat, request.sampling)
            request.compile_seconds += self._precompiler.clock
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
        load = Load(
            rows=max(len(replica.running) for replica in self.replicas),
            decoding=max(replica.decoding for replica in self.replicas),
            unread=max(replica.unread for replica in self.replicas),
            longest=max([len(request.tokens) for request in running]),
            needs=_needs(calls),
        )
        proposing = None
        if any(call.proposes for call in calls):
            proposing = next((r for r in running if r.call.proposes and not r.unread), None)
            if self._flight is not None:  # Or its drafts might be proposed twice.
                return None
        shape = budget.propose_shape() if proposing else budget.choose(self._programs.steps, load)
        inputs = [self._programs.blank_rows(shape) for _ in self.replicas]
        for rows in inputs:
            rows.prices[:] = budget.prices(shape, load)
        launched = [r.fill(rows, shape.reads, proposing) for r, rows in zip(self.replicas, inputs)]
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
            expected = load._replace(rows=self._demand()) if load.unread else load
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
        results = self.runner.fetch(outputs)
        now = time.perf_counter()
        seconds, self._mark = now - self._mark + flight.launch_seconds, now
        self._step_clock += seconds
        for replica, launched, result in zip(self.replicas, flight.rows, results):
            for request in replica.hand_out(launched, result):
                request.charge(self._step_clock)
                if request.finish_reason or request.error or request.proposals:
                    self._finish(request)
                else:
                    request.call.report(request)
        if flight.is_typical and not any(result.lags for result in results):
            counts = [verdict.counts[verdict.counts > 0] for verdict, *_ in results]
            if rows := max(map(len, counts)):
                tokens = float(sum(map(sum, counts)) / sum(map(len, counts)))
                self.once_agreed(partial(self.budget.record, flight.shape, rows, tokens), seconds)
        return True

    def _finish(self, request: Request) -> None:
        self._unseat(request)
        request.done = True
        request.call.report(request)

    def _unseat(self, request: Request) -> None:
        next(replica for replica in self.replicas if request in replica.running).unseat(request)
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

    def _demand(self) -> int:
        """The rows that the busiest replica would run if it had seats for all."""
        waiting = sum(len(call.waiting) for call in islice(self._queue, self._seats))
        rows = [len(replica.running) for replica in self.replicas]
        return max(-(-min(sum(rows) + waiting, self._seats) // len(rows)), *rows)


def _needs(calls: Iterable[Call]) -> SamplingNeeds:
    return reduce(SamplingNeeds.union, {call.needs for call in calls}, SamplingNeeds())
