"""One decoder for every target family, and the layers that drafters share with it."""

from specjax.attention.rotary import Angles
from specjax.models.blocks import DecoderLayer
from specjax.models.config import AttentionConfig, ExpertConfig, LayerConfig, ModelConfig
from specjax.models.decoder import Decoder, ModelInfo
from specjax.models.layers import MLP, Linear, RMSNorm
from specjax.models.memory import count_bytes, free_bytes, total_bytes
from specjax.models.rope import Rope
from specjax.models.self_attention import Attention
from specjax.models.specs import WeightSpec, tensor_shapes
from specjax.models.weights import (
    Placement,
    abstract_weights,
    initial_weights,
    named_tensors,
    random_weights,
)

__all__ = [
    "MLP",
    "Angles",
    "Attention",
    "AttentionConfig",
    "Decoder",
    "DecoderLayer",
    "ExpertConfig",
    "LayerConfig",
    "Linear",
    "ModelConfig",
    "ModelInfo",
    "Placement",
    "RMSNorm",
    "Rope",
    "WeightSpec",
    "abstract_weights",
    "count_bytes",
    "free_bytes",
    "initial_weights",
    "named_tensors",
    "random_weights",
    "tensor_shapes",
    "total_bytes",
]
