"""Repairs JAX's compilation cache, which never overwrites an entry that it cannot read."""

from contextlib import suppress
from importlib import import_module
from pathlib import Path

from filelock import FileLock

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def remove_damaged_entries(folder: Path) -> None:
    """Reads only the entries that changed since the last call. A read-only folder is no error."""
    checked, checking = folder / ".checked", folder / ".checking"
    with suppress(OSError):
        since = checked.stat().st_mtime_ns if checked.exists() else 0
        checking.touch()  # The file system's clock may not be this host's.
        for entry in folder.glob("*-cache"):
            with suppress(FileNotFoundError):  # Another process has evicted it.
                if entry.stat().st_ctime_ns >= since and _is_damaged(entry.read_bytes()):
                    with FileLock(folder / ".lockfile", timeout=10):  # JAX's own.
                        entry.unlink()
        checking.replace(checked)


def _is_damaged(entry: bytes) -> bool:
    """JAX compresses with the first of these that it can import."""
    for name in ("compression.zstd", "zstandard") if entry.startswith(_ZSTD_MAGIC) else ("zlib",):
        try:
            import_module(name).decompress(entry)
        except ImportError:
            continue
        except Exception:
            return True
        break
    return False
