"""Programs that are built on other threads, for one thread that uses them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import jax


class CompileQueue(ABC):
    """A program is `pending` until it is collected, so that several hosts can agree on when."""

    def __init__(self) -> None:
        self.ready: dict[Hashable, jax.stages.Compiled] = {}
        self.pending: dict[Hashable, Future[jax.stages.Compiled]] = {}
        self.failed: dict[Hashable, BaseException] = {}
        self.on_done: Callable[[], None] = lambda: None
        self._threads = ThreadPoolExecutor(32, "specjax-compile")

    @abstractmethod
    def build(self, key: Any) -> jax.stages.Compiled: ...

    def request(self, key: Hashable) -> None:
        if key not in self.ready and key not in self.pending:
            self.pending[key] = submit_or_run(self._threads, self.build, key)
            self.pending[key].add_done_callback(lambda _: self.on_done())

    def collect(self, done: Sequence[Any]) -> None:
        """Takes over those pending programs that are `done`, on process 0 at least."""
        for key in [key for key, flag in zip(self.pending, done) if flag]:
            future = self.pending.pop(key)
            if error := future.exception():
                self.failed[key] = error
            else:
                self.ready[key] = future.result()


def submit_or_run(threads: Executor, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Executors refuse work once the main thread has ended, but other threads may still call."""
    try:
        return threads.submit(function, *arguments)
    except RuntimeError:
        future: Future[Any] = Future()
    try:
        future.set_result(function(*arguments))
    except Exception as error:
        future.set_exception(error)
    return future
