"""Finding the best logits of a large vocabulary without sorting it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.hardware import hardware

BLOCK = 32


@functools.partial(jax.jit, static_argnames="k")
def top_candidates(
    logits: Float[Array, "... vocab"], k: int
) -> tuple[Float[Array, "... k"], Int[Array, "... k"]]:
    """The `k` largest logits, best first, and their ids. Ties go to the lower id."""
    *lead, vocab = logits.shape
    if vocab < 8 * BLOCK * max(k, 8):
        return _top_k(logits, k)
    # The k best tokens lie in the k blocks with the best maxima, and maxima are cheap to find.
    padding = [(0, 0)] * len(lead) + [(0, -vocab % BLOCK)]
    blocks = jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(*lead, -1, BLOCK)
    best_blocks = jnp.sort(_top_k(blocks.max(-1), k)[1])
    shortlist = jnp.take_along_axis(blocks, best_blocks[..., None], axis=-2, mode="clip")
    values, places = _top_k(shortlist.reshape(*lead, k * BLOCK), k)
    block = jnp.take_along_axis(best_blocks, places // BLOCK, axis=-1, mode="clip")
    return values, block * BLOCK + places % BLOCK


def _top_k(values: Array, k: int) -> tuple[Array, Array]:
    # Without barriers, XLA falls back to a full sort as soon as a caller slices a result. One
    # barrier around both results aborts its compiler on a mesh of GPUs.
    best, ids = lax.top_k(values, k)
    return lax.optimization_barrier(best), lax.optimization_barrier(ids)


def argmax(logits: Float[Array, "... vocab"]) -> Int[Array, "..."]:
    """The id of the largest logit, the lowest on ties."""
    if hardware() == "cpu":  # XLA's argmax is a scalar loop there.
        return top_candidates(logits, 1)[1][..., 0]
    return lax.argmax(logits, logits.ndim - 1, jnp.int32)


def search_floor(
    logits: Float[Array, "rows vocab"],
    weights: Float[Array, "rows vocab"],
    needed: Float[Array, " rows"],
    wanted: Bool[Array, " rows"],
) -> Float[Array, " rows"]:
    """The largest value such that the logits at or above it weigh at least `needed`.

    It is -inf if there is none, and may be anything in rows that are not `wanted`.
    """

    def search(logits: Array, weights: Array, needed: Array, wanted: Array) -> Array:
        def try_bit(index: Array, rank: Array) -> Array:
            raised = rank | (np.uint32(1 << 31) >> index.astype(jnp.uint32))
            weight = jnp.where(logits >= _float_of_rank(raised)[:, None], weights, 0).sum(-1)
            return jnp.where(weight >= needed, raised, rank)

        bits = jnp.where(wanted.any(), 32, 0)
        rank = lax.fori_loop(0, bits, try_bit, jnp.zeros_like(needed, jnp.uint32))
        return jnp.fmax(_float_of_rank(rank), -jnp.inf)

    return skipping_idle_rows(search, logits, weights, needed, wanted)


def _float_of_rank(rank: Array) -> Array:
    """The float32 with this place among all float32 values. Both ends of the range are NaN."""
    sign = np.uint32(1 << 31)
    return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)


def skipping_idle_rows(function: Callable[..., Any], *batched: Any) -> Any:
    """Call a batched function whose loops and branches run for as long as any row needs them.

    An accelerator takes all rows at once. A CPU gains nothing by that and takes them one by one,
    so that each row pays only for its own work.
    """
    if hardware() != "cpu" or len(jax.tree.leaves(batched)[0]) == 1:
        return function(*batched)
    singles = jax.tree.map(lambda array: array[:, None], batched)
    return jax.tree.map(lambda array: array[:, 0], lax.map(lambda row: function(*row), singles))
