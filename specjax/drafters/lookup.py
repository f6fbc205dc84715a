"""The drafter without weights: copies from the request's own text, and recycles predictions."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.drafters.calibration import Guesses
from specjax.drafters.candidates import pool, weight_of
from specjax.drafters.growth import Children, Frontier, grow, spine_of, take_nodes
from specjax.drafters.interface import (
    DraftContext,
    DrafterOptions,
    SpeculativeProposer,
    StateSizes,
    TargetPass,
)
from specjax.drafters.recycling import CANDIDATES, SPAN, RecyclingTables, Suffixes
from specjax.drafters.trees import TreeShape
from specjax.models import Decoder
from specjax.sampling import TokenHistory, gumbel_noise, top_candidates
from specjax.structures import PAD, SpeculativeProposals

REACH = 10
"""The longest n-gram that is matched."""
_NO_TOKEN = -2  # Before the text's start. It must not match padding.
_CHILDREN = 14
# Even a rejected draft fills the tables, which is worth about this many tokens later on.
_LESSON = 0.02

# How much each source of candidates counts, fitted to SmolLM2-1.7B's answers to training prompts.
_TABLE_WEIGHTS = np.array([9, 7, 19, 100, 1.5, 3.7], np.float32)
_MATCH_WEIGHTS = np.array([0, 0.5, 3.7, 7, 15, 25, 32, 45, 45, 45, 200], np.float32)  # By length.
_COMMON_WEIGHT = 5.0
_TRUST = 0.88  # The chance that any source knows the next token.
_FOLLOWER_SHARE = 0.35  # Of an entry, for the token that really followed.


class LookupDrafter(SpeculativeProposer):
    """Grows a tree from the longest n-gram match and from what the target said in like contexts.

    Its tables outlive requests, so that text which the engine has seen before comes faster.
    """

    prompt_candidates = CANDIDATES
    chains = False
    lesson = 0.0
    vocab_size = 1 << 16

    def __init__(self, *, depth: int | None = None, top_k: int | None = None) -> None:
        self.shape = TreeShape(depth, top_k)
        self.max_drafts = self.shape.max_drafts

    def bind(self, target: Decoder, options: DrafterOptions) -> "LookupDrafter":
        vocab_size = target.config.vocab_size
        return self.replace(
            shape=self.shape.bind(options),
            chains=options.chains,
            vocab_size=vocab_size,
            # Beside other drafters, filling the tables is not worth extra work.
            prompt_candidates=min(CANDIDATES, vocab_size) * options.alone,
            lesson=_LESSON * options.alone,
        )

    def init_state(self, sizes: StateSizes) -> RecyclingTables:
        return RecyclingTables.create(self.vocab_size)

    def get_spec_proposals(
        self, state: RecyclingTables, context: DraftContext, budget: int
    ) -> tuple[SpeculativeProposals, RecyclingTables]:
        def expand(_: None, frontier: Frontier) -> tuple[Children, None]:
            return self._children(state, context, frontier), None

        growth, context = self.shape.spine_growth(budget), self.shape.limit(context)
        if context.prices is not None:
            context = replace(context, prices=context.prices - self.lesson)
        spine = spine_of(context, *_likely_path(state, context.history, growth.width - 1))
        proposals, _ = grow(context, growth, expand, spine=spine)
        parents = None if self.shape.top_k == 1 else proposals.parents
        assert proposals.values is not None
        values = jnp.where(proposals.valid(), jnp.minimum(proposals.values + self.lesson, 1), 0)
        return replace(proposals, parents=parents, values=values), state

    def _children(
        self, tables: RecyclingTables, context: DraftContext, frontier: Frontier
    ) -> Children:
        """The candidates after any nodes, each of which inherits its parent's suffix."""
        suffixes = jnp.concatenate(
            [frontier.token_ids[..., None], frontier.inherited[..., :-1]], -1
        )
        ids, probs, groups = _evidence(tables, context.history, suffixes)
        sampling = context.sampling
        # The noise is hidden from drafts that a ratio rule will test.
        noisy = (sampling.temperature > 0) & (sampling.shared_noise | (not self.chains))
        positions = context.history.lengths[:, None] + frontier.depths
        noise = gumbel_noise(sampling, positions[..., None], ids)
        weights = probs * jnp.where(noisy[:, None, None], jnp.exp(noise - np.euler_gamma), 1)
        priors = weights / (1 + (weights - probs).sum(-1, keepdims=True))
        priors, best = top_candidates(priors, min(self.shape.top_k or _CHILDREN, _CHILDREN))
        ids, groups = (jnp.take_along_axis(array, best, axis=-1) for array in (ids, groups))
        first = jnp.arange(ids.shape[-1]) == 0
        guesses = Guesses.classify(priors, first=first, sampled=noisy, groups=groups)
        return Children(ids, context.chances(guesses), guesses, suffixes)

    def observe(
        self, state: RecyclingTables, context: DraftContext, seen: TargetPass
    ) -> RecyclingTables:
        """Learns even while speculation is off, or empty tables would keep it off for good."""
        return _learn(state, context.history, seen)


def _likely_path(
    tables: RecyclingTables, history: TokenHistory, depth: int
) -> tuple[Int[Array, "B depth"], Suffixes]:
    """A quick guess at the next tokens, and the suffix before the root and before each of them.

    It follows whichever is surest: a table, or the root's longest match while that still agrees.
    """
    lengths = history.lengths[:, None]
    positions = lengths - 1 - jnp.arange(REACH + 1)
    text = jnp.where(positions >= 0, take_nodes(history.tokens, positions), _NO_TOKEN)
    matched, start = longest_match(history, text[:, None, :-1])
    # A match that runs into the text's end repeats with that period.
    copies = take_nodes(history.tokens, start + jnp.arange(depth) % (lengths - start))

    def extend(carry: tuple[Array, Array], copied: Array) -> tuple[Any, Array]:
        suffix, matched = carry
        ids, probs = tables.read(suffix)
        ids = jnp.concatenate([copied[:, None], ids[..., 0]], axis=1)
        match_weight = jnp.asarray(_MATCH_WEIGHTS)[jnp.minimum(matched, REACH)]
        weights = jnp.concatenate([match_weight, probs[..., 0] * _TABLE_WEIGHTS], axis=1)
        totals = weight_of(ids, ids, weights)
        best = totals.max(-1, keepdims=True)
        token = jnp.where((totals == best) & (best > 0), ids, PAD).max(-1, keepdims=True)
        matched = jnp.where((matched > 0) & (token == copied[:, None]), matched + 1, 0)
        return (jnp.concatenate([token, suffix[:, :-1]], axis=1), matched), token[:, 0]

    path = jax.lax.scan(extend, (text[:, :-1], matched), copies.T)[1].T
    windows = depth + 1 - np.arange(depth + 1)[:, None] + np.arange(REACH)
    return path, jnp.concatenate([path[:, ::-1], text], axis=1)[:, windows]


def longest_match(
    history: TokenHistory, suffixes: Int[Array, "B W n"]
) -> tuple[Int[Array, "B W"], Int[Array, "B W"]]:
    """How many of each suffix's tokens occur together in the history, and the position after them.

    Of equally long matches the earliest is taken. One that nothing follows does not count.
    """
    reach, size = suffixes.shape[-1], history.tokens.shape[1]
    padded = jnp.pad(history.tokens, ((0, 0), (reach, 0)), constant_values=PAD)[:, None]
    after = jnp.arange(size)
    matching, lengths = after < history.lengths[:, None, None], jnp.int32(0)
    for back in range(reach):
        start = reach - 1 - back
        matching &= padded[..., start : start + size] == suffixes[..., back, None]
        lengths += matching.astype(jnp.int32)
    length, from_end = jnp.divmod((lengths * size + (size - 1 - after)).max(-1), size)
    return length, size - 1 - from_end


def _evidence(
    tables: RecyclingTables, history: TokenHistory, suffixes: Int[Array, "B W n"]
) -> tuple[Int[Array, "B W C"], Float[Array, "B W C"], Int[Array, "B W C"]]:
    """The best candidates, their probabilities, and their groups for calibration."""
    length, position = longest_match(history, suffixes)
    copied = jnp.where(length > 0, take_nodes(history.tokens, position), PAD)[..., None]
    recycled, probs = tables.read(suffixes)
    found, (common, shares) = recycled[..., 0] >= 0, tables.common

    def joined(match: Array, from_tables: Array, anywhere: Array) -> Array:
        anywhere = jnp.broadcast_to(anywhere, (*length.shape, CANDIDATES))
        return jnp.concatenate([match, from_tables.reshape(*length.shape, -1), anywhere], axis=-1)

    match_weight = jnp.asarray(_MATCH_WEIGHTS)[length][..., None]
    weights = joined(match_weight, probs * _TABLE_WEIGHTS[:, None], shares * _COMMON_WEIGHT)
    ids, weights = pool(joined(copied, recycled, common), weights, _CHILDREN)
    total = match_weight + (found * _TABLE_WEIGHTS).sum(-1, keepdims=True) + _COMMON_WEIGHT
    return ids, _TRUST * weights / total, 2 * found.sum(-1, keepdims=True) + (ids == copied)


def _learn(tables: RecyclingTables, history: TokenHistory, seen: TargetPass) -> RecyclingTables:
    """Records the target's best tokens after every token of a pass, and what really followed."""
    ids, probs = _predictions(seen)
    flat, batch = jnp.arange(len(ids)), seen.batch
    kept = ((seen.kept == flat[:, None]) & seen.kept_batch.valid).any(-1)
    followed = kept & (batch.positions + 1 < history.lengths[batch.rows])
    follower = history.tokens[batch.rows, batch.positions + 1][:, None]
    share = followed[:, None] * (1 - (1 - _FOLLOWER_SHARE) * probs.sum(-1, keepdims=True))
    ids = jnp.concatenate([follower, ids], axis=-1)
    probs = jnp.concatenate([share, probs * (1 - _FOLLOWER_SHARE * followed[:, None])], axis=-1)
    return tables.write(_suffixes(history, seen), ids, probs, batch.valid, kept)


def _predictions(seen: TargetPass) -> tuple[Int[Array, "T C"], Float[Array, "T C"]]:
    """The target's best tokens after each flat token; probability 0 where it was not asked."""
    scores, flat = seen.scores, jnp.arange(len(seen.token_ids))
    assert scores.logits is not None and scores.metadata is not None
    logits, ids = top_candidates(scores.logits, min(CANDIDATES, scores.logits.shape[-1]))
    gathered = (scores.metadata.logits_indices == flat[:, None]) & seen.scored
    rows, scored = gathered.argmax(-1), gathered.any(-1)
    logits, ids = logits[rows], ids[rows]
    if seen.prompt_top_ids is not None and seen.prompt_top_ids.size:
        assert seen.prompt_top_logprobs is not None
        given = seen.prompt_top_ids[:, :1] >= 0
        ids = jnp.where(given, seen.prompt_top_ids, ids)
        logits = jnp.where(given, seen.prompt_top_logprobs, logits)
        scored |= given[:, 0]
    return ids, jnp.where(scored[:, None], jnp.nan_to_num(jax.nn.softmax(logits)), 0)


def _suffixes(history: TokenHistory, seen: TargetPass) -> Suffixes:
    """The suffix that ends at each flat token: up its branch, and on into the history."""
    rows, positions = seen.batch.rows, seen.batch.positions
    at, columns = jnp.arange(len(rows)), []
    for back in range(SPAN):
        earlier = jnp.where(positions >= back, history.tokens[rows, positions - back], _NO_TOKEN)
        columns.append(jnp.where(at >= 0, seen.token_ids[at], earlier))
        at = jnp.where(at >= 0, seen.previous[at], -1)
    return jnp.stack(columns, axis=-1)
