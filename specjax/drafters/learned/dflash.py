"""DFlash, DSpark and DFlash2: one pass drafts a block, from an anchor and the states before it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from specjax.attention.rotary import Heads
from specjax.drafters.learned.attending import attend_packed, layer_masks
from specjax.drafters.learned.config import DrafterConfig
from specjax.drafters.learned.heads import BlockConvolution, MarkovHead, Selector, convolve
from specjax.drafters.learned.network import (
    Attend,
    Documents,
    DraftNetwork,
    Hidden,
    Tapped,
    norm_of,
)
from specjax.linear import Weight
from specjax.models import Angles, Decoder, DecoderLayer, Linear, WeightSpec
from specjax.models.decoder import apply_head

Blocks = Float[Array, "*blocks slots hidden"]


class BlockLayer(DecoderLayer):
    """A decoder layer whose keys and values also come from the context. DFlash2 convolves it."""

    def __init__(self, config: DrafterConfig, index: int) -> None:
        name, decoder = f"layers.{index}", config.decoder
        super().__init__(name, decoder, decoder.layers[index], separate_query=True)
        self.attention_conv, self.mlp_conv = (
            BlockConvolution(f"{name}.{part}_conv", config) if config.kind == "dflash2" else None
            for part in ("attention", "mlp")
        )

    def over_blocks(self, x: Blocks, angles: Angles, attend: Callable[..., Heads]) -> Blocks:
        attention = self.self_attn
        if self.attention_conv is None or self.mlp_conv is None:
            return self.finish(x, attention(x, angles, attend, norm=self.input_layernorm))
        y = self.input_layernorm(x)
        before, after = self.attention_conv.kernels(y)
        attended = attention(convolve(before, y), angles, attend)
        x += convolve(after, attention.output(attended))
        y = self.post_attention_layernorm(x)
        before, after = self.mlp_conv.kernels(y)
        return x + convolve(after, self.mlp(convolve(before, y)))


class DFlashNetwork(DraftNetwork):
    """The anchor is the newest token, which the target has not read. It fills a block's slot 0."""

    def __init__(self, config: DrafterConfig, draft_token_ids: Int[Array, " Vd"] | None) -> None:
        super().__init__(config, draft_token_ids)
        self.fc = Linear({"fc": config.decoder.hidden_size}, len(config.taps) * config.tap_size)
        self.hidden_norm = norm_of(config, "hidden_norm")
        self.layers = nnx.List(BlockLayer(config, i) for i in range(config.decoder.num_layers))
        self.norm = norm_of(config, "norm")
        self.mask_embedding: nnx.Param[Any] | None = (
            nnx.Param(WeightSpec.of("mask_embedding", config.decoder.hidden_size))
            if config.own_mask_embedding
            else None
        )

    def context(
        self, target: Decoder, tapped: Tapped, positions: Int[Array, "*tokens"]
    ) -> list[tuple[Heads, Heads]]:
        """Each layer's keys and values for tokens that the target has read."""
        fused = self.hidden_norm(self.fc(jnp.concatenate(self.features(target, tapped), axis=-1)))
        angles = self.config.decoder.attention.rope(positions)
        return [layer.self_attn.key_value(fused, angles) for layer in self.layers]

    def __call__(
        self,
        target: Decoder,
        anchor_ids: Int[Array, "*blocks"],
        anchor_positions: Int[Array, "*blocks"],
        attend: Attend,
        valid: Bool[Array, "*blocks"] | bool = True,
    ) -> Blocks:
        """The head's input at every slot of every block."""
        config, slots = self.config, jnp.arange(self.config.block_size)
        token_ids = jnp.where(slots == 0, anchor_ids[..., None], config.mask_token_id)
        real = jnp.asarray(valid)[..., None]
        x = self.embed(target, token_ids, real)
        if self.mask_embedding is not None:
            masked = (real & (token_ids == config.mask_token_id))[..., None]
            x = jnp.where(masked, self.mask_embedding.get_value().astype(x.dtype), x)
        x *= config.input_embedding_scale
        angles = config.decoder.attention.rope(anchor_positions[..., None] + slots)
        for index, layer in enumerate(self.layers):
            x = layer.over_blocks(x, angles, partial(attend, index))
        return self.norm(x)

    def visible_span(self, window: int | None, anchor: Array, slot: Array) -> tuple[Array, Array]:
        """A slot sees the context and its block from the first of these positions to the second."""
        config, own = self.config, anchor + slot
        if window is None:
            until = own + 1 if config.causal_blocks else anchor + config.block_size
            return jnp.zeros_like(own), until
        until = anchor + config.block_size if config.sliding_window_non_causal else own + 1
        if config.window_follows_slot:
            return jnp.maximum(own - window + 1, 0), jnp.minimum(until, own + window)
        return jnp.maximum(anchor - window, 0), until

    def draft_blocks(
        self, target: Decoder, docs: Documents, anchors: Int[Array, "B N"]
    ) -> Float[Array, "B N slots hidden"]:
        """A block at each anchor, all in one pass. Blocks never see each other."""
        (rows, length), size = docs.token_ids.shape, self.config.block_size
        queries = anchors.shape[1] * size

        def visible(window: int | None, row: Array, query: Array, key: Array) -> Array:
            # The keys are the context and then all blocks.
            anchor, in_blocks = anchors[row, query // size], key - length
            document = docs.document_ids[row, jnp.minimum(key, length - 1)]
            in_context = (key < anchor) & (document == docs.document_ids[row, anchor])
            in_block = (key >= length) & (in_blocks // size == query // size)
            place = jnp.where(key < length, key, anchor + in_blocks % size)
            start, until = self.visible_span(window, anchor, query % size)
            return (in_context | in_block) & (start <= place) & (place < until)

        masks = layer_masks(self.config, visible, rows, queries, length + queries)
        context = self.context(target, docs.tapped, docs.positions)

        def attend(layer: int, *qkv: Heads) -> Heads:
            q, *own = (x.reshape(rows, queries, *x.shape[-2:]) for x in qkv)
            k, v = (jnp.concatenate(parts, axis=1) for parts in zip(context[layer], own))
            return attend_packed(q, k, v, masks[layer]).reshape(qkv[0].shape)

        at_anchors = partial(jnp.take_along_axis, indices=anchors, axis=1)
        return self(target, at_anchors(docs.token_ids), at_anchors(docs.positions), attend)

    def previous_tokens(
        self, token_ids: Int[Array, "B T"], anchors: Int[Array, "B N"]
    ) -> Int[Array, "B N slots"]:
        """The true token before the one that each slot predicts."""
        offsets = jnp.maximum(jnp.arange(self.config.block_size) - self.config.first_draft_slot, 0)
        places = anchors[..., None] + offsets
        return jnp.take_along_axis(token_ids[:, None], places, axis=2, mode="clip")


class DSparkNetwork(DFlashNetwork):
    """DFlash with a Markov head on its logits, and a head that predicts acceptance."""

    def __init__(self, config: DrafterConfig, draft_token_ids: Int[Array, " Vd"] | None) -> None:
        super().__init__(config, draft_token_ids)
        self.markov_head = MarkovHead(config) if config.markov_rank else None
        width = config.decoder.hidden_size + config.confidence_head_with_markov * config.markov_rank
        self.confidence_head = (
            Linear({"confidence_head.proj": 1}, width, bias=True, form="array")
            if config.enable_confidence_head
            else None
        )

    def markov_features(
        self, hidden: Blocks, previous: Int[Array, "*blocks slots"]
    ) -> Float[Array, "*blocks slots rank"] | None:
        """What `logits` takes as `markov`."""
        return None if self.markov_head is None else self.markov_head.along_block(hidden, previous)

    def logits(
        self, head: Weight, hidden: Hidden, markov: Array | None = None, mesh: Mesh | None = None
    ) -> Array:
        logits = super().logits(head, hidden, mesh=mesh)
        return logits if markov is None else logits + self.markov_bias(markov, mesh)

    def markov_bias(
        self, markov: Float[Array, "*tokens rank"], mesh: Mesh | None = None
    ) -> Float[Array, "*tokens Vd"]:
        assert self.markov_head is not None, "needs markov_rank"
        return apply_head(self.markov_head.markov_w2.matrix(markov.dtype), markov, mesh)

    def confidence_logits(
        self, hidden: Hidden, previous: Int[Array, "*tokens"]
    ) -> Float[Array, "*tokens"]:
        """The logit of the chance that a slot's draft is accepted if the previous one is."""
        assert self.confidence_head is not None, "needs enable_confidence_head"
        if self.markov_head is not None and self.config.confidence_head_with_markov:
            hidden = jnp.concatenate([hidden, self.markov_head.embed(previous, hidden)], axis=-1)
        return self.confidence_head(hidden, out_dtype=jnp.float32)[..., 0]


class DFlash2Network(DFlashNetwork):
    """DFlash with convolutions in its layers, and a selector among each slot's best tokens."""

    def __init__(self, config: DrafterConfig, draft_token_ids: Int[Array, " Vd"] | None) -> None:
        super().__init__(config, draft_token_ids)
        self.candidate_selector = Selector(config)

    def selector_scores(
        self,
        hidden: Hidden,
        previous: Int[Array, "*tokens"],
        candidate_ids: Int[Array, "*tokens k"],
        candidate_logits: Float[Array, "*tokens k"],
    ) -> Float[Array, "*tokens k"]:
        return candidate_logits + self.candidate_selector(hidden, previous, candidate_ids)
