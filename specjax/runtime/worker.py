"""An engine's thread, and how other threads and hosts reach it.

On several hosts, every process makes the same calls and takes the same turns. Process 0 decides
how many commands and programs have arrived by then, and how long the steps took.
"""

import atexit
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from jax.sharding import Mesh

from specjax.models.replicas import agree, spans_hosts
from specjax.runtime.compile_queue import CompileQueue
from specjax.runtime.fork import refuse_forked_child

_TURNS_PER_AGREEMENT = 16
_AGREEMENT_SIZE = 128


class Worker(ABC):
    """Takes turns while there is work, and runs other threads' commands in between."""

    def __init__(self, programs: CompileQueue, mesh: Mesh | None) -> None:
        refuse_forked_child()
        self._compile_queue, self._mesh, self.spans_hosts = programs, mesh, spans_hosts(mesh)
        self._commands: deque[Callable[[], Any]] = deque()
        self._own_commands: list[Callable[[], Any]] = []
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._when_settled: list[Callable[[], Any]] = []
        self._to_agree: list[tuple[Callable[[float], Any], float]] = []
        self._closed = self._aborted = False
        programs.on_done = partial(self._wake.put, None)
        self._thread = threading.Thread(target=self._loop, name="specjax-engine", daemon=True)
        atexit.register(self._abort)
        self._thread.start()

    @abstractmethod
    def turn(self) -> bool:
        """Does some work, and returns whether there is more to do without any news."""

    @abstractmethod
    def has_work(self) -> bool: ...

    @abstractmethod
    def is_settled(self) -> bool: ...

    @abstractmethod
    def fail(self, error: BaseException) -> None: ...

    def wake(self) -> None:
        refuse_forked_child()
        self._wake.put(None)

    def send(self, command: Callable[[], Any]) -> None:
        """Has the thread run `command` between two turns."""
        if threading.current_thread() is self._thread:
            # Every host sends these in the same turn, but not in the same order with its caller's.
            self._own_commands.append(command)
        elif self.spans_hosts:  # The caller's next collective must not race with the agreement.
            self.run(command)
        else:
            self._commands.append(command)
        self.wake()

    def run(self, function: Callable[[], Any], *, settled: bool = False) -> Any:
        """Sends `function` and waits for it. If `settled`, it runs once nothing is compiling."""
        reply: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

        def command() -> None:
            try:
                reply.put((function(), None))
            except BaseException as error:
                reply.put((None, error))

        self._commands.append(partial(self._when_settled.append, command) if settled else command)
        self.wake()
        while True:
            with suppress(Empty):
                result, error = reply.get(timeout=1)
                break
            self.check_alive()
        if error is not None:
            raise error
        return result

    def check_alive(self) -> None:
        refuse_forked_child()
        if not self._thread.is_alive():
            raise RuntimeError("The engine's thread has ended, as it does when Python exits.")

    def close(self) -> None:
        """Ends the thread once its work is done."""
        self._closed = True
        self._wake.put(None)

    def once_agreed(self, function: Callable[[float], Any], seconds: float) -> None:
        """Calls `function` with process 0's `seconds`."""
        self._to_agree.append((function, seconds))

    def _abort(self) -> None:
        """At Python's exit, a thread that is still inside XLA would crash the process."""
        self._aborted = True
        self._wake.put(None)
        self._thread.join(60 if self.spans_hosts else None)  # Another host may be gone.

    def _loop(self) -> None:
        busy_turns = 0
        while not self._aborted and (not self._closed or self._commands or self.has_work()):
            try:
                if busy_turns:
                    # Callers that have all their answers may be in collectives of their own.
                    is_due = busy_turns % _TURNS_PER_AGREEMENT == 0 and self.has_work()
                    if is_due or not self.spans_hosts:
                        self._take_news()
                elif self._sleep():
                    self._take_news()
                else:
                    continue
                is_busy = self.turn()
                while self._when_settled and self.is_settled():
                    self._own_commands.append(self._when_settled.pop(0))
                while self._own_commands:
                    self._own_commands.pop(0)()
                    is_busy = True
                busy_turns = busy_turns + 1 if is_busy else 0
            except BaseException as error:
                self.fail(error)
                busy_turns = 1
        atexit.unregister(self._abort)

    def _sleep(self) -> bool:
        """Until there is news. Hosts take a turn only for news that all of them will get."""

        def has_news() -> bool:
            done = (future.done() for future in self._compile_queue.pending.values())
            return bool(self._commands or ((self.has_work() or self._when_settled) and any(done)))

        if not has_news():
            self._wake.get()
        return not self._aborted and (has_news() or not self.spans_hosts)

    def _take_news(self) -> None:
        while not self._wake.empty():
            self._wake.get()
        done = [future.done() for future in self._compile_queue.pending.values()]
        functions, seconds = zip(*self._to_agree) if self._to_agree else ((), ())
        news, self._to_agree = [len(self._commands), *done, *seconds], []
        if self.spans_hosts:
            news = agree(self._mesh, news + [0.0] * (_AGREEMENT_SIZE - len(news)))
        self._compile_queue.collect(news[1 : 1 + len(done)])
        for function, agreed in zip(functions, news[1 + len(done) :]):
            function(agreed)
        for _ in range(int(news[0])):
            while not self._commands:  # This host's caller is behind process 0's.
                self._wake.get()
            self._commands.popleft()()
