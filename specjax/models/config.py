"""One description for every family of decoder, read from a Hugging Face config."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from specjax.models.fields import MAX_EXPERTS, MAX_HEAD_DIM, MAX_LAYERS, Fields
from specjax.models.rope import Rope

HUNYUAN = ("hunyuan", "hunyuan_v1_dense", "hunyuan_v1_moe")
MISTRAL = ("mistral", "ministral")
FAMILIES = ("llama", *MISTRAL, "qwen2", "qwen3", "qwen3_moe", *HUNYUAN)

# What transformers assumes where a config is silent.
_DEFAULT_MAX_LENGTH = {"qwen2": 32768, "qwen3": 32768, "qwen3_moe": 32768}
_DEFAULT_MAX_LENGTH |= dict.fromkeys(MISTRAL, 131072)
_DEFAULT_WINDOW = 4096


@dataclass(frozen=True)
class ExpertConfig:
    """A layer's mixture of experts."""

    count: int
    top_k: int
    width: int
    renormalize: bool
    shared_width: int = 0


@dataclass(frozen=True)
class LayerConfig:
    """What may differ from layer to layer."""

    intermediate_size: int
    experts: ExpertConfig | None = None
    window: int | None = None
    owns_kv: bool = True
    """False in cross-layer attention, for a layer that reads the latest owner's K and V."""


@dataclass(frozen=True)
class ModelConfig:
    """The shape and wiring of a decoder. Frozen and hashable, so that it can be static."""

    model_type: str
    vocab_size: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_length: int
    rms_norm_eps: float
    rope: Rope
    layers: tuple[LayerConfig, ...] = field(repr=False)
    qk_norm: Literal["before_rope", "after_rope"] | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def num_kv_layers(self) -> int:
        """How many layers store keys and values."""
        return sum(layer.owns_kv for layer in self.layers)

    @property
    def intermediate_size(self) -> int:
        """The width of the widest dense MLP that the config names."""
        return max(layer.intermediate_size for layer in self.layers)

    @property
    def is_hunyuan(self) -> bool:
        return self.model_type in HUNYUAN

    @classmethod
    def from_dict(
        cls, config: Mapping[str, Any], tensor_names: Collection[str] | None = None
    ) -> "ModelConfig":
        """Reads a `config.json`. The tensors' names settle what a HunYuan config leaves open."""
        fields = Fields(config)
        family = fields.get("model_type")
        if family not in FAMILIES:
            raise ValueError(f"model_type is {family!r}; use one of {', '.join(FAMILIES)}")
        for key, value in (("hidden_act", "silu"), ("logit_scale", 1), ("use_mla", False)):
            fields.require(key, value)

        hunyuan = family in HUNYUAN
        heads, kv_heads, head_dim = _heads(fields, family)
        max_length = fields.size("max_position_embeddings", _DEFAULT_MAX_LENGTH.get(family, 2048))
        attention_bias = family not in (*MISTRAL, "qwen2") and fields.flag("attention_bias")
        qk_norm: Any = "before_rope" if family.startswith("qwen3") else None
        if hunyuan and fields.flag("use_qk_norm", _has(tensor_names, ".key_layernorm.")):
            qk_norm = "after_rope"
        return cls(
            model_type=family,
            vocab_size=fields.size("vocab_size"),
            hidden_size=fields.size("hidden_size"),
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            max_length=max_length,
            rms_norm_eps=fields.number("rms_norm_eps", 1e-5 if hunyuan else 1e-6),
            rope=Rope.from_dict(config, head_dim, max_length),
            layers=_layers(config, tensor_names),
            qk_norm=qk_norm,
            qkv_bias=attention_bias or family == "qwen2",
            output_bias=attention_bias,
            mlp_bias=family in ("llama", *HUNYUAN) and fields.flag("mlp_bias"),
            tie_word_embeddings=fields.flag("tie_word_embeddings"),
        )


def check_target(stated: Mapping[str, Any], config: ModelConfig) -> None:
    """Refuses the keys that would change a target's logits in transformers or vLLM, but not here.

    A drafter's layers are read from the same keys, and give some of them a meaning.
    """
    fields = Fields(stated)
    fields.require("is_causal", True)
    for key in ("attention_chunk_size", "llama_4_scaling", "per_layer_config"):
        if stated.get(key):
            raise ValueError(f"{key} is {stated[key]!r:.80}; it is not supported")
    window = stated.get("sliding_window") if stated.get("use_sliding_window", True) else None
    if config.model_type.startswith("qwen") and not fields.flag("use_sliding_window"):
        window = None
    if not window or fields.size("sliding_window") >= config.max_length:
        return
    used = ["sliding_attention" if layer.window else "full_attention" for layer in config.layers]
    assumed = used if config.model_type.startswith("qwen") else "sliding_attention"
    if fields.per_layer("layer_types", config.num_layers, assumed) != used:
        raise ValueError(
            f"sliding_window and layer_types ask for windows that {config.model_type} does not"
            " have in every library; remove them, or use the model_type mistral or qwen3"
        )


def _has(tensor_names: Collection[str] | None, part: str) -> bool:
    """Whether a tensor's name contains `part`. Without tensors it does, as transformers assumes."""
    return tensor_names is None or any(part in name for name in tensor_names)


def _heads(fields: Fields, family: str) -> tuple[int, int, int]:
    heads = fields.size("num_attention_heads")
    kv_heads = fields.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ValueError(
            f"num_key_value_heads is {kv_heads}; it must divide num_attention_heads, {heads}"
        )
    default = 128 if family == "qwen3" else fields.size("hidden_size") // heads
    default = fields.get("attention_head_dim", default)
    head_dim = fields.size("head_dim", default, least=4, most=MAX_HEAD_DIM)
    if head_dim % 2:
        raise ValueError(f"head_dim is {head_dim}; RoPE needs an even number")
    return heads, kv_heads, head_dim


def _layers(
    config: Mapping[str, Any], tensor_names: Collection[str] | None
) -> tuple[LayerConfig, ...]:
    fields, family = Fields(config), config["model_type"]
    count = fields.size("num_hidden_layers", most=MAX_LAYERS)
    widths = fields.sizes("intermediate_size", count)
    experts: list[ExpertConfig | None] = [None] * count
    share_factor = 1
    if family == "qwen3_moe":
        experts = _qwen_experts(fields, count)
    elif family in HUNYUAN:
        experts = _hunyuan_experts(fields, widths, tensor_names)
        share_factor = fields.size("cla_share_factor", 1) if fields.flag("use_cla") else 1
    windows = _windows(config, count)
    return tuple(
        LayerConfig(widths[i], experts[i], windows[i], owns_kv=i % share_factor == 0)
        for i in range(count)
    )


def _windows(config: Mapping[str, Any], layers: int) -> list[int | None]:
    fields, family = Fields(config), config["model_type"]
    enabled = family in MISTRAL or (family.startswith("qwen") and fields.flag("use_sliding_window"))
    if not enabled or config.get("sliding_window", _DEFAULT_WINDOW) is None:
        return [None] * layers
    window = fields.size("sliding_window", _DEFAULT_WINDOW)
    if family == "qwen3_moe" or (family in MISTRAL and "layer_types" not in fields):
        return [window] * layers
    if "layer_types" not in fields:
        first = fields.size("max_window_layers", 28, least=0)
        return [window if i >= first else None for i in range(layers)]
    kinds = fields.per_layer("layer_types", layers)
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise ValueError(f"layer_types has {kind!r}; use full_attention or sliding_attention")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def _expert_counts(fields: Fields, layers: int, default: int | None) -> list[int]:
    key = "num_local_experts" if "num_local_experts" in fields else "num_experts"
    return fields.sizes(key, layers, default, least=0, most=MAX_EXPERTS)


def _qwen_experts(fields: Fields, layers: int) -> list[ExpertConfig | None]:
    step, dense = fields.size("decoder_sparse_step", 1), fields.get("mlp_only_layers", [])
    if not isinstance(dense, list | tuple):
        raise ValueError(f"mlp_only_layers is {dense!r}; it must be a list of layer numbers")
    return [
        ExpertConfig(
            count,
            top_k=fields.size("num_experts_per_tok", most=count),
            width=fields.size("moe_intermediate_size"),
            renormalize=fields.flag("norm_topk_prob"),
        )
        if count and i not in dense and (i + 1) % step == 0
        else None
        for i, count in enumerate(_expert_counts(fields, layers, None))
    ]


def _hunyuan_experts(
    fields: Fields, dense_widths: list[int], tensor_names: Collection[str] | None
) -> list[ExpertConfig | None]:
    layers = len(dense_widths)
    counts = _expert_counts(fields, layers, 1)
    top_ks = fields.sizes("moe_topk", layers, 1)
    widths = fields.sizes("moe_intermediate_size", layers, dense_widths)
    shared = [0] * layers
    if fields.flag("use_mixed_mlp_moe", _has(tensor_names, ".shared_mlp.")):
        shared = fields.sizes("num_shared_expert", layers, 1, least=0)

    def layer(i: int) -> ExpertConfig:
        if top_ks[i] > counts[i]:
            raise ValueError(f"moe_topk is {top_ks[i]} in layer {i}, which has {counts[i]} experts")
        shared_width = shared[i] * dense_widths[i]
        return ExpertConfig(counts[i], top_ks[i], widths[i], top_ks[i] > 1, shared_width)

    return [layer(i) if counts[i] > 1 else None for i in range(layers)]
