"""What a long call shows on standard error. Of several hosts, only the first speaks."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import jax
from rich import progress
from rich.console import Console

from specjax.display import printable

LOG = logging.getLogger("specjax")

_SECONDS_BETWEEN_LINES = 30
_QUIET_SECONDS, _SECONDS_BETWEEN_DRAWINGS = 1.5, 0.2
_OWNER: dict[str, object] = {}  # Of the screen's last line, claimed atomically by `setdefault`.

Advance = Callable[..., None]
"""Takes how much is done and, optionally, a text to show beside the bar."""


def _console() -> Console:
    quiet = jax.process_index() > 0
    return Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False)


def say(text: str) -> None:
    _console().print(printable(text), soft_wrap=True)


class StatusLine:
    """One line that a long wait keeps rewriting, in a terminal or a notebook, and then erases."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._due, self._width = self._started + _QUIET_SECONDS, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def show(self, text: Callable[[], str]) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due, console = now + _SECONDS_BETWEEN_DRAWINGS, _console()
        is_watched = (console.is_terminal or console.is_jupyter) and not console.quiet
        if is_watched and _OWNER.setdefault("line", self) is self:
            line = f"{text()} ({now - self._started:.0f} s)"[: console.width - 1]
            self._width = max(self._width, len(line))
            print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if _OWNER.get("line") is self:
            del _OWNER["line"]
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)


@contextmanager
def progress_bar(label: str, total: int | None, done: int = 0) -> Iterator[Advance]:
    """A bar in a terminal or a notebook, and a line now and then in a log file."""
    console = _console()
    live = console.is_terminal or console.is_jupyter
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=16),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
    )
    last_line = time.monotonic()
    bar = progress.Progress(*columns, console=console, disable=not live, redirect_stdout=False)
    with bar, _owning_the_line(bar):
        task = bar.add_task(printable(label), total=total, completed=done, note="")

        def advance(done: int, note: str = "") -> None:
            nonlocal last_line
            bar.update(task, completed=done, note=note)
            is_due = done == total or time.monotonic() > last_line + _SECONDS_BETWEEN_LINES
            if is_due and not live:
                last_line = time.monotonic()
                say(f"{label} {done}/{total or '?'}  {note}".rstrip())

        yield advance


@contextmanager
def _owning_the_line(owner: object) -> Iterator[None]:
    try:
        _OWNER.setdefault("line", owner)
        yield
    finally:
        if _OWNER.get("line") is owner:
            del _OWNER["line"]
