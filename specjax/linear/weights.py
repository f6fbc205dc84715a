"""The forms that a weight can take, and conversions between them."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.cpu import has_kernels
from specjax.hardware import hardware
from specjax.linear.int8 import Int8Weight, quantize_int8
from specjax.linear.packed import PackedWeight, pack, unpack, unpack_rows

Weight: TypeAlias = jax.Array | Int8Weight | PackedWeight


def check_quantize(quantize: str | None) -> None:
    if quantize not in (None, "int8"):
        raise ValueError(f"quantize is {quantize!r}; use None or 'int8'")


def prepare_weight(
    array: Array | np.ndarray,
    *,
    dtype: DTypeLike,
    quantize: str | None = None,
    sharding: Sharding | None = None,
) -> Weight:
    """Puts `array[..., out, in]` on its devices, in the form that they multiply fastest."""
    check_quantize(quantize)
    if _is_one_cpu(sharding) and has_kernels(dtype, quantized=bool(quantize)):
        plain = _quantize(array, np.dtype(dtype)) if quantize else _cast(array, dtype)
        return jax.device_put(pack(plain), _replicated(sharding), may_alias=True)
    if quantize is None:
        return jax.device_put(array.astype(dtype), sharding)
    weight = _quantize(jax.device_put(array, sharding), np.dtype(dtype))
    if not isinstance(sharding, NamedSharding):
        return weight
    channels = NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[: array.ndim - 1]))
    values, scales = jax.device_put((weight.values, weight.scales), (sharding, channels))
    return Int8Weight(values, scales, weight.dtype)


_quantize = jax.jit(quantize_int8, static_argnums=1)


def _cast(array: Array | np.ndarray, dtype: DTypeLike) -> Array | np.ndarray:
    return array if array.dtype == dtype else array.astype(dtype)


def _is_one_cpu(sharding: Sharding | None) -> bool:
    if sharding is None:
        return hardware() == "cpu"
    if isinstance(sharding, NamedSharding):
        return sharding.num_devices == 1 and hardware(sharding.mesh) == "cpu"
    devices: set[Any] = sharding.device_set
    return [device.platform for device in devices] == ["cpu"]


def _replicated(sharding: Sharding | None) -> Sharding | None:
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec())
    return sharding


def take_rows(weight: Weight, ids: Int[Array, "*ids"]) -> Float[Array, "*ids in"]:
    """Rows of the matrix, as an embedding reads them. Ids out of range are clipped."""
    if isinstance(weight, PackedWeight):
        return to_dense(unpack_rows(weight, ids))
    if ids.size == 1:  # For one id, XLA's partitioner would gather the whole table and slice it.
        pair = jax.lax.optimization_barrier(take_rows(weight, jnp.stack([ids, ids])))
        return pair[0]
    return to_dense(jax.tree.map(lambda part: jnp.take(part, ids, axis=0, mode="clip"), weight))


def to_dense(weight: Weight) -> Float[Array, "*groups out in"]:
    """The plain array that the weight stands for."""
    if isinstance(weight, PackedWeight):
        return to_dense(unpack(weight))
    if isinstance(weight, Int8Weight):
        return (weight.values * weight.scales[..., None]).astype(weight.dtype)
    return weight
