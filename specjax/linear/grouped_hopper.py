"""The grouped product on Hopper: a Mosaic GPU kernel with a block per tile and span of outputs."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from specjax.attention.hopper.parts import (
    ROWS,
    TILE_LAYOUT,
    Ref,
    Ring,
    launch,
    operand_buffer,
    specialize,
)
from specjax.linear.grouped_tiles import Tiles

TILE = ROWS
_DEPTH = 64  # Input channels per step: the width of an operand's swizzle.
_STAGES = 4
_MULTIPROCESSORS = 132


def takes(dtype: jnp.dtype, outputs: int, inputs: int) -> bool:
    return dtype.name in ("bfloat16", "float16") and outputs % 64 == 0 and inputs % _DEPTH == 0


def product(tiles: Tiles, weight: Array) -> Float[Array, "tiles tile out"]:
    """Each live tile times its group's matrix. The other tiles' blocks exit at once."""
    count, _, inputs = tiles.rows.shape
    outputs, dtype, steps = weight.shape[1], tiles.rows.dtype, inputs // _DEPTH
    # A decode step has few tiles, and needs narrow spans to occupy every multiprocessor.
    wide = outputs % 128 == 0 and count * outputs // 128 >= 2 * _MULTIPROCESSORS
    span = 128 if wide else 64

    def body(rows: Ref, groups: Ref, live: Ref, matrices: Ref, out: Ref, *scratch: Ref) -> None:
        row_ring, matrix_ring, *widened = scratch
        tile, columns = lax.axis_index("tile"), pl.ds(lax.axis_index("span") * span, span)

        def load() -> None:
            group = groups[tile]

            @pl.loop(0, steps)
            def _(step: Array) -> None:
                depth = pl.ds(step * _DEPTH, _DEPTH)
                row_ring.fill(step, rows.at[tile, :, depth])
                matrix_ring.fill(step, matrices.at[group, columns, depth])

            row_ring.drain(jnp.int32(steps))
            matrix_ring.drain(jnp.int32(steps))

        def accumulate(sums: Ref) -> Array:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                matrix = matrix_ring.wait(step)
                matrix = _widen(matrix, *widened) if widened else matrix
                plgpu.wgmma(sums, row_ring.wait(step), matrix.transpose((1, 0)))
                plgpu.wgmma_wait(0)
                row_ring.free(step)
                matrix_ring.free(step)

            return sums[...]

        def compute(_: Array) -> None:
            out[tile, :, columns] = pl.run_scoped(accumulate, plgpu.ACC((TILE, span), jnp.float32))

        pl.when(tile < live[0])(lambda: specialize(1, compute, load))

    row_ring = Ring.of(operand_buffer((_STAGES, TILE, _DEPTH), dtype), groups=1)
    out_type = jax.ShapeDtypeStruct((count, TILE, outputs), jnp.float32)
    scratch = row_ring, *_matrix_buffers(span, weight.dtype, dtype)
    grid = {"tile": count, "span": outputs // span}
    return launch(body, out_type, scratch, grid, groups=1)(*tiles, weight)


def _matrix_buffers(span: int, stored: jnp.dtype, dtype: jnp.dtype) -> tuple[Ref, ...]:
    """The ring that weights arrive in and, for int8, the buffer that they are widened into."""
    shape = _STAGES, span, _DEPTH
    if stored != jnp.int8:
        return (Ring.of(operand_buffer(shape, dtype), groups=1),)
    transforms = plgpu.TilingTransform((8, _DEPTH)), plgpu.SwizzleTransform(_DEPTH)
    narrow = plgpu.SMEM(shape, stored, transforms=transforms)
    return Ring.of(narrow, groups=1), operand_buffer(shape[1:], dtype)


def _widen(narrow: Ref, wide: Ref) -> Ref:
    wide[...] = plgpu.load(narrow, layout=TILE_LAYOUT, optimized=False).astype(wide.dtype)
    plgpu.commit_smem()
    return wide
