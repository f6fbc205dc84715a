"""Qwen3.5's module for multi-token prediction, which runs as EAGLE does: on its own feedback."""

import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Int

from specjax.drafters.learned.config import DrafterConfig
from specjax.drafters.learned.eagle3 import FeedbackNetwork
from specjax.drafters.learned.network import Attend, Hidden, Tapped, norm_of
from specjax.models import Decoder, DecoderLayer, Linear


class MtpNetwork(FeedbackNetwork):
    def __init__(self, config: DrafterConfig, draft_token_ids: Int[Array, " Vd"] | None) -> None:
        super().__init__(config, draft_token_ids)
        decoder = config.decoder
        self.pre_fc_norm_embedding = norm_of(config, "pre_fc_norm_embedding")
        self.pre_fc_norm_hidden = norm_of(config, "pre_fc_norm_hidden")
        self.fc = Linear({"fc": decoder.hidden_size}, 2 * decoder.hidden_size)
        layer = DecoderLayer("layers.0", decoder, decoder.layers[0], separate_query=True)
        self.layers = nnx.List([layer])
        self.norm = norm_of(config, "norm")

    def fuse(self, target: Decoder, tapped: Tapped) -> Hidden:
        return self.features(target, tapped)[0]

    def __call__(
        self,
        embedded: Hidden,
        hidden: Hidden,
        positions: Int[Array, "*tokens"],
        attend: Attend,
        mesh: Mesh | None = None,
    ) -> tuple[Hidden, Hidden]:
        both = [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)]
        x, [layer] = self.fc(jnp.concatenate(both, axis=-1)), self.layers
        angles = self.config.decoder.attention.rope(positions)
        attended = layer.self_attn(
            x, angles, lambda *qkv: attend(0, *qkv), norm=layer.input_layernorm
        )
        normed = self.norm(layer.finish(x, attended, mesh))
        return normed, normed
