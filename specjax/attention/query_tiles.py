"""Cuts a ragged batch into equal tiles of queries, each within one row."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.attention.ragged import MAX_TREE_SLOTS, RaggedBatch, locate, starts_of, unpack_bits

_FAR = 2**30


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QueryTiles:
    """N tiles of `size` tokens. Live tiles come first; the others see no slot.

    Attributes:
        rows: The row that each tile belongs to.
        tokens: Each tile's flat tokens, clipped where the tile is not full.
        homes: For each flat token its place in `tokens.ravel()`; out of range for padding.
        rules: What each token sees: the arguments of `is_visible` after the slot.
        start: The first slot that the tile sees.
        stop: One past the last slot that the tile sees.
        shared_from: Every token of the tile sees the slots from this one ...
        shared_until: ... up to this one, so that they need no mask.
    """

    rows: Int[Array, " N"]
    tokens: Int[Array, "N size"]
    homes: Int[Array, " T"]
    rules: Int[Array, "N 6 size"]
    start: Int[Array, " N"]
    stop: Int[Array, " N"]
    shared_from: Int[Array, " N"]
    shared_until: Int[Array, " N"]

    def fold(self, q: Float[Array, "T Hq D"], kv_heads: int) -> Float[Array, "N Hkv size*G D"]:
        """Lays out the (token, query head) pairs of each KV head as the rows of a matrix."""
        count, size = self.tokens.shape
        tiled = q[self.tokens].reshape(count, size, kv_heads, -1, q.shape[-1])
        return tiled.swapaxes(1, 2).reshape(count, kv_heads, -1, q.shape[-1])

    def fold_heads(self, x: Float[Array, " Hq"], kv_heads: int) -> Float[Array, "Hkv size*G"]:
        """`fold` for one number per query head, which is the same in every tile."""
        return jnp.tile(x.reshape(kv_heads, -1), self.tokens.shape[1])

    def unfold(self, out: Float[Array, "N Hkv size*G D"]) -> Float[Array, "T Hq D"]:
        """The inverse of `fold`, with zeros for padding."""
        count, kv_heads, _, dim = out.shape
        by_token = out.reshape(count, kv_heads, self.tokens.shape[1], -1, dim).swapaxes(1, 2)
        flat = by_token.reshape(self.tokens.size, -1, dim)
        return flat.at[self.homes].get(mode="fill", fill_value=0)


def tokens_per_row(batch: RaggedBatch) -> int:
    """How many tokens each row has if they are spread evenly."""
    return -(-batch.most_tokens // len(batch.page_table))


def count_tiles(batch: RaggedBatch, size: int) -> int:
    """The most tiles of `size` tokens that a batch of this shape can need."""
    tokens, rows = batch.most_tokens, len(batch.page_table)
    return min(
        (tokens + min(rows, tokens) * (size - 1)) // size, rows * -(-batch.longest_row // size)
    )


def tile_queries(batch: RaggedBatch, size: int) -> QueryTiles:
    """Cuts each row into tiles of `size` tokens."""
    num_tokens, count = len(batch.rows), count_tiles(batch, size)
    first_tiles = starts_of(-(-jnp.diff(batch.row_starts) // size))
    rows, index_in_row = locate(first_tiles, count)
    tokens = (batch.row_starts[rows] + index_in_row * size)[:, None] + jnp.arange(size)
    live = tokens < batch.row_starts[rows + 1][:, None]
    tokens = jnp.minimum(tokens, num_tokens - 1)

    rules = jnp.column_stack([batch.visible_from, batch.visible_until, batch.tree_bits])
    rules = jnp.where(live[:, None], rules[tokens].swapaxes(1, 2), 0)
    starts, untils = rules[:, 0], rules[:, 1]
    tree_spans = (unpack_bits(batch.tree_bits) * jnp.arange(1, MAX_TREE_SLOTS + 1)).max(axis=1)
    stop = jnp.where(live, untils + tree_spans[tokens], 0).max(axis=1)
    homes = first_tiles[batch.rows] * size + jnp.arange(num_tokens) - batch.row_starts[batch.rows]
    return QueryTiles(
        rows=rows,
        tokens=tokens,
        homes=jnp.where(batch.valid, homes, tokens.size),
        rules=rules,
        start=jnp.where(live, jnp.minimum(starts, untils), stop[:, None]).min(axis=1),
        stop=stop,
        shared_from=starts.max(axis=1),
        shared_until=jnp.where(live, untils, _FAR).min(axis=1),
    )
