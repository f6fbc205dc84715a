"""Timing for both sides of a comparison. It imports neither JAX nor torch."""

import statistics
import time
from collections.abc import Callable
from typing import Any


def milliseconds(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """The median of three runs, each of enough calls to hide the cost of waiting for the device."""

    def run(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    run(1)  # Compiles.
    calls = min(int(0.1 / run(1)) + 1, 100)
    return 1000 * statistics.median(run(calls) for _ in range(3))


def attempt(measure: Callable[[], float]) -> float | str:
    """A peer's figure, or why there is none."""
    try:
        return measure()
    except Exception as error:
        return f"fails ({type(error).__name__})"
