"""Grouped products that read only the matrices in use.

`lax.ragged_dot` multiplies every row with every group on a CPU or GPU. Here each group's rows are
padded to whole tiles, so that a tile needs one matrix, and only the tiles that hold rows are run.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.hardware import HAS_MOSAIC_GPU, Hardware, hardware
from specjax.linear import dense
from specjax.linear.int8 import Int8Weight


class Tiles(NamedTuple):
    """Rows laid out in tiles. The first `live` hold rows; the others' results are never read."""

    rows: Float[Array, "tiles tile in"]
    groups: Int[Array, " tiles"]
    live: Int[Array, "1"]


Kernel = Callable[[Tiles, Array], Float[Array, "tiles tile out"]]


def tiled_product(
    x: Float[Array, "rows in"], weight: Array | Int8Weight, group_sizes: Int[Array, " groups"]
) -> Float[Array, "rows out"]:
    """Each group of rows times its own matrix, in float32. Rows past the last group give 0."""
    return _differentiable(hardware(), x, weight, group_sizes)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(device: Hardware, x: Array, weight: Any, group_sizes: Array) -> Array:
    return run_tiles(*_pick_kernel(device, x, weight.shape), x, weight, group_sizes)


@_differentiable.defjvp
def _by_ragged_dot(_: Hardware, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return jax.jvp(dense.grouped_product, primals, tangents)


def run_tiles(
    kernel: Kernel, tile: int, x: Array, weight: Array | Int8Weight, group_sizes: Array
) -> Float[Array, "rows out"]:
    """The grouped product by `kernel`, on tiles of `tile` rows."""
    rows, count = len(x), len(group_sizes)
    # Each group in use fills its last tile with at least one row.
    used = min(count, rows)
    most_tiles = used + (rows - used) // tile
    tile_counts = -(-group_sizes // tile)
    tile_ends, row_ends = jnp.cumsum(tile_counts), jnp.cumsum(group_sizes)
    shifts = (tile_ends - tile_counts) * tile - (row_ends - group_sizes)

    tile_groups, row_groups = _group_of(tile_ends, most_tiles), _group_of(row_ends, rows)
    sources = jnp.arange(most_tiles * tile).reshape(-1, tile) - shifts[tile_groups, None]
    live = tile_ends[-1:].astype(jnp.int32)
    tiles = Tiles(jnp.take(x, sources, axis=0, mode="clip"), tile_groups, live)
    padded = kernel(tiles, weight.values if isinstance(weight, Int8Weight) else weight)
    places = jnp.arange(rows) + shifts[row_groups]
    result = jnp.take(padded.reshape(most_tiles * tile, -1), places, axis=0, mode="clip")
    if isinstance(weight, Int8Weight):
        result *= weight.scales[row_groups]
    return jnp.where(jnp.arange(rows)[:, None] < row_ends[-1], result, 0)


def _group_of(ends: Int[Array, " groups"], size: int) -> Int[Array, " size"]:
    return (jnp.arange(size)[:, None] >= ends[:-1]).sum(axis=1, dtype=jnp.int32)


def _pick_kernel(device: Hardware, x: Array, shape: tuple[int, ...]) -> tuple[Kernel, int]:
    """The device's kernel, if it takes this product, and the rows of its tiles."""
    groups, outputs, inputs = shape
    mean_group = max(len(x) // groups, 1)
    tile = min(1 << mean_group.bit_length(), 128)
    if device == "hopper" and HAS_MOSAIC_GPU:
        from specjax.linear import grouped_hopper

        if grouped_hopper.takes(x.dtype, outputs, inputs):
            return grouped_hopper.product, grouped_hopper.TILE
    if device == "tpu":
        from specjax.linear import grouped_tpu

        if grouped_tpu.takes(x.dtype, outputs, inputs):
            return grouped_tpu.product, max(tile, grouped_tpu.MIN_TILE)
    return loop_product, tile


def loop_product(tiles: Tiles, weight: Array) -> Float[Array, "tiles tile out"]:
    """One XLA product for each live tile."""

    def multiply(index: Array, results: Array) -> Array:
        matrix = weight[tiles.groups[index]].astype(tiles.rows.dtype)
        return results.at[index].set(dense.product(tiles.rows[index], matrix))

    results = jnp.zeros((*tiles.rows.shape[:2], weight.shape[1]), jnp.float32)
    return jax.lax.fori_loop(0, tiles.live[0], multiply, results)
