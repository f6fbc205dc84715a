"""The Gumbel noise that plain decoding, drafters and the verifier share."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.sampling.batch import SamplingBatch
from specjax.sampling.hashing import fold, uniform
from specjax.sampling.selection import argmax


@jax.jit
def gumbel_noise(
    sampling: SamplingBatch,
    positions: Int[Array, "#batch ..."],
    token_ids: Int[Array, "#batch ..."],
) -> Float[Array, "batch ..."]:
    """Standard Gumbel noise that depends only on the row's key, the position and the token.

    A position is the index in the row of the token being chosen. `positions` and `token_ids`
    broadcast against each other. Greedy rows get zeros.
    """
    rows = (slice(None), *[None] * (max(positions.ndim, token_ids.ndim) - 1))
    # Large values decide a draw, so they come from the end where a uniform is finely resolved.
    exponential = -jnp.log1p(-uniform(fold(sampling.key[rows], positions), token_ids))
    return jnp.where(sampling.temperature[rows] > 0, -jnp.log(exponential), 0)


def add_noise(
    logits: Float[Array, "batch slots vocab"],
    sampling: SamplingBatch,
    positions: Int[Array, "batch slots"],
) -> Float[Array, "batch slots vocab"]:
    """Processed logits plus each token's noise. A greedy batch skips the work."""
    token_ids = jnp.arange(logits.shape[-1])[None, None]
    return sampling.when(
        "noise",
        lambda: logits + gumbel_noise(sampling, positions[..., None], token_ids),
        lambda: logits,
    )


def sample_tokens(
    logits: Float[Array, "batch slots vocab"],
    sampling: SamplingBatch,
    positions: Int[Array, "batch slots"],
) -> Int[Array, "batch slots"]:
    """The tokens that plain decoding picks from these processed logits."""
    return argmax(add_noise(logits, sampling, positions))
