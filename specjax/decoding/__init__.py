"""The step, and the engine that batches requests through it."""

from specjax.decoding.calls import Stream
from specjax.decoding.completion import Completion, Stats
from specjax.decoding.engine import Engine
from specjax.decoding.loading import load
from specjax.decoding.scorer import SpeculativeScorer

__all__ = ["Completion", "Engine", "SpeculativeScorer", "Stats", "Stream", "load"]
