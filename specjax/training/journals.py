"""A run's journals. In a bucket, one is an object followed by parts that are named by offset."""

import io
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import BinaryIO

from specjax.journal import Journal, Record, open_journal
from specjax.training.storage import AnyPath, forget_listings, in_bucket, writing_whole

UPLOAD_SECONDS = 15


def read_journal(path: AnyPath) -> list[Record]:
    """The whole records, also of a journal that is being written."""
    _download(path, file := io.BytesIO())
    return [entry.record for entry in Journal(file).entries() if entry.record is not None]


@contextmanager
def resume_journal(
    path: AnyPath, keep: Callable[[Record], bool], check_held: Callable[[], None]
) -> Iterator[Journal]:
    """The journal without its damaged lines and those that `keep` turns down.

    `keep` sees each record once, in order. `check_held` may raise to stop a write to a bucket.
    """

    def reopen() -> AbstractContextManager[Journal]:
        return _open_in_bucket(path, check_held) if in_bucket(path) else open_journal(path)

    with reopen() as journal:
        dropped = {e.number for e in journal.entries() if e.record is None or not keep(e.record)}
        if not dropped:
            yield journal
            return
    with writing_whole(path) as file, reopen() as journal:
        for entry in journal.entries():
            if entry.number not in dropped:
                file.write(entry.line)
    with reopen() as journal:
        yield journal


class _Uploaded(Journal):
    """A local copy, whose new records go to the bucket every few seconds and on `sync`."""

    def __init__(self, file: BinaryIO, path: AnyPath, check_held: Callable[[], None]) -> None:
        super().__init__(file)
        self._path, self._check_held = path, check_held
        self._joined = _download(path, file)
        self._sent, self._sent_at = file.tell(), time.monotonic()

    def append(self, records: Iterable[Record]) -> int:
        start = super().append(records)
        if time.monotonic() - self._sent_at >= UPLOAD_SECONDS:
            self.sync()
        return start

    def sync(self) -> None:
        self._check_held()
        size = self._file.seek(0, os.SEEK_END)
        # Joining at each quarter of growth keeps the bytes sent in proportion to the file.
        if size > 1.25 * self._joined:
            self.join()
        elif size > self._sent:
            self._upload(self._sent, self._path.with_name(f"{self._path.name}.{self._sent}.part"))
        self._sent_at = time.monotonic()

    def join(self) -> None:
        """Leaves one object that holds everything."""
        parts = _parts(self._path)
        if parts or self._file.seek(0, os.SEEK_END) > self._joined:
            self._check_held()
            self._upload(0, self._path)
            self._joined = self._sent
            for part in parts.values():
                part.unlink()

    def _upload(self, start: int, destination: AnyPath) -> None:
        self._file.seek(start)
        with writing_whole(destination) as file:
            shutil.copyfileobj(self._file, file)
        self._sent = self._file.tell()


@contextmanager
def _open_in_bucket(path: AnyPath, check_held: Callable[[], None]) -> Iterator[Journal]:
    with tempfile.TemporaryFile() as file:
        journal = _Uploaded(file, path, check_held)
        journal.join()
        try:
            yield journal
        finally:
            journal.join()


def _download(path: AnyPath, file: BinaryIO) -> int:
    """Writes the journal to `file`, and returns the size of its first object."""
    forget_listings(path)
    if path.exists():
        with path.open("rb") as source:
            shutil.copyfileobj(source, file)
    joined = file.tell()
    for start, part in sorted(_parts(path).items()):
        if start == file.tell():  # An interrupted join leaves parts that the object holds already.
            file.write(part.read_bytes())
    return joined


def _parts(path: AnyPath) -> dict[int, AnyPath]:
    return {int(part.suffixes[-2][1:]): part for part in path.parent.glob(f"{path.name}.*.part")}
