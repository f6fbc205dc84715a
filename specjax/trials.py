"""A kernel's first use on a kind of device: it must agree with XLA before it decides an answer."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import SingleDeviceSharding

from specjax.hardware import default_device, device_kind
from specjax.report import LOG

FLASH, PAGED, GROUPED = "flash attention", "paged attention", "grouped product"
DELTA = "delta rule"
# Where today's kernels have passed the test suite. On a CPU they run in JAX's interpreters.
PROVEN = {"cpu": {FLASH, PAGED, GROUPED, DELTA}, "NVIDIA H100 80GB HBM3": {FLASH}}

Trial = Callable[[bool], Any]
"""Gives arrays from the kernel if passed True, and from XLA otherwise."""

_PASSED = ""
# These may be gone in the next run, so neither they nor the programs that they shaped are kept.
_PASSING_ERRORS = ("RESOURCE_EXHAUSTED", "CUDA_ERROR")
_verdicts: dict[Hashable, str] = {}
_lock = threading.Lock()


def failure(kernel: str, setup: tuple[Hashable, ...], trial: Trial) -> str | None:
    """Why this kernel, for the sizes and types in `setup`, cannot be used on the ambient device."""
    kind = device_kind()
    if kernel in PROVEN.get(kind, ()):
        return None
    devices = (default_device(), *jax.local_devices())
    device = next((device for device in devices if device.device_kind == kind), None)
    if device is None:  # A program for an absent device gives no answers.
        return None
    with _lock:
        if (key := (kernel, setup, kind)) not in _verdicts:
            with ThreadPoolExecutor(1) as thread:  # It has neither the caller's trace nor its mesh.
                _verdicts[key] = thread.submit(_stored_verdict, key, device, trial).result()
            if verdict := _verdicts[key]:
                LOG.warning(f"On this {kind}, XLA replaces the {kernel} kernel, since {verdict}.")
        return _verdicts[key] or None


def _stored_verdict(about: Hashable, device: jax.Device, trial: Trial) -> str:
    from specjax.runtime import disk_cache  # It knows the models, which are built on the kernels.

    # Hosts compile together, so none may skip a trial.
    folder = disk_cache.open_folder() if jax.process_count() == 1 else None
    key = disk_cache.fingerprint("trial", about, SingleDeviceSharding(device))
    if folder and key and (verdict := folder.get(key)) is not None:
        return verdict
    with jax.default_device(device):
        verdict = _compare(trial)
    if any(error in verdict for error in _PASSING_ERRORS):
        disk_cache.stop_saving()
    elif folder and key:
        folder.put(key, verdict)
    return verdict


def _compare(trial: Trial) -> str:
    expected = jax.device_get(jax.tree.leaves(trial(False)))
    try:
        found = jax.device_get(jax.tree.leaves(trial(True)))
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return f"it fails to compile or run ({type(error).__name__}: {first_line:.300})"
    is_float32 = all(array.dtype == np.float32 for array in expected)
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
        # Row by row, since attention over a long text gives small values.
        scale = np.maximum(np.abs(theirs).max(-1), 0.1 * np.abs(theirs).mean())
        error_share = (np.abs(ours - theirs).max(-1) / scale).max()
        if not error_share < (1e-3 if is_float32 else 0.05):
            return f"its result differs from XLA's by {error_share:.1%}"
    return _PASSED


def draw(seed: int, dtype: Any, *shape: int) -> np.ndarray:
    """An input for a trial."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)
