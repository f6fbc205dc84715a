"""The kernels around paged attention on Hopper, each in place of several of XLA's.

They load and store straight between global memory and registers. Pallas puts a barrier around each
store, which keeps a block's moves in order.
"""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from specjax.attention.cache import storable
from specjax.attention.hopper.parts import Ref, launch
from specjax.attention.rotary import Angles, Projection, Rotation
from specjax.attention.softmax import NO_PEAK, sink_peaks
from specjax.linear.dense import Norm, apply_norm

_WARP = 32
# A kernel's parameters take at most 4 KiB, and each pool is among its inputs and its outputs.
_MOST_POOLS = 192


def can_store(qkv: Projection) -> bool:
    """Whether `store_projection` has a layout for each piece of a head."""
    dim, rotations = qkv.joined.shape[-1], (qkv.rotate_query, qkv.rotate_key)
    return not any(size % _WARP for x in rotations for size in x.angles.piece_sizes(dim))


def store_projection(
    qkv: Projection,
    places: Int[Array, "T 4"],
    tiled_shape: tuple[int, ...],
    keys: Float[Array, "pages page_size width"],
    values: Float[Array, "pages page_size width"],
) -> tuple[Float[Array, "N Hkv rows D"], Array, Array]:
    """Rotates one device's queries into their tiles, and its keys and values into the pools.

    `places` has each token's page, offset, tile and place there, with a page of -1 for padding.
    The rows of a tile that no token has are left unwritten.
    """
    tokens, _, heads, dim = qkv.joined.shape
    kv_heads = qkv.kv_heads
    group = heads // kv_heads - 2
    pools = [jax.new_ref(pool) for pool in (keys, values)]

    def body(places: Ref, refs: Projection, tiled: Ref) -> None:
        token, head = lax.axis_index("token"), lax.axis_index("head")
        page, offset, tile, place = (places[token, column] for column in range(4))

        own_heads: Ref = refs.joined.at[token, 0]

        def store_query() -> None:
            kv_head, row = lax.div(head, group), place * group + lax.rem(head, group)
            query = _rotate(own_heads.at[head], refs.rotate_query, token)
            for span, part in zip(_spans(refs.rotate_query, dim), query):
                tiled[tile, kv_head, row, span] = part

        def store_key_and_value() -> None:
            first = (head - kv_heads * group) * dim
            key = _rotate(own_heads.at[head], refs.rotate_key, token)
            value = _load_pieces(own_heads.at[head + kv_heads], refs.rotate_key)
            for span, *pair in zip(_spans(refs.rotate_key, dim), key, value):
                for pool, part in zip(pools, storable(*pair)):
                    pool[page, offset, pl.ds(first + span.start, span.size)] = part

        pl.when((page >= 0) & (head < kv_heads * group))(store_query)
        pl.when((page >= 0) & (head >= kv_heads * group))(store_key_and_value)

    out_type = jax.ShapeDtypeStruct(tiled_shape, qkv.joined.dtype)
    kernel = launch(body, out_type, [], {"token": tokens, "head": heads - kv_heads}, groups=0)
    return kernel(places, qkv), jax.freeze(pools[0]), jax.freeze(pools[1])


def merge_splits(
    parts: Float[Array, "N splits Hkv rows D"],
    log_sums: Float[Array, "N splits Hkv rows"],
    written: Bool[Array, "N splits"],
    sinks: Float[Array, " Hq"] | None,
    places: Int[Array, "T 4"],
    group: int,
    dtype: jnp.dtype,
) -> Float[Array, "T Hq D"]:
    """Each token's attention, from the parts that its tile's splits found. Padding gets zeros."""
    _, splits, kv_heads, _, dim = parts.shape

    def body(places: Ref, parts: Ref, log_sums: Ref, written: Ref, sinks: Ref, out: Ref) -> None:
        token, head = lax.axis_index("token"), lax.axis_index("head")
        page, _, tile, place = (places[token, column] for column in range(4))
        at = lax.div(head, group), place * group + lax.rem(head, group)
        live = [(page >= 0) & (written[tile, split] != 0) for split in range(splits)]
        peaks = [jnp.where(live[s], log_sums[tile, s, *at], NO_PEAK) for s in range(splits)]
        if sinks is not None:  # One more part, which has a weight and no value.
            peaks.append(sink_peaks(sinks[head]))
        top = reduce(jnp.maximum, peaks)
        weights = [jnp.exp2(peak - top) for peak in peaks]
        loaded = [_load(parts.at[tile, s, *at]) for s in range(splits)]
        found = (
            jnp.where(lax.broadcast(is_live, x.shape), x, 0) for is_live, x in zip(live, loaded)
        )
        total = reduce(jnp.add, (x.astype(jnp.float32) * w for x, w in zip(found, weights)))
        out[token, head] = (total / reduce(jnp.add, weights)).astype(dtype)

    grid = {"token": len(places), "head": kv_heads * group}
    kernel = launch(body, jax.ShapeDtypeStruct((*grid.values(), dim), dtype), [], grid, groups=0)
    return kernel(places, parts, log_sums, written.astype(jnp.int32), sinks)


def move_slots(
    pools: Sequence[Float[Array, "pages page_size width"]], moves: Int[Array, "B n 4"]
) -> list[Array]:
    """Copies slots in every pool, a row's in order. A block takes one row of one pool.

    A move is the page and offset of its source, and then of its target.
    """
    if len(pools) > _MOST_POOLS:
        return move_slots(pools[:_MOST_POOLS], moves) + move_slots(pools[_MOST_POOLS:], moves)
    refs = [jax.new_ref(pool) for pool in pools]

    def body(counts: Ref, moves: Ref) -> None:
        row, own = lax.axis_index("row"), lax.axis_index("pool")

        def move_in(pool: Ref) -> None:
            @pl.loop(0, counts[row])
            def _(index: Array) -> None:
                page, offset, to_page, to_offset = (moves[row, index, i] for i in range(4))
                pool[to_page, to_offset] = _load(pool.at[page, offset])

        for index, pool in enumerate(refs):
            pl.when(own == index)(partial(move_in, pool))

    # A row ends at its last real move, so most blocks exit at once.
    is_real = (moves[..., :2] != moves[..., 2:]).any(axis=-1)
    counts = (is_real * jnp.arange(1, moves.shape[1] + 1, dtype=jnp.int32)).max(axis=1)
    launch(body, (), [], {"row": len(moves), "pool": len(refs)}, groups=0)(counts, moves)
    return list(map(jax.freeze, refs))


def _rotate(head: Ref, refs: Rotation, token: Array) -> list[Array]:
    """`Rotation.__call__` on one head, which it gives in pieces."""
    pieces = _load_pieces(head, refs)
    rotate = Angles(*(_load(table.at[token]) for table in refs.angles)).rotate_pieces
    if refs.norm_scale is None:
        return rotate(*pieces)
    norms = [Norm(x, refs.eps, refs.norm_offset) for x in _load_pieces(refs.norm_scale, refs)]

    def normalize(*pieces: Array) -> list[Array]:
        first, second, *rest = (x * x for x in (piece.astype(jnp.float32) for piece in pieces))
        mean_square = reduce(jnp.add, map(jnp.sum, (first + second, *rest))) / head.shape[0]
        return [apply_norm(x, mean_square, norm) for x, norm in zip(pieces, norms)]

    return normalize(*rotate(*pieces)) if refs.norm_after_rope else rotate(*normalize(*pieces))


def _spans(rotation: Rotation, dim: int) -> list[Any]:
    sizes = rotation.angles.piece_sizes(dim)
    return list(map(pl.ds, accumulate(sizes, initial=0), sizes))


def _load_pieces(vector: Ref, rotation: Rotation) -> list[Array]:
    return [_load(vector.at[span]) for span in _spans(rotation, vector.shape[0])]


def _load(vector: Ref) -> Array:
    return plgpu.load(vector, layout=_vector_layout(vector.shape[0]), optimized=False)


def _vector_layout(size: int) -> Any:
    """A vector too short for all 128 threads is spread over one warp, and the others repeat it."""
    if size % (4 * _WARP) == 0:
        return plgpu.Layout.WG_STRIDED((size,), vec_size=min(size & -size, 512) // (4 * _WARP))
    each = 1 if size % (2 * _WARP) else 2
    tiling = plgpu.Tiling(((_WARP * each,), (each,)))
    return plgpu.Layout.TILED(
        tiling, warp_dims=(plgpu.Replicated(4),), lane_dims=(-2,), vector_dim=-1
    )
