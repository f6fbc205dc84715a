"""Hashing runs of tokens, and pooling lists of candidates that may name a token twice."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

from specjax.sampling import top_candidates
from specjax.structures import PAD


def token_hash(token_ids: Int[Array, "..."], places: ArrayLike) -> UInt32[Array, "..."]:
    """Random bits for a token at a place. The hash of a run of tokens is the sum of theirs."""
    bits = (token_ids * 256 + places + 1).astype(jnp.uint32)
    for factor in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        bits *= np.uint32(factor)
        bits ^= bits >> 15
    return bits


def pool(
    token_ids: Int[Array, "... n"], weights: Float[Array, "... n"], count: int
) -> tuple[Int[Array, "... count"], Float[Array, "... count"]]:
    """The `count` tokens with the most weight in all, best first, padded with -1 and 0."""
    totals = weight_of(token_ids, token_ids, weights)
    totals, best = top_candidates(jnp.where(is_first(token_ids), totals, 0), count)
    return jnp.where(totals > 0, jnp.take_along_axis(token_ids, best, axis=-1), PAD), totals


def weight_of(
    wanted: Int[Array, "... m"], token_ids: Int[Array, "... n"], weights: Float[Array, "... n"]
) -> Float[Array, "... m"]:
    """The weight that a list of candidates gives each `wanted` token."""
    return jnp.where(wanted[..., None] == token_ids[..., None, :], weights[..., None, :], 0).sum(-1)


def is_first(token_ids: Int[Array, "... n"]) -> Bool[Array, "... n"]:
    """Which entries are the first of their token. Padding is not."""
    same = token_ids[..., None] == token_ids[..., None, :]
    return ~(same & np.tri(token_ids.shape[-1], k=-1, dtype=bool)).any(-1) & (token_ids >= 0)
