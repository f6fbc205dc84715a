"""The two ways in which a network's layers attend: to packed documents, or through page pools."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxtyping import Array

from specjax.attention import (
    BlockMask,
    PagedCache,
    RaggedBatch,
    create_block_mask,
    flex_attention_forward,
)
from specjax.attention.rotary import Heads
from specjax.drafters.learned.config import DrafterConfig


def per_layer(config: DrafterConfig, build: Callable[[int | None], Any]) -> list[Any]:
    """`build(window)` for each layer, called once for each distinct window."""
    windows = [layer.window for layer in config.decoder.layers]
    built = {window: build(window) for window in dict.fromkeys(windows)}
    return [built[window] for window in windows]


def layer_masks(
    config: DrafterConfig, visible: Callable[..., Array], rows: int, queries: int, keys: int
) -> list[BlockMask]:
    """Each layer's mask, from `visible(window, row, query, key)`."""

    def build(window: int | None) -> BlockMask:
        def mask_mod(row: Array, head: Array, query: Array, key: Array) -> Array:
            return visible(window, row, query, key)

        return create_block_mask(mask_mod, rows, None, queries, keys)

    return per_layer(config, build)


def attend_packed(q: Heads, k: Heads, v: Heads, mask: BlockMask) -> Heads:
    """Attention on `[rows, tokens, heads, dim]`."""
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return flex_attention_forward(None, q, k, v, mask)[0]


class PagedAttention:
    """Attends through a pool and a batch for each layer. `caches` follows the writes."""

    def __init__(self, caches: Sequence[PagedCache], batches: Sequence[RaggedBatch]) -> None:
        self.caches, self.batches = tuple(caches), batches

    def __call__(self, layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
        flat_q, k, v = (x.reshape(-1, *x.shape[-2:]) for x in (q, k, v))
        batch = self.batches[layer]
        cache = self.caches[layer].write(batch, k, v)
        self.caches = (*self.caches[:layer], cache, *self.caches[layer + 1 :])
        return cache.attend(flat_q, batch).reshape(q.shape)
