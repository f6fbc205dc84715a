"""One or more drafters as the engine sees them: calibrated, and filling one tree."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Int, UInt32

from specjax.drafters.calibration import Calibration, Guesses
from specjax.drafters.interface import (
    DraftContext,
    DrafterOptions,
    SpeculativeProposer,
    StateSizes,
    TargetPass,
)
from specjax.drafters.merging import best_nodes, union
from specjax.drafters.records import Record, checked, has_malformed
from specjax.models import Decoder
from specjax.structures import PAD, SpeculativeProposals

Members = tuple[int, ...]
"""Indices into a mixture's members."""


@register_dataclass
@dataclass(frozen=True)
class MixtureState:
    members: tuple[Any, ...]
    calibrations: tuple[Calibration, ...]
    """Of each member, and last of their merged tree."""


@register_dataclass
@dataclass(frozen=True)
class _Notes:
    lengths: Int[Array, " B"]
    proposals: dict[int, SpeculativeProposals]
    records: dict[int, Record]
    merged_names: UInt32[Array, "B K"] | None


class Mixture(SpeculativeProposer):
    """Gives its members' nodes the values that their record supports, and merges their trees.

    A lone member keeps its drafts, their order and their `proposal_probs`.
    """

    def __init__(self, members: Sequence[SpeculativeProposer], chains: bool = False) -> None:
        self.members, self.chains = tuple(members), chains
        self.enabled: Members = tuple(range(len(members)))
        self.taps = tuple(dict.fromkeys(tap for member in members for tap in member.taps))
        self.prompt_candidates = max(member.prompt_candidates for member in members)
        self.lookahead = max(member.lookahead for member in members)
        limits = [member.max_drafts or 0 for member in members]
        self.max_drafts = sum(limits) if all(limits) else None

    def bind(self, target: Decoder, options: DrafterOptions) -> "Mixture":
        options = replace(options, alone=options.alone and len(self.members) == 1)
        members = [member.bind(target, options) for member in self.members]
        for member, bound in zip(self.members, members):
            _check_member(type(member).__name__, bound, target)
        each = (bound.members if isinstance(bound, Mixture) else [bound] for bound in members)
        return Mixture([member for group in each for member in group], options.chains)

    def line_ups(self) -> list[Members]:
        """The sets of members worth timing: all, all but one with a cost, and those without any."""
        everyone = range(len(self.members))
        costly = [index for index in everyone if self.members[index].cost]
        left_out = [[], *([index] for index in costly), costly]
        line_ups = (tuple(index for index in everyone if index not in out) for out in left_out)
        return [line_up for line_up in dict.fromkeys(line_ups) if line_up]

    def only(self, enabled: Members) -> "Mixture":
        """With the other members switched off. Their proposing is not even compiled."""
        candidates = max((self.members[index].prompt_candidates for index in enabled), default=0)
        return self.replace(enabled=enabled, prompt_candidates=candidates)

    def scratch_slots(self, budget: int) -> int:
        return max(member.scratch_slots(_share(member, budget)) for member in self.members)

    def init_state(self, sizes: StateSizes) -> MixtureState:
        states = tuple(member.init_state(sizes) for member in self.members)
        return MixtureState(states, (Calibration.create(),) * (len(states) + 1))

    def reset_rows(self, state: MixtureState, rows: Bool[Array, " seats"]) -> MixtureState:
        pairs = zip(self.members, state.members)
        return replace(state, members=tuple(member.reset_rows(own, rows) for member, own in pairs))

    def get_spec_proposals(
        self, state: MixtureState, context: DraftContext, budget: int
    ) -> tuple[SpeculativeProposals, MixtureState]:
        # Even with one member on: a ratio rule must not use noise that earlier trees looked at.
        together = len(self.members) > 1
        if together and not self.chains:  # A tree is verified by matching, under the shared noise.
            shared = jnp.ones_like(context.sampling.shared_noise)
            context = replace(context, sampling=replace(context.sampling, shared_noise=shared))
        states, proposed, records, calibrated = list(state.members), {}, {}, []
        for index in self.enabled:
            member, own = (
                self.members[index],
                replace(context, calibration=state.calibrations[index]),
            )
            answer = member.get_spec_proposals(states[index], own, _share(member, budget))
            proposals, states[index] = checked(answer, type(member).__name__, context, budget)
            proposed[index] = proposals
            records[index] = record = Record.of(proposals, context)
            guesses = replace(record.guesses, priors=own.chances(record.guesses))
            calibrated.append(replace(record, guesses=guesses))
        names = None
        if together or (self.chains and proposals.parents is not None):
            records[-1] = nodes = union(calibrated, context)
            chances = state.calibrations[-1].chances(nodes.guesses)
            proposals, names = best_nodes(nodes, chances, budget, self.chains)
        elif not isinstance(proposals.notes, Guesses):
            on_path = jnp.where(proposals.ancestors(), guesses.priors[:, None], 1)
            proposals = replace(proposals, values=on_path.prod(-1))
        notes = _Notes(context.history.lengths, proposed, records, names)
        return replace(proposals, notes=notes), replace(state, members=tuple(states))

    def lags(self, state: MixtureState, context: DraftContext) -> Bool[Array, ""]:
        each = [self.members[index].lags(state.members[index], context) for index in self.enabled]
        return jnp.stack(each).any()

    def drops(self, proposed: SpeculativeProposals, context: DraftContext) -> Bool[Array, ""]:
        """Whether `get_spec_proposals` got malformed drafts from a member."""
        each = [has_malformed(own, context) for own in proposed.notes.proposals.values()]
        return jnp.stack(each).any()

    def observe(self, state: MixtureState, context: DraftContext, seen: TargetPass) -> MixtureState:
        members = tuple(
            member.observe(own, context, self._view(index, seen))
            for index, (member, own) in enumerate(zip(self.members, state.members))
        )
        calibrations = list(state.calibrations)
        if seen.proposals is not None:
            notes = seen.proposals.notes
            for index, record in notes.records.items():
                tried, hit = record.judge(notes.lengths, context.history)
                if seen.proposals.proposal_probs is not None:
                    # A ratio rule accepts more drafts than would match an independent sample.
                    tried &= seen.verified | context.sampling.shared_noise[:, None]
                calibrations[index] = calibrations[index].learn(record.guesses, tried, hit)
        return MixtureState(members, tuple(calibrations))

    def _view(self, index: int, seen: TargetPass) -> TargetPass:
        """The pass as this member would have seen it alone."""
        member, on = self.members[index], index in self.enabled
        taps = np.array([self.taps.index(tap) for tap in member.taps], np.int32)
        tapped = seen.tapped if tuple(member.taps) == self.taps else seen.tapped[taps]
        seen = replace(seen, tapped=tapped, drafting=np.bool_(on))
        if seen.prompt_top_ids is not None and seen.prompt_top_logprobs is not None:
            shape = len(seen.token_ids), member.prompt_candidates
            seen = replace(
                seen,
                prompt_top_ids=seen.prompt_top_ids[:, : shape[1]] if on else jnp.full(shape, PAD),
                prompt_top_logprobs=seen.prompt_top_logprobs[:, : shape[1]]
                if on
                else jnp.zeros(shape),
            )
        if seen.proposals is None or not on:
            nothing = seen.verified[:, :0]
            return replace(seen, proposals=None, verified=nothing, accepted=nothing)
        notes, verified, accepted = seen.proposals.notes, seen.verified, seen.accepted
        if notes.merged_names is not None:
            own = partial(notes.records[index].among, notes.merged_names)
            verified, accepted = own(verified), own(accepted)
        return replace(seen, proposals=notes.proposals[index], verified=verified, accepted=accepted)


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
