"""Gemma 4: Gemma 3's layer with wider full heads, shared keys, per-layer inputs or experts."""

import re
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from specjax.attention import RaggedBatch
from specjax.attention.rotary import Heads
from specjax.linear import Norm, rms_norm, take_rows
from specjax.linear.dense import ACTIVATIONS
from specjax.models import family
from specjax.models.config import ExpertConfig, LayerConfig, ModelConfig
from specjax.models.experts import Hidden, MixtureOfExperts
from specjax.models.families import gemma3
from specjax.models.family import FULL, SLIDING
from specjax.models.fields import MAX_EXPERTS, Fields
from specjax.models.layers import Linear, RMSNorm, parameter

DEFAULTS = gemma3.DEFAULTS | {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512}
DEFAULT_ROPES: dict[str, dict[str, Any]] = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}

_MEDIA = re.compile(
    r"(model\.)?(vision_tower|audio_tower|embed_vision|embed_audio|vision_embedder)\."
)
_KEYS_AND_VALUES = re.compile(r"model\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


@dataclass(frozen=True)
class InputsConfig:
    """Of the embedding that each layer gets of a token."""

    width: int
    vocab_size: int

    def blueprint(self, config: ModelConfig) -> "PerLayerInputs":
        return PerLayerInputs(config)


class PerLayerInputs(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.width, vocab_size = config.layer_inputs.width, config.layer_inputs.vocab_size
        total = config.num_layers * self.width
        name = "model.embed_tokens_per_layer.weight"
        self.table = parameter(name, vocab_size, total, axes=("vocab", None))
        self.projection = Linear({"model.per_layer_model_projection": total}, config.hidden_size)
        self.norm = RMSNorm("model.per_layer_projection_norm", config, self.width)

    def __call__(self, token_ids: Int[Array, "*tokens"], stream: Hidden) -> tuple[Array, ...]:
        by_layer, hidden = (*token_ids.shape, -1, self.width), stream.shape[-1]
        embedded = take_rows(self.table.get_value(), token_ids).astype(stream.dtype)
        projected = self.norm(self.projection(stream).reshape(by_layer) * hidden**-0.5)
        both = projected + embedded.reshape(by_layer) * self.width**0.5
        return jnp.unstack(both * 2**-0.5, axis=-2)


class GemmaExperts(MixtureOfExperts):
    """They run beside the dense MLP, and route on a norm of their own."""

    def __init__(self, name: str, config: ModelConfig, experts: ExpertConfig) -> None:
        super().__init__(name, config, experts, router="router.proj")
        self.router_scale = parameter(f"{name}.router.scale", config.hidden_size, init="ones")
        scales = f"{name}.router.per_expert_scale"
        self.output_scales = parameter(scales, experts.count, init="ones", axes=("experts",))
        self.input_norm = RMSNorm(f"{name}.pre_feedforward_layernorm_2", config)
        self.dense_norm = RMSNorm(f"{name}.post_feedforward_layernorm_1", config)
        self.output_norm = RMSNorm(f"{name}.post_feedforward_layernorm_2", config)

    def beside(self, x: Hidden, dense: Hidden, mesh: Mesh | None, most: int | None) -> Hidden:
        routed = rms_norm(x, Norm(self.router_scale.get_value(), self.input_norm.eps))
        logits = self.router_logits(routed) * x.shape[-1] ** -0.5
        mixed = self.mix(self.input_norm(x), logits, mesh, most).astype(x.dtype)
        return self.dense_norm(dense) + self.output_norm(mixed)

    def weights(self, dtype: DTypeLike) -> tuple[Any, ...]:
        return *super().weights(dtype), self.output_scales.get_value()

    def apply(self, x: Hidden, chosen: Array, *weights: Any) -> Array:
        return super().apply(x, chosen, *weights) * weights[2][chosen, None].astype(jnp.float32)


class Gemma4Layer(gemma3.GemmaLayer):
    def __init__(self, name: str, config: ModelConfig, layer: LayerConfig) -> None:
        super().__init__(name, config, replace(layer, experts=None))
        self.experts = GemmaExperts(name, config, layer.experts) if layer.experts else None
        self.layer_scalar = parameter(f"{name}.layer_scalar", 1, init="ones")
        if config.layer_inputs:
            hidden, width = config.hidden_size, config.layer_inputs.width
            self.input_gate = Linear({f"{name}.per_layer_input_gate": width}, hidden)
            self.input_projection = Linear({f"{name}.per_layer_projection": hidden}, width)
            self.input_norm = RMSNorm(f"{name}.post_per_layer_input_norm", config)

    def finish(
        self,
        x: Hidden,
        attended: Heads,
        mesh: Mesh | None = None,
        batch: RaggedBatch | None = None,
        extra: Array | None = None,
    ) -> Hidden:
        x = super().finish(x, attended, mesh, batch)
        if extra is not None:
            gate = ACTIVATIONS["gelu"](self.input_gate(x, out_dtype=jnp.float32))
            x += self.input_norm(self.input_projection((gate * extra).astype(x.dtype)))
        return x * self.layer_scalar.get_value()[0].astype(x.dtype)

    def transform(self, x: Hidden, mesh: Mesh | None, batch: RaggedBatch | None) -> Hidden:
        dense, most = super().transform(x, mesh, batch), batch.most_tokens if batch else None
        return dense if self.experts is None else self.experts.beside(x, dense, mesh, most)


def read(fields: Fields, _: family.Names) -> ModelConfig:
    if fields.get("use_bidirectional_attention", "vision") != "vision":
        fields.require("use_bidirectional_attention", False)
    kinds = layer_types(fields)
    shared = fields.size("num_kv_shared_layers", 0, least=0, most=len(kinds))
    owners = {kind: index for index, kind in enumerate(kinds[: len(kinds) - shared])}
    if missing := set(kinds) - owners.keys():
        raise ValueError(
            f"num_kv_shared_layers is {shared}, which leaves no {min(missing)} to share"
        )
    sources = [owners[kind] if i >= len(kinds) - shared else None for i, kind in enumerate(kinds)]
    return read_layers(fields, sources)


def layer_types(fields: Fields) -> list[str]:
    """As in transformers, the last layer always attends to everything."""
    return [*family.layer_types(fields, SLIDING, lambda index: (index + 1) % 6)[:-1], FULL]


def read_layers(fields: Fields, kv_sources: list[int | None]) -> ModelConfig:
    experts = None
    if fields.flag("enable_moe_block"):
        count = fields.size("num_experts", most=MAX_EXPERTS)
        top_k = fields.size("top_k_experts", most=count)
        experts = ExpertConfig(count, top_k, fields.size("moe_intermediate_size"), renormalize=True)
    layers = []
    for index, (kind, source) in enumerate(zip(layer_types(fields), kv_sources)):
        own = Fields(fields.values | _head_sizes(fields, index, kind))
        rope = gemma3.rope_of(fields, kind) or DEFAULT_ROPES[kind]
        attention = family.read_attention(
            gemma3.with_rope(own, rope),
            scale=1.0,
            qk_norm="before_rope",
            value_norm=True,
            keys_as_values=kind == FULL and fields.flag("attention_k_eq_v"),
        )
        is_wide = source is not None and fields.flag("use_double_wide_mlp")
        width = fields.size("intermediate_size") * (1 + is_wide)
        window = fields.size("sliding_window") if kind == SLIDING else None
        layers.append(LayerConfig(attention, width, experts, window, source, Gemma4Layer))
    width = fields.size("hidden_size_per_layer_input", 256, least=0)
    vocab_size = fields.size("vocab_size_per_layer_input", 262144, least=min(width, 1))
    inputs = InputsConfig(width, vocab_size) if width else None
    return gemma3.read_gemma(fields, layers, norm_offset=0.0, layer_inputs=inputs)


def _head_sizes(fields: Fields, index: int, kind: str) -> dict[str, Any]:
    """Where a layer's heads differ from the others', in either of the two spellings."""
    if "per_layer_config" in fields:
        by_layer = Fields(fields.get("per_layer_config"), "per_layer_config").values
        stated = {str(key).lstrip("0"): value for key, value in by_layer.items()}
        own = Fields(stated.get(str(index).lstrip("0"), {}), "per_layer_config").values
        if unknown := own.keys() - {"head_dim", "num_key_value_heads"}:
            raise ValueError(
                f"per_layer_config sets {min(unknown)}; only heads may differ by layer"
            )
        return own
    if kind == SLIDING:
        return {}
    own = {"head_dim": fields.get("global_head_dim", 512)}
    if fields.flag("attention_k_eq_v") and "num_global_key_value_heads" in fields:
        own["num_key_value_heads"] = fields.get("num_global_key_value_heads")
    return own


def views(name: str, shape: tuple[int, ...], config: ModelConfig) -> family.Views | None:
    """Some checkpoints keep the keys and values of layers that share another's."""
    match = _KEYS_AND_VALUES.match(name)
    layers = config.layers[int(match[1]) :][:1] if match else ()
    return {} if _MEDIA.match(name) or any(not layer.owns_kv for layer in layers) else None


FAMILY = family.Family(
    ("gemma4", "gemma4_text"), read, DEFAULTS, ("sliding_window", "per_layer_config"), views
)
