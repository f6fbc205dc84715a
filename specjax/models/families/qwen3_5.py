"""Qwen3.5 and Qwen3-Next: Gated DeltaNet in three layers of four, and gated attention."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from specjax.models import family
from specjax.models.blocks import RecurrentLayer
from specjax.models.config import ExpertConfig, LayerConfig, ModelConfig
from specjax.models.experts import Hidden, MixtureOfExperts
from specjax.models.families.qwen import read_experts
from specjax.models.fields import Fields
from specjax.models.layers import MLP, parameter
from specjax.recurrent import DeltaNetConfig

DENSE = ("qwen3_5", "qwen3_5_text")
WITH_EXPERTS = ("qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next")
DEFAULTS = {
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
MTP_PREFIX = "mtp."

_FUSED = re.compile(r"(.*\.in_proj_)(qkvz|ba)\.weight")


class ExpertsWithShared(MixtureOfExperts):
    """The shared expert has a gate of its own."""

    def __init__(self, name: str, config: ModelConfig, experts: ExpertConfig) -> None:
        super().__init__(name, config, experts)
        self.shared_expert = MLP(f"{name}.shared_expert", config, experts.shared_width)
        self.shared_gate = parameter(f"{name}.shared_expert_gate.weight", 1, config.hidden_size)

    def add_shared(self, x: Hidden, total: Hidden) -> Hidden:
        logit = (x.astype(jnp.float32) * self.shared_gate.get_value()[0]).sum(-1, keepdims=True)
        return (total + jax.nn.sigmoid(logit) * self.shared_expert(x)).astype(x.dtype)


def read(fields: Fields, _: family.Names) -> ModelConfig:
    fields.require("attn_output_gate", True)
    interval = fields.size("full_attention_interval", 4)
    kinds = family.layer_types(fields, family.LINEAR, lambda index: (index + 1) % interval)
    if family.FULL not in kinds:
        raise ValueError(f"layer_types has no {family.FULL}; at least one layer needs it")
    attention = family.read_attention(
        fields, partial_rope=True, qk_norm="before_rope", output_gate=True
    )
    delta_net, layers = _read_delta_net(fields), []
    for kind, experts in zip(kinds, _read_experts(fields)):
        # A config may name no dense width. A new drafter then takes that of the experts in use.
        in_use = experts.top_k * experts.width + experts.shared_width if experts else None
        layer = LayerConfig(attention, fields.size("intermediate_size", in_use), experts)
        is_full = kind == family.FULL
        layers.append(layer if is_full else replace(layer, mixer=delta_net, module=RecurrentLayer))
    return family.read_decoder(fields, layers, norm_offset=1.0)


def _read_experts(fields: Fields) -> list[ExpertConfig | None]:
    if (model_type := fields.get("model_type")) in DENSE:
        return [None] * family.count_layers(fields)
    width = fields.size("shared_expert_intermediate_size")
    renormalize = model_type != "qwen3_next" or fields.flag("norm_topk_prob", True)
    return [
        experts and replace(experts, shared_width=width, module=ExpertsWithShared)
        for experts in read_experts(fields, renormalize)
    ]


def _read_delta_net(fields: Fields) -> DeltaNetConfig:
    if fields.get("output_gate_type", "silu") != "swish":
        fields.require("output_gate_type", "silu")
    keys, values = (fields.size(f"linear_num_{kind}_heads") for kind in ("key", "value"))
    if values % keys:
        raise ValueError(
            f"linear_num_key_heads is {keys}; it must divide linear_num_value_heads, {values}"
        )
    return DeltaNetConfig(
        keys,
        values,
        key_dim=fields.size("linear_key_head_dim"),
        value_dim=fields.size("linear_value_head_dim"),
        conv_taps=fields.size("linear_conv_kernel_dim", least=2, most=64),
        eps=fields.number("rms_norm_eps", 1e-6),
    )


def views(name: str, shape: tuple[int, ...], config: ModelConfig) -> family.Views | None:
    if name.startswith(("model.visual.", "visual.", MTP_PREFIX)):
        return {}
    mixers = [layer.mixer for layer in config.layers if isinstance(layer.mixer, DeltaNetConfig)]
    if not (mixers and (match := _FUSED.fullmatch(name))):
        return None
    # Qwen3-Next stores two tensors, with the rows of each key head together.
    mixer, (prefix, fused) = mixers[0], match.groups()
    widths = np.array(mixer.widths[:4] if fused == "qkvz" else mixer.widths[4:])
    if shape[:1] != (widths.sum(),):
        raise ValueError(f"{name} has the shape {shape}; the config implies {widths.sum()} rows")
    by_head = np.arange(shape[0]).reshape(mixer.key_heads, -1)
    *first, last = map(np.ravel, np.split(by_head, widths.cumsum()[:-1] // mixer.key_heads, axis=1))
    parts = {fused[:-1]: np.concatenate(first), fused[-1]: last}
    return {f"{prefix}{part}.weight": family.take(rows) for part, rows in parts.items()}


FAMILY = family.Family((*DENSE, *WITH_EXPERTS), read, DEFAULTS, views=views)
