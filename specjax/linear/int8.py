"""Weights rounded to int8, with one scale per output channel."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int8

INT8_LIMIT = 127


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Int8Weight:
    """The matrix `values * scales[..., None]`, to be multiplied with activations of `dtype`."""

    values: Int8[Array, "*groups out in"]
    scales: Float[Array, "*groups out"]
    dtype: np.dtype = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


def quantize_int8(weight: Float[Array, "*groups out in"], dtype: DTypeLike) -> Int8Weight:
    """Scales each output channel so that its largest magnitude is 127, and rounds."""
    weight = weight.astype(jnp.float32)
    scales = jnp.abs(weight).max(axis=-1) / INT8_LIMIT
    values = jnp.round(weight / jnp.where(scales > 0, scales, 1)[..., None])
    return Int8Weight(values.astype(jnp.int8), scales, np.dtype(dtype))
