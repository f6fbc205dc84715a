"""Weights packed once into panels, for the CPU kernel. XLA would repack them on every call."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from specjax.cpu import CHUNK, LANES, PANEL, WORD_TYPES
from specjax.cpu.memory import empty_on_huge_pages
from specjax.hardware import round_up
from specjax.linear.dense import Activation, Norm
from specjax.linear.int8 import Int8Weight


@dataclass(frozen=True)
class PackedWeight:
    """A matrix of `shape`, padded with zeros and stored as `specjax.cpu` describes."""

    panels: Shaped[Array, "*groups panels steps PANEL"]
    scales: Float[Array, "*groups padded_out"] | None
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def is_padded(self) -> bool:
        return bool(self.shape[-2] % PANEL or self.shape[-1] % LANES)


def _flatten(weight: PackedWeight) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    # `jax.grad` refuses integer leaves before it runs any other code of ours, and its advice,
    # `allow_int`, would leave every matrix without a gradient.
    caller = sys._getframe(1).f_back
    in_grad = caller is not None and caller.f_code.co_name == "value_and_grad_f"
    if in_grad and not jnp.issubdtype(weight.panels.dtype, jnp.floating):
        raise ValueError(
            "These weights are packed for the CPU's kernels, and have no gradient. "
            "Load the model with load_model(..., trainable=True)."
        )
    return (weight.panels, weight.scales), (weight.shape, weight.dtype)


def _flatten_with_keys(weight: PackedWeight) -> tuple[Any, tuple[Any, Any]]:
    arrays, static = _flatten(weight)
    return tuple(zip(map(jax.tree_util.GetAttrKey, ("panels", "scales")), arrays)), static


jax.tree_util.register_pytree_with_keys(
    PackedWeight,
    _flatten_with_keys,
    lambda static, arrays: PackedWeight(*[*arrays, *static]),
    _flatten,
)


def pack(weight: Array | np.ndarray | Int8Weight) -> PackedWeight:
    """Concrete weights are packed on the host, into memory that JAX takes over without a copy."""
    values, scales = (
        (weight.values, weight.scales) if isinstance(weight, Int8Weight) else (weight, None)
    )
    traced = isinstance(values, jax.core.Tracer)
    xp: Any = jnp if traced else np
    padded = _pad(xp, xp.asarray(values), PANEL, LANES)
    words = (padded if traced else np.ascontiguousarray(padded)).view(WORD_TYPES[values.dtype.name])
    panels: Any = words.reshape(*words.shape[:-2], -1, PANEL, words.shape[-1]).swapaxes(-1, -2)
    if not traced:
        panels, source = empty_on_huge_pages(panels.shape, panels.dtype), panels
        panels[...] = source
    scales = None if scales is None else _pad(xp, xp.asarray(scales), PANEL)
    return PackedWeight(panels, scales, tuple(weight.shape), np.dtype(weight.dtype))


def unpack(weight: PackedWeight) -> Array | Int8Weight:
    """The inverse of `pack`."""
    *groups, out, _ = weight.shape
    words = weight.panels.swapaxes(-1, -2).reshape(*groups, -1, weight.panels.shape[-2])
    scales = None if weight.scales is None else weight.scales[..., :out]
    return _from_words(weight, words[..., :out, :], scales)


def unpack_rows(weight: PackedWeight, ids: Int[Array, "*ids"]) -> Array | Int8Weight:
    """Some rows of `unpack(weight)`. Ids out of range are clipped."""
    ids = jnp.clip(ids, 0, weight.shape[0] - 1)
    scales = None if weight.scales is None else weight.scales[ids]
    return _from_words(weight, weight.panels[ids // PANEL, :, ids % PANEL], scales)


def _from_words(weight: PackedWeight, words: Array, scales: Array | None) -> Array | Int8Weight:
    values = words.view(weight.dtype if scales is None else jnp.int8)[..., : weight.shape[-1]]
    return values if scales is None else Int8Weight(values, scales, weight.dtype)


def _pad(xp: Any, array: Any, *multiples: int) -> Any:
    """Pads the last axes with zeros to multiples of these sizes."""
    multiples = (1,) * (array.ndim - len(multiples)) + multiples
    padding = [(0, -size % multiple) for size, multiple in zip(array.shape, multiples)]
    return xp.pad(array, padding) if any(after for _, after in padding) else array


def packed_product(
    x: Float[Array, "*rows in"],
    weight: PackedWeight,
    group_sizes: Int[Array, " groups"] | None = None,
    norm: Norm | None = None,
    residual: Float[Array, "*rows out"] | None = None,
    gate: Activation | None = None,
    cap: float | None = None,
    out_dtype: DTypeLike = jnp.float32,
) -> Float[Array, "*rows out"]:
    """One call of the kernel. A norm, a residual or a gate needs a weight without padding.

    `staged` and `blocks` are the kernel's scratch space. A residual has the type of `x` and `out`.
    """
    from specjax.cpu.launch import Absent, launch
    from specjax.cpu.tiles import staged_dtype
    from specjax.linear.cpu_kernel import BLOCK_ROWS, BLOCK_WORDS, PRODUCT

    x, gated = _pad(jnp, x, LANES), gate is not None
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    groups = 1 if group_sizes is None else len(group_sizes)
    columns = weight.panels.shape[-3] * PANEL // (1 + gated)
    narrow = x.dtype == out_dtype
    result = jax.ShapeDtypeStruct((*x.shape[:-1], columns), x.dtype if narrow else jnp.float32)
    written = launch(
        PRODUCT,
        rows=rows,
        width=width,
        columns=columns,
        groups=groups,
        gated=gated,
        gelu=gate == "gelu",
        cap=float(cap or 0),
        eps=0.0 if norm is None else float(norm.eps),
        rounds_twice=norm is not None and norm.offset is None,
        norm_offset=0.0 if norm is None else float(norm.offset or 0),
        x=x,
        panels=weight.panels,
        scales=Absent(jnp.float32) if weight.scales is None else weight.scales,
        norm=Absent(x.dtype) if norm is None else norm.scale.astype(x.dtype),
        residual=Absent(x.dtype) if residual is None else residual,
        group_sizes=Absent(jnp.int32) if group_sizes is None else group_sizes.astype(jnp.int32),
        out=result if narrow else Absent(x.dtype),
        float32_out=Absent(jnp.float32) if narrow else result,
        staged=jax.ShapeDtypeStruct((rows, round_up(width, CHUNK)), staged_dtype(x.dtype)),
        blocks=jax.ShapeDtypeStruct((1 + groups + rows // BLOCK_ROWS, BLOCK_WORDS), jnp.int32),
    )
    out = written["out" if narrow else "float32_out"]
    return out[..., : weight.shape[-2] // (1 + gated)].astype(out_dtype)
