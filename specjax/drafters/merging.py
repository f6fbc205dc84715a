"""Several drafters' nodes in one tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax.drafters.calibration import GROUPS, Guesses
from specjax.drafters.candidates import is_first, token_hash, weight_of
from specjax.drafters.growth import Children, Frontier, grow
from specjax.drafters.interface import DraftContext
from specjax.drafters.lookup import before_root
from specjax.drafters.records import Record
from specjax.drafters.trees import TreeShape
from specjax.sampling import top_candidates
from specjax.structures import PAD, SpeculativeProposals

_CHILDREN = 16
_SUPPORT = 0.5  # The share of the surest member's chance from which another's counts as support.
_LEAST_DOUBT = 0.01  # No member is so sure as to silence the others.

Opinion = tuple[Int[Array, "B W n"], Float[Array, "B W n"]]
"""One member's candidates after each node of a frontier, and their chances."""


@register_dataclass
@dataclass(frozen=True)
class Credit:
    """For each merged node: the mixture's guess, and the first member that supports it."""

    guesses: Guesses
    owners: Int[Array, "B ..."]


@dataclass(frozen=True)
class FinishedTree:
    """A member's proposals, which have an opinion only where they have children."""

    parent_names: UInt32[Array, "B K"]
    token_ids: Int[Array, "B K"]
    chances: Float[Array, "B K"]

    @classmethod
    def of(cls, record: Record, context: DraftContext) -> Self:
        return cls(record.parent_names, record.token_ids, context.chances(record.guesses))

    def opinion(self, names: UInt32[Array, "B W"]) -> Opinion:
        follows = (self.parent_names[:, None] == names[..., None]) & (self.token_ids[:, None] >= 0)
        count = min(_CHILDREN, self.token_ids.shape[1])
        chances, best = top_candidates(jnp.where(follows, self.chances[:, None], -1), count)
        ids = jnp.take_along_axis(self.token_ids[:, None], best, axis=-1)
        return jnp.where(chances >= 0, ids, PAD), jnp.maximum(chances, 0)


Source = FinishedTree | Callable[[Frontier], Children]
"""A lookup drafter is asked about every node, so it also extends and reweighs others' branches."""


def merge(
    context: DraftContext, shape: TreeShape, budget: int, sources: Sequence[Source]
) -> SpeculativeProposals:
    """Grows the best tree that the sources' opinions allow. Its notes are a `Credit`."""
    siblings = shape.top_k or _CHILDREN

    def expand(_: None, frontier: Frontier) -> tuple[Children, None]:
        names, suffixes = frontier.inherited
        names += jnp.where(frontier.depths > 0, token_hash(frontier.token_ids, frontier.depths), 0)
        frontier, opinions = replace(frontier, inherited=suffixes), []
        for source in sources:
            if isinstance(source, FinishedTree):
                opinions.append(source.opinion(names))
            else:
                found = source(frontier)
                opinions.append((found.token_ids, found.chances))
                suffixes = found.legacy
        ids, credit = combine(opinions, siblings, context.sampling.temperature > 0)
        return Children(ids, context.chances(credit.guesses), credit, (names, suffixes)), None

    inherited = jnp.zeros(len(context.seats), jnp.uint32), before_root(context.history)
    merged, _ = grow(context, shape.cheap_growth(budget), expand, inherited=inherited)
    return replace(merged, parents=None) if shape.top_k == 1 else merged


def combine(
    opinions: Sequence[Opinion], count: int, sampled: Bool[Array, " B"]
) -> tuple[Int[Array, "B W count"], Credit]:
    """Treats members as independent witnesses: odds multiply where they agree, else they compete.

    A member that is alone keeps its chances, and one with no chances changes nothing.
    """
    ids = jnp.concatenate([token_ids for token_ids, _ in opinions], axis=-1)
    chances = jnp.stack([weight_of(ids, *opinion) for opinion in opinions])
    totals = jnp.stack([own.sum(-1, keepdims=True) for _, own in opinions])
    odds = (1 + chances / jnp.maximum(1 - totals, _LEAST_DOUBT)).prod(0) - 1
    odds = jnp.where(is_first(ids), odds, 0)
    priors = odds / (1 + odds.sum(-1, keepdims=True))
    priors, best = top_candidates(jnp.where(is_first(ids), priors, -1), min(count, ids.shape[-1]))
    ids = jnp.where(priors >= 0, jnp.take_along_axis(ids, best, axis=-1), PAD)

    # A member that only lists a token among its outsiders would not have had it verified.
    chances = jnp.take_along_axis(chances, best[None], axis=-1)
    supports = chances > _SUPPORT * chances.max(0)
    owners, contested = supports.argmax(0), (totals > 0).sum(0) > 1
    groups = 3 * jnp.minimum(owners, GROUPS // 3 - 1) + contested + (supports.sum(0) > 1)
    first = jnp.arange(ids.shape[-1]) == 0
    return ids, Credit(
        Guesses.classify(priors, first=first, sampled=sampled, groups=groups), owners
    )
