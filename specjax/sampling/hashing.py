"""Counter-based random bits: a keyed hash that can be taken at any single index.

`jax.random` fills whole arrays, and slowly on a CPU. A drafter needs the verifier's noise at a few
token ids only, and the verifier needs it for a whole vocabulary at every token.
"""

import enum

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, UInt32


class Stream(enum.IntEnum):
    """Folded into a key to get independent noise. Negative, so that none equals a position."""

    DRAFT = -1
    ACCEPT = -2


def fold(key: UInt32[Array, "... 2"], data: ArrayLike) -> UInt32[Array, "... 2"]:
    """A new key for each value of `data`, which broadcasts against the key's leading axes."""
    left, right = key[..., 0], key[..., 1] + _unsigned(data)
    # A Feistel network. Its constants keep any round from cancelling against those of `uniform`.
    for constant in (0x9E3779B9, 0x7F4A7C15, 0xF39CC060, 0x5CEDC834):
        left, right = right, left ^ _scramble(right + np.uint32(constant))
    return jnp.stack([left, right], axis=-1)


def uniform(key: UInt32[Array, "... 2"], index: ArrayLike) -> Float[Array, "..."]:
    """A float32 strictly between 0 and 1, with all 32 bits of resolution near 0."""
    bits = _scramble(_scramble(_unsigned(index) + key[..., 0]) ^ key[..., 1])
    return jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)


def _unsigned(value: ArrayLike) -> UInt32[Array, "..."]:
    return jnp.asarray(value, jnp.int32).astype(jnp.uint32)


def _scramble(x: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """MurmurHash3's finalizer: a bijection in which every input bit affects every output bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
