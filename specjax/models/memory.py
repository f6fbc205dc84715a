"""How much memory a device has, and how much of it is left."""

from pathlib import Path
from typing import Any

import jax
import psutil

# The limit, the usage, and the entry of memory.stat for the file cache, in cgroups 2 and 1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "cache"),
)
_CGROUP_ROOT = Path("/sys/fs/cgroup")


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
    total, free = map(min, zip((host.total, host.available), *_container_memory()))
    return total, free


def _container_memory() -> list[tuple[int, int]]:
    """A container's limit, if it has one, and what is left. The file cache gives way when asked."""
    for *names, cache_entry in _CGROUP_FILES:
        try:
            limit, usage, stat = [(_CGROUP_ROOT / name).read_text() for name in names]
            cache = dict(line.split() for line in stat.splitlines())[cache_entry]
            return [(int(limit), int(limit) - int(usage) + int(cache))]
        except (OSError, ValueError, KeyError):
            continue
    return []
