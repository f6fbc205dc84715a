"""One or more drafters as the engine sees them: calibrated, and filling one tree."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from specjax.drafters.calibration import Calibration, Guesses
from specjax.drafters.interface import (
    DraftContext,
    DrafterOptions,
    SpeculativeProposer,
    StateSizes,
    TargetPass,
)
from specjax.drafters.lookup import ROUND_PRICE, LookupDrafter
from specjax.drafters.merging import FinishedTree, Source, merge
from specjax.drafters.records import Record, calibrated_values, checked
from specjax.drafters.trees import TreeShape
from specjax.models import Decoder
from specjax.structures import SpeculativeProposals

_BENEFIT_OF_DOUBT = 2.0  # Tokens a step above its cost that a member is assumed to earn at first.
_EARNINGS_RATE = 0.1
_PROBE_RATE = 0.4  # Probes are rare, so each one counts for more.
_PROBE_STEPS = 32


@register_dataclass
@dataclass(frozen=True)
class MixtureState:
    members: tuple[Any, ...]
    calibrations: tuple[Calibration, ...]
    agreement: Calibration
    """Of the merged tree."""
    earnings: Float[Array, " members"]
    """Recent tokens per step that no cheaper member would have supplied."""
    steps: Int[Array, ""]


@register_dataclass
@dataclass(frozen=True)
class _Notes:
    lengths: Int[Array, " B"]
    proposals: tuple[SpeculativeProposals | None, ...]
    records: tuple[Record | None, ...]
    merged: Record | None = None
    owners: Int[Array, "B K"] | None = None


class Mixture(SpeculativeProposer):
    """Gives its members' nodes the values that their record supports, and merges their trees.

    A lone member keeps its drafts, their order and their `proposal_probs`.
    """

    shape = TreeShape()
    """Of the merged tree."""

    def __init__(self, members: Sequence[SpeculativeProposer]) -> None:
        # The cheapest member that proposes a node gets the credit for it.
        self.members = tuple(sorted(members, key=lambda member: member.cost))
        self.taps = tuple(dict.fromkeys(tap for member in self.members for tap in member.taps))
        self.prompt_candidates = max(member.prompt_candidates for member in members)
        self.lookahead = max(member.lookahead for member in members)
        limits = [member.max_drafts or 0 for member in members]
        self.max_drafts = sum(limits) if all(limits) else None

    def bind(self, target: Decoder, options: DrafterOptions) -> "Mixture":
        members = [member.bind(target, options) for member in self.members]
        for member, bound in zip(self.members, members):
            _check_member(type(member).__name__, bound, target)
        if any(member.cost for member in members):
            # Beside a neural drafter these gain nothing, and they take the head over all prompts.
            members = [
                member.replace(prompt_candidates=0) if isinstance(member, LookupDrafter) else member
                for member in members
            ]
        return Mixture(members).replace(shape=self.shape.bind(options, ROUND_PRICE))

    def scratch_slots(self, budget: int) -> int:
        return max(member.scratch_slots(_share(member, budget)) for member in self.members)

    def init_state(self, sizes: StateSizes) -> MixtureState:
        return MixtureState(
            members=tuple(member.init_state(sizes) for member in self.members),
            calibrations=tuple(Calibration.create() for _ in self.members),
            agreement=Calibration.create(),
            earnings=jnp.asarray(self._costs + _BENEFIT_OF_DOUBT),
            steps=jnp.int32(0),
        )

    def reset_rows(self, state: MixtureState, rows: Bool[Array, " seats"]) -> MixtureState:
        pairs = zip(self.members, state.members)
        return replace(state, members=tuple(member.reset_rows(own, rows) for member, own in pairs))

    def get_spec_proposals(
        self, state: MixtureState, context: DraftContext, budget: int
    ) -> tuple[SpeculativeProposals, MixtureState]:
        if len(self.members) > 1:
            return self._propose_together(state, context, budget)
        [calibration] = state.calibrations
        proposals, own = self._ask(0, state, context, budget)
        record, state = Record.of(proposals, context), replace(state, members=(own,))
        notes = _Notes(context.history.lengths, (proposals,), (record,))
        if self.shape.top_k == 1 and proposals.parents is not None:
            tree = FinishedTree.of(record, replace(context, calibration=calibration))
            return self._merge(state, context, budget, [tree], notes), state
        if not isinstance(proposals.notes, Guesses):
            proposals = replace(proposals, values=calibrated_values(proposals, record, calibration))
        return replace(proposals, notes=notes), state

    def observe(self, state: MixtureState, context: DraftContext, seen: TargetPass) -> MixtureState:
        notes = seen.proposals.notes if seen.proposals else None
        members = tuple(
            member.observe(own, context, self._view(index, seen, notes))
            for index, (member, own) in enumerate(zip(self.members, state.members))
        )
        state = replace(state, members=members)
        return state if notes is None else self._learn(state, context, seen, notes)

    @property
    def _costs(self) -> np.ndarray:
        return np.array([member.cost for member in self.members], np.float32)

    def _asked(self, state: MixtureState) -> Bool[Array, " members"]:
        """Those that earn their cost, the cheapest in any case, and now and then all."""
        cheapest = np.arange(len(self.members)) == 0
        return (state.earnings >= self._costs) | cheapest | (state.steps % _PROBE_STEPS == 0)

    def _ask(self, index: int, state: MixtureState, context: DraftContext, budget: int) -> Any:
        member = self.members[index]
        context = replace(context, calibration=state.calibrations[index])
        share = _share(member, budget)
        proposed = member.get_spec_proposals(state.members[index], context, share)
        return checked(proposed, type(member).__name__, context, budget)

    def _propose_together(
        self, state: MixtureState, context: DraftContext, budget: int
    ) -> tuple[SpeculativeProposals, MixtureState]:
        sampling, asked = context.sampling, self._asked(state)
        if self.shape.top_k != 1:  # A tree is verified by matching, under the shared noise.
            sampling = replace(sampling, shared_noise=jnp.ones_like(sampling.shared_noise))
        answers: list[tuple[Source, Any, Any, Any]] = []
        for index, (member, own) in enumerate(zip(self.members, state.members)):
            max_drafts = jnp.where(asked[index], context.max_drafts, 0)
            theirs = replace(context, sampling=sampling, max_drafts=max_drafts)
            if isinstance(member, LookupDrafter) and member.shape.depth is None:
                answers.append((partial(member.children, own, theirs), own, None, None))
                continue
            proposals, own = self._ask(index, state, theirs, budget)
            record = Record.of(proposals, theirs)
            tree = FinishedTree.of(record, replace(theirs, calibration=state.calibrations[index]))
            answers.append((tree, own, proposals, record))
        sources, states, proposed, records = zip(*answers)
        notes = _Notes(context.history.lengths, proposed, records)
        return self._merge(state, context, budget, sources, notes), replace(state, members=states)

    def _merge(
        self,
        state: MixtureState,
        context: DraftContext,
        budget: int,
        sources: Sequence[Source],
        notes: _Notes,
    ) -> SpeculativeProposals:
        merged = merge(replace(context, calibration=state.agreement), self.shape, budget, sources)
        record = Record.of(replace(merged, notes=merged.notes.guesses), context)
        notes = replace(notes, merged=record, owners=merged.notes.owners)
        return replace(merged, notes=notes)

    def _view(self, index: int, seen: TargetPass, notes: _Notes | None) -> TargetPass:
        """The pass as this member would have seen it alone."""
        member = self.members[index]
        taps = np.array([self.taps.index(tap) for tap in member.taps], np.int32)
        ids, logprobs = jax.tree.map(
            lambda array: array[:, : member.prompt_candidates],
            (seen.prompt_top_ids, seen.prompt_top_logprobs),
        )
        tapped = seen.tapped if tuple(member.taps) == self.taps else seen.tapped[taps]
        seen = replace(seen, tapped=tapped, prompt_top_ids=ids, prompt_top_logprobs=logprobs)
        if notes is None:
            return seen
        seen, record = replace(seen, proposals=notes.proposals[index]), notes.records[index]
        if record is None or notes.merged is None:
            return seen
        own = partial(record.among, notes.merged)
        return replace(seen, verified=own(seen.verified), accepted=own(seen.accepted))

    def _learn(
        self, state: MixtureState, context: DraftContext, seen: TargetPass, notes: _Notes
    ) -> MixtureState:
        def learn(calibration: Calibration, record: Record | None) -> Calibration:
            if record is None:
                return calibration
            tried, hit = record.judge(notes.lengths, context.history)
            if seen.proposals is not None and seen.proposals.proposal_probs is not None:
                # A ratio rule accepts more drafts than would match an independent sample.
                tried &= seen.verified | context.sampling.shared_noise[:, None]
            return calibration.learn(record.guesses, tried, hit)

        state = replace(
            state,
            calibrations=tuple(map(learn, state.calibrations, notes.records)),
            agreement=learn(state.agreement, notes.merged),
        )
        if notes.merged is None or not self._costs[1:].any():
            return state
        return self._settle(state, context, seen.accepted, notes.merged.depths, notes.owners)

    def _settle(
        self,
        state: MixtureState,
        context: DraftContext,
        accepted: Array,
        depths: Array,
        owners: Any,
    ) -> MixtureState:
        """Credits each member with the accepted drafts from the first one that it owns."""
        owned = accepted & (owners == np.arange(len(self.members))[:, None, None])
        earned = jnp.where(owned, accepted.sum(-1, keepdims=True) + 1 - depths, 0).max(-1)
        rows = (context.max_drafts > 0).sum()
        rates = jnp.where(state.earnings >= self._costs, _EARNINGS_RATE, _PROBE_RATE)
        change = rates * (earned.sum(-1) / jnp.maximum(rows, 1) - state.earnings)
        earnings = state.earnings + jnp.where(self._asked(state) & (rows > 0), change, 0)
        return replace(state, earnings=earnings, steps=state.steps + (rows > 0))


def _share(member: SpeculativeProposer, budget: int) -> int:
    return min(budget, member.max_drafts or budget)


def _check_member(name: str, member: Any, target: Decoder) -> None:
    if not isinstance(member, SpeculativeProposer):
        raise ValueError(f"{name}.bind returned {member!r:.80}; return a SpeculativeProposer")
    if type(member).get_spec_proposals is SpeculativeProposer.get_spec_proposals:
        raise ValueError(f"the drafter {name} has no get_spec_proposals; every proposer needs one")
    layers = target.config.num_layers
    if any(tap not in range(layers + 1) for tap in member.taps):
        raise ValueError(
            f"the drafter {name} taps {member.taps}, but the target's taps are 0 to {layers}"
        )
