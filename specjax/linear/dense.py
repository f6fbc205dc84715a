"""The products in plain XLA. They define the right answer, and serve gradients."""

from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Int8

from specjax.hardware import hardware, is_gpu, precision_for, predates_ampere
from specjax.linear.int8 import INT8_LIMIT, Int8Weight

Activation = Literal["silu", "gelu"]
ACTIVATIONS: dict[str, Any] = {"silu": jax.nn.silu, "gelu": partial(jax.nn.gelu, approximate=True)}

_DIGITS, _BASE = 3, 2 * INT8_LIMIT
_MANY_ROWS = 512  # With fewer, widening a weight for one product costs more than it saves.


class Norm(NamedTuple):
    """An RMS norm's parameters."""

    scale: Float[Array, " width"]
    eps: float
    offset: float | None = None
    """If given, the factor is `offset + scale`, and is applied before rounding."""


def rms_norm(x: Float[Array, "*rows width"], norm: Norm) -> Float[Array, "*rows width"]:
    """Normalizes in float32, and rounds where transformers does."""
    wide = x.astype(jnp.float32)
    return apply_norm(x, jnp.mean(wide * wide, axis=-1, keepdims=True), norm)


def apply_norm(x: Array, mean_square: Array, norm: Norm) -> Array:
    """Elementwise, so that it runs in XLA and in a kernel."""
    unit = x.astype(jnp.float32) * jax.lax.rsqrt(mean_square + norm.eps)
    if norm.offset is None:
        return unit.astype(x.dtype) * norm.scale.astype(x.dtype)
    return (unit * (norm.scale.astype(jnp.float32) + norm.offset)).astype(x.dtype)


def gate(activation: Activation, both: Float[Array, "*rows double"]) -> Float[Array, "*rows half"]:
    first, second = jnp.split(both.astype(jnp.float32), 2, axis=-1)
    return ACTIVATIONS[activation](first) * second


def soft_cap(x: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(x / cap) if cap else x


def product(
    x: Float[Array, "*rows in"], weight: Array | Int8Weight, dtype: DTypeLike = jnp.float32
) -> Float[Array, "*rows out"]:
    """`x @ weight.T`, summed in float32, and given in that or in `dtype`."""
    if x.size == x.shape[-1] and hardware() != "tpu":
        # For one row, XLA:CPU is ten times slower, and XLA:GPU widens the weight in memory.
        padded = jnp.pad(x.reshape(1, -1), ((0, 1), (0, 0)))
        return product(padded, weight, dtype)[0].reshape(*x.shape[:-1], -1)
    if isinstance(weight, Int8Weight):
        if needs_integers(x, weight.values):
            return integer_product("...k,nk->...n", x, weight.values) * weight.scales
        return product(x, weight.values.astype(x.dtype)) * weight.scales
    if is_gpu() and dtype == x.dtype:  # cuBLAS then rounds, and adds a residual, in one launch.
        return _contract(x, weight, dtype, may_widen=False)
    return _wide_product(x, weight)


def needs_integers(x: Array, weight: Array) -> bool:
    """Whether XLA would widen this weight in memory."""
    return weight.dtype == jnp.int8 and x.dtype == jnp.float16 and predates_ampere()


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def integer_product(spec: str, x: Array, codes: Int8[Array, "..."]) -> Array:
    """An `einsum` over `x`'s last axis that leaves `codes` as they are, in float32.

    Each row is written as three int8 digits, which is 23 bits of its largest entry.
    """
    x = x.astype(jnp.float32)
    unit = jnp.maximum(jnp.abs(x).max(axis=-1, keepdims=True), 1e-30) / INT8_LIMIT
    rest, digits = x / unit, []
    for _ in range(_DIGITS):
        digits.append(jnp.round(rest))
        rest = (rest - digits[-1]) * _BASE
    stacked = jnp.stack(digits).astype(jnp.int8)
    sums = jnp.einsum(
        "d" + spec.replace("->", "->d"), stacked, codes, preferred_element_type=jnp.int32
    )
    return unit * sum(sums[place] * float(_BASE) ** -place for place in range(_DIGITS))


@integer_product.defjvp
def _tangent_without_rounding(spec: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    operands = tangents[0].astype(jnp.float32), primals[1].astype(jnp.float32)
    return integer_product(spec, *primals), jnp.einsum(spec, *operands)


def _contract(x: Array, weight: Array, dtype: DTypeLike, *, may_widen: bool) -> Array:
    if may_widen and x.dtype == jnp.bfloat16 and _emulates_bfloat16():
        wide = x.astype(jnp.float32), weight.astype(jnp.float32)
        return _contract(*wide, jnp.float32, may_widen=False).astype(dtype)
    return jnp.einsum(
        "...k,nk->...n", x, weight, precision=precision_for(x.dtype), preferred_element_type=dtype
    )


def _emulates_bfloat16() -> bool:
    """On x86 without bf16 instructions, XLA's products give the same in float32, and sooner."""
    if hardware() != "cpu":
        return False
    try:
        from specjax.cpu.native import target_has
        from specjax.cpu.vectors import HAS_BF16
    except Exception:  # These products are what is left when Numba is missing or broken.
        return False
    return target_has("avx2") and not HAS_BF16


@jax.custom_jvp
def _wide_product(x: Array, weight: Array) -> Array:
    return _contract(x, weight, jnp.float32, may_widen=x.size >= _MANY_ROWS * x.shape[-1])


@partial(_wide_product.defjvp, symbolic_zeros=True)
def _narrow_tangent(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    """A float32 cotangent would make both backward products float32, at half the speed or less."""
    (x, weight), (x_dot, weight_dot) = primals, tangents
    pairs = [(x_dot, weight), (x, weight_dot)]
    live = [pair for pair in pairs if not any(isinstance(part, SymbolicZero) for part in pair)]
    contract = partial(_contract, may_widen=True)  # The passes share each widened operand.
    tangent = reduce(jnp.add, [contract(*pair, x.dtype) for pair in live])
    return contract(x, weight, jnp.float32), tangent.astype(jnp.float32)


def gathered_product(
    x: Float[Array, "rows in"], weight: Array | Int8Weight, groups: Int[Array, " rows"]
) -> Float[Array, "rows out"]:
    """Each row times its group's matrix. Unlike a product, a sum reads those without a copy."""
    if isinstance(weight, Int8Weight):
        return gathered_product(x, weight.values, groups) * weight.scales[groups]
    return (weight[groups].astype(jnp.float32) * x[:, None].astype(jnp.float32)).sum(axis=-1)


def grouped_product(
    x: Float[Array, "rows in"], weight: Array | Int8Weight, group_sizes: Int[Array, " groups"]
) -> Float[Array, "rows out"]:
    """Each group of rows times its own matrix, in float32. Rows past the last group give 0."""
    if isinstance(weight, Int8Weight):
        groups = jnp.searchsorted(jnp.cumsum(group_sizes), jnp.arange(len(x)), side="right")
        scales = jnp.take(weight.scales, groups, axis=0, mode="clip")
        return grouped_product(x, weight.values.astype(x.dtype), group_sizes) * scales
    return jax.lax.ragged_dot(
        x,
        weight.swapaxes(1, 2),
        group_sizes.astype(jnp.int32),
        precision=precision_for(x.dtype),
        preferred_element_type=jnp.float32,
    )
