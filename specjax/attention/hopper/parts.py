"""What the Hopper kernels are built from.

Every kernel that multiplies has one or two warpgroups that compute, each on 64 rows of its own,
and one more that keeps rings of shared-memory buffers filled for them by TMA.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from specjax.hardware import hardware

Ref = Any

ROWS = 64  # What one warpgroup multiplies at a time.
HEAD_MULTIPLE = 64  # 128 bytes, the width of the swizzle.
_SHARED_BYTES = 222 * 1024  # Of 227: barriers, alignment and Pallas take the rest.
_MAX_STAGES = 4
TILE_LAYOUT = plgpu.Layout.WGMMA
ROW_LAYOUT, COLUMN_LAYOUT = TILE_LAYOUT.reduce(1), TILE_LAYOUT.reduce(0)


def interpreted() -> bool:
    """Whether kernels are being traced for the interpreter."""
    return hardware() == "cpu"


def launch(
    body: Callable[..., None], out_type: Any, scratch: Any, grid: dict[str, int], groups: int
) -> Callable[..., Any]:
    """A kernel with `groups` + 1 warpgroups. The grid's last axis varies fastest."""
    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=groups + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=plgpu.InterpretGPUParams() if interpreted() else None,
    )


def specialize(groups: int, compute: Callable[[Array], None], load: Callable[[], None]) -> None:
    """Gives each warpgroup its role. Two that compute need the registers of the one that loads."""
    group = lax.axis_index("warpgroup")

    @pl.when(group < groups)
    def _() -> None:
        if groups > 1:
            plgpu.set_max_registers(240, action="increase")
        compute(group)

    @pl.when(group == groups)
    def _() -> None:
        if groups > 1:
            plgpu.set_max_registers(24, action="decrease")
        load()


def operand_buffer(shape: tuple[int, ...], dtype: jnp.dtype) -> Any:
    """Shared memory in the layout that the tensor cores read."""
    tiling = plgpu.TilingTransform((8, HEAD_MULTIPLE))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def count_stages(held: Sequence[Any], streamed: Sequence[Any]) -> int:
    """How many sets of the `streamed` buffers fit in shared memory beside the `held` ones."""

    def size(buffers: Sequence[Any]) -> int:
        return sum(math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in buffers)

    return min((_SHARED_BYTES - size(held)) // size(streamed), _MAX_STAGES)


class Ring(NamedTuple):
    """Sets of named buffers that the loading warpgroup fills in turn, ahead of their use."""

    buffers: dict[str, Ref]
    filled: Ref
    freed: Ref

    @staticmethod
    def of(buffers: dict[str, Any], stages: int, groups: int) -> "Ring":
        """The scratch types of a ring with `stages` sets of these buffers."""
        return Ring(
            {
                name: plgpu.SMEM((stages, *x.shape), x.dtype, transforms=x.transforms)
                for name, x in buffers.items()
            },
            plgpu.Barrier(num_arrivals=len(buffers), num_barriers=stages),
            plgpu.Barrier(num_arrivals=groups, num_barriers=stages),
        )

    @property
    def stages(self) -> int:
        """How many steps the loading warpgroup can be ahead."""
        return self.filled.shape[0]

    def fill(self, step: Array, sources: dict[str, Ref]) -> None:
        """Starts the copies for a step, once the step that last had its buffers is done."""
        stage = self._stage(step)
        pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(self.freed.at[stage]))
        for name, buffer in self.buffers.items():
            plgpu.copy_gmem_to_smem(sources[name], buffer.at[stage], self.filled.at[stage])

    def drain(self, steps: Array) -> None:
        """Waits for the last buffers to be freed, so that no barrier is left with an arrival."""

        @pl.loop(jnp.maximum(steps - self.stages, 0), steps)
        def _(step: Array) -> None:
            plgpu.barrier_wait(self.freed.at[self._stage(step)])

    def wait(self, step: Array) -> dict[str, Ref]:
        """A step's buffers, once they are filled."""
        stage = self._stage(step)
        plgpu.barrier_wait(self.filled.at[stage])
        return {name: buffer.at[stage] for name, buffer in self.buffers.items()}

    def free(self, step: Array, *, after_loads: bool = False) -> None:
        """Says that this warpgroup is done with a step's buffers.

        Loads into registers, unlike the tensor cores' reads, need a fence before the next copy.
        """
        if after_loads:
            plgpu.commit_smem()
        plgpu.barrier_arrive(self.freed.at[self._stage(step)])

    def _stage(self, step: Array) -> Array:
        return lax.rem(step, jnp.int32(self.stages))


def held_rows(buffer: Ref, group: Array, step: Array) -> Ref:
    """A warpgroup's part of a buffer that stays through a loop.

    The index has a zero added that seems to depend on the step. Otherwise the compiler hoists the
    tensor cores' address descriptors out of the loop, dozens of registers' worth, and spills.
    """
    return buffer.at[group + (step >> 30)]


def fetch(barrier: Ref, *copies: tuple[Ref, Ref]) -> None:
    """Copies each source to its shared-memory target, and waits for them all."""
    for source, target in copies:
        plgpu.copy_gmem_to_smem(source, target, barrier)
    plgpu.barrier_wait(barrier)


def store(value: Array, buffer: Ref, target: Ref) -> None:
    """Writes a tile to global memory by way of a buffer that is no longer needed."""
    buffer[...] = value.astype(buffer.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(buffer, target)
    plgpu.wait_smem_to_gmem(0, wait_read_only=not interpreted())


def full(shape: tuple[int, ...], value: float) -> Array:
    """A float32 tile, or one value per row, in registers."""
    layout = TILE_LAYOUT if len(shape) == 2 else ROW_LAYOUT
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def spread(vector: Ref, shape: tuple[int, ...], axis: int) -> Array:
    """Loads one value per row (axis 0) or per column (axis 1) as a whole tile."""
    values = plgpu.load(vector, layout=COLUMN_LAYOUT if axis else ROW_LAYOUT, optimized=False)
    return lax.broadcast_in_dim(values, shape, [axis])


def products(
    pairs: Sequence[tuple[Ref, Ref]], meanwhile: Callable[[], None] = lambda: None
) -> list[Array]:
    """`a @ b.T` for each pair of buffers. `meanwhile` runs once they are under way."""

    def run(*accumulators: Ref) -> list[Array]:
        for accumulator, (a, b) in zip(accumulators, pairs):
            plgpu.wgmma(accumulator, a, b.transpose((1, 0)))
        meanwhile()
        return [accumulator[...] for accumulator in accumulators]

    return pl.run_scoped(run, *(plgpu.ACC((ROWS, b.shape[0]), jnp.float32) for _, b in pairs))


def accumulate(sums: Sequence[Array], pairs: Sequence[tuple[Array, Ref]]) -> list[Array]:
    """Adds `a @ b` to each sum, with `a` in registers."""
    if interpreted():  # The interpreter's wgmma takes no registers.
        loaded = [(a, b[...]) for a, b in pairs]
        plgpu.commit_smem()
        return [
            s + jnp.dot(a, b, preferred_element_type=s.dtype) for s, (a, b) in zip(sums, loaded)
        ]

    def run(accumulators: Sequence[Ref]) -> None:
        for accumulator, (a, b) in zip(accumulators, pairs):
            plgpu.wgmma(accumulator, a, b)

    return pl.run_state(run)([plgpu.ACC.init(value) for value in sums])
