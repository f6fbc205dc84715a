"""Safetensors files as a mapping that reads nothing until a tensor's values are used."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

_DTYPES = {
    "BF16": jnp.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "I32": np.int32,
    "I64": np.int64,
    "BOOL": np.bool_,
}


class _Entry(NamedTuple):
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


class TensorFiles(Mapping[str, np.ndarray]):
    """Each tensor is a memory map of its own, so its pages are given back when it is dropped.

    `safe_open` would keep every page that it has read resident, and copy each tensor besides.
    """

    def __init__(self, paths: list[Path]) -> None:
        self._entries: dict[str, _Entry] = {}
        for path in paths:
            entries = _read_header(path)
            if repeated := entries.keys() & self._entries.keys():
                name = min(repeated)
                raise ValueError(f"{name} is in both {self._entries[name].path} and {path}")
            self._entries |= entries

    def __getitem__(self, name: str) -> np.ndarray:
        path, offset, dtype, shape = self._entries[name]
        if dtype not in _DTYPES:
            raise ValueError(f"{name} in {path} has the type {dtype}; use BF16, F16 or F32")
        try:
            if 0 in shape:
                return np.zeros(shape, _DTYPES[dtype])
            return np.asarray(np.memmap(path, _DTYPES[dtype], "r", offset, shape))
        except ValueError as error:  # NumPy has limits on a shape that the format lacks.
            raise ValueError(f"{name} in {path} cannot be read: {error}") from None

    def shape(self, name: str) -> tuple[int, ...]:
        return self._entries[name].shape

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _read_header(path: Path) -> dict[str, _Entry]:
    try:
        # The library checks the header's size, and its offsets against the shapes and the file.
        with safe_open(path, "numpy"), path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
        header.pop("__metadata__", None)
        # It also takes lists in the place of objects, which the format does not allow.
        return {
            name: _Entry(path, 8 + size + e["data_offsets"][0], str(e["dtype"]), (*e["shape"],))
            for name, e in header.items()
        }
    except (SafetensorError, OSError, ValueError, TypeError, RecursionError) as error:
        raise ValueError(
            f"{path} is missing, truncated or damaged ({error}); download or save it again"
        ) from None
