"""The parts of every layer. Each constructor takes its checkpoint name and gives a blueprint."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.linear import Norm, Weight, gated_matmul, matmul, rms_norm
from specjax.linear.dense import ACTIVATIONS, Activation
from specjax.models.config import ModelConfig
from specjax.models.specs import WeightSpec
from specjax.models.weights import separate, unwrap


def parameter(name: str, *shape: int, **options: Any) -> nnx.Param[Any]:
    return nnx.Param(WeightSpec.of(name, *shape, **options))


class RMSNorm(nnx.Module):
    def __init__(self, name: str, config: ModelConfig, width: int | None = None) -> None:
        self.eps, self.offset = config.rms_norm_eps, config.norm_offset
        init = "zeros" if self.offset else "ones"
        self.weight = parameter(f"{name}.weight", width or config.hidden_size, init=init)

    @property
    def parameters(self) -> Norm:
        """The form in which a product applies the norm to its input."""
        return Norm(self.weight.get_value(), self.eps, self.offset)

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        return rms_norm(x, self.parameters)


class Linear(nnx.Module):
    """`x @ weight.T + bias`, for one projection or for several of one input in a single product.

    `outputs` gives each projection's name and width. `options` go to its `WeightSpec`. The product
    runs in the type of `x`, so float32 weights can be trained with bfloat16 arithmetic.
    """

    def __init__(
        self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False, **options: Any
    ) -> None:
        parts = tuple((f"{name}.weight", (width, inputs)) for name, width in outputs.items())
        spec = WeightSpec(parts, **{"form": "matrix", **options})
        biases = tuple((f"{name}.bias", (width,)) for name, width in outputs.items())
        bias_spec = WeightSpec(biases, spec.axes[:1], spec.units, init="zeros")
        self.weight: nnx.Param[Any] = nnx.Param(spec)
        self.bias = nnx.Param(bias_spec) if bias else None
        self.widths = spec.section_rows

    def matrix(self, dtype: DTypeLike) -> Weight:
        """The weight, ready for a product with activations of `dtype`."""
        weight, _ = unwrap(self.weight.get_value())
        return weight.astype(dtype) if isinstance(weight, jax.Array) else weight

    def __call__(
        self,
        x: Float[Array, "*tokens in"],
        *,
        norm: RMSNorm | None = None,
        residual: Float[Array, "*tokens out"] | None = None,
        out_dtype: DTypeLike | None = None,
    ) -> Float[Array, "*tokens out"]:
        """`residual + linear(norm(x))`, which a device may do in one kernel."""
        y = matmul(
            x,
            self.matrix(x.dtype),
            norm=norm.parameters if norm else None,
            residual=residual,
            out_dtype=out_dtype,
        )
        return y if self.bias is None else y + unwrap(self.bias.get_value())[0].astype(y.dtype)

    def each(self, x: Float[Array, "*tokens in"], *, norm: RMSNorm | None = None) -> list[Array]:
        """The output of each projection."""
        _, runs = unwrap(self.weight.get_value())
        return separate(self(x, norm=norm), self.widths, runs, axis=-1)

    def gated(
        self, x: Float[Array, "*tokens in"], activation: Activation, *, norm: RMSNorm | None = None
    ) -> Float[Array, "*tokens half"]:
        """`activation(first projection) * second projection`."""
        _, runs = unwrap(self.weight.get_value())
        if runs == 1 and self.bias is None:
            parameters = norm.parameters if norm else None
            return gated_matmul(x, self.matrix(x.dtype), norm=parameters, activation=activation)
        gate, up = self.each(x, norm=norm)
        return (ACTIVATIONS[activation](gate.astype(jnp.float32)) * up).astype(x.dtype)


class MLP(nnx.Module):
    def __init__(self, name: str, config: ModelConfig, width: int, *, bias: bool = False) -> None:
        hidden_size, self.activation = config.hidden_size, config.activation
        gate_up = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self.gate_up_proj = Linear(gate_up, hidden_size, bias=bias, axes=("mlp", "hidden"))
        down = {f"{name}.down_proj": hidden_size}
        self.down_proj = Linear(down, width, bias=bias, axes=("hidden", "mlp"))

    def __call__(
        self,
        x: Float[Array, "*tokens hidden"],
        *,
        norm: RMSNorm | None = None,
        residual: Float[Array, "*tokens hidden"] | None = None,
    ) -> Float[Array, "*tokens hidden"]:
        return self.down_proj(
            self.gate_up_proj.gated(x, self.activation, norm=norm), residual=residual
        )
