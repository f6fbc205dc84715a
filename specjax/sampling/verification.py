"""Turning a scored tree of drafts into the tokens that a step emits.

Sample-and-match picks plain decoding's token at each node, and accepts the child that holds that
very token. Rows under a ratio rule have their tokens decided beforehand and then go the same way,
which keeps stopping and log-probabilities in one place.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from specjax.sampling.batch import SamplingBatch, TokenHistory
from specjax.sampling.hashing import Stream, fold, uniform
from specjax.sampling.noise import sample_tokens
from specjax.sampling.pipeline import process_logits
from specjax.sampling.rejection import RatioRule, chain_tokens, verify_chain
from specjax.sampling.scores import score_logits
from specjax.sampling.selection import top_candidates
from specjax.structures import PAD, SpeculativeProposals, SpeculativeScores

Rule = Literal["rejection", "block", "gumbel"]


@register_dataclass
@dataclass(frozen=True)
class Verdict:
    """What a step emits for each row.

    Attributes:
        token_ids: The accepted drafts and one more token, cut after a stop token and at the length
            limit, and padded with -1.
        counts: How many tokens that is.
        slots: Where each token was read: 0 at the root, `i + 1` at draft `i`. Padded with 0.
        stopped: Whether the last token is a stop token.
        finite: False if the row met non-finite logits. It then emits nothing.
        logprobs: Each token's log-probability, in rows that want it.
        top_ids: The most likely tokens in each token's place, best first, in those rows.
        top_logprobs: Their log-probabilities.
    """

    token_ids: Int[Array, "batch slots"]
    counts: Int[Array, " batch"]
    slots: Int[Array, "batch slots"]
    stopped: Bool[Array, " batch"]
    finite: Bool[Array, " batch"]
    logprobs: Float[Array, "batch slots"]
    top_ids: Int[Array, "batch slots top"]
    top_logprobs: Float[Array, "batch slots top"]


class _Picks(NamedTuple):
    """The token that plain decoding would pick at each of some slots."""

    token_ids: Array
    finite: Array
    logprobs: Array
    top_ids: Array
    top_logprobs: Array


class _Slots(NamedTuple):
    """For each row, what a pick at its root (slot 0) or at one of its drafts depends on."""

    logits_indices: Int[Array, "batch slots"]
    real: Bool[Array, "batch slots"]
    paths: Int[Array, "batch slots drafts"]
    decided: Int[Array, "batch slots"]
    """The tokens of a ratio rule, and -1 for other rows and past the last."""


@functools.partial(jax.jit, static_argnames="rule")
def verify(
    proposals: SpeculativeProposals,
    scores: SpeculativeScores,
    sampling: SamplingBatch,
    history: TokenHistory,
    *,
    active: Bool[Array, " batch"],
    rule: Rule | None = None,
) -> Verdict:
    """Decide the tokens of the `active` rows, from the scores of `score_logits`.

    A row without shared noise whose drafts are a chain with `proposal_probs` is verified by `rule`,
    block verification by default. Every other row, and every row under `"gumbel"`, is verified by
    sample-and-match.
    """
    assert scores.logits is not None and scores.metadata is not None
    rows, drafts = proposals.proposal_token_ids.shape
    active &= history.lengths < sampling.max_lengths
    decided = undecided = jnp.full((rows, drafts + 1), PAD, jnp.int32)
    if drafts and proposals.proposal_probs is not None and rule != "gumbel":
        in_line = (proposals.parent_slots() == jnp.arange(drafts)) | ~proposals.valid()
        by_ratio = active & ~sampling.shared_noise & (proposals.proposal_lens > 0) & in_line.all(-1)
        decide = functools.partial(_by_ratio, rule or "block", proposals, scores, sampling, history)
        tokens = sampling.when("ratio", decide, lambda: undecided)
        decided = jnp.where(by_ratio[:, None], tokens, PAD)

    tree = dataclasses.replace(proposals, proposal_probs=None, notes=None)
    offsets = jnp.arange(drafts + 1)
    real = active[:, None] & (offsets <= tree.proposal_lens[:, None])
    indices = scores.metadata.root_logits_indices()[:, None] + jnp.where(real, offsets, 0)
    slots = _Slots(indices, real, tree.paths(), decided)
    if sampling.stages is None:
        picks = _pick_along_path(scores.logits, slots, sampling, history, tree)
    else:
        picks = _pick_everywhere(scores.logits, slots, sampling, history)
    return _accepted_path(picks, slots, sampling, history, tree)


def _by_ratio(
    rule: RatioRule,
    proposals: SpeculativeProposals,
    scores: SpeculativeScores,
    sampling: SamplingBatch,
    history: TokenHistory,
) -> Int[Array, "batch slots"]:
    assert scores.logits is not None and scores.metadata is not None
    # Computed anew inside the caller's branch, so that a batch of seeded rows never pays for it.
    p = score_logits(scores.logits, scores.metadata, proposals, sampling, history).probs
    # Non-finite logits are an error only in a slot on the accepted path.
    p = jnp.where(jnp.isnan(p), 1 / p.shape[-1], p)
    drafts = jnp.where(proposals.valid(), proposals.proposal_token_ids, PAD)
    key = fold(fold(sampling.key, Stream.ACCEPT), history.lengths)
    uniforms = uniform(key[:, None], jnp.arange(drafts.shape[1]))
    outcome = verify_chain(rule, drafts, proposals.proposal_probs, p, uniforms)
    # Nothing else has used the shared noise at this position, so the residual may.
    positions = history.lengths + outcome.accepted
    last = sample_tokens(jnp.log(outcome.residual)[:, None], sampling, positions[:, None])
    return chain_tokens(drafts, outcome.accepted, last[:, 0]).astype(jnp.int32)


def _pick(
    logits: Float[Array, "n vocab"],
    paths: Int[Array, "n drafts"],
    decided: Int[Array, " n"],
    rows: Int[Array, " n"],
    sampling: SamplingBatch,
    history: TokenHistory,
) -> _Picks:
    """At `n` slots of these `rows`."""
    raw, sampling = logits.astype(jnp.float32), sampling.take(rows)
    processed = process_logits(raw[:, None], sampling, history, paths[:, None], rows)
    positions = history.lengths[rows] + (paths >= 0).sum(-1)
    tokens = sample_tokens(processed, sampling, positions[:, None])[:, 0]
    tokens = jnp.where(decided >= 0, decided, tokens)
    finite = jnp.isfinite(raw.sum(-1) + processed[jnp.arange(len(raw)), 0, tokens])
    return _Picks(tokens, finite, *_logprobs(raw, processed[:, 0], tokens, sampling))


def _pick_everywhere(
    logits: Array, slots: _Slots, sampling: SamplingBatch, history: TokenHistory
) -> _Picks:
    """All slots at once, with no loop."""
    flat = jnp.where(slots.real, slots.logits_indices, len(logits)).ravel()
    owners = jnp.zeros(len(logits), jnp.int32).at[flat].set(jnp.arange(len(flat)), mode="drop")
    at = rows, _ = jnp.divmod(owners, slots.real.shape[1])
    picks = _pick(logits, slots.paths[at], slots.decided[at], rows, sampling, history)
    return jax.tree.map(lambda array: array[slots.logits_indices], picks)


def _pick_along_path(
    logits: Array,
    slots: _Slots,
    sampling: SamplingBatch,
    history: TokenHistory,
    tree: SpeculativeProposals,
) -> _Picks:
    """Only the slots that are reached, one by one, so that a CPU pays nothing for the others."""
    size, top = slots.real.shape[1], min(sampling.top_width, logits.shape[-1])
    ids, floats = jnp.zeros((size, top), jnp.int32), jnp.zeros((size, top), jnp.float32)
    unvisited = _Picks(ids[:, 0], jnp.ones(size, bool), floats[:, 0], ids, floats)

    def walk(row: tuple[_Slots, SpeculativeProposals, SamplingBatch, TokenHistory]) -> _Picks:
        slots, tree, *alone = row
        alone = jax.tree.map(lambda array: array[None], alone)

        def visit(carry: tuple[Array, _Picks]) -> tuple[Array, _Picks]:
            slot, picks = carry
            index, _, path, decided = jax.tree.map(lambda array: array[slot], slots)
            one = _pick(logits[index][None], path[None], decided[None], ids[:1, 0], *alone)
            children = jnp.arange(1, size)
            follows = slots.real[1:] & (tree.parent_slots() == slot) & (children > slot)
            follows &= tree.proposal_token_ids == one.token_ids
            picks = jax.tree.map(lambda held, new: held.at[slot].set(new[0]), picks, one)
            return jnp.where(follows, children, size).min(initial=size), picks

        start = jnp.where(slots.real[0], 0, size).astype(jnp.int32), unvisited
        return lax.while_loop(lambda carry: carry[0] < size, visit, start)[1]

    return lax.map(walk, (slots, tree, sampling, history))


def _accepted_path(
    picks: _Picks,
    slots: _Slots,
    sampling: SamplingBatch,
    history: TokenHistory,
    tree: SpeculativeProposals,
) -> Verdict:
    """A draft is accepted if it and all its ancestors are their parents' picks."""
    size, parents = slots.real.shape[1], tree.parent_slots()
    offsets, depths = jnp.arange(size), (slots.paths >= 0).sum(-1)
    stops = (sampling.stop_ids[:, None] == picks.token_ids[..., None]).any(-1)
    has_room = history.lengths[:, None] + depths + 1 < sampling.max_lengths[:, None]
    decided = (slots.decided >= 0).sum(-1, keepdims=True)
    goes_on = picks.finite & ~stops & has_room & (depths + 1 != decided)
    wanted = jnp.take_along_axis(jnp.where(goes_on, picks.token_ids, PAD), parents, axis=1)
    hit = slots.real[:, 1:] & (wanted >= 0) & (tree.proposal_token_ids == wanted)
    # Of siblings that hold the same token, the first counts.
    elders = (parents[..., None] == parents[:, None]) & jnp.tri(size - 1, k=-1, dtype=bool)
    hit &= ~(elders & hit[:, None]).any(-1)
    accepted = (hit[:, None] | ~tree.ancestors()).all(-1)
    reached = slots.real & jnp.pad(accepted, ((0, 0), (1, 0)), constant_values=True)
    finite = (picks.finite | ~reached).all(-1)
    reached &= finite[:, None]
    at_depth = reached[:, None] & (depths[:, None] == offsets[:, None])
    path = (at_depth * offsets).sum(-1, dtype=jnp.int32)

    def along_path(array: Array, fill: int) -> Array:
        taken = jax.vmap(lambda row, at: row[at])(array, path)
        return jnp.where(jnp.expand_dims(at_depth.any(-1), range(2, array.ndim)), taken, fill)

    return Verdict(
        token_ids=along_path(picks.token_ids, PAD),
        counts=reached.sum(-1, dtype=jnp.int32),
        slots=path,
        stopped=(reached & stops).any(-1),
        finite=finite,
        logprobs=along_path(picks.logprobs, 0),
        top_ids=along_path(picks.top_ids, PAD),
        top_logprobs=along_path(picks.top_logprobs, 0),
    )


def _logprobs(
    raw: Float[Array, "batch vocab"],
    processed: Float[Array, "batch vocab"],
    token: Int[Array, " batch"],
    sampling: SamplingBatch,
) -> tuple[Array, Array, Array]:
    """The token's log-probability, and the best tokens' ids and log-probabilities."""
    rows, top = len(token), min(sampling.top_width, raw.shape[-1])

    def compute() -> tuple[Array, Array, Array]:
        logits = jnp.where(sampling.processed_logprobs[:, None], processed, raw)
        logprobs = jax.nn.log_softmax(logits)
        best, ids = top_candidates(logprobs, top)
        return logprobs[jnp.arange(rows), token], ids, best

    def skip() -> tuple[Array, Array, Array]:
        zeros = jnp.zeros((rows, top), jnp.float32)
        return zeros[:, 0], jnp.full((rows, top), PAD, jnp.int32), zeros

    return sampling.when("logprobs", compute, skip)
