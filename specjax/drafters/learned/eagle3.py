"""EAGLE-3. Row t pairs the target's states at t with token t + 1, and predicts token t + 2."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from specjax.attention.rotary import Heads
from specjax.drafters.learned.attending import attend_packed, layer_masks
from specjax.drafters.learned.config import DrafterConfig
from specjax.drafters.learned.network import (
    Attend,
    ChainNetwork,
    ChainStart,
    Documents,
    Hidden,
    Rows,
    Tapped,
    norm_of,
)
from specjax.models import Angles, Decoder, DecoderLayer, Linear


class EagleLayer(DecoderLayer):
    """A decoder layer whose attention may read the token's embedding beside the stream."""

    def __init__(self, config: DrafterConfig, index: int) -> None:
        name, decoder = f"layers.{index}", config.decoder
        reads_token = index == 0 or config.token_in_every_layer
        width = decoder.hidden_size * (2 if reads_token else 1)
        # With a product of its own, Q costs nothing where only the cache is filled.
        super().__init__(
            name, decoder, decoder.layers[index], input_size=width, separate_query=True
        )
        self.hidden_norm = norm_of(config, f"{name}.hidden_norm") if reads_token else None
        self.norm_before_residual = config.norm_before_residual

    def step(
        self, hidden: Hidden, embedded: Hidden, angles: Angles, attend: Callable[..., Heads]
    ) -> Hidden:
        if self.hidden_norm is None:
            return self.finish(
                hidden, self.self_attn(hidden, angles, attend, norm=self.input_layernorm)
            )
        normed = self.hidden_norm(hidden)
        both = jnp.concatenate([self.input_layernorm(embedded), normed], axis=-1)
        residual = normed if self.norm_before_residual else hidden
        return self.finish(residual, self.self_attn(both, angles, attend))


class FeedbackNetwork(ChainNetwork):
    """All steps share their layers and their cache, and each reads the output of the one before."""

    layers: Any

    def fuse(self, target: Decoder, tapped: Tapped) -> Hidden:
        """The first step's input, where later steps take the feedback."""
        raise NotImplementedError

    def __call__(
        self,
        embedded: Hidden,
        hidden: Hidden,
        positions: Int[Array, "*tokens"],
        attend: Attend,
        mesh: Mesh | None = None,
    ) -> tuple[Hidden, Hidden]:
        """One step: the head's input, and the feedback for the next step."""
        raise NotImplementedError

    def start_chains(self, target: Decoder, docs: Documents, steps: int) -> ChainStart:
        """Every row gives its first keys and values. XLA drops the rest of the last layer."""
        (batch, length), context = docs.token_ids.shape, []
        masks = layer_masks(self.config, partial(sees_earlier_row, docs), batch, length, length)

        def attend(layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
            context.append((k, v))
            return attend_packed(q, k, v, masks[layer])

        fused = self.fuse(target, docs.tapped)
        self(
            self.embed(target, docs.tokens_ahead(1), True),
            fused,
            docs.positions,
            attend,
            target.mesh,
        )
        return ChainStart(fused, context)

    def run_chains(
        self, target: Decoder, docs: Documents, start: ChainStart, rows: Rows, steps: int
    ) -> Float[Array, "B rows steps hidden"]:
        (batch, count), length = rows.shape, docs.token_ids.shape[1]
        at_rows = partial(jnp.take_along_axis, indices=rows, axis=1)
        earlier = [[keys_and_values] for keys_and_values in start.shared]

        def visible(window: int | None, row: Array, query: Array, key: Array) -> Array:
            # The keys of later steps follow the context's. Of those, a chain sees only its own.
            in_context = sees_earlier_row(docs, window, row, rows[row, query], key % length)
            return jnp.where(key < length, in_context, (key - length) % count == query)

        def attend(step: int, masks: list, layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
            if step:
                earlier[layer].append((k, v))
            k, v = (jnp.concatenate(parts, axis=1) for parts in zip(*earlier[layer]))
            return attend_packed(q, k, v, masks[layer])

        hidden, outputs = start.by_row, []
        for step in range(steps):
            masks = layer_masks(self.config, visible, batch, count, length + step * count)
            embedded = self.embed(target, at_rows(docs.tokens_ahead(step + 1)), True)
            positions = at_rows(docs.positions) + step
            output, hidden = self(
                embedded, hidden, positions, partial(attend, step, masks), target.mesh
            )
            outputs.append(output)
        return jnp.stack(outputs, axis=2)


class Eagle3Network(FeedbackNetwork):
    def __init__(self, config: DrafterConfig, draft_token_ids: Int[Array, " Vd"] | None) -> None:
        super().__init__(config, draft_token_ids)
        taps, width = len(config.taps), config.tap_size
        self.input_norm = (
            norm_of(config, "input_norm", taps * width) if config.norm_before_fc else None
        )
        self.fc_norm = nnx.List(
            norm_of(config, f"fc_norm.{i}", width) for i in range(taps if config.fc_norm else 0)
        )
        self.fc = Linear({"fc": config.decoder.hidden_size}, taps * width)
        self.layers = nnx.List(EagleLayer(config, i) for i in range(config.decoder.num_layers))
        self.norm = norm_of(config, "norm")

    def fuse(self, target: Decoder, tapped: Tapped) -> Hidden:
        features = self.features(target, tapped)
        if self.config.fc_norm:
            features = [norm(feature) for norm, feature in zip(self.fc_norm, features)]
        return self.fc(jnp.concatenate(features, axis=-1), norm=self.input_norm)

    def __call__(
        self,
        embedded: Hidden,
        hidden: Hidden,
        positions: Int[Array, "*tokens"],
        attend: Attend,
        mesh: Mesh | None = None,
    ) -> tuple[Hidden, Hidden]:
        angles = self.config.decoder.attention.rope(positions)
        for index, layer in enumerate(self.layers):
            hidden = layer.step(hidden, embedded, angles, partial(attend, index))
        normed = self.norm(hidden)
        output = normed if self.config.norm_before_head else hidden
        return output, normed if self.config.norm_output else hidden


def sees_earlier_row(
    docs: Documents, window: int | None, row: Array, query: Array, key: Array
) -> Array:
    """Causal attention within a document and a window. Padding sees nothing."""
    document = docs.document_ids[row, query]
    sees = (document >= 0) & (document == docs.document_ids[row, key]) & (key <= query)
    return sees if window is None else sees & (key > query - window)
