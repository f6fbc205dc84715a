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

from specjax import trials
from specjax.hardware import HAS_MOSAIC_GPU, branches_are_free, hardware, round_up, token_multiple
from specjax.linear import dense
from specjax.linear.int8 import Int8Weight, quantize_int8

_FREE_ROWS = 64


class Tiles(NamedTuple):
    """Rows laid out in tiles. The first `live` hold rows; the others' results are never read."""

    rows: Float[Array, "tiles tile in"]
    groups: Int[Array, " tiles"]
    live: Int[Array, "1"]


Kernel = Callable[[Tiles, Array], Float[Array, "tiles tile out"]]


def tiled_product(
    x: Float[Array, "rows in"],
    weight: Array | Int8Weight,
    group_sizes: Int[Array, " groups"],
    largest_group: int | None = None,
) -> Float[Array, "rows out"]:
    """Each group of rows times its own matrix, in float32. Rows past the last group give 0."""
    kernel, tile = _pick_kernel(x, weight, largest_group or len(x))
    return _differentiable(kernel, tile, x, weight, group_sizes)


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


_differentiable = jax.custom_jvp(run_tiles, nondiff_argnums=(0, 1))
_differentiable.defjvp(lambda _, __, *both: jax.jvp(dense.grouped_product, *both))


def _group_of(ends: Int[Array, " groups"], size: int) -> Int[Array, " size"]:
    return (jnp.arange(size)[:, None] >= ends[:-1]).sum(axis=1, dtype=jnp.int32)


def lacks_loops() -> bool:
    """A TPU runs a loop of any count by itself, and a GPU asks the host at each turn."""
    return not branches_are_free() and hardware() != "tpu"


def _pick_kernel(x: Array, weight: Array | Int8Weight, largest_group: int) -> tuple[Kernel, int]:
    """The device's own kernel if it can be used, or else one in XLA, and the rows of its tiles."""
    from specjax.linear import grouped_xla

    (groups, outputs, inputs), rows = weight.shape, len(x)
    mean_group = max(rows // groups, 1)
    tile = min(1 << mean_group.bit_length(), 128)
    native = _native_kernel(x.dtype, outputs, inputs, tile)
    setup = x.dtype, isinstance(weight, Int8Weight), outputs, inputs
    if native and not trials.failure(trials.GROUPED, setup, partial(_trial, native, setup)):
        return native
    if not lacks_loops():
        return grouped_xla.loop_product, tile
    if rows <= groups:
        return grouped_xla.row_product, 1
    # Up to this size, a product costs the reading of its matrix whatever its rows.
    tile = round_up(min(largest_group, max(2 * mean_group, _FREE_ROWS)), token_multiple())
    further = 0 if tile >= largest_group else (rows - 1) // tile
    return partial(grouped_xla.batched_product, further), tile


def _native_kernel(
    dtype: jnp.dtype, outputs: int, inputs: int, tile: int
) -> tuple[Kernel, int] | None:
    if hardware() == "hopper" and HAS_MOSAIC_GPU:
        from specjax.linear import grouped_hopper

        if grouped_hopper.takes(dtype, outputs, inputs):
            return grouped_hopper.product, grouped_hopper.TILE
    if hardware() == "tpu":
        from specjax.linear import grouped_tpu

        if grouped_tpu.takes(dtype, outputs, inputs):
            return grouped_tpu.product, max(tile, grouped_tpu.MIN_TILE)
    return None


def _trial(native: tuple[Kernel, int], setup: tuple[Any, ...], by_kernel: bool) -> Array:
    """A group of two tiles, an empty one and a small one."""
    (kernel, tile), (dtype, int8, outputs, inputs) = native, setup

    @jax.jit
    def run(x: Array, matrix: Array, sizes: Array) -> Array:
        weight: Any = jnp.stack([matrix, matrix * 0, matrix[::-1]])
        weight = quantize_int8(weight, dtype) if int8 else weight
        multiply = partial(run_tiles, kernel, tile) if by_kernel else dense.grouped_product
        return multiply(x, weight, sizes).astype(dtype)

    x, matrix = trials.draw(0, dtype, tile + 5, inputs), trials.draw(1, dtype, outputs, inputs)
    return run(x, matrix, jnp.array([tile + 2, 0, 3]))
