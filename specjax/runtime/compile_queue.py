"""Programs that are built on other threads, for one thread that uses them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from specjax.report import LOG


class CompileQueue(ABC):
    """A program is `pending` until it is collected, so that several hosts can agree on when."""

    def __init__(self) -> None:
        self.ready: dict[Hashable, jax.stages.Compiled] = {}
        self.pending: dict[Hashable, Future[jax.stages.Compiled]] = {}
        self.failed: dict[Hashable, BaseException] = {}
        self.is_exiting = False
        self.on_done: Callable[[], None] = lambda: None
        self._threads = ThreadPoolExecutor(32, "specjax-compile")

    @abstractmethod
    def build(self, key: Any) -> jax.stages.Compiled: ...

    def request(self, key: Hashable, *, is_needed: bool) -> None:
        """While Python exits, only what `is_needed` is built, and on this thread."""
        if key in self.ready or key in self.pending:
            return
        try:
            future = self._threads.submit(self.build, key)
        except RuntimeError:
            self.is_exiting = True
            if not is_needed:
                return
            future = Future()
            try:
                future.set_result(self.build(key))
            except Exception as error:
                future.set_exception(error)
        self.pending[key] = future
        future.add_done_callback(lambda _: self.on_done())

    def collect(self, done: Sequence[Any]) -> None:
        """Takes over those pending programs that are `done`, on process 0 at least."""
        for key in [key for key, flag in zip(self.pending, done) if flag]:
            future = self.pending.pop(key)
            if error := future.exception():
                self.failed[key] = error
                if isinstance(error, jax.errors.JaxRuntimeError):
                    LOG.warning("Cannot compile %s: %s", key, error)
            else:
                self.ready[key] = future.result()
