"""`metrics.jsonl`: one JSON object for each step and each evaluation."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from specjax.checkpoints.files import WEIGHTS
from specjax.journal import Journal, Record
from specjax.training.hosts import is_leader
from specjax.training.journals import read_journal, resume_journal
from specjax.training.run_folder import METRICS, RunFolder
from specjax.training.storage import output_path, reaching


class MetricsLog:
    """Only the leader's has a journal."""

    def __init__(self, journal: Journal | None) -> None:
        self._journal = journal

    def write(self, step: int, split: str, values: Mapping[str, float]) -> None:
        if self._journal:
            self._journal.append([{"step": step, "split": split, **values}])

    def sync(self) -> None:
        if self._journal:
            self._journal.sync()


def read_metrics(output: str | os.PathLike[str]) -> list[Record]:
    with reaching(folder := output_path(output)):
        records = read_journal(folder / METRICS)
    if not records:
        raise ValueError(f"{folder / METRICS} is missing or empty; pass a training run's `output`.")
    return records


@contextmanager
def open_metrics(folder: RunFolder, first_step: int) -> Iterator[MetricsLog]:
    """Drops the lines of steps that will be repeated, with a copy if a whole attempt is lost."""
    if not is_leader():
        yield MetricsLog(None)
        return

    def is_past(record: Record) -> bool:
        return isinstance(step := record.get("step"), int) and step <= first_step

    path = folder.path / METRICS
    if not first_step or (folder.path / WEIGHTS).exists():
        with resume_journal(path, lambda _: True, folder.check_held) as journal:
            loses_lines = not all(is_past(entry.record or {}) for entry in journal.entries())
        if loses_lines:
            folder.set_aside(METRICS)
    with resume_journal(path, is_past, folder.check_held) as journal:
        yield MetricsLog(journal)
