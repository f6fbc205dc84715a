"""What a family of decoders states, and the readers of the keys that most families share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from specjax.linear.dense import Activation
from specjax.models.config import AttentionConfig, LayerConfig, ModelConfig
from specjax.models.fields import MAX_EXPERTS, MAX_HEAD_DIM, MAX_LAYERS, Fields
from specjax.models.rope import Rope

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

Names = Collection[str] | None
"""Those of a checkpoint's tensors, if they are known."""
View = Callable[[Any], Any]
Views = dict[str, View]

_ACTIVATION_KEYS = {
    "silu": ("hidden_act", "silu"),
    "gelu": ("hidden_activation", "gelu_pytorch_tanh"),
}


@dataclass(frozen=True)
class Family:
    """All that is particular to a family.

    Attributes:
        read: Makes the description from the language model's keys.
        defaults: What transformers assumes where a config is silent.
        obeys: Which of `sliding_window` and `per_layer_config` mean something to it.
        views: For a stored tensor's name and shape, the decoder's tensors that it holds: none to
            skip it, or None if it is stored in a usual way.
    """

    model_types: tuple[str, ...]
    read: Callable[[Fields, Names], ModelConfig]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    obeys: tuple[str, ...] = ()
    views: Callable[[str, tuple[int, ...], ModelConfig], Views | None] = lambda *_: None


def read_decoder(
    fields: Fields, layers: Sequence[LayerConfig], activation: Activation = "silu", **wiring: Any
) -> ModelConfig:
    fields.require(*_ACTIVATION_KEYS[activation])
    return ModelConfig(
        model_type=fields.get("model_type"),
        vocab_size=fields.size("vocab_size"),
        hidden_size=fields.size("hidden_size"),
        max_length=_max_length(fields),
        rms_norm_eps=fields.number("rms_norm_eps", 1e-6),
        layers=tuple(layers),
        tie_word_embeddings=fields.flag("tie_word_embeddings"),
        activation=activation,
        **wiring,
    )


def read_attention(
    fields: Fields, *, bias: bool | None = None, partial_rope: bool = False, **wiring: Any
) -> AttentionConfig:
    """`bias` is that of all four projections, and `attention_bias` unless it is given."""
    heads = fields.size("num_attention_heads")
    kv_heads = fields.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ValueError(
            f"num_key_value_heads is {kv_heads}; it must divide num_attention_heads, {heads}"
        )
    default = fields.get("attention_head_dim", fields.size("hidden_size") // heads)
    head_dim = fields.size("head_dim", default, least=4, most=MAX_HEAD_DIM)
    if head_dim % 2:
        raise ValueError(f"head_dim is {head_dim}; RoPE needs an even number")
    rope = Rope.from_dict(fields.values, head_dim, _max_length(fields), partial=partial_rope)
    bias = fields.flag("attention_bias") if bias is None else bias
    wiring = {"qkv_bias": bias, "output_bias": bias} | wiring
    return AttentionConfig(heads, kv_heads, head_dim, rope, **wiring)


def count_layers(fields: Fields) -> int:
    return fields.size("num_hidden_layers", most=MAX_LAYERS)


def dense_layers(
    fields: Fields, attention: AttentionConfig, windows: Sequence[int | None] = ()
) -> list[LayerConfig]:
    widths = fields.sizes("intermediate_size", count_layers(fields))
    pairs = zip(widths, windows or [None] * len(widths))
    return [LayerConfig(attention, width, window=window) for width, window in pairs]


def layer_types(fields: Fields, other: str, is_other: Callable[[int], Any]) -> list[str]:
    """`FULL` or `other` for each layer. `is_other(index)` decides where the config lists none."""
    default = [other if is_other(index) else FULL for index in range(count_layers(fields))]
    kinds = fields.per_layer("layer_types", len(default), default)
    for kind in kinds:
        if kind not in (FULL, other):
            raise ValueError(f"layer_types has {kind!r}; use {FULL} or {other}")
    return kinds


def read_windows(
    fields: Fields, slides: Callable[[int], Any], default: int | None = 4096
) -> list[int | None]:
    """Each layer's window. A `sliding_window` of null means none, and an absent one `default`."""
    if "sliding_window" in fields.nulls or (default is None and "sliding_window" not in fields):
        return [None] * count_layers(fields)
    window = fields.size("sliding_window", default)
    return [window if kind == SLIDING else None for kind in layer_types(fields, SLIDING, slides)]


def count_experts(fields: Fields, default: int | None = None) -> list[int]:
    """Of each layer."""
    key = "num_local_experts" if "num_local_experts" in fields else "num_experts"
    return fields.sizes(key, count_layers(fields), default, least=0, most=MAX_EXPERTS)


def take(index: Any) -> View:
    return lambda tensor: tensor[index]


def _max_length(fields: Fields) -> int:
    return fields.size("max_position_embeddings", 2048)
