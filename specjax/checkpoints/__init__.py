"""Checkpoints from the hub or a folder: weights, tokenizer and chat template."""

from specjax.checkpoints.files import Checkpoint
from specjax.checkpoints.loading import abstract_model, check_fit, load_model, load_weights
from specjax.checkpoints.tokenizer import IncrementalDecoder, Tokenizer
from specjax.checkpoints.updates import replace_weights

__all__ = [
    "Checkpoint",
    "IncrementalDecoder",
    "Tokenizer",
    "abstract_model",
    "check_fit",
    "load_model",
    "load_weights",
    "replace_weights",
]
