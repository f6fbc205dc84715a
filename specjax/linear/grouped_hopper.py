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
from specjax.hardware import HOPPER_MULTIPROCESSORS
from specjax.linear.grouped_tiles import Tiles

TILE = ROWS
_DEPTH = 64  # Input channels per step: the width of an operand's swizzle.
_STAGES = 4


def takes(dtype: jnp.dtype, outputs: int, inputs: int) -> bool:
    return dtype.name in ("bfloat16", "float16") and outputs % 64 == 0 and inputs % _DEPTH == 0


def product(tiles: Tiles, weight: Array) -> Float[Array, "tiles tile out"]:
    """Each live tile times its group's matrix. The other tiles' blocks exit at once."""
    count, _, inputs = tiles.rows.shape
    outputs, dtype, steps = weight.shape[1], tiles.rows.dtype, inputs // _DEPTH
    # A decode step has few tiles, and needs narrow spans to occupy every multiprocessor.
    wide = outputs % 128 == 0 and count * outputs // 128 >= 2 * HOPPER_MULTIPROCESSORS
    span = 128 if wide else 64

    def body(rows: Ref, groups: Ref, live: Ref, matrices: Ref, out: Ref, *scratch: Ref) -> None:
        ring, *widened = scratch
        tile, columns = lax.axis_index("tile"), pl.ds(lax.axis_index("span") * span, span)

        def load() -> None:
            group = groups[tile]

            @pl.loop(0, steps)
            def _(step: Array) -> None:
                depth = pl.ds(step * _DEPTH, _DEPTH)
                matrix = matrices.at[group, columns, depth]
                ring.fill(step, {"rows": rows.at[tile, :, depth], "matrix": matrix})

            ring.drain(jnp.int32(steps))

        def accumulate(sums: Ref) -> Array:
            @pl.loop(0, steps)
            def _(step: Array) -> None:
                arrived = ring.wait(step)
                matrix = _widen(arrived["matrix"], *widened) if widened else arrived["matrix"]
                plgpu.wgmma(sums, arrived["rows"], matrix.transpose((1, 0)))
                plgpu.wgmma_wait(0)
                ring.free(step)

            return sums[...]

        def compute(_: Array) -> None:
            out[tile, :, columns] = pl.run_scoped(accumulate, plgpu.ACC((TILE, span), jnp.float32))

        pl.when(tile < live[0])(lambda: specialize(1, compute, load))

    out_type = jax.ShapeDtypeStruct((count, TILE, outputs), jnp.float32)
    grid = {"tile": count, "span": outputs // span}
    return launch(body, out_type, _scratch(span, weight.dtype, dtype), grid, 1)(*tiles, weight)


def _scratch(span: int, stored: jnp.dtype, dtype: jnp.dtype) -> tuple[Ref, ...]:
    """The ring that operands arrive in and, for int8, the buffer that weights are widened into."""
    rows, matrix = operand_buffer((TILE, _DEPTH), dtype), operand_buffer((span, _DEPTH), dtype)
    if stored != jnp.int8:
        return (Ring.of({"rows": rows, "matrix": matrix}, _STAGES, groups=1),)
    tiling = plgpu.TilingTransform((8, _DEPTH))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(_DEPTH)  # type: ignore[abstract]
    narrow = plgpu.SMEM(matrix.shape, stored, transforms=(tiling, swizzle))
    return Ring.of({"rows": rows, "matrix": narrow}, _STAGES, groups=1), matrix


def _widen(narrow: Ref, wide: Ref) -> Ref:
    wide[...] = plgpu.load(narrow, layout=TILE_LAYOUT, optimized=False).astype(wide.dtype)
    plgpu.commit_smem()
    return wide
