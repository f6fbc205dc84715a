"""The products that layers call, whatever form the weight has."""

from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.linear import dense
from specjax.linear.dense import Norm
from specjax.linear.weights import Weight


def matmul(
    x: Float[Array, "*rows in"],
    weight: Weight,
    *,
    out_dtype: DTypeLike | None = None,
    norm: Norm | None = None,
    residual: Float[Array, "*rows out"] | None = None,
) -> Float[Array, "*rows out"]:
    """`residual + rms_norm(x, norm) @ weight.T`, accumulated in float32."""
    x = x if norm is None else dense.rms_norm(x, norm)
    result = dense.product(x, weight)
    return (result if residual is None else result + residual).astype(out_dtype or x.dtype)


def gated_matmul(
    x: Float[Array, "*rows in"], gate_up: Weight, *, norm: Norm | None = None
) -> Float[Array, "*rows half"]:
    """`silu(gate) * up`, where the weight holds the gate's rows and then the others."""
    x = x if norm is None else dense.rms_norm(x, norm)
    return dense.silu_gate(dense.product(x, gate_up)).astype(x.dtype)


def grouped_matmul(
    x: Float[Array, "rows in"],
    weight: Weight,
    group_sizes: Int[Array, " groups"],
    *,
    gated: bool = False,
    out_dtype: DTypeLike | None = None,
) -> Float[Array, "rows out"]:
    """Multiplies rows, sorted by group, with their group's matrix of `weight[groups, out, in]`."""
    result = dense.grouped_product(x, weight, group_sizes)
    return (dense.silu_gate(result) if gated else result).astype(out_dtype or x.dtype)
