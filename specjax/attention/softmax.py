"""The online softmax of every back end. It works in base 2, which the hardware computes."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from specjax.hardware import precision_for

LOG2_E = math.log2(math.e)
# The first peak. It is finite, so that a row of masked (-inf) scores never computes inf - inf.
NO_PEAK = -1e30


def across(column: Array, like: Array) -> Array:
    """Repeats one value per row along the last axis of `like`."""
    return lax.broadcast_in_dim(column, like.shape, tuple(range(column.ndim)))


def check_sinks(sinks: Array | None, heads: int) -> None:
    """Raises ValueError unless `sinks` is None or has one logit for each query head."""
    shape = getattr(sinks, "shape", None)
    if sinks is not None and (shape != (heads,) or not jnp.issubdtype(sinks.dtype, jnp.floating)):
        found = f"a {type(sinks).__name__}" if shape is None else f"{sinks.dtype} of shape {shape}"
        raise ValueError(f"sinks is {found}; it must be an array of {heads} floats, one per head.")


def sink_peaks(sinks: Array) -> Array:
    """Sinks in base 2. Each is the peak and the log-sum of a row that has seen nothing else."""
    return jnp.maximum(sinks.astype(jnp.float32) * LOG2_E, NO_PEAK)


def softmax_step(
    scores: Array, peak: Array, total: Array, scale: float
) -> tuple[Array, Array, Array, Array]:
    """Takes in one block of unscaled scores, which are -inf where masked.

    `peak` and `total` have one value per row, with or without a last axis of size 1.

    Returns:
        The block's weights, the factor by which earlier weights shrink, the peak and the total.
    """
    keepdims = peak.ndim == scores.ndim
    new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=keepdims) * (scale * LOG2_E))
    decay = jnp.exp2(peak - new_peak)
    weights = softmax_weights(scores, across(new_peak, scores), scale)
    return weights, decay, new_peak, total * decay + weights.sum(axis=-1, keepdims=keepdims)


def softmax_weights(scores: Array, offset: Array, scale: float) -> Array:
    """The probabilities if `offset` is the rows' log-sum, else a multiple of them."""
    return jnp.exp2(scores * (scale * LOG2_E) - offset)


def softmax_finish(acc: Array, peak: Array, total: Array) -> tuple[Array, Array]:
    """The output and the base-2 log-sum. A row that saw nothing gives zeros and `NO_PEAK`."""
    total = jnp.where(total == 0, 1.0, total)
    return acc * across(1 / total, acc), peak + jnp.log2(total)


def score_gradient(
    probs: Array, weights: Array, d_weights: Array, delta: Array, scale: float
) -> Array:
    """The gradient of the unscaled scores.

    `weights` are `probs` after dropout, and `delta` is each row's sum of `scale * out * d_out`.
    """
    if weights is probs:  # One multiplication less.
        return probs * (d_weights * scale - delta)
    return weights * (d_weights * scale) - probs * delta


def contract(spec: str, a: Array, b: Array) -> Array:
    """`einsum` with float32 accumulation."""
    precision = precision_for(a.dtype)
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)
