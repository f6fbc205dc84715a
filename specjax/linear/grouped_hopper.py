"""The grouped product on Hopper: a Mosaic GPU kernel with one block per tile and span of outputs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from specjax.linear.grouped_tiles import Tiles

TILE = 64  # The rows of one wgmma.
_DEPTH = 64  # Input channels per step: one 128-byte swizzle of a 16-bit type.
_STAGES = 4
_MULTIPROCESSORS = 132


def takes(dtype: jnp.dtype, outputs: int, inputs: int) -> bool:
    return dtype.name in ("bfloat16", "float16") and outputs % 64 == 0 and inputs % _DEPTH == 0


def product(tiles: Tiles, weight: Array, interpret: Any = None) -> Float[Array, "tiles tile out"]:
    """Each live tile times its group's matrix. The other tiles' blocks exit at once."""
    count, _, inputs = tiles.rows.shape
    outputs, dtype, steps = weight.shape[1], tiles.rows.dtype, inputs // _DEPTH
    # A decode step has few tiles, and needs narrow spans to occupy every multiprocessor.
    wide = outputs % 128 == 0 and count * outputs // 128 >= 2 * _MULTIPROCESSORS
    span = 128 if wide else 64
    is_int8 = weight.dtype == jnp.int8

    def body(rows: Any, groups: Any, live: Any, matrices: Any, out: Any, *scratch: Any) -> None:
        rows_smem, matrix_smem, arrived, *widened = scratch
        tile, columns = lax.axis_index("tile"), pl.ds(lax.axis_index("span") * span, span)
        group = groups[tile]

        def fetch(step: Any, stage: Any) -> None:
            depth = pl.ds(step * _DEPTH, _DEPTH)
            for source, buffers in (
                (rows.at[tile, :, depth], rows_smem),
                (matrices.at[group, columns, depth], matrix_smem),
            ):
                plgpu.copy_gmem_to_smem(source, buffers.at[stage], arrived.at[stage])

        def accumulate(acc: Any) -> Array:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                stage = lax.rem(step, _STAGES)
                plgpu.barrier_wait(arrived.at[stage])
                matrix = matrix_smem.at[stage]
                if is_int8:
                    values = plgpu.load(matrix, layout=plgpu.Layout.WGMMA, optimized=False)
                    [matrix] = widened
                    matrix[...] = values.astype(dtype)
                    plgpu.commit_smem()
                plgpu.wgmma(acc, rows_smem.at[stage], matrix.transpose((1, 0)))
                plgpu.wgmma_wait(0)
                pl.when(step + _STAGES < steps)(lambda: fetch(step + _STAGES, stage))

            return acc[...]

        @pl.when(tile < live[0])
        def _() -> None:
            for step in range(min(_STAGES, steps)):
                fetch(step, step)
            out[tile, :, columns] = pl.run_scoped(accumulate, plgpu.ACC((TILE, span), jnp.float32))

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((count, TILE, outputs), jnp.float32),
        scratch_types=(
            _swizzled((_STAGES, TILE, _DEPTH), dtype),
            _swizzled((_STAGES, span, _DEPTH), weight.dtype),
            plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
            *([_swizzled((span, _DEPTH), dtype)] if is_int8 else []),
        ),
        grid=(count, outputs // span),
        grid_names=("tile", "span"),
        interpret=interpret,
    )(*tiles, weight)


def _swizzled(shape: tuple[int, ...], dtype: jnp.dtype) -> Any:
    """Shared memory in the layout that wgmma reads."""
    transforms = plgpu.TilingTransform((8, _DEPTH)), plgpu.SwizzleTransform(_DEPTH * dtype.itemsize)
    return plgpu.SMEM(shape, dtype, transforms=transforms)
