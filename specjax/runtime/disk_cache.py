"""Compiled programs and measurements, kept on disk between runs.

JAX's own cache is keyed by the lowered program, so a hit still costs seconds of tracing, and only a
process-wide setting turns it on. Here the key describes what would be traced.
"""

import functools
import hashlib
import io
import os
import pickle
import platform
import re
import secrets
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import FunctionType
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.sharding import Mesh, Sharding

import specjax
from specjax.hardware import usable_cores
from specjax.models import ModelInfo

MAX_BYTES = 2 << 30

_DIGEST_BYTES = 32
_LIBRARIES = ("jax", "jaxlib", "flax", "numpy")
# Packages whose code the key covers, by its text or by a version.
_KNOWN_CODE = {"specjax", "ml_dtypes", *_LIBRARIES, *sys.stdlib_module_names}
_KERNELS = "specjax.cpu.launch"
_saving_stopped = threading.Event()


class Folder:
    """Files named by their keys. Each is a digest and a pickle, so damage shows at once."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def get(self, key: str) -> Any:
        """The value, or None if it is absent or damaged."""
        with suppress(OSError), open(self.path / key, "rb") as file:
            digest, payload = file.read(_DIGEST_BYTES), file.read()
            if _is_private(os.fstat(file.fileno())) and digest == _digest(key, payload):
                os.utime(self.path / key)
                return pickle.loads(payload)
        return None

    def put(self, key: str, value: Any) -> None:
        """Then deletes the files used least recently. A full or read-only disk is no error."""
        if _saving_stopped.is_set():
            return
        payload = pickle.dumps(value)
        with suppress(OSError):
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(prefix=key, dir=self.path, delete=False) as file:
                file.write(_digest(key, payload) + payload)
            os.replace(file.name, self.path / key)
        with suppress(OSError):
            ours = (
                entry for entry in os.scandir(self.path) if re.match("[0-9a-f]{64}", entry.name)
            )
            files = sorted(ours, key=lambda entry: -entry.stat().st_mtime)
            totals = np.cumsum([entry.stat().st_size for entry in files])
            for entry in files[np.searchsorted(totals, MAX_BYTES, side="right") :]:
                os.unlink(entry)

    def compiled(
        self, about: Any, lower: Callable[[str], jax.stages.Lowered], placement: Sharding
    ) -> jax.stages.Compiled:
        """The program that `about` describes in full, which is `lower(name)` if it is not here."""
        # On a CPU, a program from JAX's cache loses its code when it is serialized again. A name
        # that is new each time keeps that cache from answering.
        name = f"specjax_{secrets.token_hex(8)}"
        lowered, key = None, None if _sources_changed() else fingerprint(about, placement)
        if key is None:  # Code that the key cannot see is known only by what it traces to.
            lowered = lower(name)
            if "callback" in (
                text := lowered.as_text().replace(name, "")
            ):  # It points into this process.
                return lowered.compile()
            key = fingerprint(text, str(lowered.in_tree), str(lowered.out_tree), placement)
        assert key is not None
        with suppress(Exception):  # Whatever cannot be loaded, by a new driver say, is made again.
            if stored := self.get(key):
                kernels, binary, inputs, outputs = stored
                if kernels:
                    import_module(_KERNELS).load_kernels(kernels)
                devices = _devices(placement)
                return serialize_executable.deserialize_and_load(
                    binary, inputs, outputs, devices[0].client, devices
                )
        compiled = (lowered or lower(name)).compile()
        kernels = import_module(_KERNELS).loaded_kernels() if _KERNELS in sys.modules else []
        with suppress(jax.errors.JaxRuntimeError, NotImplementedError, ValueError):
            self.put(key, (kernels, *serialize_executable.serialize(compiled)))
        return compiled


def stop_saving() -> None:
    """For the rest of this process."""
    _saving_stopped.set()


def open_folder() -> Folder | None:
    """The user's folder, unless caching is off or someone else could put code in it."""
    if not jax.config.jax_enable_compilation_cache:
        return None
    with suppress(OSError, RuntimeError):
        chosen = jax.config.jax_compilation_cache_dir
        path = Path(chosen) / "specjax" if chosen and "://" not in chosen else home() / "programs"
        path.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(path.stat()):
            return Folder(path.resolve())
    return None


def _is_private(status: os.stat_result) -> bool:
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "specjax"


def fingerprint(*about: Any) -> str | None:
    """A key for these values with this code on this machine. None if they hold foreign code."""
    settings = {name: value for name, value in jax.config.values.items() if "cache" not in name}
    flags = {name: value for name, value in os.environ.items() if name.startswith(_FLAG_PREFIXES)}
    describer = _Describer(file := io.BytesIO())
    describer.fast = True  # Equal values then give equal bytes, shared or not.
    try:
        describer.dump((about, _installation(), repr(sorted((settings | flags).items()))))
    except (pickle.PicklingError, TypeError, AttributeError, ValueError):
        return None
    return hashlib.sha256(file.getvalue()).hexdigest()


_FLAG_PREFIXES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "NUMBA_CPU", "MOSAIC_GPU")


class _Describer(pickle.Pickler):
    """Pickles for hashing only, with a description in place of whatever differs between runs."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            if value.__module__.partition(".")[0] not in _KNOWN_CODE:
                raise pickle.PicklingError
        elif isinstance(value, ModelInfo):
            return "names and a tokenizer, which nothing traces"
        elif isinstance(value, frozenset | set):
            return sorted(map(repr, value))
        elif isinstance(value, jax.ShapeDtypeStruct):
            return str(value)
        elif isinstance(value, Mesh | Sharding):
            devices = _devices(value)
            kinds = [(d.id, d.device_kind, getattr(d, "coords", None)) for d in devices]
            return repr((value, kinds, devices[0].client.platform_version))
        return None


def _sources() -> list[Path]:
    return sorted(Path(specjax.__file__).parent.rglob("*.py"))


def _sources_changed() -> bool:
    """After an upgrade under a running process, the files are not the code that it would trace."""
    return any(path.stat().st_ctime > specjax.IMPORT_TIME for path in _sources())


@functools.cache
def _installation() -> str:
    sources = hashlib.sha256()
    for path in _sources():
        sources.update(path.read_bytes())
    versions = [import_module(name).__version__ for name in _LIBRARIES]
    return repr((sources.hexdigest(), versions, sys.version, _processor()))


def _processor() -> str:
    """A home folder may be shared by machines whose CPUs have different instructions."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
        return f"{features} {usable_cores()}"
    return f"{platform.machine()} {platform.node()} {usable_cores()}"


def _devices(placement: Mesh | Sharding) -> list[jax.Device]:
    mesh: Any = getattr(placement, "mesh", placement)
    return list(mesh.devices.flat if isinstance(mesh, Mesh) else mesh.device_set)


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()
