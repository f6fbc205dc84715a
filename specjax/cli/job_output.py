"""A job's answers on disk: the output in the input's order, and beside it those that must wait.

Each line opens with its row's id, place and fingerprint, so a later run can tell which rows are
done, and whether the file is this job's at all.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import jax

from specjax.cli.job_rows import JobRows
from specjax.cli.output import ANSWER_FIELDS, write
from specjax.cli.released_jobs import is_released_fingerprint, refuse_lone_seed
from specjax.journal import Entry, Journal, Record, json_line, open_journal
from specjax.report import say

_OWN_FIELDS = {"id", "index", "sample", "fingerprint", "error", "max_length", *ANSWER_FIELDS}


class JobOutput:
    """Without journals, the answers go to standard output."""

    def __init__(self, rows: JobRows, output: Journal | None, pending: Journal | None) -> None:
        self._rows, self._output, self._pending = rows, output, pending
        self._written, self._waiting = 0, dict[int, Sequence[Record]]()
        self._longest, self._is_released = 0, False
        self.errors: dict[int, int] = {}
        """The rows that an earlier run gave an error record, and where each one's line starts."""
        self.max_length = 0
        """The engine's limit, if it cut an earlier answer. The others must then have the same."""

    @property
    def is_complete(self) -> bool:
        return self._written == len(self._rows)

    def has(self, index: int) -> bool:
        return index < self._written or index in self._waiting

    def add(self, index: int, answers: Sequence[Record]) -> None:
        """Saves a finished row at once, whatever rows before it are still running."""
        if jax.process_index() > 0:
            return
        others = dict(self._rows.other_fields(index))
        for name in _OWN_FIELDS.intersection(others):
            new = f"input_{name}"
            while new in others:
                new = f"input_{new}"
            others[new] = others.pop(name)
        fingerprint = {"fingerprint": self._rows.fingerprint(index)}
        self._waiting[index] = records = [
            {**self._place(index, sample), **fingerprint, **answer, **others}
            for sample, answer in enumerate(answers)
        ]
        if index > self._written and self._pending and "error" not in answers[0]:
            self._pending.append(records)
        self._write_ready_rows()

    def drop_errors(self) -> None:
        """Makes room for those rows' answers. The rows after the first wait in the other file."""
        if not (self._output and self._pending and self.errors):
            return
        first, later = min(self.errors), defaultdict[int, list[Record]](list)
        for _, start, _, record in self._output.entries():
            if start > self.errors[first] and record and "error" not in record:
                later[record["index"]].append(record)
        self._pending.append(chain.from_iterable(later.values()))
        self._pending.sync()
        self._output.cut(self.errors[first])
        self._written, self._waiting, self.errors = first, self._waiting | later, {}

    def resume(self, name: Path, pending_name: Path) -> None:
        """Reads both files, and only then cuts off what a kill left unfinished."""
        assert self._output and self._pending
        ends = (
            self._read_output(self._output, name),
            self._read_pending(self._pending, pending_name),
        )
        asked = self._rows.session.loading.max_length
        if asked and (asked != self.max_length if self.max_length else asked < self._longest):
            needed = self.max_length or f"{self._longest} or more"
            raise ValueError(f"{name} has answers that need --max-length {needed}, not {asked}.")
        if self._is_released and not self.is_complete:
            refuse_lone_seed(self._rows, name)
            say(f"Release 0.1.0 began {name}, and read no row's own settings, tools or context.")
        for journal, end in zip((self._output, self._pending), ends):
            if end is not None:
                journal.cut(end)
        self._write_ready_rows()

    def _write_ready_rows(self) -> None:
        while records := self._waiting.pop(self._written, None):
            if self._output:
                self._output.append(records)
            else:
                write("".join(map(json_line, records)))
            self._written += 1

    def _place(self, index: int, sample: int) -> dict[str, Any]:
        return {"id": self._rows.id(index), "index": index, "sample": sample}

    def _read_output(self, journal: Journal, name: Path) -> int | None:
        """Returns where an unfinished row starts, if the file ends in one."""
        sample, unfinished, damaged = 0, None, None
        for entry in (entry for entry in journal.entries() if entry.line.strip()):
            if damaged:
                raise _refusal(name, damaged, "is damaged")
            unfinished = entry.start if unfinished is None else unfinished
            if not _is_answer(entry) and not self.is_complete:
                opening = json_line(self._place(self._written, sample))[: -len("}\n")].encode()
                if opening.startswith(entry.line.strip().partition(b"\0")[0][: len(opening)]):
                    damaged = entry
                    continue
            if not self._is_ours(entry, self._written, sample):
                raise _refusal(name, entry)
            if entry.record and "error" in entry.record:
                self.errors[self._written] = entry.start
            sample += 1
            if self._ends_row(entry, self._written, sample):
                self._written, sample, unfinished = self._written + 1, 0, None
        return unfinished

    def _read_pending(self, journal: Journal, name: Path) -> int | None:
        samples: dict[int, list[Record]] = defaultdict(list)
        end = None
        for entry in journal.entries():
            if entry.record is None and b'{"id": '.startswith(entry.line.partition(b"\0")[0][:7]):
                end = entry.start if end is None else end
                continue
            index, sample = ((entry.record or {}).get(key) for key in ("index", "sample"))
            if not (entry.record and type(index) is int and type(sample) is int):
                raise _refusal(name, entry)
            if not self._is_ours(entry, index, sample):
                raise _refusal(name, entry)
            end, samples[index] = None, [*samples[index][:sample], entry.record]
            is_whole = len(samples[index]) == sample + 1 and self._ends_row(
                entry, index, sample + 1
            )
            if is_whole and index >= self._written:
                self._waiting[index] = samples[index]
        return end

    def _is_ours(self, entry: Entry, index: int, sample: int) -> bool:
        record, rows = entry.record, self._rows
        if not (record and _is_answer(entry) and 0 <= index < len(rows)):
            return False
        if (record.get("index"), record.get("sample")) != (index, sample):
            return False
        if "error" in record:  # The row may have been mended since.
            return "fingerprint" in record
        if record.get("id") != rows.id(index):
            return False
        if record.get("fingerprint") != rows.fingerprint(index):
            if not is_released_fingerprint(rows, index, record.get("fingerprint")):
                return False
            self._is_released = True
        length = record.get("prompt_tokens", 0) + len(record.get("token_ids", ()))
        self._longest = max(self._longest, length)
        self.max_length = record.get("max_length", self.max_length)
        return True

    def _ends_row(self, entry: Entry, index: int, samples: int) -> bool:
        assert entry.record is not None
        # Release 0.1.0 did not read a row's own `n`.
        is_released = entry.record["fingerprint"] != self._rows.fingerprint(index)
        params = self._rows.session.params if is_released else self._rows.params[index]
        return "error" in entry.record or samples == params.n


@contextmanager
def open_output(path: Path | None, rows: JobRows) -> Iterator[JobOutput]:
    if path is None:
        yield JobOutput(rows, None, None)
        return
    if path.exists() and not path.is_file():
        raise ValueError(f"--output {path} is not a file; name one, or leave it out to print.")
    pending_path = path.with_name(f"{path.name}.pending")
    with open_journal(path) as output, open_journal(pending_path) as pending:
        answers = JobOutput(rows, output, pending)
        answers.resume(path, pending_path)
        yield answers
        output.sync()
    if answers.is_complete:
        pending_path.unlink(missing_ok=True)


def _is_answer(entry: Entry) -> bool:
    return entry.record is not None and ("stats" in entry.record or "error" in entry.record)


def _refusal(name: Path, entry: Entry, problem: str | None = None) -> ValueError:
    problem = problem or (
        "is not this job's answer: the file is something else, or the prompts, model or sampling "
        "options have changed"
    )
    return ValueError(
        f"{name}, line {entry.number}, {problem}. It was left as it is. Choose another --output, "
        "or move the file away to start again."
    )
