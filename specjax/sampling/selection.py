"""Finding the best logits of a large vocabulary without sorting it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.hardware import hardware

BLOCK = 32
_TPU_BLOCK = 128  # As wide as the lanes, so that cutting the logits into blocks need not move them.
# Top-k and top-p are read off this many best tokens; only a row that keeps more needs a search.
SHORTLIST = 64


@functools.partial(jax.jit, static_argnames="k")
def top_candidates(
    logits: Float[Array, "... vocab"], k: int
) -> tuple[Float[Array, "... k"], Int[Array, "... k"]]:
    """The `k` largest logits, best first, and their ids. Ties go to the lower id."""
    *lead, vocab = logits.shape
    sizes = (_TPU_BLOCK, BLOCK) if hardware() == "tpu" else (BLOCK,)
    size = next((size for size in sizes if vocab >= 8 * size * max(k, 8)), None)
    if size is None:
        return _top_k(logits, k)
    # The k best tokens lie in the k blocks with the best maxima, and maxima are cheap to find.
    padding = [(0, 0)] * len(lead) + [(0, -vocab % size)]
    blocks = jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(*lead, -1, size)
    best_blocks = jnp.sort(_top_k(blocks.max(-1), k)[1])
    shortlist = jnp.take_along_axis(blocks, best_blocks[..., None], axis=-2, mode="clip")
    values, places = _top_k(shortlist.reshape(*lead, k * size), k)
    block = jnp.take_along_axis(best_blocks, places // size, axis=-1, mode="clip")
    return values, block * size + places % size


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
    logits: Float[Array, "*rows vocab"],
    weights: Float[Array, "*rows #vocab"],
    needed: Float[Array, "*rows"],
    digit_bits: int,
) -> Float[Array, "*rows"]:
    """The largest value such that the logits at or above it weigh at least `needed`, or -inf.

    A radix search over float32: each pass over the logits settles `digit_bits` of its 32 bits.
    """

    def next_digit(index: Array, rank: Array) -> Array:
        shift = (32 - digit_bits * (index + 1)).astype(jnp.uint32)
        tried = [rank | (np.uint32(digit) << shift) for digit in range(1, 1 << digit_bits)]
        above = [jnp.where(logits >= _float_of_rank(t)[..., None], weights, 0) for t in tried]
        for raised, weight in zip(tried, _sums(above)):
            rank = jnp.where(weight >= needed, raised, rank)
        return rank

    rank = lax.fori_loop(0, 32 // digit_bits, next_digit, jnp.zeros_like(needed, jnp.uint32))
    return jnp.fmax(_float_of_rank(rank), -jnp.inf)


def _sums(arrays: list[Array]) -> list[Array]:
    """Along the last axis, in one kernel that reads their common inputs once."""
    if len(arrays) == 1:
        return [arrays[0].sum(-1)]
    zeros, last = [np.float32(0)] * len(arrays), arrays[0].ndim - 1
    return lax.reduce(arrays, zeros, lambda xs, ys: list(map(lax.add, xs, ys)), [last])


def _float_of_rank(rank: Array) -> Array:
    """The float32 with this place among all float32 values. Both ends of the range are NaN."""
    sign = np.uint32(1 << 31)
    return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)
