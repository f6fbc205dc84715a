"""The layers of a decoder. Each constructor takes its checkpoint name and gives a blueprint."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.attention import PagedCache, RaggedBatch
from specjax.attention.rotary import Angles, Heads, Projection, Rotation
from specjax.linear import Norm, Weight, gated_matmul, matmul, rms_norm
from specjax.models.config import ModelConfig
from specjax.models.specs import WeightSpec
from specjax.models.weights import separate, unwrap


class RMSNorm(nnx.Module):
    def __init__(self, name: str, width: int, eps: float) -> None:
        self.weight: nnx.Param[Any] = nnx.Param(WeightSpec.of(f"{name}.weight", width, init="ones"))
        self.eps = eps

    @property
    def parameters(self) -> Norm:
        """The form in which a product applies the norm to its input."""
        return Norm(self.weight.get_value(), self.eps)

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
        bias_spec = WeightSpec(biases, spec.axes[:1], spec.grain, init="zeros")
        self.weight: nnx.Param[Any] = nnx.Param(spec)
        self.bias = nnx.Param(bias_spec) if bias else None
        self.widths = spec.part_rows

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
        self, x: Float[Array, "*tokens in"], *, norm: RMSNorm | None = None
    ) -> Float[Array, "*tokens half"]:
        """`silu(first projection) * second projection`."""
        _, runs = unwrap(self.weight.get_value())
        if runs == 1 and self.bias is None:
            return gated_matmul(x, self.matrix(x.dtype), norm=norm.parameters if norm else None)
        gate, up = self.each(x, norm=norm)
        return (jax.nn.silu(gate.astype(jnp.float32)) * up).astype(x.dtype)


class MLP(nnx.Module):
    def __init__(self, name: str, hidden_size: int, width: int, *, bias: bool = False) -> None:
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
        return self.down_proj(self.gate_up_proj.gated(x, norm=norm), residual=residual)


class Attention(nnx.Module):
    """The projections around attention, with RoPE and QK-norm. The caller does the attending.

    Q, K and V come from one product, unless `separate_query` says that they have different inputs.
    Without `owns_kv` there is only Q: the layer reads another layer's keys and values.
    """

    def __init__(
        self,
        name: str,
        config: ModelConfig,
        *,
        input_size: int | None = None,
        separate_query: bool = False,
        owns_kv: bool = True,
    ) -> None:
        dim, eps = config.head_dim, config.rms_norm_eps
        width, kv_width = config.num_heads * dim, config.num_kv_heads * dim
        query = {f"{name}.q_proj": width}
        key_value = {f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}

        def into_heads(outputs: dict[str, int]) -> Linear:
            inputs = input_size or config.hidden_size
            return Linear(outputs, inputs, bias=config.qkv_bias, axes=("heads", None), grain=dim)

        joined = owns_kv and not separate_query
        self.qkv_proj = into_heads(query | key_value) if joined else None
        self.q_proj = None if joined else into_heads(query)
        self.kv_proj = into_heads(key_value) if owns_kv and not joined else None
        self.o_proj = Linear(
            {f"{name}.o_proj": config.hidden_size},
            width,
            bias=config.output_bias,
            axes=("hidden", "heads"),
            grain=dim,
        )
        norms = ("query_layernorm", "key_layernorm") if config.is_hunyuan else ("q_norm", "k_norm")
        self.q_norm, self.k_norm = (
            RMSNorm(f"{name}.{norm}", dim, eps) if config.qk_norm else None for norm in norms
        )
        self.head_dim, self.eps = dim, eps
        self.norm_after_rope = config.qk_norm == "after_rope"
        self.layers_share_keys = config.num_kv_layers < config.num_layers

    def project(
        self, x: Float[Array, "*tokens in"], angles: Angles, *, norm: RMSNorm | None = None
    ) -> tuple[Heads, Heads, Heads]:
        """Q, K and V of `norm(x)`, ready to attend and to be cached."""
        if self.qkv_proj is None:
            return self.query(x, angles, norm=norm), *self.key_value(x, angles, norm=norm)
        q, k, v = self._projection(x, angles, norm).heads()
        return self._with_key_scale(q), k, v

    def over_cache(
        self,
        x: Float[Array, "T in"],
        angles: Angles,
        batch: RaggedBatch,
        cache: PagedCache,
        *,
        norm: RMSNorm | None = None,
    ) -> tuple[Heads, PagedCache]:
        """Attends through `cache`, which is another layer's unless this one owns its K and V."""
        if self.qkv_proj is None and self.kv_proj is None:
            return cache.attend(self.query(x, angles, norm=norm), batch), cache
        if self.qkv_proj is not None and not self.layers_share_keys:
            return cache.write_and_attend(batch, self._projection(x, angles, norm))
        q, k, v = self.project(x, angles, norm=norm)
        cache = cache.write(batch, k, v)
        return cache.attend(q, batch), cache

    def query(
        self, x: Float[Array, "*tokens in"], angles: Angles, *, norm: RMSNorm | None = None
    ) -> Heads:
        assert self.q_proj is not None, "needs separate_query"
        rotate, _ = self._rotations(angles)
        return self._with_key_scale(rotate(self._heads(self.q_proj(x, norm=norm))))

    def key_value(
        self, x: Float[Array, "*tokens in"], angles: Angles, *, norm: RMSNorm | None = None
    ) -> tuple[Heads, Heads]:
        assert self.kv_proj is not None, "needs separate_query"
        k, v = map(self._heads, self.kv_proj.each(x, norm=norm))
        _, rotate = self._rotations(angles)
        return rotate(k), v

    def output(
        self, attended: Heads, *, residual: Float[Array, "*tokens hidden"] | None = None
    ) -> Float[Array, "*tokens hidden"]:
        return self.o_proj(attended.reshape(*attended.shape[:-2], -1), residual=residual)

    def _heads(self, x: Float[Array, "*tokens width"]) -> Heads:
        return x.reshape(*x.shape[:-1], -1, self.head_dim)

    def _projection(self, x: Array, angles: Angles, norm: RMSNorm | None) -> Projection:
        assert self.qkv_proj is not None
        _, runs = unwrap(self.qkv_proj.weight.get_value())
        joined = self.qkv_proj(x, norm=norm).reshape(*x.shape[:-1], runs, -1, self.head_dim)
        kv_heads = self.qkv_proj.widths[1] // self.head_dim // runs
        return Projection(joined, *self._rotations(angles), kv_heads)

    # Layers that share keys each have their own key norm. The cache then holds keys of unit RMS,
    # and each layer moves its norm's weight over to its queries, which gives the same scores.
    def _rotations(self, angles: Angles) -> tuple[Rotation, Rotation]:
        query, key = (n.parameters.scale if n else None for n in (self.q_norm, self.k_norm))
        if key is not None and self.layers_share_keys:
            key = jnp.ones_like(key)
        options = self.eps, self.norm_after_rope
        return Rotation(angles, query, *options), Rotation(angles, key, *options)

    def _with_key_scale(self, q: Heads) -> Heads:
        if self.k_norm and self.layers_share_keys:
            return q * self.k_norm.parameters.scale.astype(q.dtype)
        return q
