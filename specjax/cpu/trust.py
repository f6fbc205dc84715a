"""Whether the kernels may run in this process. If not, XLA runs, and one message says why."""

import functools
import os
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax import trials
from specjax.cpu import CHUNK, PANEL, ffi
from specjax.report import LOG

_LOCK = threading.Lock()
_failures: list[str] = []


def failure(dtype: np.dtype, quantized: bool) -> str | None:
    """Why the kernels cannot be trusted with such weights, or None."""
    with _LOCK:
        if not _failures:
            try:
                return _try_kernels(dtype, quantized)
            except Exception as error:
                first_line = str(error).strip().partition("\n")[0]
                _failures.append(f"{type(error).__name__}: {first_line:.300}")
                LOG.warning(
                    f"XLA replaces the CPU kernels, which cannot run ({_failures[0]}). "
                    "Decoding will be slower."
                )
        return _failures[0]


@functools.cache
def _try_kernels(dtype: np.dtype, quantized: bool) -> str | None:
    """Raises if they cannot be built. Only a comparison's verdict is kept on disk."""
    if part := ffi.difference(ffi.read_header()):
        raise RuntimeError(f"jax {jax.__version__} has an unknown FFI layout, at XLA_FFI_{part}")
    import llvmlite
    import numba

    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise RuntimeError("NUMBA_DISABLE_JIT is set")

    @jax.enable_x64(False)  # The trial has a thread of its own, so no one else sees these.
    @jax.numpy_rank_promotion("allow")
    @jax.numpy_dtype_promotion("standard")
    def trial(by_kernel: bool) -> list[jax.Array]:
        if not by_kernel:  # Here an error is no verdict, so the next process tries again.
            jax.eval_shape(functools.partial(_exercise, dtype, quantized, True))
        return jax.jit(functools.partial(_exercise, dtype, quantized, by_kernel))()

    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    setup = dtype.name, quantized, numba.__version__, llvmlite.__version__, repr(settings)
    with jax.default_device("cpu"):
        return trials.failure("Numba", setup, trial)


def _exercise(dtype: np.dtype, quantized: bool, by_kernel: bool) -> list[jax.Array]:
    """Each kernel once, with the types that an engine will ask for."""
    # These are built on this package.
    from specjax.attention import PAGE_SIZE, PagedCache, RaggedBatch
    from specjax.attention.cpu_cache import CpuCache
    from specjax.linear import matmul
    from specjax.linear.int8 import quantize_int8
    from specjax.linear.packed import pack

    x, matrix = (jnp.asarray(trials.draw(n, dtype, n, CHUNK)) for n in (3, 2 * PANEL))
    weight: Any = quantize_int8(matrix, dtype) if quantized else matrix
    product = matmul(x, pack(weight) if by_kernel else weight)

    q, k, v = (jnp.asarray(trials.draw(seed, dtype, 5, 2, 16)) for seed in range(3))
    table = jnp.array([[1, 0]])
    batch = RaggedBatch.causal(jnp.array([len(q)]), jnp.array([0]), table, len(q))
    cache = (CpuCache if by_kernel else PagedCache).allocate(2, PAGE_SIZE, 2, 16, dtype, None)
    cache = cache.write(batch, k, v).move(table, jnp.array([[3]]), jnp.array([[1]]))
    return [product, cache.attend(q, batch)]
