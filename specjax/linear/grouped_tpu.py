"""The grouped product on a TPU: a Pallas kernel whose grid ends at the last live tile."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from specjax.attention.backends import tpu_objection
from specjax.hardware import precision_for, round_up
from specjax.linear.grouped_tiles import Tiles

MIN_TILE = 16
_LANES = 128
# Blocks span the whole input width. Two buffers each of weights and rows, and the weights' copy
# when they are int8, must fit the 16 MiB of the smallest VMEM.
_BLOCK_BYTES = 2 << 20


def takes(dtype: jnp.dtype, outputs: int, inputs: int) -> bool:
    if tpu_objection():
        return False
    fits = _LANES * inputs * dtype.itemsize <= _BLOCK_BYTES
    return dtype.name in ("bfloat16", "float32") and fits and outputs >= _LANES


def product(tiles: Tiles, weight: Array) -> Float[Array, "tiles tile out"]:
    """Each live tile times its group's matrix. A group's tiles share one read of each block."""
    count, tile, inputs = tiles.rows.shape
    outputs, dtype = weight.shape[1], tiles.rows.dtype
    widest = _BLOCK_BYTES // (inputs * dtype.itemsize)
    padded = round_up(outputs, _LANES)  # What the last block has too much is never written.
    block = max(size for size in range(_LANES, min(widest, 2048) + 1, _LANES) if padded % size == 0)
    precision = precision_for(dtype)

    def body(_: Any, rows_ref: Any, weight_ref: Any, out_ref: Any) -> None:
        out_ref[...] = jax.lax.dot_general(
            rows_ref[...],
            weight_ref[...].astype(dtype),
            (((1,), (1,)), ((), ())),
            precision=precision,
            preferred_element_type=jnp.float32,
        )

    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(padded // block, jnp.maximum(tiles.live[0], 1)),
        in_specs=[
            pl.BlockSpec((None, tile, inputs), lambda n, t, groups: (t, 0, 0)),
            pl.BlockSpec((None, block, inputs), lambda n, t, groups: (groups[t], n, 0)),
        ],
        out_specs=pl.BlockSpec((None, tile, block), lambda n, t, groups: (t, 0, n)),
    )
    return pl.pallas_call(
        body,
        jax.ShapeDtypeStruct((count, tile, outputs), jnp.float32),
        grid_spec=grid,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name="grouped_product",
    )(tiles.groups, tiles.rows, weight)
