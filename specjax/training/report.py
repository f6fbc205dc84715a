"""What a run shows on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from specjax.training.run_folder import is_leader

_SECONDS_BETWEEN_LINES = 30

Advance = Callable[..., None]
"""Takes how much is done and, optionally, a text to show beside the bar."""


def _console() -> Console:
    return Console(stderr=True, quiet=not is_leader(), markup=False, highlight=False, emoji=False)


def say(text: str) -> None:
    _console().print(text, soft_wrap=True)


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
    with progress.Progress(*columns, console=console, disable=not live) as bar:
        task = bar.add_task(label, total=total, completed=done, note="")

        def advance(done: int, note: str = "") -> None:
            nonlocal last_line
            bar.update(task, completed=done, note=note)
            if not live and (
                done == total or time.monotonic() > last_line + _SECONDS_BETWEEN_LINES
            ):
                last_line = time.monotonic()
                say(f"{label} {done}/{total or '?'}  {note}".rstrip())

        yield advance
