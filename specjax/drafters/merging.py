"""Several drafters' trees as one."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from specjax.drafters.growth import take_nodes
from specjax.drafters.records import Record
from specjax.sampling import top_candidates
from specjax.structures import PAD, SpeculativeProposals


def merge(
    records: Sequence[Record], values: Sequence[Float[Array, "B K"]], budget: int, chain: bool
) -> tuple[SpeculativeProposals, UInt32[Array, "B n"]]:
    """The best nodes of the trees' union, or its best `chain`, and the nodes' names.

    A node is worth what the member that is surest of it says, so no child outranks its parent.
    """
    nodes, worth = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), *zip(records, values))
    usable = nodes.token_ids >= 0
    same = (nodes.names[..., None] == nodes.names[:, None]) & usable[:, None]
    is_first = usable & ~(same & jnp.tri(usable.shape[1], k=-1, dtype=bool)).any(-1)
    worth = jnp.where(is_first, jnp.where(same, worth[:, None], 0).max(-1), -1)
    worth, best = top_candidates(worth, usable.shape[1] if chain else min(budget, usable.shape[1]))
    nodes, real = take_nodes(nodes, best), worth >= 0
    is_parent = (nodes.parent_names[..., None] == nodes.names[:, None]) & real[:, None]
    parents = (is_parent * jnp.arange(1, real.shape[1] + 1)).sum(-1, dtype=jnp.int32)
    tree = SpeculativeProposals(
        jnp.where(real, nodes.token_ids, PAD), parents=parents, values=jnp.maximum(worth, 0)
    )
    if not chain:
        return tree, nodes.names
    elders = (parents[..., None] == parents[:, None]) & jnp.tri(real.shape[1], k=-1, dtype=bool)
    leaves_path = (tree.ancestors() & elders.any(-1)[:, None]).any(-1)
    path, old = tree.select(~leaves_path, min(budget, real.shape[1]))
    return replace(path, parents=None), take_nodes(nodes.names, old)
