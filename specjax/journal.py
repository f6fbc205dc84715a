"""A file of JSON records that grows as work finishes, and that a later run goes on from."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

Record = Mapping[str, Any]

# JSON allows these as they are, but terminals obey them or editors break lines at them.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def json_line(record: Record) -> str:
    text = json.dumps(record, ensure_ascii=False)
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


class Entry(NamedTuple):
    """One line. `record` is None if it is damaged or was never finished."""

    number: int
    start: int
    line: bytes
    record: Record | None


class Journal:
    """Make one with `open_journal`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def entries(self) -> Iterator[Entry]:
        self._file.seek(start := 0)
        for number, line in enumerate(self._file, 1):
            yield Entry(number, start, line, _parse(line))
            start += len(line)

    def read(self, start: int) -> Record:
        """The whole record that starts at this byte."""
        self._file.seek(start)
        return json.loads(self._file.readline())

    def cut(self, start: int) -> None:
        self._file.truncate(start)

    def append(self, records: Iterable[Record]) -> int:
        """Hands them to the system at once, and returns the byte at which they start."""
        start = self._file.seek(0, os.SEEK_END)
        self._file.write("".join(map(json_line, records)).encode())
        self._file.flush()
        return start

    def sync(self) -> None:
        """Makes what was appended outlast a loss of power."""
        os.fsync(self._file.fileno())


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """Opens it without changing it, for this run alone. A new one that stays empty is removed."""
    existed = path.exists()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    except OSError as error:
        raise ValueError(f"Cannot write to {path}: {error.strerror}.") from None
    with file:
        _lock(file)
        try:
            yield Journal(file)
        finally:
            if not existed and not file.seek(0, os.SEEK_END):
                file.close()
                path.unlink()


def _parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line) if line.endswith(b"\n") else None
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _lock(file: BinaryIO) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another run is still writing to {file.name}.") from None
        except OSError:
            pass  # Some network file systems have no locks.
