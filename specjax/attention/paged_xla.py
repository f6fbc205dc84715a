"""Attention over the paged cache in plain XLA, at a cost that follows the live lengths.

The work is a flat list of items, each one tile of queries with one block of its row's slots, as in
Flash-Decoding (Dao et al., 2023). So a long row costs the others nothing. Where a loop's count must
be known, the list's length comes from a static bound on the blocks of all rows.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.attention.query_tiles import tile_queries, tokens_per_row
from specjax.attention.ragged import RaggedBatch, is_visible, starts_of
from specjax.attention.softmax import NO_PEAK, contract, sink_peaks, softmax_finish, softmax_step
from specjax.hardware import branches_are_free

BLOCK_SLOTS = 256

_MAX_TILE_TOKENS = 128
_ROUND_BYTES = 256 << 20  # Of the copied keys and values and the scores that one round holds.
_COPY_TOKENS = 32  # Copying a block moves about as many bytes as the scores of so many tokens.

Softmax = tuple[Array, Array, Array]
"""Unnormalized outputs, peaks and totals."""


def attend(
    q: Float[Array, "T Hq D"],
    batch: RaggedBatch,
    keys: Array,
    values: Array,
    scale: float,
    sinks: Float[Array, " Hq"] | None,
    live_blocks: int | None,
) -> Float[Array, "T Hq D"]:
    """`q` has the pools' type. Tokens past the bound `live_blocks` get NaN, not a wrong answer."""
    (_, page_size, width), (_, heads, dim) = keys.shape, q.shape
    kv_heads, block_pages = width // dim, max(BLOCK_SLOTS // page_size, 1)
    block_pages = min(block_pages, batch.page_table.shape[1])
    span = block_pages * page_size
    size, most_items = _plan(batch, -(-batch.page_table.shape[1] // block_pages), live_blocks)
    tiles = tile_queries(batch, size)
    queries, rules = tiles.fold(q, kv_heads), jnp.repeat(tiles.rules, heads // kv_heads, axis=2)
    first_blocks = tiles.start // span
    starts = starts_of(jnp.maximum(-(-tiles.stop // span) - first_blocks, 1))
    ends = jnp.where(tiles.stop > 0, starts[1:], 0)

    item_bytes = span * (2 * width * q.dtype.itemsize + 8 * size * heads)
    rounds = -(-most_items // max(_ROUND_BYTES // item_bytes, 1))
    per_round = len(queries) if branches_are_free() else -(-most_items // rounds)
    window = min(per_round, len(queries))  # The most tiles that a round meets.

    def run_round(index: Array | int, state: Softmax) -> Softmax:
        items = index * per_round + jnp.arange(per_round)
        tile = (items[:, None] >= starts[1:-1]).sum(axis=1)
        blocks = (first_blocks[tile] + items - starts[tile])[:, None]
        entries = tiles.rows[tile][:, None], blocks * block_pages + jnp.arange(block_pages)
        pages = batch.page_table.at[entries].get(mode="clip")
        k, v = (x[pages].view(q.dtype).reshape(-1, span, kv_heads, dim) for x in (keys, values))
        slots = blocks * span + jnp.arange(span)
        mask = is_visible(slots[:, None], *jnp.unstack(rules[tile][..., None], axis=1))
        scores = jnp.where(mask[:, None], contract("nhrd,nshd->nhrs", queries[tile], k), -jnp.inf)
        zeros = jnp.zeros(scores.shape[:-1], jnp.float32)
        weights, _, peak, total = softmax_step(scores, zeros + NO_PEAK, zeros, scale)
        found = contract("nhrs,nshd->nhrd", weights.astype(v.dtype), v), peak, total
        first = jnp.minimum(tile[0], len(queries) - window)
        acc, peak, total = (lax.dynamic_slice_in_dim(x, first, window) for x in state)
        merged = _merge((acc, peak, total), found, tile - first)
        acc, peak, total = (
            lax.dynamic_update_slice_in_dim(x, new, first, 0) for x, new in zip(state, merged)
        )
        return acc, peak, total

    acc = jnp.zeros(queries.shape, jnp.float32)
    peak = NO_PEAK if sinks is None else tiles.fold_heads(sink_peaks(sinks), kv_heads)
    state = acc, acc[..., 0] + peak, acc[..., 0] + float(sinks is not None)
    if branches_are_free():
        state = lax.fori_loop(0, -(-ends.max() // per_round), run_round, state)
        return tiles.unfold(softmax_finish(*state)[0])
    state = run_round(0, state) if rounds == 1 else lax.fori_loop(0, rounds, run_round, state)
    is_whole = (ends <= rounds * per_round)[:, None, None, None]
    return tiles.unfold(jnp.where(is_whole, softmax_finish(*state)[0], jnp.nan))


def _plan(batch: RaggedBatch, row_blocks: int, live_blocks: int | None) -> tuple[int, int]:
    """The tokens of a tile, and the most items. Larger tiles pad more, and copy keys less often."""
    rows, longest = len(batch.page_table), batch.longest_row
    blocks = min(live_blocks or rows * row_blocks, rows * row_blocks)

    def most_items(size: int) -> int:
        further_tiles = (batch.most_tokens - 1) // size
        with_further = blocks + further_tiles * min(row_blocks, blocks)
        return min(with_further, blocks * -(-longest // size))

    if branches_are_free():
        size = min(tokens_per_row(batch), _MAX_TILE_TOKENS)
    else:
        sizes = (min(1 << bits, longest) for bits in range(_MAX_TILE_TOKENS.bit_length()))
        size = min(sizes, key=lambda size: most_items(size) * (_COPY_TOKENS + size))
    return size, most_items(size)


def _merge(held: Softmax, found: Softmax, owners: Array) -> Softmax:
    """Adds each item to its tile. A scatter would sum in a different order at each run."""
    (acc, peak, total), (outputs, peaks, totals) = held, found
    owns = jnp.arange(len(acc))[:, None] == owners
    new_peak = jnp.maximum(peak, jnp.where(owns[..., None, None], peaks, NO_PEAK).max(axis=1))
    decay, shares = jnp.exp2(peak - new_peak), jnp.exp2(peaks - new_peak[owners])
    total = total * decay + jnp.where(owns[..., None, None], totals * shares, 0).sum(axis=1)
    # The product would spread a NaN to every tile. The total keeps it for its own token.
    outputs = jnp.nan_to_num(outputs * shares[..., None])
    acc = acc * decay[..., None] + contract("tn,nhrd->thrd", owns.astype(acc.dtype), outputs)
    return acc, new_peak, total
