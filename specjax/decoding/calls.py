"""A caller's side of the scheduler: the requests that it adds, and the ways to read them.

Callers and the scheduler share only queues whose operations are atomic and hold no lock, so an
interrupt at any instant can end its own call and nothing else.
"""

from __future__ import annotations

import asyncio
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, partial, reduce
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Self

from specjax.decoding.completion import Completion
from specjax.decoding.request import Request
from specjax.decoding.runner import Weights
from specjax.report import StatusLine
from specjax.runtime.fork import refuse_forked_child
from specjax.sampling import SamplingNeeds

if TYPE_CHECKING:
    from specjax.decoding.scheduler import Scheduler

# A call whose reader leaves results unread for this long gives way to the others.
PAUSE_SECONDS = 0.2
# A future's callbacks are the user's code, and may wait for other futures. So each gets a thread.
_CALLBACKS = ThreadPoolExecutor(4096, "specjax-future")


class Call:
    """Its events are ended requests, pieces of a stream's text, and None once it is cancelled."""

    def __init__(self, scheduler: Scheduler, requests: Sequence[Request], weights: Weights) -> None:
        self.scheduler, self.size, self.version = scheduler, len(requests), weights.version
        self.weights: Any = weights  # Dropped at the end, so that old weights can be freed.
        needs = {request.needs for request in requests}
        self.needs = reduce(SamplingNeeds.union, needs, SamplingNeeds())
        self.limit = max((request.max_length for request in requests), default=0)
        self.waiting, self.running = deque(requests), set[Request]()
        self.streams = self.proposes = False
        self.streamed = self.ended = self.ended_tokens = 0
        self.events: SimpleQueue[Request | str | None] = SimpleQueue()
        self.on_event: Callable[[], Any] | None = None
        self.away_since: float | None = None
        for request in requests:
            request.call = self

    @property
    def paused(self) -> bool:
        since = None if self.scheduler.spans_hosts else self.away_since  # Their clocks differ.
        return bool(since and time.monotonic() > since + PAUSE_SECONDS and not self.events.empty())

    def report(self, request: Request) -> None:
        """For the scheduler: the request has more text, or is done."""
        if self.streams:
            text = request.text.text if request.finish_reason else request.text.settled()
            if piece := text[self.streamed :]:
                self.streamed = len(text)
                self.events.put(piece)
        if request.done:
            self.ended += 1
            self.ended_tokens += len(request.tokens) - len(request.prompt)
            self.weights = None if self.ended == self.size else self.weights
            self.events.put(request)
        self._notify()

    def close(self) -> None:
        """For the scheduler: nothing more will come."""
        self.waiting.clear()
        self.weights = None
        self.events.put(None)
        self._notify()

    def _notify(self) -> None:
        if on_event := self.on_event:
            with suppress(RuntimeError):  # The reader's event loop has closed.
                on_event()

    def read(self, *, uses_screen: bool = True) -> Generator[Request]:
        """Starts the call, and gives its requests as they end. Leaving early cancels the rest."""
        with self.cancelled_on_error(), StatusLine() as status:
            self.scheduler.submit(self)
            for _ in range(self.size):
                request = self.take(status)
                if uses_screen:
                    status.clear()
                assert isinstance(request, Request)
                yield request

    def take(self, status: StatusLine | None) -> Request | str | None:
        self.away_since = None
        if self.events.empty():
            self.scheduler.wake()
        while True:
            if status is not None:
                status.show(self._progress)
            with suppress(Empty):
                event = self.events.get(timeout=0.25)
                self.away_since = time.monotonic()
                return event
            self.scheduler.check_alive()

    @contextmanager
    def cancelled_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.scheduler.cancel(self)
            raise

    def _progress(self) -> str:
        running = list(self.running)
        if not running and not self.ended:
            return "Compiling" if self.scheduler.compiling else "Waiting for other calls"
        tokens = self.ended_tokens + sum(len(r.tokens) - len(r.prompt) for r in running)
        doing = "Generating" if tokens else "Reading the prompt"
        also = ", compiling" if self.scheduler.compiling else ""
        return f"{doing}{also}: {self.ended} of {self.size} answers, {tokens:,} tokens"


class Answers(Future[list[Completion]]):
    """Stays pending until it is done, since a running future cannot be cancelled."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call, self._requests = call, list(call.waiting)
        # Without this, `concurrent.futures.wait` would not see a cancellation.
        self.add_done_callback(lambda _: self.cancelled() and self.set_running_or_notify_cancel())
        call.on_event = self._on_event
        with call.cancelled_on_error():
            call.scheduler.submit(call)

    def result(self, timeout: float | None = None) -> list[Completion]:
        if not self.done():
            refuse_forked_child()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done():
            refuse_forked_child()
        return super().exception(timeout)

    def cancel(self) -> bool:
        cancelled = super().cancel()
        self._call.scheduler.cancel(self._call)
        return cancelled

    def _on_event(self) -> None:
        """Runs on the scheduler's thread."""
        call = self._call
        event = None if call.events.empty() else call.events.get()
        if isinstance(event, Request) and (event.error or call.ended == call.size):
            call.on_event = None
            if event.error:
                call.scheduler.cancel(call)
            resolve = partial(self._resolve, [event] if event.error else self._requests)
            try:
                _CALLBACKS.submit(resolve)
            except RuntimeError:  # The main thread has ended, but another may still wait.
                resolve()

    def _resolve(self, requests: list[Request]) -> None:
        with suppress(InvalidStateError):  # It was cancelled meanwhile.
            try:
                completions = [request.completion() for request in requests]
            except Exception as error:
                self.set_exception(error)
            else:
                self.set_result(completions)


class Stream(Iterator[str]):
    """Pieces of text that join to `completion.text`, for `for` or `async for`.

    No piece splits a character. The answer starts at once, and runs ahead of its reader.
    """

    def __init__(self, call: Call) -> None:
        self._call, [self._request] = call, call.waiting
        self._sent = 0
        call.streams = self._request.watched = True
        call.away_since = time.monotonic()
        self._cancel = weakref.finalize(self, call.scheduler.cancel, call)
        self._cancel.atexit = False
        call.scheduler.submit(call)

    @property
    def completion(self) -> Completion | None:
        """The whole answer with its statistics, once it has ended."""
        request = self._request
        return self._completion if request.done and request.finish_reason else None

    @property
    def from_draft(self) -> list[bool]:
        """For each character given out so far, whether its token was an accepted draft."""
        tokens = zip(self._request.text.pieces(), self._request.from_draft)
        return [flag for piece, flag in tokens for _ in piece][: self._sent]

    def __next__(self) -> str:
        with self._closed_on_error(), StatusLine() as status:
            # Once there is text on the screen, a status line would overwrite it.
            piece = self._piece(None if self._sent else status)
        if piece is None:
            raise StopIteration
        return piece

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        call, loop, arrived = self._call, asyncio.get_running_loop(), asyncio.Event()
        with self._closed_on_error():
            call.on_event, call.away_since = lambda: loop.call_soon_threadsafe(arrived.set), None
            while self._cancel.alive and call.events.empty():
                call.scheduler.wake()
                await arrived.wait()
                arrived.clear()
            call.on_event, piece = None, self._piece(None)
        if piece is None:
            raise StopAsyncIteration
        return piece

    def close(self) -> None:
        """Ends the answer early. Dropping the stream, or an interrupt while reading, does too."""
        self._cancel()

    async def aclose(self) -> None:
        self.close()

    @cached_property
    def _completion(self) -> Completion:
        return self._request.completion()

    def _piece(self, status: StatusLine | None) -> str | None:
        event = self._call.take(status) if self._cancel.alive else None
        if isinstance(event, str):
            self._sent += len(event)
            return event
        self._cancel.detach()
        if event is not None and event.error is not None:
            raise event.error
        return None

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise
