"""The step, and the engine that batches requests through it."""

from specjax.decoding.benchmark import BenchResult, bench
from specjax.decoding.completion import Completion, Stats
from specjax.decoding.engine import Engine
from specjax.decoding.loading import load
from specjax.decoding.scorer import SpeculativeScorer
from specjax.decoding.stream import Stream

__all__ = [
    "BenchResult",
    "Completion",
    "Engine",
    "SpeculativeScorer",
    "Stats",
    "Stream",
    "bench",
    "load",
]
