"""A forked child has none of its parent's threads, so whatever waits for one would hang."""

import atexit
import ctypes
import functools
import os
import sys


def refuse_forked_child() -> None:
    """The first call marks the process in which JAX runs. In its forked children, this raises."""
    if is_forked_child():
        raise RuntimeError(
            "This process was forked after JAX had started, so it has neither JAX's threads nor "
            "an engine's. Start it with multiprocessing's 'spawn' method and load the model "
            "there, or share one engine between threads."
        )


def is_forked_child() -> bool:
    return _owner() != os.getpid()


@functools.cache
def _owner() -> int:
    atexit.register(_leak_thread_pools)
    return os.getpid()


def _leak_thread_pools() -> None:
    """XLA's and MLIR's join their threads when freed, which hangs or crashes an exiting child."""
    if is_forked_child():
        from jax.extend.backend import backends

        mlir = sys.modules.get("jax._src.interpreters.mlir")
        owners = [*backends().values(), getattr(mlir, "global_thread_pool", None)]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owners))
