"""Dropout as a hash of position, so that every pass, tiling and back end drops the same pairs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int32

# The golden ratio, and the two multipliers of MurmurHash3's finalizer.
_SPREAD, *_MIXERS = np.array([0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35], np.uint32).view(np.int32)
_UNIFORM_BITS = 24


def query_seeds(key: Array, batch: int, heads: int, queries: int) -> Int32[Array, "B H Q"]:
    """A random word for each query of each head."""
    return jax.random.bits(key, (batch, heads, queries), jnp.uint32).view(jnp.int32)


def dropout_factor(seed: Array, kv_index: Array, rate: float) -> Array:
    """What a pair's weight is multiplied by: 0 or `1 / (1 - rate)`. It is elementwise."""
    bits = seed ^ (kv_index * _SPREAD)
    for shift, mixer in zip((16, 13), _MIXERS):
        bits = (bits ^ lax.shift_right_logical(bits, np.int32(shift))) * mixer
    uniform = lax.shift_right_logical(bits, np.int32(32 - _UNIFORM_BITS))
    kept = uniform >= round(rate * 2**_UNIFORM_BITS)
    return jnp.where(kept, np.float32(1 / (1 - rate)), np.float32(0))
