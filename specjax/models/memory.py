"""How much memory a device has, and how much of it is left."""

from typing import Any

import jax
import psutil

from specjax.runtime import cgroups


def count_bytes(arrays: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays) if hasattr(x, "dtype"))


def free_bytes(device: jax.Device) -> int:
    """The bytes that new arrays can take on a local device. CPU devices all share one figure."""
    return _memory(device)[1]


def total_bytes(device: jax.Device) -> int:
    return _memory(device)[0]


def _memory(device: jax.Device) -> tuple[int, int]:
    stats = device.memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"], stats["bytes_limit"] - stats["bytes_in_use"]
    host = psutil.virtual_memory()
    total, free = map(min, zip((host.total, host.available), *cgroups.memory_limits()))
    return total, free
