"""The one logits pipeline, for plain decoding, verification and drafting.

A batch skips the stages that none of its rows uses; see `SamplingBatch.when`.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.sampling.batch import SamplingBatch, TokenHistory
from specjax.sampling.selection import SHORTLIST, search_floor, top_candidates
from specjax.sampling.tally import count_history, count_ids, sum_by_id
from specjax.structures import PAD

# A vocabulary up to this size is its own shortlist.
SMALL_VOCABULARY = 1024

Logits = Float[Array, "batch slots vocab"]
Paths = Int[Array, "batch slots depth"]


@jax.jit
def process_logits(
    logits: Logits,
    sampling: SamplingBatch,
    history: TokenHistory,
    paths: Paths | None = None,
    rows: Int[Array, " batch"] | None = None,
) -> Logits:
    """The float32 logits that plain decoding samples from, with -inf for removed tokens.

    The order is bias and minimum length, repetition, frequency and presence, temperature, top-k,
    top-p, min-p.

    Args:
        logits: One or more slots for each row.
        sampling: The rows' settings.
        history: The rows' committed tokens.
        paths: The drafts between the history and each slot, in any order, and -1 for none.
        rows: Where the logits are packed flat, the row of `history` that each belongs to.
    """
    logits = logits.astype(jnp.float32)
    if paths is None:
        paths = jnp.full((*logits.shape[:2], 0), PAD)
    temperature = _per_row(jnp.where(sampling.temperature > 0, sampling.temperature, 1))
    own = slice(None) if rows is None else rows

    def adjusted() -> Logits:
        biased = _bias(logits, sampling, history.lengths[own], paths)
        in_text, in_output = (tally[own] for tally in count_history(history, logits.shape[-1]))
        return _penalize(biased, sampling, in_text, in_output, paths) / temperature

    scaled = sampling.when("penalties", adjusted, lambda: logits / temperature)
    floors = sampling.when(
        "filters",
        lambda: _filter_floors(scaled, sampling),
        lambda: jnp.full(scaled.shape[:2], -jnp.inf, jnp.float32),
    )
    return jnp.where(scaled < floors[..., None], -jnp.inf, scaled)


def token_logprobs(logits: Float[Array, "... vocab"], token_ids: Int[Array, "..."]) -> Array:
    """The log-probability of one token under each row of logits."""
    logits = logits.astype(jnp.float32)
    chosen = jnp.take_along_axis(logits, token_ids[..., None], axis=-1, mode="clip")
    return chosen[..., 0] - jax.nn.logsumexp(logits, axis=-1)


def _per_row(values: Array) -> Array:
    return values[:, None, None]


def _bias(logits: Logits, sampling: SamplingBatch, lengths: Array, paths: Paths) -> Logits:
    vocab = logits.shape[-1]
    bias = sum_by_id(sampling.bias_ids, sampling.bias_values, vocab)[:, None]
    is_stop = count_ids(sampling.stop_ids, vocab)[:, None] > 0
    too_short = lengths[:, None] + (paths >= 0).sum(-1) < sampling.min_lengths[:, None]
    return jnp.where(is_stop & too_short[..., None], -jnp.inf, logits + bias)


def _penalize(
    logits: Logits, sampling: SamplingBatch, in_text: Array, in_output: Array, paths: Paths
) -> Logits:
    counts = in_output[:, None] + count_ids(paths, logits.shape[-1])
    seen = (in_text[:, None] > 0) | (counts > 0)
    penalty = _per_row(sampling.repetition_penalty)
    logits = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
    logits -= _per_row(sampling.frequency_penalty) * counts
    return logits - _per_row(sampling.presence_penalty) * (counts > 0)


def _filter_floors(logits: Logits, sampling: SamplingBatch) -> Float[Array, "batch slots"]:
    """The least logit that survives top-k, top-p and min-p. Tokens that tie with it stay."""
    batch, slots, vocab = logits.shape
    rows = logits.reshape(batch * slots, vocab)
    top_k, top_p, min_p = (
        jnp.repeat(setting, slots) for setting in (sampling.top_k, sampling.top_p, sampling.min_p)
    )
    shortlist, _ = top_candidates(rows, vocab if vocab <= SMALL_VOCABULARY else SHORTLIST)
    best = shortlist[:, :1]

    def floor(weights: Array, listed_weights: Array, needed: Array, applies: Array) -> Array:
        """The largest logit such that those at or above it weigh at least `needed`."""
        enough = jnp.cumsum(listed_weights, axis=-1) >= needed[:, None]
        found = jnp.max(jnp.where(enough, shortlist, -jnp.inf), axis=-1)
        if vocab > SMALL_VOCABULARY:
            missed = applies & ~enough.any(-1) & jnp.repeat(sampling.uses("search"), slots)
            found = jnp.where(missed, _search(sampling, rows, weights, needed, missed), found)
        return jnp.where(applies, found, -jnp.inf)

    ones = jnp.ones((len(rows), 1), jnp.float32)
    k_floor = floor(ones, jnp.ones_like(shortlist), top_k.astype(jnp.float32), top_k > 0)
    masses = jnp.where(rows >= k_floor[:, None], jnp.exp(rows - best), 0)
    p_floor = floor(masses, jnp.exp(shortlist - best), top_p * masses.sum(-1), top_p < 1)
    floors = jnp.maximum(jnp.maximum(k_floor, p_floor), best[:, 0] + jnp.log(min_p))
    return floors.reshape(batch, slots)


def _search(
    sampling: SamplingBatch, logits: Array, weights: Array, needed: Array, missed: Bool[Array, " n"]
) -> Float[Array, " n"]:
    """The floors of at least the rows that the shortlist `missed`."""
    if sampling.stages is not None:
        # A GPU pays for passes and a CPU for comparisons, hence the two digit sizes.
        search = partial(search_floor, logits, weights, needed, 4)
        return sampling.when("search", search, lambda: jnp.full_like(needed, -jnp.inf))

    def one_row(row: Array) -> Array:
        return lax.cond(
            missed[row],
            lambda: search_floor(logits[row], weights[row], needed[row], 1),
            lambda: needed[row],
        )

    return lax.cond(missed.any(), lambda: lax.map(one_row, jnp.arange(len(logits))), lambda: needed)
