"""What lies between a Gated DeltaNet's two products, around the delta rule."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from specjax.linear import Norm, rms_norm
from specjax.recurrent.delta_rule import Tokens, Values

LENGTH_EPS = 1e-6


@dataclass(frozen=True)
class DeltaNetConfig:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    eps: float

    @property
    def conv_widths(self) -> tuple[int, int, int]:
        """Of queries, keys and values."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the first product's parts: those three, the output's gate, beta and the decay."""
        return *self.conv_widths, self.conv_widths[2], self.value_heads, self.value_heads

    def share(self, devices: int) -> Self:
        """One device's heads."""
        heads = self.key_heads // devices, self.value_heads // devices
        return replace(self, key_heads=heads[0], value_heads=heads[1])


class DeltaNetWeights(NamedTuple):
    conv: Float[Array, "channels 1 taps"]
    log_rate: Float[Array, " value_heads"]
    step_bias: Float[Array, " value_heads"]
    norm_scale: Float[Array, " value_dim"]

    @classmethod
    def specs(cls, heads: tuple[str, ...] | None) -> "DeltaNetWeights":
        return cls._make([P(heads), P(heads), P(heads), P()])


class Projected(NamedTuple):
    """The first product's output on one device, with its gates worked out."""

    conv_inputs: Float[Array, "*tokens channels"]
    output_gate: Float[Array, "*tokens width"]
    log_decay: Float[Array, "*tokens h r"]
    beta: Float[Array, "*tokens h r"]

    @classmethod
    def of(cls, config: DeltaNetConfig, weights: DeltaNetWeights, joined: Array) -> Self:
        sizes = sum(config.conv_widths), *config.widths[3:]
        conv_inputs, output_gate, *gates = jax.lax.split(joined, sizes, joined.ndim - 1)
        b, a, log_rate, bias = (
            x.astype(jnp.float32).reshape(*x.shape[:-1], config.key_heads, -1)
            for x in (*gates, weights.log_rate, weights.step_bias)
        )
        log_decay = -jnp.exp(log_rate) * jax.nn.softplus(a + bias)
        return cls(conv_inputs, output_gate, log_decay, jax.nn.sigmoid(b))

    def tokens(self, config: DeltaNetConfig, weights: DeltaNetWeights, taps: list[Array]) -> Tokens:
        """`taps` are the convolution's inputs for each token, with its own last."""
        kernel = weights.conv[:, 0].astype(jnp.float32)
        mixed = jax.nn.silu(jnp.asarray(sum(x * kernel[:, i] for i, x in enumerate(taps))))
        q, k, v = jax.lax.split(mixed, config.conv_widths, mixed.ndim - 1)
        q, k = (_unit_length(x.reshape(*x.shape[:-1], config.key_heads, -1)) for x in (q, k))
        v = v.reshape(*self.beta.shape, -1)
        return Tokens(q * config.key_dim**-0.5, k, v, self.log_decay, self.beta)

    def gated(self, config: DeltaNetConfig, weights: DeltaNetWeights, outputs: Values) -> Array:
        """The second product's input."""
        gate = self.output_gate
        normed = rms_norm(outputs, Norm(weights.norm_scale, config.eps)).reshape(gate.shape)
        return (normed * jax.nn.silu(gate.astype(jnp.float32))).astype(gate.dtype)


def _unit_length(x: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + LENGTH_EPS)
