"""Several drafters' trees as one."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from specjax.drafters.calibration import GROUPS, Guesses
from specjax.drafters.growth import take_nodes
from specjax.drafters.interface import DraftContext
from specjax.drafters.records import Record
from specjax.sampling import top_candidates
from specjax.structures import PAD, SpeculativeProposals

_LEAST_DOUBT = 0.01  # No member is so sure as to silence the others.


def union(records: Sequence[Record], context: DraftContext) -> Record:
    """Each node of any tree once, with its members' chances combined as independent witnesses.

    `records` have calibrated chances as their priors. A node's kind says who proposed it, and
    whether another member proposed a sibling instead: such a node is far less often right.
    """
    nodes = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *records)
    sizes = [record.token_ids.shape[1] for record in records]
    proposed_by = np.repeat(np.eye(len(records), dtype=bool), sizes, axis=1)[:, None, None]
    usable = nodes.token_ids >= 0
    same = (nodes.names[..., None] == nodes.names[:, None]) & usable[:, None]
    siblings = (nodes.parent_names[..., None] == nodes.parent_names[:, None]) & usable[:, None]
    is_first = usable & ~(same & jnp.tri(sum(sizes), k=-1, dtype=bool)).any(-1)
    chances, totals = (
        jnp.where(related & proposed_by, nodes.guesses.priors[:, None], 0).sum(-1)
        for related in (same, siblings)
    )
    # Odds multiply where members agree, and compete where they don't.
    odds = (1 + chances / jnp.maximum(1 - totals, _LEAST_DOUBT)).prod(0) - 1
    priors = odds / (1 + jnp.where(siblings & is_first[:, None], odds[:, None], 0).sum(-1))
    supports = (same & proposed_by).any(-1)
    contested = ((siblings & proposed_by).any(-1) & ~supports).any(0)
    supporters = (supports * 2 ** np.arange(len(records))[:, None, None]).sum(0)
    guesses = Guesses.classify(
        priors,
        first=supports.all(0),
        sampled=context.sampling.temperature > 0,
        groups=(2 * supporters + contested) % GROUPS,
    )
    return replace(nodes, token_ids=jnp.where(is_first, nodes.token_ids, PAD), guesses=guesses)


def best_nodes(
    nodes: Record, chances: Float[Array, "B n"], budget: int, chain: bool
) -> tuple[SpeculativeProposals, UInt32[Array, "B K"]]:
    """The most valuable tree or `chain` among the nodes, and its nodes' names."""
    on_path = _as_proposals(nodes, chances).ancestors()
    values = jnp.where(on_path, chances[:, None], 1).prod(-1)
    if chain:  # Only through nodes that no sibling beats.
        values = jnp.where(nodes.token_ids >= 0, values, -1)
        earlier = jnp.tri(values.shape[1], k=-1, dtype=bool)
        own, other = values[..., None], values[:, None]
        beats = (other > own) | (earlier & (other == own))
        beaten = (beats & (nodes.parent_names[..., None] == nodes.parent_names[:, None])).any(-1)
        values = jnp.where((on_path & beaten[:, None]).any(-1), -1, values)
    # Equal values stay in order, so a parent stays ahead of a child that is certain.
    values, best = top_candidates(
        jnp.where(nodes.token_ids >= 0, values, -1), min(budget, values.shape[1])
    )
    nodes = take_nodes(nodes, best)
    nodes = replace(nodes, token_ids=jnp.where(values >= 0, nodes.token_ids, PAD))
    tree = _as_proposals(nodes, jnp.maximum(values, 0))
    return replace(tree, parents=None) if chain else tree, nodes.names


def _as_proposals(nodes: Record, values: Float[Array, "B n"]) -> SpeculativeProposals:
    real = nodes.token_ids >= 0
    is_parent = (nodes.parent_names[..., None] == nodes.names[:, None]) & real[:, None]
    parents = (is_parent * jnp.arange(1, real.shape[1] + 1)).sum(-1, dtype=jnp.int32)
    return SpeculativeProposals(nodes.token_ids, parents=parents, values=values)
