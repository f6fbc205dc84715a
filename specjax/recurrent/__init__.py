"""Gated DeltaNet's recurrence: over whole sequences, and over a state that trees are read from."""

from specjax.recurrent.growing import GrowingTree
from specjax.recurrent.mixing import DeltaNetConfig, DeltaNetWeights
from specjax.recurrent.sequences import mix_sequences
from specjax.recurrent.state import RecurrentState

__all__ = ["DeltaNetConfig", "DeltaNetWeights", "GrowingTree", "RecurrentState", "mix_sequences"]
