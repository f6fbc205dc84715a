"""Turning a scored tree of drafts into the tokens that a step emits.

Sample-and-match walks down the tree: it picks plain decoding's token at a node, emits it, and goes
on if a child holds that very token. Only the logits on that path are ever processed, so rejected
drafts cost nothing here. Rows under a ratio rule take the same walk with their tokens already
decided, which keeps stopping and log-probabilities in one place.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Literal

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
from specjax.sampling.selection import skipping_idle_rows, top_candidates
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
    decided = None
    if drafts and proposals.proposal_probs is not None and rule != "gumbel":
        in_line = (proposals.parent_slots() == jnp.arange(drafts)) | ~proposals.valid()
        by_ratio = active & ~sampling.shared_noise & (proposals.proposal_lens > 0) & in_line.all(-1)
        undecided = jnp.full((rows, drafts + 1), PAD, jnp.int32)
        decide = functools.partial(_by_ratio, rule or "block", proposals, scores, sampling, history)
        tokens = lax.cond(by_ratio.any(), decide, lambda: undecided)
        decided = jnp.where(by_ratio[:, None], tokens, PAD)

    tree = dataclasses.replace(proposals, proposal_probs=None, notes=None)
    roots = scores.metadata.root_logits_indices()
    walk = functools.partial(_walk, scores.logits)
    return skipping_idle_rows(walk, roots, tree, decided, sampling, history, active)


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
    # Non-finite logits are an error only in a slot that the walk reaches.
    p = jnp.where(jnp.isnan(p), 1 / p.shape[-1], p)
    drafts = jnp.where(proposals.valid(), proposals.proposal_token_ids, PAD)
    key = fold(fold(sampling.key, Stream.ACCEPT), history.lengths)
    uniforms = uniform(key[:, None], jnp.arange(drafts.shape[1]))
    outcome = verify_chain(rule, drafts, proposals.proposal_probs, p, uniforms)
    # Nothing else has used the shared noise at this position, so the residual may.
    positions = history.lengths + outcome.accepted
    last = sample_tokens(jnp.log(outcome.residual)[:, None], sampling, positions[:, None])
    return chain_tokens(drafts, outcome.accepted, last[:, 0]).astype(jnp.int32)


def _walk(
    logits: Float[Array, "logits vocab"],
    roots: Int[Array, " batch"],
    tree: SpeculativeProposals,
    decided: Int[Array, "batch slots"] | None,
    sampling: SamplingBatch,
    history: TokenHistory,
    active: Bool[Array, " batch"],
) -> Verdict:
    rows, drafts = tree.proposal_token_ids.shape
    top = min(sampling.top_width, logits.shape[-1])

    def emit(state: tuple[Array, Array, Array, Verdict]) -> tuple[Array, Array, Array, Verdict]:
        depth, slot, walking, verdict = state
        raw = logits[roots + slot].astype(jnp.float32)
        processed = process_logits(raw[:, None], sampling, history, verdict.token_ids[:, None])
        position = history.lengths + depth
        token = sample_tokens(processed, sampling, position[:, None])[:, 0]
        goes_on = position + 1 < sampling.max_lengths
        if decided is not None:
            is_decided = decided[:, 0] >= 0
            token = jnp.where(is_decided, decided[:, depth], token)
            goes_on &= ~is_decided | (depth + 1 < (decided >= 0).sum(-1))
        stops = (sampling.stop_ids == token[:, None]).any(-1)
        finite = jnp.isfinite(raw.sum(-1) + processed[jnp.arange(rows), 0, token])

        def record(column: Array, value: Array) -> Array:
            mask = jnp.expand_dims(walking, range(1, value.ndim))
            return column.at[:, depth].set(jnp.where(mask, value, column[:, depth]))

        logprob, top_logprobs, top_ids = _logprobs(raw, processed[:, 0], token, sampling, top)
        verdict = Verdict(
            token_ids=record(verdict.token_ids, token),
            counts=verdict.counts + walking,
            slots=record(verdict.slots, slot),
            stopped=verdict.stopped | (walking & stops),
            finite=verdict.finite & (finite | ~walking),
            logprobs=record(verdict.logprobs, logprob),
            top_ids=record(verdict.top_ids, top_ids),
            top_logprobs=record(verdict.top_logprobs, top_logprobs),
        )
        child = _child(tree, slot, token)
        return depth + 1, child, walking & goes_on & finite & ~stops & (child > 0), verdict

    empty = Verdict(
        token_ids=jnp.full((rows, drafts + 1), PAD, jnp.int32),
        counts=jnp.zeros(rows, jnp.int32),
        slots=jnp.zeros((rows, drafts + 1), jnp.int32),
        stopped=jnp.zeros(rows, bool),
        finite=jnp.ones(rows, bool),
        logprobs=jnp.zeros((rows, drafts + 1), jnp.float32),
        top_ids=jnp.full((rows, drafts + 1, top), PAD, jnp.int32),
        top_logprobs=jnp.zeros((rows, drafts + 1, top), jnp.float32),
    )
    start = (jnp.int32(0), jnp.zeros(rows, jnp.int32), active, empty)
    verdict = (
        lax.while_loop(lambda state: state[2].any(), emit, start) if drafts else emit(start)
    )[3]

    def unless_failed(value: Array, nothing: Array) -> Array:
        return jnp.where(jnp.expand_dims(verdict.finite, range(1, value.ndim)), value, nothing)

    return dataclasses.replace(jax.tree.map(unless_failed, verdict, empty), finite=verdict.finite)


def _child(
    tree: SpeculativeProposals, slot: Int[Array, " batch"], token: Int[Array, " batch"]
) -> Int[Array, " batch"]:
    """The slot of the first child of `slot` that holds `token`, or 0."""
    drafts = tree.proposal_token_ids.shape[1]
    slots = jnp.arange(1, drafts + 1, dtype=jnp.int32)
    is_child = tree.valid() & (tree.parent_slots() == slot[:, None]) & (slots > slot[:, None])
    matches = is_child & (tree.proposal_token_ids == token[:, None])
    return jnp.min(jnp.where(matches, slots, drafts + 1), -1, initial=drafts + 1) % (drafts + 1)


def _logprobs(
    raw: Float[Array, "batch vocab"],
    processed: Float[Array, "batch vocab"],
    token: Int[Array, " batch"],
    sampling: SamplingBatch,
    top: int,
) -> tuple[Array, Array, Array]:
    """The token's log-probability, and the `top` best log-probabilities with their ids."""
    rows = len(token)

    def compute() -> tuple[Array, Array, Array]:
        logits = jnp.where(sampling.processed_logprobs[:, None], processed, raw)
        logprobs = jax.nn.log_softmax(logits)
        best, ids = top_candidates(logprobs, top)
        return logprobs[jnp.arange(rows), token], best, ids

    def skip() -> tuple[Array, Array, Array]:
        zeros = jnp.zeros((rows, top), jnp.float32)
        return zeros[:, 0], zeros, jnp.full((rows, top), PAD, jnp.int32)

    return lax.cond(sampling.wants_logprobs.any(), compute, skip)
