"""Gemma 3: a norm after each half of a layer too, and five windows for each full attention."""

import math
from typing import Any

from jax import Array
from jax.sharding import Mesh

from specjax.attention import RaggedBatch
from specjax.attention.rotary import Heads
from specjax.models import family
from specjax.models.blocks import DecoderLayer
from specjax.models.config import LayerConfig, ModelConfig
from specjax.models.experts import Hidden
from specjax.models.family import FULL, SLIDING
from specjax.models.fields import Fields
from specjax.models.layers import RMSNorm

# Published configs leave out whatever has its default value.
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
MEDIA_PREFIXES = ("vision_tower.", "multi_modal_projector.")


class GemmaLayer(DecoderLayer):
    """Unlike Llama's, its `post_attention_layernorm` norms what attention adds to the stream."""

    def __init__(self, name: str, config: ModelConfig, layer: LayerConfig) -> None:
        super().__init__(name, config, layer)
        self.pre_feedforward_layernorm = RMSNorm(f"{name}.pre_feedforward_layernorm", config)
        self.post_feedforward_layernorm = RMSNorm(f"{name}.post_feedforward_layernorm", config)

    def finish(
        self,
        x: Hidden,
        attended: Heads,
        mesh: Mesh | None = None,
        batch: RaggedBatch | None = None,
        extra: Array | None = None,
    ) -> Hidden:
        x += self.post_attention_layernorm(self.self_attn.output(attended))
        return x + self.post_feedforward_layernorm(self.transform(x, mesh, batch))

    def transform(self, x: Hidden, mesh: Mesh | None, batch: RaggedBatch | None) -> Hidden:
        return self.mlp(x, norm=self.pre_feedforward_layernorm)


def read(fields: Fields, _: family.Names) -> ModelConfig:
    fields.require("use_bidirectional_attention", False)
    period = fields.size("sliding_window_pattern", 6)
    kinds = family.layer_types(fields, SLIDING, lambda index: (index + 1) % period)
    scaling = Fields(fields.get("rope_scaling", {}), "rope_scaling").values
    ropes = {
        FULL: {"rope_theta": fields.number("rope_theta", 1e6)} | rope_of(fields, FULL) | scaling,
        SLIDING: {"rope_theta": fields.number("rope_local_base_freq", 1e4)}
        | rope_of(fields, SLIDING),
    }
    scale = fields.number("query_pre_attn_scalar", 256) ** -0.5
    layers = [
        LayerConfig(
            family.read_attention(
                with_rope(fields, ropes[kind]), scale=scale, qk_norm="before_rope"
            ),
            fields.size("intermediate_size"),
            window=fields.size("sliding_window") if kind == SLIDING else None,
            module=GemmaLayer,
        )
        for kind in kinds
    ]
    return read_gemma(fields, layers, norm_offset=1.0)


def read_gemma(fields: Fields, layers: list[LayerConfig], **wiring: Any) -> ModelConfig:
    return family.read_decoder(
        fields,
        layers,
        activation="gelu",
        embedding_scale=math.sqrt(fields.size("hidden_size")),
        logit_cap=fields.optional_number("final_logit_softcapping"),
        **wiring,
    )


def rope_of(fields: Fields, kind: str) -> dict[str, Any]:
    """What `rope_parameters` says about layers of this type."""
    by_type = Fields(fields.get("rope_parameters", {}), "rope_parameters")
    if unknown := by_type.values.keys() - {FULL, SLIDING}:
        raise ValueError(f"rope_parameters has {min(unknown)}; its keys are {FULL} and {SLIDING}")
    return Fields(by_type.get(kind, {}), f"rope_parameters.{kind}").values


def with_rope(fields: Fields, parameters: dict[str, Any]) -> Fields:
    return Fields(fields.values | {"rope_parameters": parameters, "rope_scaling": None})


def views(name: str, shape: tuple[int, ...], config: ModelConfig) -> family.Views | None:
    return {} if name.removeprefix("model.").startswith(MEDIA_PREFIXES) else None


FAMILY = family.Family(("gemma3", "gemma3_text"), read, DEFAULTS, ("sliding_window",), views)
