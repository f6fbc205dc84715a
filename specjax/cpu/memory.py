"""Host memory for weights. Huge pages spare a pass over them most of its address translations."""

import contextlib
import math
import mmap
import threading

import numpy as np

_HUGE_PAGE = 2 << 20
_SHARED_REGION = 8 * _HUGE_PAGE
_ALIGNMENT = 128  # `jax.device_put` on a CPU copies an array that is not aligned.


class _Spare(threading.local):
    """What is left of the region that small weights are being put in, side by side."""

    memory = np.empty(0, np.uint8)


_spare = _Spare()


def empty_on_huge_pages(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialized array that JAX can take over without a copy."""
    size = math.prod(shape) * dtype.itemsize
    if size > _SHARED_REGION // 2:
        memory = _map_region(size)
    else:
        memory = _spare.memory if size <= len(_spare.memory) else _map_region(_SHARED_REGION)
        _spare.memory = memory[size + -size % _ALIGNMENT :]
    return memory[:size].view(dtype).reshape(shape)


def _map_region(size: int) -> np.ndarray:
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory = np.frombuffer(region, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, and not always.
        region.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memory[start : start + size]
