"""What the TPU kernels share: their launch, their copies, and the budget of on-chip memory."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from specjax.attention.softmax import (
    NO_PEAK,
    across,
    softmax_finish,
    softmax_step,
)
from specjax.hardware import hardware, precision_for, round_up

Ref = Any

IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
LANES = 128
SMEM_BLOCK = 1024  # The tile of a vector of integers in HBM. Blocks of it must be whole tiles.
_SUBLANE_BYTES = 32
_RESERVED_BYTES = 2**20
_SMALLEST_VMEM_BYTES = 16 * 2**20  # A v4's.
_MOST_VMEM_BYTES = 64 * 2**20


def vmem_limit() -> int:
    """The bytes that a kernel may use. The interpreter keeps to what every TPU has."""
    on_tpu = hardware() == "tpu"
    capacity = pltpu.get_tpu_info().vmem_capacity_bytes if on_tpu else _SMALLEST_VMEM_BYTES
    return min(capacity, _MOST_VMEM_BYTES) - _RESERVED_BYTES


def cores() -> int:
    """The cores that share a kernel's grid. The interpreter takes the two of a v4."""
    return pltpu.get_tpu_info().num_cores if hardware() == "tpu" else 2


def sublanes(dtype: Any) -> int:
    """The rows of the tallest tile in which any TPU stores this type."""
    return _SUBLANE_BYTES // jnp.dtype(dtype).itemsize


def vmem_bytes(shape: Sequence[int | None], dtype: Any) -> int:
    """The size of an array in VMEM, where its last two axes are padded to whole tiles."""
    *leading, rows, columns = (1, *(size for size in shape if size is not None))
    column_bytes = round_up(rows * jnp.dtype(dtype).itemsize, _SUBLANE_BYTES)
    return math.prod(leading) * column_bytes * round_up(columns, LANES)


def launch(
    body: Callable[..., None],
    out_type: Any,
    semantics: tuple[Any, ...],
    name: str | None = None,
    aliases: Mapping[int, int] | None = None,
    **grid_spec: Any,
) -> Callable[..., Any]:
    """A kernel whose first arguments are scalar tables, as `PrefetchScalarGridSpec` describes."""
    return pl.pallas_call(
        body,
        out_shape=out_type,
        grid_spec=pltpu.PrefetchScalarGridSpec(**grid_spec),
        input_output_aliases=aliases or {},
        name=name,
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=semantics, vmem_limit_bytes=vmem_limit()
        ),
        interpret=pltpu.InterpretParams() if hardware() == "cpu" else False,
    )


def start(copy: Any) -> None:
    copy.start()


def wait(copy: Any) -> None:
    copy.wait()


def run_copies(copies: Iterable[Any]) -> None:
    """Runs DMAs side by side, until all are done."""
    copies = list(copies)
    for act in (start, wait):
        for copy in copies:
            act(copy)


def dot(a: Array, b: Array, *, transposed: bool = False) -> Array:
    """`a @ b`, or `a @ b.T`, in `b`'s type with float32 accumulation."""
    axes = (((1,), (1 if transposed else 0,)), ((), ()))
    return lax.dot_general(a.astype(b.dtype), b, axes, precision_for(b.dtype), jnp.float32)


def softmax_state(shape: tuple[int, ...]) -> list[Any]:
    """The scratch types of the sums, peaks and totals for outputs of this shape."""
    return [pltpu.VMEM((*shape[:-1], width), jnp.float32) for width in (shape[-1], 1, 1)]


def start_softmax(state: Sequence[Ref]) -> None:
    """Sets the state to that of rows that have seen nothing."""
    for ref, value in zip(state, (0, NO_PEAK, 0)):
        ref[...] = jnp.full(ref.shape, value, ref.dtype)


def update_softmax(
    state: Sequence[Ref],
    scores: Array,
    v: Array,
    scale: float,
    dropout: Callable[[Array], Array] = lambda weights: weights,
    at: Any = ...,
) -> None:
    """Takes one tile of masked scores and its values into the state's part `at`."""
    acc, peak, total = state
    weights, decay, peak[at], total[at] = softmax_step(scores, peak[at], total[at], scale)
    update = dot(dropout(weights), v)
    acc[at] = acc[at] * across(decay, update) + update


def finish_softmax(state: Sequence[Ref], out: Ref, lse: Ref) -> None:
    """Writes the output and the log-sums."""
    result, lse[...] = softmax_finish(*(ref[...] for ref in state))
    out[...] = result.astype(out.dtype)


def like(x: Array, **changes: Any) -> jax.ShapeDtypeStruct:
    """An output's type, which inside a `shard_map` varies over the mesh as `x` does."""
    varying = jax.typeof(x).manual_axis_type
    return jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=varying).update(**changes)
