"""Drafters: the interface, and the ones that need no training."""

from specjax.drafters.interface import (
    DraftContext,
    DrafterOptions,
    SpeculativeProposer,
    StateSizes,
    TargetPass,
)

__all__ = ["DraftContext", "DrafterOptions", "SpeculativeProposer", "StateSizes", "TargetPass"]
