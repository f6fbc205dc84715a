"""Tokenized documents on disk, so that a data set need not fit in memory."""

import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from specjax.checkpoints.files import replacing


class Document(NamedTuple):
    """A conversation's tokens, and which of them are the assistant's."""

    token_ids: Int[np.ndarray, " tokens"]
    loss_mask: Bool[np.ndarray, " tokens"]


class TokenStore:
    """Documents end to end in a memory-mapped file. A word is a token id and its mask bit."""

    def __init__(self, path: Path) -> None:
        self._offsets = np.load(_index(path))
        self.lengths = np.diff(self._offsets)
        self._words: np.ndarray = (
            np.memmap(path, np.uint32, "r") if self._offsets[-1] else np.empty(0)
        )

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
    def exists(path: Path) -> bool:
        return _index(path).exists()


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
def writing(path: Path) -> Iterator[StoreWriter]:
    """Writes a store. Its index appears last, so an interrupted one does not exist."""
    with path.open("wb") as file:
        writer = StoreWriter(file)
        yield writer
    with replacing(_index(path)) as partial, partial.open("wb") as index:
        np.save(index, np.asarray(writer.offsets))


def _index(path: Path) -> Path:
    return path.with_suffix(".index.npy")
