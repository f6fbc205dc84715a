"""Drafters that read the target's hidden states: EAGLE-3, MTP, DFlash, DSpark and DFlash2."""

from specjax.drafters.learned.config import BLOCK_KINDS, KINDS, OPTIONS, DrafterConfig
from specjax.drafters.learned.dflash import DFlash2Network, DFlashNetwork, DSparkNetwork
from specjax.drafters.learned.drafter import load_learned
from specjax.drafters.learned.eagle3 import Eagle3Network
from specjax.drafters.learned.export import save_network, serve_command
from specjax.drafters.learned.loading import (
    create_network,
    is_learned,
    load_network,
    random_network,
)
from specjax.drafters.learned.multi_layer import MultiLayerNetwork
from specjax.drafters.learned.network import Documents, DraftNetwork

__all__ = [
    "BLOCK_KINDS",
    "KINDS",
    "OPTIONS",
    "DFlash2Network",
    "DFlashNetwork",
    "DSparkNetwork",
    "Documents",
    "DraftNetwork",
    "DrafterConfig",
    "Eagle3Network",
    "MultiLayerNetwork",
    "create_network",
    "is_learned",
    "load_learned",
    "load_network",
    "random_network",
    "save_network",
    "serve_command",
]
