"""One drafter's proposals in a form that can be merged with others' and judged afterwards."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Int, UInt32

from specjax.drafters.calibration import Guesses
from specjax.drafters.candidates import token_hash
from specjax.drafters.growth import take_nodes
from specjax.drafters.interface import DraftContext
from specjax.sampling import TokenHistory
from specjax.structures import PAD, SpeculativeProposals

_FIRST_CHILD_PRIOR = 0.6
_LOWEST_PRIOR = 0.01  # Of a drafter's own values, so that a record of hits can lift them.


@register_dataclass
@dataclass(frozen=True)
class Record:
    """Nodes named by the hash of their path from the root, whose own name is 0."""

    token_ids: Int[Array, "B K"]
    """-1 for what is no usable node."""
    depths: Int[Array, "B K"]
    names: UInt32[Array, "B K"]
    guesses: Guesses

    @classmethod
    def of(cls, proposals: SpeculativeProposals, context: DraftContext) -> Self:
        """With the guesses in the proposals' notes, or else with ones made up for them."""
        ids, on_path = proposals.proposal_token_ids, proposals.ancestors()
        depths = on_path.sum(-1, dtype=jnp.int32)
        names = jnp.where(on_path, token_hash(ids, depths)[:, None], 0).sum(-1)
        sound = proposals.well_formed(context.target.config.vocab_size)
        usable = (sound[:, None] | ~on_path).all(-1) & (context.max_drafts[:, None] > 0)
        guesses = proposals.notes
        if not isinstance(guesses, Guesses):
            guesses = _guess(proposals, depths, context)
        return cls(jnp.where(usable, ids, PAD), depths, names, guesses)

    @property
    def parent_names(self) -> UInt32[Array, "B K"]:
        return self.names - token_hash(self.token_ids, self.depths)

    def judge(self, before: Int[Array, " B"], after: TokenHistory) -> tuple[Array, Array]:
        """Which nodes follow a path that the text took, and which of those it took too.

        That is known whether or not they were verified, so a drafter that has sunk can rise.
        """
        offsets = jnp.arange(self.depths.shape[1])
        emitted = take_nodes(after.tokens, before[:, None] + offsets)
        hashes = token_hash(emitted, offsets + 1)
        paths = jnp.where(offsets < self.depths[..., None] - 1, hashes[:, None], 0).sum(-1)
        tried = (self.token_ids >= 0) & (self.depths <= (after.lengths - before)[:, None])
        tried &= self.parent_names == paths
        return tried, tried & (self.token_ids == take_nodes(emitted, self.depths - 1))

    def among(self, names: UInt32[Array, "B n"], chosen: Bool[Array, "B n"]) -> Bool[Array, "B K"]:
        """Which nodes are among the `chosen` ones of another tree with these `names`."""
        same = self.names[..., None] == names[:, None]
        return (same & chosen[:, None]).any(-1) & (self.token_ids >= 0)


def checked(proposed: Any, name: str, context: DraftContext, budget: int) -> tuple[Any, Any]:
    """What `get_spec_proposals` returned, cut to the budget, or a ValueError about its form."""
    pair = isinstance(proposed, tuple) and len(proposed) == 2
    if not pair or not isinstance(proposed[0], SpeculativeProposals):
        raise ValueError(
            f"{name}.get_spec_proposals returned {proposed!r:.80}; return a pair of"
            " SpeculativeProposals and the state"
        )
    proposals, state = proposed
    rows, vocab = len(context.seats), context.target.config.vocab_size
    shape = jnp.shape(proposals.proposal_token_ids)
    if shape == (rows, 0):
        return SpeculativeProposals(jnp.full((rows, 1), PAD, jnp.int32)), state
    nodes = shape[1] if len(shape) == 2 else budget
    forms = {
        "proposal_token_ids": ((rows, nodes), jnp.int32),
        "proposal_lens": ((rows,), jnp.int32),
        "parents": ((rows, nodes), jnp.int32),
        "values": ((rows, nodes), jnp.float32),
        "proposal_probs": ((rows, nodes, vocab), jnp.float32),
    }
    fields = {}
    for field, (wanted, dtype) in forms.items():
        if (array := getattr(proposals, field)) is None:
            continue
        array = jnp.asarray(array)
        whole = jnp.issubdtype(array.dtype, jnp.integer)
        if array.shape != wanted or (dtype == jnp.int32 and not whole):
            raise ValueError(
                f"{name} proposed {field} of type {array.dtype} and shape {array.shape}; it must"
                f" be {dtype.__name__} of shape {wanted}"
            )
        fields[field] = array.astype(dtype)[:, :budget] if array.ndim > 1 else array.astype(dtype)
    if isinstance(proposals.notes, Guesses):
        fields["notes"] = jax.tree.map(lambda array: array[:, :budget], proposals.notes)
    return replace(proposals, **fields), state


def has_malformed(proposals: SpeculativeProposals, context: DraftContext) -> Bool[Array, ""]:
    """Whether a row that may draft has a draft that no step could verify."""
    ids, valid = proposals.proposal_token_ids, proposals.valid()
    malformed = valid & ~proposals.well_formed(context.target.config.vocab_size)
    # A row ends at its first negative id, so any draft behind a gap is lost too.
    ends_at_gap = (jnp.arange(ids.shape[1]) == proposals.proposal_lens[:, None]) & (ids < 0)
    malformed |= ends_at_gap.any(-1, keepdims=True) & ~valid & (ids >= 0)
    return (malformed & (context.max_drafts[:, None] > 0)).any()


def _guess(proposals: SpeculativeProposals, depths: Array, context: DraftContext) -> Guesses:
    parents = proposals.parent_slots()
    elders = jnp.tri(parents.shape[1], k=-1, dtype=bool) & (parents[..., None] == parents[:, None])
    ranks = elders.sum(-1)
    priors = _FIRST_CHILD_PRIOR / (1 + ranks) ** 2
    # The values of sampled drafts may depend on the draw, and selecting by them would bias it.
    if proposals.values is not None and proposals.proposal_probs is None:
        with_root = jnp.pad(proposals.values, ((0, 0), (1, 0)), constant_values=1)
        priors = jnp.fmax(proposals.values / take_nodes(with_root, parents), _LOWEST_PRIOR)
    sampled = context.sampling.temperature > 0
    return Guesses.classify(priors, first=ranks == 0, sampled=sampled, groups=depths > 1)
