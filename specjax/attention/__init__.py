"""Attention over whole sequences and over a paged cache."""

from specjax.attention.block_mask import BlockMask, create_block_mask
from specjax.attention.cache import PAGE_SIZE, PagedCache, is_paged
from specjax.attention.config import FlashAttentionConfig
from specjax.attention.flash import flash_attention, flex_attention_forward
from specjax.attention.masks import (
    MaskMod,
    and_masks,
    causal_mask,
    document_mask,
    or_masks,
    sliding_window_mask,
    tree_mask,
)
from specjax.attention.ragged import RaggedBatch

__all__ = [
    "PAGE_SIZE",
    "BlockMask",
    "FlashAttentionConfig",
    "MaskMod",
    "PagedCache",
    "RaggedBatch",
    "and_masks",
    "causal_mask",
    "create_block_mask",
    "document_mask",
    "flash_attention",
    "flex_attention_forward",
    "is_paged",
    "or_masks",
    "sliding_window_mask",
    "tree_mask",
]
