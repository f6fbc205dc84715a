"""Drafters: their interface, the ones that need no training, and mixtures."""

from specjax.drafters.draft_model import DraftModel
from specjax.drafters.interface import (
    DraftContext,
    DrafterOptions,
    SpeculativeProposer,
    StateSizes,
    TargetPass,
)
from specjax.drafters.loading import Drafter, as_proposer, load_drafter
from specjax.drafters.lookup import LookupDrafter
from specjax.drafters.mixture import Members, Mixture

__all__ = [
    "DraftContext",
    "DraftModel",
    "Drafter",
    "DrafterOptions",
    "LookupDrafter",
    "Members",
    "Mixture",
    "SpeculativeProposer",
    "StateSizes",
    "TargetPass",
    "as_proposer",
    "load_drafter",
]
