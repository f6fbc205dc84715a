"""The limits that Linux's control groups, of version 1 or 2, put on this process.

psutil reads none, and loky only the root's, where Slurm and systemd set nothing.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def core_limits() -> Iterator[int]:
    """Each quota on CPU time, in cores, rounded up."""
    for group in _groups("cpu"):
        words = _read(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us").split()
        with suppress(ValueError):  # No files, or "max".
            quota, period = map(int, words)
            if quota > 0 and period > 0:
                yield math.ceil(quota / period)


def memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit in bytes, and what is left of it."""
    for group in _groups("memory"):
        stat = dict(re.findall(r"(\w+) (\d+)", _read(group, "memory.stat")))
        # The file cache gives way when asked. Shared memory does not, and is in neither list.
        lists = ("active_file", "inactive_file")
        cache = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in lists)
        usage = _numbers(_read(group, "memory.current", "memory.usage_in_bytes"))
        used = max(sum(usage) - cache, 0)
        # Past memory.high a process is all but stopped. The entry covers parents out of sight.
        limits = _read(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        for limit in _numbers(f"{limits} {stat.get('hierarchical_memory_limit', '')}"):
            yield limit, max(limit - used, 0)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the process's own group and of its parents."""
    own: dict[str, PurePosixPath] = {}  # By controller, which is "" in version 2.
    for names, path in re.findall(r"^\d+:([^:]*):(.*)", _read(_PROCESS, "cgroup"), re.M):
        own |= dict.fromkeys(names.split(","), PurePosixPath(path))
    mounts = r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S* (\S+)"
    for root, folder, kind, options in re.findall(mounts, _read(_PROCESS, "mountinfo"), re.M):
        if kind == "cgroup" and controller not in options.split(","):
            continue
        group = own.get(controller if kind == "cgroup" else "", PurePosixPath())
        root = _unescape(root)  # A container may mount only its own part of the tree.
        is_visible = group.is_relative_to(root) and ".." not in group.parts
        inside = group.relative_to(root) if is_visible else PurePosixPath()
        yield from (Path(_unescape(folder), part) for part in (inside, *inside.parents))


def _read(folder: Path, *names: str) -> str:
    """The text of those of the files that can be read."""
    texts = []
    for name in names:
        with suppress(OSError):
            texts.append((folder / name).read_text(errors="surrogateescape"))
    return " ".join(texts)


def _numbers(text: str) -> list[int]:
    return [int(word) for word in text.split() if word.isdecimal()]


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
