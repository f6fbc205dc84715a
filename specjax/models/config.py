"""One description for every family of decoder. `families` reads it from a Hugging Face config."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from specjax.linear.dense import Activation
from specjax.models.rope import Rope
from specjax.recurrent import DeltaNetConfig


@dataclass(frozen=True)
class AttentionConfig:
    """A layer's softmax attention.

    Attributes:
        scale: Of the scores. None means `1 / sqrt(head_dim)`.
        output_gate: `q_proj` also gives each head a gate for its output.
        sinks: Each head has a logit that joins its softmax, with no value.
        value_norm: Values are normed, without a weight.
        keys_as_values: There is no `v_proj`, and values are the keys before their norm and RoPE.
        own_key_norm: Layers that share keys each norm them with a weight of their own.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope
    scale: float | None = None
    qk_norm: Literal["before_rope", "after_rope"] | None = None
    qk_norm_names: tuple[str, str] = ("q_norm", "k_norm")
    qkv_bias: bool = False
    output_bias: bool = False
    output_gate: bool = False
    sinks: bool = False
    value_norm: bool = False
    keys_as_values: bool = False
    own_key_norm: bool = False


@dataclass(frozen=True)
class ExpertConfig:
    """A layer's mixture of experts."""

    count: int
    top_k: int
    width: int
    renormalize: bool
    shared_width: int = 0
    module: type | None = None
    """A family's own subclass of `MixtureOfExperts`."""


@dataclass(frozen=True)
class LayerConfig:
    """What may differ from layer to layer."""

    mixer: AttentionConfig | DeltaNetConfig
    intermediate_size: int
    experts: ExpertConfig | None = None
    window: int | None = None
    kv_source: int | None = None
    """The layer whose keys and values this one reads, if it has none of its own."""
    module: type | None = None
    """A family's own subclass of `Layer`."""

    @property
    def attention(self) -> AttentionConfig | None:
        return self.mixer if isinstance(self.mixer, AttentionConfig) else None

    @property
    def owns_kv(self) -> bool:
        return self.attention is not None and self.kv_source is None


@dataclass(frozen=True)
class ModelConfig:
    """The shape and wiring of a decoder. Frozen and hashable, so that it can be static.

    Attributes:
        norm_offset: If given, a norm multiplies by this plus its weight, in float32.
        logit_cap: If given, logits become `cap * tanh(logits / cap)`.
        layer_inputs: The blueprint of what the tokens give each layer besides the stream.
    """

    model_type: str
    vocab_size: int
    hidden_size: int
    max_length: int
    rms_norm_eps: float
    layers: tuple[LayerConfig, ...] = field(repr=False)
    tie_word_embeddings: bool = False
    mlp_bias: bool = False
    activation: Activation = "silu"
    norm_offset: float | None = None
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    layer_inputs: Any = None

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def attention(self) -> AttentionConfig:
        """That of the first layer with attention."""
        return next(layer.attention for layer in self.layers if layer.attention)

    @property
    def intermediate_size(self) -> int:
        """The width of the widest dense MLP that the config names."""
        return max(layer.intermediate_size for layer in self.layers)

    @property
    def window(self) -> int | None:
        """The widest sliding window, if there is any."""
        return max((layer.window for layer in self.layers if layer.window), default=None)

    @property
    def is_recurrent(self) -> bool:
        return not all(layer.attention for layer in self.layers)

    @property
    def rope_limit(self) -> int | None:
        """The length at which a dynamic RoPE ends."""
        ropes = (layer.attention.rope for layer in self.layers if layer.attention)
        return min((rope.max_length for rope in ropes if rope.max_length), default=None)

    def state_index(self, layer: int) -> int:
        """Where in the model's cache the state is that this layer uses."""
        source = self.layers[layer].kv_source
        earlier = self.layers[: layer if source is None else source]
        return sum(other.kv_source is None for other in earlier)

    @staticmethod
    def from_dict(
        config: Mapping[str, Any], tensor_names: Collection[str] | None = None
    ) -> "ModelConfig":
        """Reads a `config.json`. The tensors' names settle what a HunYuan config leaves open."""
        from specjax.models.families import read_config  # They are built on this module.

        return read_config(config, tensor_names)
