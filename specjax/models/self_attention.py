"""The projections, norms and rotations around a layer's attention."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax.nn import sigmoid
from jaxtyping import Array, Float

from specjax.attention import PagedCache, RaggedBatch
from specjax.attention.rotary import Angles, Heads, Projection, Rotation
from specjax.linear import Norm, rms_norm
from specjax.models.config import AttentionConfig, ModelConfig
from specjax.models.layers import Linear, RMSNorm, parameter
from specjax.models.weights import unwrap

Inputs = Float[Array, "*tokens in"]


class Attention(nnx.Module):
    """Q, K and V come from one product, unless `separate_query` says that their inputs differ.

    Without `owns_kv` there is only Q: the layer reads another layer's keys and values.
    """

    def __init__(
        self,
        name: str,
        model: ModelConfig,
        config: AttentionConfig,
        *,
        input_size: int | None = None,
        separate_query: bool = False,
        owns_kv: bool = True,
    ) -> None:
        heads, kv_heads, dim = config.num_heads, config.num_kv_heads, config.head_dim
        query = {f"{name}.q_proj": heads * dim * (1 + config.output_gate)}
        parts = "k" if config.keys_as_values else "kv"
        key_value = {f"{name}.{part}_proj": kv_heads * dim for part in parts}

        def into_heads(outputs: dict[str, int], units: int) -> Linear:
            inputs = input_size or model.hidden_size
            return Linear(outputs, inputs, bias=config.qkv_bias, axes=("heads", None), units=units)

        joined = owns_kv and not separate_query
        self.qkv_proj = into_heads(query | key_value, kv_heads) if joined else None
        self.q_proj = None if joined else into_heads(query, heads)
        self.kv_proj = into_heads(key_value, kv_heads) if owns_kv and not joined else None
        self.o_proj = Linear(
            {f"{name}.o_proj": model.hidden_size},
            heads * dim,
            bias=config.output_bias,
            axes=("hidden", "heads"),
            units=heads,
        )
        self.q_norm, self.k_norm = (
            RMSNorm(f"{name}.{norm}", model, dim) if config.qk_norm and is_needed else None
            for norm, is_needed in zip(config.qk_norm_names, (True, owns_kv or config.own_key_norm))
        )
        self.sinks = parameter(f"{name}.sinks", heads, init="zeros") if config.sinks else None
        self.config, self.eps, self.norm_offset = config, model.rms_norm_eps, model.norm_offset

    @property
    def scoring(self) -> tuple[float | None, Array | None]:
        """The scale and the sinks to attend with."""
        return self.config.scale, None if self.sinks is None else self.sinks.get_value()

    def __call__(
        self,
        x: Inputs,
        angles: Angles,
        attend: Callable[..., Heads],
        *,
        norm: RMSNorm | None = None,
    ) -> Heads:
        """`attend(q, k, v)` on `norm(x)`, or `attend(q)` in a layer without keys of its own."""
        if self.qkv_proj is not None:
            qkv, gate = self._projection(x, angles, norm)
            q, *kv = qkv.heads()
        else:
            assert self.q_proj is not None
            q, gate = self._without_gate(self._heads(self.q_proj(x, norm=norm)))
            q = self._rotations(angles)[0](q)
            kv = [] if self.kv_proj is None else [*self.key_value(x, angles, norm=norm)]
        if self.k_norm and self.config.own_key_norm:
            q *= self.k_norm.parameters.scale.astype(q.dtype)
        return _gated(attend(q, *kv), gate)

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
        batch = batch.in_pool(cache.slides)
        if self.qkv_proj is not None and not self.config.own_key_norm:
            qkv, gate = self._projection(x, angles, norm)
            attended, cache = cache.write_and_attend(batch, qkv, *self.scoring)
            return _gated(attended, gate), cache

        def attend(q: Heads, *kv: Heads) -> Heads:
            nonlocal cache
            cache = cache.write(batch, *kv) if kv else cache
            return cache.attend(q, batch, *self.scoring)

        return self(x, angles, attend, norm=norm), cache

    def key_value(
        self, x: Inputs, angles: Angles, *, norm: RMSNorm | None = None
    ) -> tuple[Heads, Heads]:
        assert self.kv_proj is not None, "needs separate_query"
        k, v = map(self._heads, self.kv_proj.each(x, norm=norm))
        return self._rotations(angles)[1](k), v

    def output(
        self, attended: Heads, *, residual: Float[Array, "*tokens hidden"] | None = None
    ) -> Float[Array, "*tokens hidden"]:
        return self.o_proj(attended.reshape(*attended.shape[:-2], -1), residual=residual)

    def _heads(self, x: Float[Array, "*tokens width"]) -> Heads:
        return x.reshape(*x.shape[:-1], -1, self.config.head_dim)

    def _without_gate(self, heads: Heads) -> tuple[Heads, Heads | None]:
        """Each query head is followed by its gate."""
        if not self.config.output_gate:
            return heads, None
        pairs = heads.reshape(*heads.shape[:-2], -1, 2, heads.shape[-1])
        return pairs[..., 0, :], pairs[..., 1, :]

    def _projection(
        self, x: Inputs, angles: Angles, norm: RMSNorm | None
    ) -> tuple[Projection, Heads | None]:
        assert self.qkv_proj is not None
        config, (_, runs) = self.config, unwrap(self.qkv_proj.weight.get_value())
        joined = self.qkv_proj(x, norm=norm).reshape(*x.shape[:-1], runs, -1, config.head_dim)
        kv_heads, gate = config.num_kv_heads // runs, None
        if config.output_gate or config.value_norm:
            first_key = self.qkv_proj.widths[0] // config.head_dim // runs
            q, gate = self._without_gate(joined[..., :first_key, :])
            k, v = joined[..., first_key : first_key + kv_heads, :], joined[..., -kv_heads:, :]
            v = rms_norm(v, Norm(jnp.ones(()), self.eps)) if config.value_norm else v
            joined = jnp.concatenate([q, k, v], axis=-2)
        return Projection(joined, *self._rotations(angles), kv_heads), gate

    # With `own_key_norm` the cache holds keys of unit RMS, and each layer moves its norm's weight
    # over to its queries, which gives the same scores.
    def _rotations(self, angles: Angles) -> tuple[Rotation, Rotation]:
        query, key = (n.parameters.scale if n else None for n in (self.q_norm, self.k_norm))
        if key is not None and self.config.own_key_norm:
            key = jnp.ones_like(key)
        options = self.eps, self.config.qk_norm == "after_rope", self.norm_offset
        return Rotation(angles, query, *options), Rotation(angles, key, *options)


def _gated(attended: Heads, gate: Heads | None) -> Heads:
    if gate is None:
        return attended
    shares = sigmoid(gate.astype(jnp.float32)).reshape(attended.shape)
    return (attended * shares).astype(attended.dtype)
