"""A forked child has none of its parent's threads, so whatever waits for one would hang."""

import functools
import os


@functools.cache
def _owner() -> int:
    return os.getpid()


def refuse_forked_child() -> None:
    """The first call marks the process in which JAX runs. In its forked children, this raises."""
    if _owner() != os.getpid():
        raise RuntimeError(
            "This process was forked after JAX had started, so it has neither JAX's threads nor "
            "an engine's. Start it with multiprocessing's 'spawn' method and load the model "
            "there, or share one engine between threads."
        )
