"""Rotary position embeddings, with each kind of frequency scaling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax.attention.rotary import Angles
from specjax.models.fields import Fields

ROPE_KINDS = ("default", "linear", "llama3", "yarn", "dynamic", "proportional")


@dataclass(frozen=True)
class Rope:
    """Maps positions to `Angles`. It holds no arrays, so it can be static."""

    frequencies: tuple[float, ...] = field(repr=False)
    magnitude: float = 1.0
    max_length: int | None = None
    """The length past which these frequencies are no longer the model's."""

    def __call__(self, positions: Int[Array, "*tokens"]) -> Angles:
        angles = positions[..., None].astype(jnp.float32) * np.array(self.frequencies, np.float32)
        cos, sin = self.magnitude * jnp.cos(angles), self.magnitude * jnp.sin(angles)
        # Without the barrier, XLA computes them anew for each head of each layer.
        return jax.lax.optimization_barrier(Angles(cos, sin))

    @classmethod
    def from_dict(
        cls, config: Mapping[str, Any], head_dim: int, max_length: int, *, partial: bool = False
    ) -> "Rope":
        """Reads the RoPE keys of a config in the spelling of transformers 4 or 5.

        Only a `partial` family may turn fewer channels than its heads have.
        """
        key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
        inherited = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
        scaling = Fields(inherited | Fields(config.get(key) or {}, key).values)
        if any(isinstance(value, Mapping) for value in scaling.values.values()):
            raise ValueError(f"{key} is given by type of layer, but this family has one RoPE")
        kind = scaling.get("rope_type", scaling.get("type", "default"))
        if kind not in ROPE_KINDS:
            raise ValueError(f"{key} is of the kind {kind!r}; use one of {', '.join(ROPE_KINDS)}")

        if not partial and kind != "proportional":
            scaling.require("partial_rotary_factor", 1)
        share = scaling.number("partial_rotary_factor", 1)
        turning = int(head_dim * min(share, 1)) // 2
        if share > 1 or turning < 2:
            raise ValueError(
                f"partial_rotary_factor is {share:g}; it must turn 4 to {head_dim} channels"
            )
        head_dim = head_dim if kind == "proportional" else 2 * turning
        theta = scaling.number("rope_theta", 10000)
        has_alpha = kind == "dynamic" and bool(scaling.get("alpha", 0))
        if has_alpha:
            theta *= scaling.number("alpha") ** (head_dim / (head_dim - 2))
        frequencies = theta ** (-np.arange(0, head_dim, 2) / head_dim)
        original = scaling.number("original_max_position_embeddings", max_length)
        # As in transformers, the value at the top level comes first.
        original = Fields(config).number("original_max_position_embeddings", original)
        magnitude = 1.0
        if kind == "linear":
            frequencies /= scaling.number("factor")
        elif kind == "proportional":
            frequencies /= scaling.number("factor", 1)
            frequencies[turning:] = 0
        elif kind == "llama3":
            frequencies *= _llama3_factors(scaling, original * frequencies / (2 * math.pi))
        elif kind == "yarn":
            factor = scaling.number("factor", max_length / original)
            ramp = _yarn_ramp(scaling, head_dim, theta, original)
            frequencies *= 1 - ramp + ramp / factor
            magnitude = _yarn_magnitude(scaling, factor)
        # Past its length, dynamic scaling depends on how the input is cut into chunks.
        limit = max_length if kind == "dynamic" and not has_alpha else None
        return cls(tuple(frequencies.tolist()), magnitude, limit)


def _llama3_factors(scaling: Fields, turns: np.ndarray) -> np.ndarray:
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    if high < low:
        raise ValueError(f"high_freq_factor is {high}; it must be at least low_freq_factor, {low}")
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return kept + (1 - kept) / scaling.number("factor")


def _yarn_ramp(scaling: Fields, head_dim: int, theta: float, original: float) -> np.ndarray:
    def channel_with(turns: float) -> float:
        return head_dim * math.log(original / (2 * math.pi * turns)) / (2 * math.log(theta))

    low = channel_with(scaling.number("beta_fast", 32))
    high = channel_with(scaling.number("beta_slow", 1))
    if scaling.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return np.clip((np.arange(head_dim // 2) - low) / (high - low or 0.001), 0, 1)


def _yarn_magnitude(scaling: Fields, factor: float) -> float:
    def growth(rate: float) -> float:
        return 0.1 * rate * math.log(max(factor, 1)) + 1

    if "attention_factor" in scaling:
        return scaling.number("attention_factor")
    if scaling.get("mscale", 0) and scaling.get("mscale_all_dim", 0):
        return growth(scaling.number("mscale")) / growth(scaling.number("mscale_all_dim"))
    return growth(1)
