"""Tokenized documents on disk, so that a data set need not fit in memory."""

import array
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from specjax.training.storage import AnyPath, on_disk, size_of, writing_whole


class Document(NamedTuple):
    """A conversation's tokens, and which of them are the assistant's."""

    token_ids: Int[np.ndarray, " tokens"]
    loss_mask: Bool[np.ndarray, " tokens"]


class TokenStore:
    """Documents end to end in a memory-mapped file. A word is a token id and its mask bit."""

    def __init__(self, path: AnyPath) -> None:
        self._offsets = _read_offsets(path)
        self.lengths = np.diff(self._offsets)
        self._words: np.ndarray = np.empty(0)
        if self._offsets[-1]:
            with on_disk(path) as file:
                self._words = np.memmap(file, np.uint32, "r")

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Document:
        words = np.asarray(self._words[self._offsets[index] : self._offsets[index + 1]])
        return Document((words >> 1).astype(np.int32), (words & 1).astype(bool))

    def supervised_counts(self, vocab_size: int) -> Int[np.ndarray, " vocab"]:
        """How often each token stands under the loss mask."""
        counts = np.zeros(2 * vocab_size, np.int64)
        for start in range(0, len(self._words), 2**24):
            counts += np.bincount(self._words[start : start + 2**24], minlength=len(counts))
        return counts[1::2]

    @staticmethod
    def exists(path: AnyPath) -> bool:
        """Whether it is there and whole."""
        try:
            return bool(4 * _read_offsets(path)[-1] == size_of(path))
        except (FileNotFoundError, EOFError, ValueError):
            return False


class StoreWriter:
    """Appends documents to a store that `writing` has opened."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.offsets = array.array("q", [0])

    def add(self, document: Document) -> None:
        words = document.token_ids.astype(np.uint32) << 1 | document.loss_mask
        self._file.write(words.tobytes())
        self.offsets.append(self.offsets[-1] + len(words))


@contextmanager
def writing(path: AnyPath) -> Iterator[StoreWriter]:
    """Writes a store. Its index appears last, so an interrupted one does not exist."""
    with writing_whole(path) as file:
        writer = StoreWriter(file)
        yield writer
    np.save(index := io.BytesIO(), np.asarray(writer.offsets))
    with writing_whole(_index(path)) as file:
        file.write(index.getvalue())


def _read_offsets(path: AnyPath) -> Int[np.ndarray, " documents+1"]:
    return np.load(io.BytesIO(_index(path).read_bytes()))


def _index(path: AnyPath) -> AnyPath:
    return path.with_suffix(".index.npy")
