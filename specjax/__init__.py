"""Speculative decoding for JAX: faster generation with unchanged output."""

import time
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specjax.attention import (
        BlockMask,
        FlashAttentionConfig,
        create_block_mask,
        flash_attention,
        flex_attention_forward,
    )
    from specjax.benchmark import bench
    from specjax.checkpoints import load_model
    from specjax.decoding import Completion, Engine, SpeculativeScorer, load
    from specjax.drafters import SpeculativeProposer, load_drafter
    from specjax.sampling import SamplingParams, block_sample, rejection_sample
    from specjax.structures import (
        MultiLayerEagleMetadata,
        SpecDecodeMetadata,
        SpeculativeProposals,
        SpeculativeScores,
    )
    from specjax.training import train

__all__ = [
    "BlockMask",
    "Completion",
    "Engine",
    "FlashAttentionConfig",
    "MultiLayerEagleMetadata",
    "SamplingParams",
    "SpecDecodeMetadata",
    "SpeculativeProposals",
    "SpeculativeProposer",
    "SpeculativeScorer",
    "SpeculativeScores",
    "bench",
    "block_sample",
    "create_block_mask",
    "flash_attention",
    "flex_attention_forward",
    "load",
    "load_drafter",
    "load_model",
    "rejection_sample",
    "train",
]

IMPORT_TIME = time.time()

_PACKAGES = (
    "structures",
    "attention",
    "checkpoints",
    "sampling",
    "drafters",
    "decoding",
    "benchmark",
    "training",
)


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `specjax --help` does not wait for JAX.
    if name in __all__:
        for package in _PACKAGES:
            module = import_module(f"specjax.{package}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'specjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
