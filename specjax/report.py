"""What a long call shows on standard error. Of several hosts, only the first speaks."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
from rich import progress
from rich.console import Console

from specjax.display import printable

_SECONDS_BETWEEN_LINES = 30

Advance = Callable[..., None]
"""Takes how much is done and, optionally, a text to show beside the bar."""


def _console() -> Console:
    quiet = jax.process_index() > 0
    return Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False)


def say(text: str) -> None:
    _console().print(printable(text), soft_wrap=True)


def spinner(label: str) -> AbstractContextManager[Any]:
    """Shows in a terminal that something of unknown length is going on."""
    console = _console()
    return console.status(label) if console.is_terminal else nullcontext()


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
    with bar:
        task = bar.add_task(printable(label), total=total, completed=done, note="")

        def advance(done: int, note: str = "") -> None:
            nonlocal last_line
            bar.update(task, completed=done, note=note)
            is_due = done == total or time.monotonic() > last_line + _SECONDS_BETWEEN_LINES
            if is_due and not live:
                last_line = time.monotonic()
                say(f"{label} {done}/{total or '?'}  {note}".rstrip())

        yield advance
