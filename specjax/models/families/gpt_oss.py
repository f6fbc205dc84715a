"""gpt-oss: attention sinks, a window in every other layer, and experts with biases."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from specjax.linear import routed_mlp
from specjax.models import family
from specjax.models.config import ExpertConfig, ModelConfig
from specjax.models.experts import Hidden, MixtureOfExperts
from specjax.models.fields import Fields
from specjax.models.specs import WeightSpec

DEFAULTS = {
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "attention_bias": True,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}

_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_bias)?")


@dataclass(frozen=True, kw_only=True)
class ClampedExpertConfig(ExpertConfig):
    limit: float
    sharpness: float


class ClampedExperts(MixtureOfExperts):
    config: ClampedExpertConfig

    def __init__(self, name: str, config: ModelConfig, experts: ClampedExpertConfig) -> None:
        super().__init__(name, config, experts, router="router", bias=True)

        def biases(width: int, *parts: str) -> nnx.Param[Any]:
            names = (f"{name}.experts.{{}}.{part}_proj.bias" for part in parts)
            shapes = tuple((each, (width,)) for each in names)
            return nnx.Param(WeightSpec(shapes, experts=experts.count, init="zeros"))

        self.gate_up_bias = biases(experts.width, "gate", "up")
        self.down_bias = biases(config.hidden_size, "down")

    def weights(self, dtype: DTypeLike) -> tuple[Any, ...]:
        return *super().weights(dtype), self.gate_up_bias.get_value(), self.down_bias.get_value()

    def apply(self, x: Hidden, chosen: Array, *weights: Any) -> Array:
        gate_up, down, gate_up_bias, down_bias = weights
        limit, sharpness = self.config.limit, self.config.sharpness

        def activate(both: Array, experts: Array) -> Array:
            gate, up = jnp.split(both.astype(jnp.float32) + gate_up_bias[experts], 2, axis=-1)
            gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
            # Rows without an expert stay zero, so that the second product can skip them.
            inner = (up + 1) * gate * jax.nn.sigmoid(sharpness * gate)
            return jnp.where(experts[:, None] < 0, 0, inner)

        return (
            routed_mlp(x, chosen, gate_up, down, activate).astype(jnp.float32) + down_bias[chosen]
        )


def read(fields: Fields, _: family.Names) -> ModelConfig:
    count = min(family.count_experts(fields))
    experts = ClampedExpertConfig(
        count,
        top_k=fields.size("num_experts_per_tok", 4, most=count),
        width=fields.size("intermediate_size"),
        renormalize=True,
        module=ClampedExperts,
        limit=fields.number("swiglu_limit", 7),
        sharpness=fields.number("swiglu_alpha", 1.702),
    )
    windows = family.read_windows(fields, lambda index: index % 2 == 0, default=128)
    dense = family.dense_layers(fields, family.read_attention(fields, sinks=True), windows)
    layers = [replace(layer, experts=experts) for layer in dense]
    return family.read_decoder(fields, layers, norm_offset=0.0)


def views(name: str, shape: tuple[int, ...], config: ModelConfig) -> family.Views | None:
    """Experts are stacked with their outputs last, and gates take the even ones."""
    if not (match := _STACKED.fullmatch(name)):
        return None
    prefix, kind, is_bias = match.groups()
    if len(shape) != (2 if is_bias else 3):
        raise ValueError(f"{name} has the shape {shape}; it needs {2 if is_bias else 3} axes")

    def take(expert: int, outputs: slice, tensor: Any) -> Any:
        return tensor[expert, ..., outputs].T

    halves = {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
    return {
        f"{prefix}.{expert}.{part}.{'bias' if is_bias else 'weight'}": partial(
            take, expert, outputs
        )
        for expert in range(shape[0])
        for part, outputs in (halves if kind == "gate_up_proj" else {kind: slice(None)}).items()
    }


FAMILY = family.Family(("gpt_oss",), read, DEFAULTS, ("sliding_window",), views)
