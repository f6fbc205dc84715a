"""Host memory for weights. Huge pages spare a pass over them most of its address translations."""

import contextlib
import math
import mmap

import numpy as np

_HUGE_PAGE = 2 << 20


def empty_on_huge_pages(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialized array, aligned so that `jax.device_put` on a CPU does not copy it."""
    size = math.prod(shape) * dtype.itemsize
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory = np.frombuffer(region, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, and not always.
        region.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memory[start : start + size].view(dtype).reshape(shape)
