"""Which of the proposed drafts a step verifies."""

from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.drafters.interface import DraftContext
from specjax.structures import SpeculativeProposals


def select_drafts(
    proposals: SpeculativeProposals, context: DraftContext, prices: Float[Array, " tokens"]
) -> tuple[SpeculativeProposals, Int[Array, "B K"]]:
    """The well-formed drafts that are worth their price, and each one's index in `proposals`.

    Drafts of all rows are ranked by value, and the r-th best must beat `prices[r]`, which rises
    with r. So a draft's fate depends on no draft after it, as the ratio rules require.
    """
    proposals, usable = _clean(proposals, context)
    assert proposals.values is not None
    values = jnp.where(usable, proposals.values, -jnp.inf).ravel()
    # top_k puts equal values in order, so a parent comes before its children.
    best, places = lax.top_k(values, min(len(prices), len(values)))
    chosen = jnp.zeros(values.shape, bool).at[places].set(best > prices[: len(best)])
    return proposals.select(chosen.reshape(usable.shape))


def _clean(
    proposals: SpeculativeProposals, context: DraftContext
) -> tuple[SpeculativeProposals, Bool[Array, "B K"]]:
    """Proposals with sound parents and falling values, and which drafts the target can read."""
    ids, parents = proposals.proposal_token_ids, proposals.parent_slots()
    nodes = jnp.arange(ids.shape[1])
    has_parent = (parents >= 0) & (parents <= nodes)
    if proposals.parents is not None:
        proposals = replace(proposals, parents=jnp.where(has_parent, parents, 0))
    sound = proposals.valid() & has_parent & (ids >= 0) & (ids < context.target.config.vocab_size)
    values = jnp.ones(ids.shape) if proposals.values is None else proposals.values
    values = jnp.where(sound, jnp.clip(jnp.nan_to_num(values), 0, 1), -1)
    on_path = proposals.ancestors()
    values = jnp.where(on_path, values[:, None], 1).min(-1)
    fits = (on_path.sum(-1) <= context.max_depth[:, None]) & (context.max_drafts[:, None] > 0)
    return replace(proposals, values=values), fits & (values >= 0)
