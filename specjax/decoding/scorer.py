"""Packing prompt chunks and draft trees into one flat batch, and the target's pass over it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from specjax.attention import RaggedBatch
from specjax.drafters import DraftContext
from specjax.models.decoder import Cache
from specjax.sampling import score_logits, token_logprobs, top_candidates
from specjax.structures import PAD, SpecDecodeMetadata, SpeculativeProposals, SpeculativeScores

_HEAD_TOKENS = 128  # Prompt positions per call of the LM head, which bounds the logits' memory.


@register_dataclass
@dataclass(frozen=True)
class PackedBatch:
    """Each row's unread tokens followed by its drafts, with all rows side by side."""

    token_ids: Int[Array, " T"]
    previous: Int[Array, " T"]
    """The flat index of the token before each one, or -1 if that token is cached."""
    batch: RaggedBatch
    metadata: SpecDecodeMetadata
    scored: Bool[Array, " S"]
    """Which rows of the gathered logits belong to a token."""


@register_dataclass
@dataclass(frozen=True)
class TargetStates:
    """What a pass leaves besides scores."""

    cache: Cache
    normed: Float[Array, "T H"]
    tapped: Float[Array, "taps T H"]


def pack(
    context: DraftContext,
    reads: Int[Array, " B"],
    proposals: SpeculativeProposals,
    num_tokens: int,
    num_logits: int,
    row_limit: int | None = None,
) -> PackedBatch:
    """Lays out the next `reads[b]` tokens of each row's history, and then its drafts."""
    history, drafts = context.history, proposals.proposal_lens
    batch = RaggedBatch.causal(
        reads + drafts, context.cached_lengths, context.page_table, num_tokens, row_limit
    )
    rows, flat = batch.rows, jnp.arange(num_tokens)
    token_ids = history.tokens[rows, batch.slots]
    previous = jnp.where(flat > batch.row_starts[rows], flat - 1, -1)
    width = proposals.proposal_token_ids.shape[1]
    if width:
        lengths = history.lengths[rows]
        is_draft, node = batch.slots >= lengths, jnp.clip(batch.slots - lengths, 0, width - 1)
        sees = proposals.ancestors()[rows, node]
        batch = batch.with_tree(history.lengths, lengths - 1 + sees.sum(-1), sees)
        token_ids = jnp.where(is_draft, proposals.proposal_token_ids[rows, node], token_ids)
        parent = batch.row_starts[rows] + proposals.parent_slots()[rows, node]
        previous = jnp.where(is_draft, parent, previous)
    token_ids = jnp.where(batch.valid, token_ids, 0)
    metadata = SpecDecodeMetadata.from_counts(
        batch.row_starts[1:], drafts, token_ids, max_spec_len=width, num_logits=num_logits
    )
    gives_token = (reads > 0) & (context.cached_lengths + reads == history.lengths)
    scored = jnp.repeat(
        jnp.append(gives_token, False), jnp.append(drafts + 1, 0), total_repeat_length=num_logits
    )
    return PackedBatch(token_ids, jnp.where(batch.valid, previous, -1), batch, metadata, scored)


class SpeculativeScorer(ABC):
    """What scores proposals: a pure function of the cache and the rows."""

    @abstractmethod
    def score_proposals(
        self,
        cache: Cache,
        context: DraftContext,
        proposals: SpeculativeProposals,
        packed: PackedBatch,
    ) -> tuple[SpeculativeScores, TargetStates]:
        """The target's distribution after each row's root and after each of its drafts."""


@dataclass(frozen=True)
class TargetScorer(SpeculativeScorer):
    """Scores all rows' trees in one pass of the target, with the LM head only where needed."""

    taps: tuple[int, ...] = ()

    def score_proposals(
        self,
        cache: Cache,
        context: DraftContext,
        proposals: SpeculativeProposals,
        packed: PackedBatch,
    ) -> tuple[SpeculativeScores, TargetStates]:
        target, metadata = context.target, packed.metadata
        normed, tapped, cache = target.forward(
            packed.token_ids, packed.batch, cache, taps=self.taps
        )
        # Zero rows cost nothing on a CPU.
        logits = target.logits(
            jnp.where(packed.scored[:, None], normed[metadata.logits_indices], 0)
        )
        scores = score_logits(logits, metadata, proposals, context.sampling, context.history)
        return scores, TargetStates(cache, normed, tapped)


def score_prompts(
    context: DraftContext,
    batch: RaggedBatch,
    normed: Float[Array, "T H"],
    wanted: Bool[Array, " T"],
    candidates: int,
) -> tuple[Float[Array, " T"], Int[Array, "T k"], Float[Array, "T k"]]:
    """At each wanted token, the logprob of the next, and the best candidates with theirs."""

    def score(hidden: Array, following: Array) -> tuple[Array, Array, Array]:
        logits = context.target.logits(hidden)
        logprobs = token_logprobs(logits, following)
        if not candidates:
            return logprobs, *skip(hidden, following)[1:]
        best, ids = top_candidates(logits, candidates)
        return logprobs, ids, best - jax.nn.logsumexp(logits, axis=-1, keepdims=True)

    def skip(hidden: Array, following: Array) -> tuple[Array, Array, Array]:
        shape = (len(following), candidates)
        return jnp.zeros(shape[0]), jnp.full(shape, PAD), jnp.zeros(shape)

    def blocks(array: Array) -> Array:
        padding = [(0, -len(array) % _HEAD_TOKENS)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(-1, _HEAD_TOKENS, *array.shape[1:])

    def score_block(block: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        if (stages := context.sampling.stages) is None:
            return lax.cond(block[0].any(), score, skip, *block[1:])
        return (score if candidates or "prompt logprobs" in stages else skip)(*block[1:])

    following = context.history.tokens[batch.rows, batch.slots + 1]
    hidden = jnp.where(wanted[:, None], normed, 0)
    results = lax.map(score_block, (blocks(wanted), blocks(hidden), blocks(following)))
    logprobs, ids, top = (jnp.concatenate(result)[: len(wanted)] for result in results)
    return logprobs, jnp.where(wanted[:, None], ids, PAD), top
