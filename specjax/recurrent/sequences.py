"""Gated DeltaNet over whole rows, which may hold several documents."""

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Int

from specjax.attention.pattern import pad_axis
from specjax.attention.sharding import head_axes, per_device, row_axes
from specjax.hardware import precision_for
from specjax.recurrent import delta_rule
from specjax.recurrent.mixing import DeltaNetConfig, DeltaNetWeights, Projected


def mix_sequences(
    config: DeltaNetConfig,
    weights: DeltaNetWeights,
    joined: Float[Array, "B T width"],
    documents: Int[Array, "B T"] | None,
    mesh: Mesh | None,
) -> Float[Array, "B T values"]:
    """The state and the convolution start afresh wherever the document's id changes."""

    def on_own_heads(weights: DeltaNetWeights, joined: Array, documents: Array) -> Array:
        own = config.share(sum(config.widths) // joined.shape[-1])
        return _mix(own, weights, joined, documents)

    documents = jnp.zeros(joined.shape[:2], jnp.int32) if documents is None else documents
    rows, heads = row_axes(mesh, len(joined)), head_axes(mesh, config.key_heads)
    specs = DeltaNetWeights.specs(heads), P(rows, None, heads), P(rows)
    return per_device(on_own_heads, mesh, specs, specs[1])(weights, joined, documents)


def _mix(config: DeltaNetConfig, weights: DeltaNetWeights, joined: Array, ids: Array) -> Array:
    rows, length = ids.shape
    # Numbered from 1, since a row's start and the last chunk's end are padded with 0.
    runs = 1 + jnp.cumsum(jnp.diff(ids, axis=1, prepend=ids[:, :1]) != 0, axis=1)
    projected, size = Projected.of(config, weights, joined), min(delta_rule.CHUNK_TOKENS, length)

    def earlier(x: Array, distance: int) -> Array:
        return jnp.pad(x, [(0, 0), (distance, 0)] + [(0, 0)] * (x.ndim - 2))[:, :length]

    def in_chunks(x: Array) -> Array:
        return pad_axis(x, 1, size).reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1)

    taps = [
        jnp.where((earlier(runs, back) == runs)[..., None], earlier(projected.conv_inputs, back), 0)
        for back in reversed(range(config.conv_taps))
    ]
    tokens = jax.tree.map(in_chunks, projected.tokens(config, weights, taps))
    own, before = in_chunks(runs), in_chunks(earlier(runs, 1))[..., :1]
    sees = jnp.tri(size, dtype=bool) & (own[..., None] == own[..., None, :])
    state = jnp.zeros((rows, *projected.beta.shape[2:], config.value_dim, config.key_dim))
    _, outputs = jax.lax.scan(
        lambda state, chunk: delta_rule.advance(chunk, state, precision_for(joined.dtype)),
        state,
        delta_rule.prepare(tokens, sees, inherits=own == before),
    )
    outputs = outputs.swapaxes(0, 1).reshape(rows, -1, *outputs.shape[3:])[:, :length]
    return projected.gated(config, weights, outputs)
