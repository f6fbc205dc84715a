"""From lists of token ids to one number for each token of the vocabulary.

A TPU scatters one element at a time, so there these are products and comparisons instead.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.hardware import hardware
from specjax.sampling.batch import TokenHistory
from specjax.structures import PAD

_RADIX = 256
_TOKENS_PER_PRODUCT = 1024
_IDS_PER_PASS = 16


def count_ids(ids: Int[Array, "... n"], vocab: int) -> Float[Array, "... vocab"]:
    """How often each token is listed. Other ids, such as -1, count for nothing."""
    if hardware() != "tpu":
        return _scatter(ids, 1.0, vocab)
    return _flatten(_count_by_digits(ids, vocab), vocab)


def count_history(history: TokenHistory, vocab: int) -> tuple[Array, Array]:
    """How often each token is in each row's whole text, and in its output."""
    if hardware() != "tpu":
        positions = jnp.arange(history.tokens.shape[1])
        tokens = jnp.where(positions < history.lengths[:, None], history.tokens, PAD)
        output = jnp.where(positions >= history.prompt_lengths[:, None], tokens, PAD)
        return _scatter(tokens, 1.0, vocab), _scatter(output, 1.0, vocab)

    tokens = jnp.asarray(history.tokens)
    width = tokens.shape[1]
    size = min(_TOKENS_PER_PRODUCT, width)

    def count_range(row: Array, start: Array, stop: Array, counts: Array) -> Array:
        def add_block(index: Array, counts: Array) -> Array:
            begin = start + index * size
            first = jnp.minimum(begin, width - size)
            ids, positions = lax.dynamic_slice(tokens, (row, first), (1, size)), jnp.arange(size)
            inside = (positions >= begin - first) & (positions < stop - first)
            return counts + _count_by_digits(jnp.where(inside, ids[0], PAD), vocab)

        return lax.fori_loop(0, -(-(stop - start) // size), add_block, counts)

    def count_row(entry: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        row, prompt_length, length = entry
        zeros = jnp.zeros((-(-vocab // _RADIX), _RADIX), jnp.float32)
        in_output = count_range(row, prompt_length, length, zeros)
        return count_range(row, jnp.int32(0), prompt_length, in_output), in_output

    # Row by row, so that each costs its own length and not the longest one's.
    lengths = jnp.minimum(history.lengths, width)
    entries = jnp.arange(len(tokens)), jnp.minimum(history.prompt_lengths, lengths), lengths
    in_text, in_output = lax.map(count_row, entries)
    return _flatten(in_text, vocab), _flatten(in_output, vocab)


def sum_by_id(
    ids: Int[Array, "batch n"], amounts: Float[Array, "batch n"], vocab: int
) -> Float[Array, "batch vocab"]:
    """The sum of `amounts` for each token. Other ids, such as -1, add nothing."""
    if hardware() != "tpu":
        return _scatter(ids, amounts, vocab)
    # No product, since an amount may be infinite.
    padding = (0, 0), (0, -ids.shape[1] % _IDS_PER_PASS)
    ids, amounts = jnp.pad(ids, padding, constant_values=PAD), jnp.pad(amounts, padding)

    def add_block(index: Array, sums: Array) -> Array:
        blocks = (
            lax.dynamic_slice_in_dim(x, index * _IDS_PER_PASS, _IDS_PER_PASS, axis=1)
            for x in (ids, amounts)
        )
        for id_, amount in zip(*(jnp.split(x, _IDS_PER_PASS, axis=1) for x in blocks)):
            sums += jnp.where(id_ == jnp.arange(vocab), amount, 0)
        return sums

    passes = jnp.where(ids >= 0, jnp.arange(ids.shape[1]) // _IDS_PER_PASS + 1, 0).max()
    return lax.fori_loop(0, passes, add_block, jnp.zeros((len(ids), vocab), jnp.float32))


def _scatter(ids: Int[Array, "... n"], amounts: Array | float, vocab: int) -> Array:
    leading = jnp.indices(ids.shape, sparse=True)[:-1]
    zeros = jnp.zeros((*ids.shape[:-1], vocab), jnp.float32)
    return zeros.at[*leading, ids].add(amounts, mode="drop", wrap_negative_indices=False)


def _count_by_digits(ids: Int[Array, "... n"], vocab: int) -> Float[Array, "... high low"]:
    """The product of the ids' two digits, each one-hot. Its sums of 0 and 1 are exact."""
    high = (ids // _RADIX)[..., None] == jnp.arange(-(-vocab // _RADIX))
    low = (ids % _RADIX)[..., None] == jnp.arange(_RADIX)
    one_hots = high.astype(jnp.bfloat16), low.astype(jnp.bfloat16)
    return jnp.einsum("...nh,...nl->...hl", *one_hots, preferred_element_type=jnp.float32)


def _flatten(counts: Float[Array, "... high low"], vocab: int) -> Float[Array, "... vocab"]:
    return lax.collapse(counts, counts.ndim - 2)[..., :vocab]
