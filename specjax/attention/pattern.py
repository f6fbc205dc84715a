"""Which pairs of one `flash_attention` call attend, and the tiles that a back end must visit."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Int32

from specjax.attention.block_mask import EMPTY, FULL, BlockMask, classify


class Settings(NamedTuple):
    """What is static about a call."""

    q_len: int
    kv_len: int
    block_m: int
    block_n: int
    is_causal: bool
    dropout: float
    scale: float


class Schedule(NamedTuple):
    """For each tile of one axis, the tiles of the other that it meets: the full ones first."""

    order: Int32[Array, "*tiles others"]
    full: Int32[Array, " *tiles"]
    live: Int32[Array, " *tiles"]

    @staticmethod
    def of(blocks: Any) -> "Schedule":
        """NumPy blocks give a NumPy schedule, which costs nothing at run time."""
        order = (-blocks).argsort(axis=-1, stable=True).astype(np.int32)
        full, live = (x.sum(axis=-1, dtype=np.int32) for x in (blocks == FULL, blocks != EMPTY))
        return Schedule(order, full, live)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pattern:
    """All that a back end needs besides q, k and v.

    Attributes:
        mask: The caller's mask, if any.
        rows: What the mask function gets as `b`, which a shard's own index is not.
        heads: Likewise for `h`.
        seeds: Each query's dropout seed, if there is dropout.
        settings: The lengths, tiles and so on.
    """

    mask: BlockMask | None
    rows: Int[Array, " B"]
    heads: Int[Array, " H"]
    seeds: Int32[Array, "B H Q"] | None
    settings: Settings = field(metadata={"static": True})

    def visible(self, b: Array, h: Array, q_index: Array, kv_index: Array) -> Array:
        """The whole mask function: the caller's, causality, and the end of the keys."""
        q_len, kv_len = self.settings.q_len, self.settings.kv_len
        # Queries past the end are padding whose results are dropped, so they may see anything.
        seen = kv_index <= (q_index + (kv_len - q_len) if self.settings.is_causal else kv_len - 1)
        if self.mask is None:
            return seen
        b, h = (index if size > 1 else jnp.int32(0) for index, size in zip((b, h), self.mask.shape))
        return seen & self.mask.mask_mod(b, h, q_index, kv_index)

    def blocks(self, block_m: int, block_n: int) -> Any:
        """The kind of each tile, as `[B or 1, H or 1, m, n]`; a NumPy array if it is static."""
        q_len, kv_len = self.settings.q_len, self.settings.kv_len
        first_queries, first_keys = np.ogrid[:q_len:block_m, :kv_len:block_n]
        last_queries = np.minimum(first_queries + block_m, q_len) - 1
        lead = kv_len - q_len if self.settings.is_causal else kv_len
        some = first_keys <= last_queries + lead
        every = first_keys + block_n <= np.minimum(first_queries + lead + 1, kv_len)
        blocks = classify(some, every)[None, None]
        if self.mask is None:
            return blocks
        return jnp.minimum(blocks, self.mask.blocks_of(block_m, block_n))


def pad_axis(array: Array, axis: int, multiple: int, value: float = 0) -> Array:
    """Pads the end of one axis to a multiple."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, widths, constant_values=value)
