"""One step, as a pure function: propose, pack, score, verify, commit."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from specjax.attention import RaggedBatch, is_paged
from specjax.attention.layer_state import AcceptedPath, Forks, commit, is_layer_state
from specjax.decoding.scorer import PackedBatch, TargetScorer, pack, score_prompts
from specjax.decoding.sizes import Sizes, StepShape
from specjax.drafters import DraftContext, Mixture, TargetPass
from specjax.drafters.selection import select_drafts
from specjax.hardware import AnyArray
from specjax.models import Decoder
from specjax.models.decoder import Cache
from specjax.sampling import Rule, SamplingBatch, TokenHistory, Verdict, verify
from specjax.structures import SpeculativeProposals


@register_dataclass
@dataclass(frozen=True)
class State:
    """All that stays on the device and is donated to each step. A request's place is its seat."""

    cache: Cache
    history: TokenHistory
    cached_lengths: Int[Array, " seats"]
    ended: Bool[Array, " seats"]
    """The host learns this a step late, so the device skips such rows itself."""
    drafter: Any


class Rows(NamedTuple):
    """What the host tells a step. Idle rows read nothing, and have seats of their own too."""

    seats: Int[AnyArray, " B"]
    reads: Int[AnyArray, " B"]
    """How many of its tokens each row reads: a chunk of its prompt, or 1 if it decodes."""
    decoding: Bool[AnyArray, " B"]
    wants_prompt_logprobs: Bool[AnyArray, " B"]
    page_table: Int[AnyArray, "B P"]
    prices: Float[AnyArray, " total_drafts"]
    window_table: Int[AnyArray, "B P"] | None = None
    state_slots: Int[AnyArray, "B 2"] | None = None


class Arrivals(NamedTuple):
    """Requests that take their seats. A long text has several entries, one for each block."""

    seats: Int[AnyArray, " n"]
    """Out of range for padding."""
    starts: Int[AnyArray, " n"]
    lengths: Int[AnyArray, " n"]
    prompt_lengths: Int[AnyArray, " n"]
    cached_lengths: Int[AnyArray, " n"]
    shared_pages: Int[AnyArray, " n"]
    """The page in which a reused prefix ends, to be copied to the request's own."""
    own_pages: Int[AnyArray, " n"]
    shared_window_pages: Int[AnyArray, " n"]
    own_window_pages: Int[AnyArray, " n"]
    tokens: Int[AnyArray, "n block"]


class Outcome(NamedTuple):
    verdict: Verdict
    prompt_logprobs: Float[AnyArray, " reads"] | None
    lags: Bool[AnyArray, ""]
    """A drafter was still catching up."""
    dropped: Bool[AnyArray, ""] | None = None
    """A drafter proposed malformed drafts. None in a step without drafts."""


def empty_state(
    target: Decoder, drafter: Mixture | None, sizes: Sizes, attention: str | None
) -> State:
    zeros = jnp.zeros(sizes.rows, jnp.int32)
    pools = {"window_pages": sizes.window_pages, "state_slots": sizes.state_slots}
    return State(
        cache=target.init_cache(sizes.num_pages, sizes.page_size, attention, **pools),
        drafter=drafter.init_state(sizes) if drafter else (),
        history=TokenHistory(jnp.zeros((sizes.rows, sizes.max_length), jnp.int32), zeros, zeros),
        cached_lengths=zeros,
        ended=zeros == 0,
    )


def with_live_blocks(state: State, blocks: int | None) -> State:
    """Tells every cache, drafters' included, a bound on the batches that it will meet."""
    return jax.tree.map(
        lambda node: replace(node, live_blocks=blocks) if is_paged(node) else node,
        state,
        is_leaf=is_paged,
    )


def admit(drafter: Mixture | None, state: State, new: Arrivals) -> State:
    """Writes the arrivals' text, and forks every layer's state for them, drafters' included."""

    def put(held: Array, values: Array) -> Array:
        return held.at[new.seats].set(values, mode="drop")

    forks = Forks(
        (new.shared_pages, new.own_pages), (new.shared_window_pages, new.own_window_pages)
    )
    cache, drafter_state = jax.tree.map(
        lambda node: node.fork(forks) if is_layer_state(node) else node,
        (state.cache, state.drafter),
        is_leaf=is_layer_state,
    )
    taken, old = put(jnp.zeros_like(state.ended), jnp.bool_(True)), state.history
    # Whole blocks, since a TPU scatters single elements slowly.
    places, blocks = (
        jnp.column_stack([new.seats, new.starts]),
        lax.ScatterDimensionNumbers((1,), (0,), (0, 1)),
    )
    return State(
        cache=cache,
        drafter=drafter.reset_rows(drafter_state, taken) if drafter else (),
        history=TokenHistory(
            lax.scatter(old.tokens, places, new.tokens, blocks, mode="drop"),
            put(old.lengths, new.lengths),
            put(old.prompt_lengths, new.prompt_lengths),
        ),
        cached_lengths=put(state.cached_lengths, new.cached_lengths),
        ended=state.ended & ~taken,
    )


def step(
    shape: StepShape,
    verifier: Rule | None,
    target: Decoder,
    drafter: Mixture | None,
    state: State,
    settings: SamplingBatch,
    rows: Rows,
) -> tuple[State, Outcome | SpeculativeProposals]:
    """One pass of the target. Plain decoding is the step whose shape has no drafts.

    `settings` has a row for each seat, and a last one for idle rows. A step that only proposes
    gives `Outcome.dropped` as its proposals' notes.
    """
    live = (rows.reads > 0) & ~state.ended[rows.seats]
    rows = rows._replace(reads=rows.reads * live, decoding=rows.decoding & live)
    sampling = settings.take(jnp.where(live, rows.seats, -1))
    context = _context(shape, target, state, sampling, rows)
    drafter, drafter_state, proposed = drafter and drafter.only(shape.members), state.drafter, None
    proposals = SpeculativeProposals(jnp.zeros((shape.rows, 0), jnp.int32), no_proposals=True)
    origins, lags, dropped = proposals.proposal_token_ids, jnp.bool_(False), None
    if drafter is not None and shape.drafts:
        with jax.named_scope("propose"):
            proposed, drafter_state = drafter.get_spec_proposals(
                drafter_state, replace(context, target_cache=state.cache), shape.drafts
            )
            proposals, origins = select_drafts(proposed, context, rows.prices)
            lags, dropped = drafter.lags(drafter_state, context), drafter.drops(proposed, context)
    if shape.kind == "propose":  # These are greedy, and so drawn from no distribution.
        ids, lens = proposals.proposal_token_ids, proposals.proposal_lens
        bare = SpeculativeProposals(ids, None, lens, False, proposals.parents, proposals.values)
        return replace(state, drafter=drafter_state), replace(bare, notes=dropped)

    with jax.named_scope("score"):
        drafts = shape.total_drafts
        limit = None if shape.kind == "prefill" else 1 + proposals.proposal_token_ids.shape[1]
        sizes = shape.reads + drafts, shape.rows + drafts, limit
        packed = pack(context, rows.reads, proposals, *sizes)
        scorer = TargetScorer(drafter.taps if drafter else ())
        batch = replace(
            packed.batch,
            window_table=rows.window_table,
            state_slots=rows.state_slots,
            trunk_limit=None if shape.kind == "prefill" else 1,
        )
        in_place = replace(packed, batch=batch)
        scores, states = scorer.score_proposals(state.cache, context, proposals, in_place)
        is_prompt = packed.batch.valid & ~rows.decoding[packed.batch.rows]
        prompt_logprobs = top_ids = top_logprobs = None
        if shape.kind == "prefill":
            candidates = drafter.prompt_candidates if drafter else 0
            wanted = is_prompt & (rows.wants_prompt_logprobs[packed.batch.rows] | (candidates > 0))
            prompt_logprobs, top_ids, top_logprobs = score_prompts(
                context, packed.batch, states.normed, wanted, candidates
            )
            prompt_logprobs = prompt_logprobs[jnp.flatnonzero(is_prompt, size=shape.reads)]

    with jax.named_scope("verify"):
        active = packed.scored[packed.metadata.root_logits_indices()]
        verdict = verify(proposals, scores, sampling, context.history, active=active, rule=verifier)

    with jax.named_scope("commit"):
        cache = states.cache
        if batch.tree_limit:
            accepted_drafts = verdict.slots[:, 1:] - 1, jnp.maximum(verdict.counts - 1, 0)
            is_chain = proposals.parents is None
            path = AcceptedPath(batch, context.history.lengths, *accepted_drafts, is_chain)
            cache = commit(cache, path)
        state = _append(replace(state, cache=cache), context, rows, verdict)
        if drafter is not None:
            after = _context(shape, target, state, sampling, rows)
            verified, accepted = _fates(proposals, origins, verdict)
            kept, kept_batch = _kept_tokens(packed, rows, context, after, verdict)
            seen = TargetPass(
                batch=packed.batch,
                token_ids=packed.token_ids,
                previous=packed.previous,
                is_prompt=is_prompt,
                tapped=states.tapped,
                scores=scores,
                scored=packed.scored,
                prompt_top_ids=top_ids,
                prompt_top_logprobs=top_logprobs,
                proposals=proposed,
                verified=verified,
                accepted=accepted,
                kept=kept,
                kept_batch=kept_batch,
                drafting=np.bool_(bool(shape.members)),
            )
            context = replace(context, history=after.history, cached_lengths=after.cached_lengths)
            state = replace(state, drafter=drafter.observe(drafter_state, context, seen))
    return state, Outcome(verdict, prompt_logprobs, lags, dropped)


def _context(
    shape: StepShape, target: Decoder, state: State, sampling: SamplingBatch, rows: Rows
) -> DraftContext:
    """The step's rows, out of all the seats. An idle row has one token and nothing cached."""

    def of_rows(by_seat: Array, idle: int) -> Array:
        return jnp.where(rows.reads > 0, by_seat[rows.seats], idle)

    held = state.history
    tokens = held.tokens[rows.seats, : shape.width]
    history = TokenHistory(tokens, of_rows(held.lengths, 1), of_rows(held.prompt_lengths, 1))
    max_depth = jnp.maximum(sampling.max_lengths - history.lengths - 1, 0)
    affordable = jnp.minimum((rows.prices < 1).sum(), shape.drafts)
    return DraftContext(
        target=target,
        history=history,
        sampling=sampling,
        page_table=rows.page_table,
        seats=rows.seats,
        cached_lengths=of_rows(state.cached_lengths, 0),
        max_drafts=jnp.where(rows.decoding & (max_depth > 0), affordable, 0),
        max_depth=max_depth,
        prices=rows.prices,
        window_table=rows.window_table,
    )


def _append(state: State, context: DraftContext, rows: Rows, verdict: Verdict) -> State:
    held, seats, lengths = state.history, rows.seats, context.history.lengths
    offsets, nowhere = jnp.arange(verdict.token_ids.shape[1]), held.tokens.shape[1]
    places = jnp.where(offsets < verdict.counts[:, None], lengths[:, None] + offsets, nowhere)
    tokens = held.tokens.at[seats[:, None], places].set(verdict.token_ids, mode="drop")
    full = (verdict.counts > 0) & (lengths + verdict.counts >= context.sampling.max_lengths)
    read = rows.reads + jnp.maximum(verdict.counts - 1, 0)
    return replace(
        state,
        history=replace(held, tokens=tokens, lengths=held.lengths.at[seats].add(verdict.counts)),
        cached_lengths=state.cached_lengths.at[seats].add(read),
        ended=state.ended.at[seats].max(verdict.stopped | ~verdict.finite | full),
    )


def _fates(
    proposals: SpeculativeProposals, origins: Int[Array, "B K"], verdict: Verdict
) -> tuple[Bool[Array, "B K"], Bool[Array, "B K"]]:
    """Which drafts were verified and which accepted, in the order that the drafter gave them."""
    nodes = jnp.arange(origins.shape[1])
    came_from = proposals.valid()[..., None] & (origins[..., None] == nodes)
    on_path = (verdict.slots[:, None] == nodes[:, None] + 1).any(-1)
    return came_from.any(1), (came_from & on_path[..., None]).any(1)


def _kept_tokens(
    packed: PackedBatch, rows: Rows, before: DraftContext, after: DraftContext, verdict: Verdict
) -> tuple[Int[Array, " T"], RaggedBatch]:
    """The flat indices of the tokens that now are in the cache for good, and their layout."""
    start, sizes = before.cached_lengths, (len(packed.token_ids), packed.batch.row_limit)
    batch = RaggedBatch.causal(after.cached_lengths - start, start, rows.page_table, *sizes)
    offsets = batch.slots - start[batch.rows]
    offsets = jnp.where(rows.decoding[batch.rows], verdict.slots[batch.rows, offsets], offsets)
    return jnp.where(batch.valid, packed.batch.row_starts[batch.rows] + offsets, 0), batch
