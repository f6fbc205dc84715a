"""Numba's disk cache with checked files. Numba's own would raise on a damaged one, or run it."""

import hashlib
import pickle
import sys
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from specjax.runtime.disk_cache import Folder


class CheckedCache(FunctionCache):
    """Numba chooses the folder, and raises RuntimeError if none is writable."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        versions = numba.__version__, llvmlite.__version__, sys.version
        build = function.__qualname__, self._impl.locator.get_source_stamp(), versions
        self._cache_file = _File(Path(self.cache_path), repr(build))  # type: ignore[assignment]


class _File:
    """One build of one function. It needs no index, for which processes would race."""

    def __init__(self, folder: Path, build: str) -> None:
        self._folder, self._name = Folder(folder), hashlib.sha256(build.encode()).hexdigest()

    def load(self, _key: Any) -> Any:
        stored = self._folder.get(self._name)
        return stored and pickle.loads(stored)

    def save(self, _key: Any, code: Any) -> None:
        self._folder.put(self._name, dumps(code))
