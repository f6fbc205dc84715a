"""How much memory a device has left."""

from pathlib import Path

import jax
import psutil

# The limit, the usage, and the entry of memory.stat for the file cache, in cgroups 2 and 1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "cache"),
)
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def free_bytes(device: jax.Device) -> int:
    """The bytes that new arrays can take on a local device. CPU devices all share one figure."""
    stats = device.memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return min([psutil.virtual_memory().available, *_container_room()])


def _container_room() -> list[int]:
    """What a container's limit leaves, if there is one. The file cache gives way when asked."""
    for *names, cache_entry in _CGROUP_FILES:
        try:
            limit, usage, stat = [(_CGROUP_ROOT / name).read_text() for name in names]
            cache = dict(line.split() for line in stat.splitlines())[cache_entry]
            return [int(limit) - int(usage) + int(cache)]
        except (OSError, ValueError, KeyError):
            continue
    return []
