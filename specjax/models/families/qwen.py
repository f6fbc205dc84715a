"""Qwen2, with biases on Q, K and V, and Qwen3, with QK-norm and in some models experts."""

from dataclasses import replace

from specjax.models import family
from specjax.models.config import ExpertConfig, ModelConfig
from specjax.models.fields import Fields

DEFAULTS = {"max_position_embeddings": 32768, "use_sliding_window": False}


def read(fields: Fields, _: family.Names) -> ModelConfig:
    model_type = fields.get("model_type")
    if model_type == "qwen2":
        attention = family.read_attention(fields, bias=False, qkv_bias=True)
    else:
        head_dim = {"attention_head_dim": 128} if model_type == "qwen3" else {}
        attention = family.read_attention(Fields(head_dim | fields.values), qk_norm="before_rope")
    layers = family.dense_layers(fields, attention, _windows(fields))
    if model_type == "qwen3_moe":
        experts = read_experts(fields, renormalize=fields.flag("norm_topk_prob"))
        layers = [replace(layer, experts=own) for layer, own in zip(layers, experts)]
    return family.read_decoder(fields, layers)


def read_experts(fields: Fields, renormalize: bool) -> list[ExpertConfig | None]:
    step, dense = fields.size("decoder_sparse_step", 1), fields.get("mlp_only_layers", [])
    if not isinstance(dense, list | tuple):
        raise ValueError(f"mlp_only_layers is {dense!r}; it must be a list of layer numbers")
    return [
        ExpertConfig(
            count,
            top_k=fields.size("num_experts_per_tok", most=count),
            width=fields.size("moe_intermediate_size"),
            renormalize=renormalize,
        )
        if count and i not in dense and (i + 1) % step == 0
        else None
        for i, count in enumerate(family.count_experts(fields))
    ]


def _windows(fields: Fields) -> list[int | None]:
    if not fields.flag("use_sliding_window") or "sliding_window" in fields.nulls:
        return []
    if fields.get("model_type") == "qwen3_moe":
        return [fields.size("sliding_window", 4096)] * family.count_layers(fields)
    first = fields.size("max_window_layers", 28, least=0)
    return family.read_windows(fields, lambda index: index >= first)


FAMILY = family.Family(("qwen2", "qwen3", "qwen3_moe"), read, DEFAULTS, ("sliding_window",))
