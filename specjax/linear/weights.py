"""The forms that a weight can take, and conversions between them."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.linear.int8 import Int8Weight, quantize_int8

Weight: TypeAlias = jax.Array | Int8Weight


def prepare_weight(
    array: Array | np.ndarray,
    *,
    dtype: DTypeLike,
    quantize: str | None = None,
    sharding: Sharding | None = None,
) -> Weight:
    """Puts `array[..., out, in]` on its devices, in the form that they multiply fastest."""
    if quantize not in (None, "int8"):
        raise ValueError(f"quantize is {quantize!r}; use None or 'int8'")
    if quantize is None:
        return jax.device_put(array.astype(dtype), sharding)
    weight = _quantize(jax.device_put(array, sharding), np.dtype(dtype))
    if not isinstance(sharding, NamedSharding):
        return weight
    channels = NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[: array.ndim - 1]))
    return jax.device_put(weight, Int8Weight(sharding, channels, weight.dtype))


_quantize = jax.jit(quantize_int8, static_argnums=1)


def take_rows(weight: Weight, ids: Int[Array, "*ids"]) -> Float[Array, "*ids in"]:
    """Rows of the matrix, as an embedding reads them. Ids out of range are clipped."""
    return to_dense(jax.tree.map(lambda part: jnp.take(part, ids, axis=0, mode="clip"), weight))


def to_dense(weight: Weight) -> Float[Array, "*groups out in"]:
    """The plain array that the weight stands for."""
    if isinstance(weight, Int8Weight):
        return (weight.values * weight.scales[..., None]).astype(weight.dtype)
    return weight
