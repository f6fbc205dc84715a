"""Attention over whole sequences and over a paged cache."""

from specjax.attention.cache import PAGE_SIZE, PagedCache
from specjax.attention.ragged import RaggedBatch

__all__ = ["PAGE_SIZE", "PagedCache", "RaggedBatch"]
