"""One step, as a pure function: propose, pack, score, verify, commit. And the loop around it."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from specjax.attention import RaggedBatch
from specjax.decoding.scorer import PackedBatch, TargetScorer, pack, score_prompts
from specjax.decoding.selection import select_drafts
from specjax.decoding.shapes import StepShape
from specjax.drafters import DraftContext, SpeculativeProposer, TargetPass
from specjax.hardware import AnyArray
from specjax.models import Decoder
from specjax.models.decoder import Cache
from specjax.sampling import SamplingBatch, TokenHistory, Verdict, verify
from specjax.structures import SpeculativeProposals


@register_dataclass
@dataclass(frozen=True)
class State:
    """All that stays on the device between calls. It is donated to each."""

    cache: Cache
    drafter: Any


@register_dataclass
@dataclass(frozen=True)
class Rows:
    """The requests of a step, as the host describes them. Idle rows read nothing."""

    history: TokenHistory
    sampling: SamplingBatch
    page_table: Int[AnyArray, "B P"]
    seats: Int[AnyArray, " B"]
    cached_lengths: Int[AnyArray, " B"]
    reads: Int[AnyArray, " B"]
    """How many of its tokens each row reads: a chunk of its prompt, or 1 if it decodes."""
    decoding: Bool[AnyArray, " B"]
    room: Int[AnyArray, " B"]
    """The greatest length from which the row's pages last for one more step."""
    wants_prompt_logprobs: Bool[AnyArray, " B"]


@register_dataclass
@dataclass(frozen=True)
class Controls:
    """Choices of the host that compile nothing."""

    prices: Float[AnyArray, " total_drafts"]
    max_steps: Int[AnyArray, ""]
    drafting: Bool[AnyArray, ""]


@register_dataclass
@dataclass(frozen=True)
class Outcome:
    """The verdicts of `steps` steps along a first axis, and the scores of the prompt chunks."""

    steps: Int[AnyArray, ""]
    verdicts: Verdict
    prompt_logprobs: Float[AnyArray, "steps T"] | None


def run_steps(
    shape: StepShape,
    verifier: str | None,
    target: Decoder,
    drafter: SpeculativeProposer | None,
    state: State,
    rows: Rows,
    controls: Controls,
    replica_axes: tuple[str, ...] = (),
) -> tuple[State, Outcome]:
    """Steps until a row ends or lacks room, or `controls.max_steps` are done."""

    @jax.jit  # Traced once, for its shapes and for the loop.
    def advance(*arguments: Any) -> Any:
        return step(shape, verifier, *arguments)

    def body(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, rows, done, records, _ = carry
        state, rows, record = advance(target, drafter, state, rows, controls)
        records = jax.tree.map(lambda kept, new: kept.at[done].set(new), records, record)
        verdict, lengths = record[0], rows.history.lengths
        blocked = verdict.stopped | ~verdict.finite | (lengths > rows.room)
        pause = (rows.decoding & blocked).any() | (done + 1 >= controls.max_steps)
        if replica_axes:
            pause = lax.pmax(pause.astype(jnp.int32), replica_axes) > 0
        return state, rows, done + 1, records, pause

    *_, record = jax.eval_shape(advance, target, drafter, state, rows, controls)
    records = jax.tree.map(lambda x: jnp.zeros((shape.max_steps, *x.shape), x.dtype), record)
    start = (state, rows, jnp.int32(0), records, jnp.bool_(False))
    state, _, steps, records, _ = lax.while_loop(lambda carry: ~carry[-1], body, start)
    return state, Outcome(steps, *records)


def step(
    shape: StepShape,
    verifier: str | None,
    target: Decoder,
    drafter: SpeculativeProposer | None,
    state: State,
    rows: Rows,
    controls: Controls,
) -> tuple[State, Rows, tuple[Verdict, Array | None]]:
    """One pass of the target. Plain decoding is the step whose shape has no drafts."""
    context = draft_context(shape, target, rows, controls)
    proposed, drafter_state = None, state.drafter
    proposals = SpeculativeProposals(jnp.zeros((shape.rows, 0), jnp.int32), no_proposals=True)
    origins = proposals.proposal_token_ids
    if drafter is not None and shape.drafts:
        with jax.named_scope("propose"):
            proposed, drafter_state = drafter.get_spec_proposals(
                drafter_state, context, shape.drafts
            )
            proposals, origins = select_drafts(proposed, context, controls.prices)

    with jax.named_scope("score"):
        packed = pack(context, rows.reads, proposals, shape.tokens, shape.logits)
        scorer = TargetScorer(drafter.taps if drafter else ())
        scores, states = scorer.score_proposals(state.cache, context, proposals, packed)
        is_prompt = packed.batch.valid & ~rows.decoding[packed.batch.rows]
        prompt_logprobs = top_ids = top_logprobs = None
        if shape.prefills:
            candidates = drafter.prompt_candidates if drafter else 0
            for_drafter = controls.drafting & (candidates > 0)
            wanted = is_prompt & (rows.wants_prompt_logprobs[packed.batch.rows] | for_drafter)
            prompt_logprobs, top_ids, top_logprobs = score_prompts(
                context, packed.batch, states.normed, wanted, candidates
            )
            prompt_logprobs = prompt_logprobs[jnp.flatnonzero(is_prompt, size=shape.tokens)]

    with jax.named_scope("verify"):
        active = packed.scored[packed.metadata.root_logits_indices()]
        verdict = verify(
            proposals, scores, rows.sampling, rows.history, active=active, rule=verifier
        )

    with jax.named_scope("commit"):
        cache = states.cache
        if proposals.parents is not None:
            cache = _move_path_into_line(cache, rows, verdict)
        after = _append(rows, verdict)
        if drafter is not None:
            verified, accepted = _fates(proposals, origins, verdict)
            kept, kept_batch = _kept_tokens(packed, rows, after, verdict)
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
                drafting=controls.drafting,
            )
            context = replace(context, history=after.history, cached_lengths=after.cached_lengths)
            drafter_state = drafter.observe(drafter_state, context, seen)
    return State(cache, drafter_state), after, (verdict, prompt_logprobs)


def draft_context(
    shape: StepShape, target: Decoder, rows: Rows, controls: Controls
) -> DraftContext:
    max_depth = rows.sampling.max_lengths - rows.history.lengths - 1
    affordable = jnp.minimum((controls.prices < 1).sum(), shape.drafts)
    max_drafts = jnp.where(rows.decoding & (max_depth > 0), affordable, 0)
    return DraftContext(
        target=target,
        history=rows.history,
        sampling=rows.sampling,
        page_table=rows.page_table,
        seats=rows.seats,
        cached_lengths=rows.cached_lengths,
        max_drafts=max_drafts,
        max_depth=jnp.maximum(max_depth, 0),
        prices=controls.prices,
    )


def _move_path_into_line(cache: Cache, rows: Rows, verdict: Verdict) -> Cache:
    """Copies the accepted drafts' keys and values to the slots of their positions."""
    roots = rows.history.lengths[:, None] - 1
    depths = jnp.arange(1, verdict.slots.shape[1])
    targets = roots + depths
    sources = jnp.where(depths < verdict.counts[:, None], roots + verdict.slots[:, 1:], targets)
    return tuple(layer.move(rows.page_table, sources, targets) for layer in cache)


def _append(rows: Rows, verdict: Verdict) -> Rows:
    history, new = rows.history, verdict.token_ids
    offsets = jnp.arange(new.shape[1])
    places = jnp.where(
        offsets < verdict.counts[:, None],
        history.lengths[:, None] + offsets,
        history.tokens.shape[1],
    )
    tokens = history.tokens.at[jnp.arange(len(new))[:, None], places].set(new, mode="drop")
    return replace(
        rows,
        history=replace(history, tokens=tokens, lengths=history.lengths + verdict.counts),
        cached_lengths=rows.cached_lengths + rows.reads + jnp.maximum(verdict.counts - 1, 0),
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
    packed: PackedBatch, before: Rows, after: Rows, verdict: Verdict
) -> tuple[Int[Array, " T"], RaggedBatch]:
    """The flat indices of the tokens that now are in the cache for good, and their layout."""
    start = before.cached_lengths
    batch = RaggedBatch.causal(
        after.cached_lengths - start, start, before.page_table, len(packed.token_ids)
    )
    rows = batch.rows
    offsets = batch.slots - start[rows]
    offsets = jnp.where(before.decoding[rows], verdict.slots[rows, offsets], offsets)
    return jnp.where(batch.valid, packed.batch.row_starts[rows] + offsets, 0), batch
