"""Which of the proposed drafts a step verifies."""

from dataclasses import dataclass, field, replace

import jax.numpy as jnp
from jax import lax
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from specjax.drafters.interface import DraftContext
from specjax.structures import SpeculativeProposals


@register_dataclass
@dataclass(frozen=True, repr=False)
class SelectedTree(SpeculativeProposals):
    """Part of a larger tree, from which it has its ancestors without finding them again."""

    on_path: Bool[Array, "B K K"] = field(kw_only=True)

    def ancestors(self) -> Bool[Array, "B K K"]:
        return self.on_path


def select_drafts(
    proposals: SpeculativeProposals, context: DraftContext, prices: Float[Array, " tokens"]
) -> tuple[SpeculativeProposals, Int[Array, "B K"]]:
    """The well-formed drafts that are worth their price, and each one's index in `proposals`.

    Drafts of all rows are ranked by value, and the r-th best must beat `prices[r]`, which rises
    with r. So a draft's fate depends on no draft after it, as the ratio rules require.
    """
    on_path = proposals.ancestors()  # XLA shares this with the drafter's own call.
    proposals, usable = _clean(proposals, on_path, context)
    assert proposals.values is not None
    values = jnp.where(usable, proposals.values, -jnp.inf).ravel()
    # top_k puts equal values in order, so a parent comes before its children.
    best, places = lax.top_k(values, min(len(prices), len(values)))
    chosen = jnp.zeros(values.shape, bool).at[places].set(best > prices[: len(best)])
    selected, origins = proposals.select(chosen.reshape(usable.shape))
    if selected.parents is None:
        return selected, origins
    rows, real = jnp.arange(len(origins))[:, None, None], selected.valid()
    on_path = on_path[rows, origins[..., None], origins[:, None]] & real[..., None] & real[:, None]
    on_path |= jnp.eye(origins.shape[1], dtype=bool)
    return SelectedTree(**vars(selected), on_path=on_path), origins


def _clean(
    proposals: SpeculativeProposals, on_path: Bool[Array, "B K K"], context: DraftContext
) -> tuple[SpeculativeProposals, Bool[Array, "B K"]]:
    """Proposals with sound parents and falling values, and which drafts the target can read."""
    sound = proposals.well_formed(context.target.config.vocab_size)
    if proposals.parents is not None:
        proposals = replace(proposals, parents=jnp.where(sound, proposals.parents, 0))
    values = jnp.ones(sound.shape) if proposals.values is None else proposals.values
    values = jnp.where(sound, jnp.clip(jnp.nan_to_num(values), 0, 1), -1)
    values = jnp.where(on_path, values[:, None], 1).min(-1)
    fits = (on_path.sum(-1) <= context.max_depth[:, None]) & (context.max_drafts[:, None] > 0)
    return replace(proposals, values=values), fits & (values >= 0)
