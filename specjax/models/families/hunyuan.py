"""HunYuan: QK-norm after RoPE, experts beside a shared MLP, and cross-layer attention."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from specjax.models import family
from specjax.models.config import ExpertConfig, ModelConfig
from specjax.models.experts import Hidden, MixtureOfExperts
from specjax.models.family import Names
from specjax.models.fields import Fields
from specjax.models.layers import MLP


class HunYuanExperts(MixtureOfExperts):
    def __init__(self, name: str, config: ModelConfig, experts: ExpertConfig) -> None:
        super().__init__(name, config, experts, router="gate.wg", dtype="float32")
        width = experts.shared_width
        self.shared_mlp = MLP(f"{name}.shared_mlp", config, width) if width else None

    def router_logits(self, x: Hidden) -> Array:
        return self.router(x.astype(jnp.float32))

    def add_shared(self, x: Hidden, total: Hidden) -> Hidden:
        return total if self.shared_mlp is None else self.shared_mlp(x, residual=total)


def read(fields: Fields, names: Names) -> ModelConfig:
    share_factor = fields.size("cla_share_factor", 1) if fields.flag("use_cla") else 1
    has_norm = fields.flag("use_qk_norm", _has(names, ".key_layernorm."))
    attention = family.read_attention(
        fields,
        qk_norm="after_rope" if has_norm else None,
        qk_norm_names=("query_layernorm", "key_layernorm"),
        own_key_norm=share_factor > 1,
    )
    dense = family.dense_layers(fields, attention)
    experts = _experts(fields, [layer.intermediate_size for layer in dense], names)
    layers = [
        replace(layer, experts=own, kv_source=i - i % share_factor if i % share_factor else None)
        for i, (layer, own) in enumerate(zip(dense, experts))
    ]
    return family.read_decoder(fields, layers, mlp_bias=fields.flag("mlp_bias"))


def _has(names: Names, part: str) -> bool:
    """Whether a tensor's name contains `part`. Without tensors it does, as transformers assumes."""
    return names is None or any(part in name for name in names)


def _experts(fields: Fields, dense_widths: list[int], names: Names) -> list[ExpertConfig | None]:
    layers = len(dense_widths)
    counts = family.count_experts(fields, 1)
    top_ks = fields.sizes("moe_topk", layers, 1)
    widths = fields.sizes("moe_intermediate_size", layers, dense_widths)
    shared = [0] * layers
    if fields.flag("use_mixed_mlp_moe", _has(names, ".shared_mlp.")):
        shared = fields.sizes("num_shared_expert", layers, 1, least=0)

    def layer(i: int) -> ExpertConfig:
        if top_ks[i] > counts[i]:
            raise ValueError(f"moe_topk is {top_ks[i]} in layer {i}, which has {counts[i]} experts")
        sizes = counts[i], top_ks[i], widths[i]
        return ExpertConfig(*sizes, top_ks[i] > 1, shared[i] * dense_widths[i], HunYuanExperts)

    return [layer(i) if counts[i] > 1 else None for i in range(layers)]


FAMILY = family.Family(
    ("hunyuan", "hunyuan_v1_dense", "hunyuan_v1_moe"), read, {"rms_norm_eps": 1e-5}
)
