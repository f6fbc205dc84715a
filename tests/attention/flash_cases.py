"""Inputs for `flash_attention`, and the dense float32 answer."""

import functools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from specjax.attention import (
    FlashAttentionConfig,
    and_masks,
    causal_mask,
    document_mask,
    flash_attention,
)
from specjax.attention.dropout import dropout_factor, query_seeds

TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}


@dataclass
class FlashCase:
    q_len: int
    kv_len: int
    dtype: str = "float32"
    batch: int = 1
    heads: int = 2
    kv_heads: int = 1
    head_dim: int = 64
    config: FlashAttentionConfig = field(default_factory=FlashAttentionConfig)
    mask_mod: object = None
    sinks: object = None

    def __post_init__(self):
        rng = np.random.default_rng(0)
        q_shape = (self.batch, self.q_len, self.heads, self.head_dim)
        kv_shape = (self.batch, self.kv_len, self.kv_heads, self.head_dim)
        self.q, self.k, self.v, self.d_out = (
            rng.normal(size=shape).astype(jnp.dtype(self.dtype))
            for shape in (q_shape, kv_shape, kv_shape, q_shape)
        )

    def attention(self, implementation, **options):
        options |= {"mask": self.mask_mod, "implementation": implementation}
        return lambda q, k, v, sinks=None: flash_attention(
            q, k, v, self.config, sinks=sinks, dropout_key=jax.random.key(7), **options
        )

    def with_gradients(self, attention):
        """The output and the gradients of q, k, v and any sinks."""

        def run(d_out, *inputs):
            out, pullback = jax.vjp(attention, *inputs)
            return out, *pullback(d_out.astype(out.dtype))

        sinks = () if self.sinks is None else (self.sinks,)
        return jax.jit(run)(self.d_out, self.q, self.k, self.v, *sinks)

    @jax.default_matmul_precision("highest")
    def dense(self, q, k, v, sinks=None):
        q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
        k, v = (jnp.repeat(x, self.heads // self.kv_heads, axis=2) for x in (k, v))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * (self.config.scale or self.head_dim**-0.5)
        b, h, query, key = jnp.indices(scores.shape)
        mask = key <= query + (self.kv_len - self.q_len if self.config.is_causal else self.kv_len)
        if self.mask_mod:
            mask &= self.mask_mod(b, h, query, key)
        scores = jnp.where(mask, scores, -1e30)
        if sinks is not None:
            scores = jnp.concatenate([scores, sinks.astype(jnp.float32)[h[..., :1]]], axis=-1)
        probs = jax.nn.softmax(scores)[..., : self.kv_len] * mask
        if self.config.dropout:
            seeds = query_seeds(jax.random.key(7), *scores.shape[:3])
            probs *= dropout_factor(seeds[..., None], key, self.config.dropout)
        return jnp.einsum("bhqk,bkhd->bqhd", probs, v)

    def check(self, attention):
        results = self.with_gradients(attention)
        names = ("out", "dq", "dk", "dv", "d_sinks")
        for name, result, expected in zip(names, results, self.with_gradients(self.dense)):
            assert result.dtype == self.dtype
            result, expected = (np.asarray(x, np.float32) for x in (result, expected))
            tolerance = TOLERANCES[self.dtype] * max(np.abs(expected).max(), 1)
            np.testing.assert_allclose(result, expected, atol=tolerance, err_msg=name)
        return results


def tracing_for(device_kind):
    """A context in which functions are traced as if for such a device."""
    device = jax.sharding.AbstractDevice(device_kind, 1, "tpu" if "TPU" in device_kind else "gpu")
    mesh = jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


def training_step(head_dim, config, masked=False, dtype="bfloat16", length=4096):
    """A forward and backward pass at a real size, and its abstract arguments."""

    def step(q, k, v, ids, key):
        mask = and_masks(causal_mask, document_mask(ids)) if masked else None
        attention = functools.partial(flash_attention, config=config, mask=mask, dropout_key=key)
        out, pullback = jax.vjp(attention, q, k, v)
        return pullback(out)

    q, kv = (jax.ShapeDtypeStruct((2, length, heads, head_dim), dtype) for heads in (8, 2))
    ids, key = jax.ShapeDtypeStruct((2, length), "int32"), jax.ShapeDtypeStruct((2,), "uint32")
    return step, (q, kv, kv, ids, key)
