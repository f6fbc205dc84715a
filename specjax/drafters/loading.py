"""From whatever `drafter=` may be to a proposer."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from specjax.checkpoints import Checkpoint
from specjax.drafters.draft_model import DraftModel
from specjax.drafters.function import FunctionDrafter
from specjax.drafters.interface import SpeculativeProposer
from specjax.drafters.lookup import LookupDrafter
from specjax.drafters.mixture import Mixture
from specjax.models import Decoder

OneDrafter: TypeAlias = str | os.PathLike[str] | Decoder | SpeculativeProposer | Callable[..., Any]
Drafter: TypeAlias = OneDrafter | Sequence[OneDrafter]


def load_drafter(
    name: str | os.PathLike[str] | Decoder, *, depth: int | None = None, top_k: int | None = None
) -> SpeculativeProposer:
    """A proposer with a chosen shape, for `drafter=`. Its weights are loaded with the engine.

    Args:
        name: `"lookup"`, a hub name or folder whose config tells its kind, or a loaded model.
        depth: The most drafts on one path. None deepens the tree for as long as that pays.
        top_k: The most children of a node, so that 1 gives a chain. None leaves it to their values.
    """
    if isinstance(name, Decoder):
        return DraftModel(name, depth=depth, top_k=top_k)
    if name == "lookup":
        return LookupDrafter(depth=depth, top_k=top_k)
    try:
        checkpoint = Checkpoint(name)
    except ValueError as error:
        raise ValueError(f"the drafter is neither 'lookup' nor a checkpoint: {error}") from None
    # The learned drafters are built on this package's modules.
    from specjax.drafters.learned import is_learned, load_learned

    if is_learned(checkpoint):
        return load_learned(checkpoint, depth=depth, top_k=top_k)
    return DraftModel(checkpoint, depth=depth, top_k=top_k)


def as_proposer(drafter: Drafter) -> Mixture:
    """One proposer with calibrated values, for one drafter or a list of them."""
    return Mixture(_members(drafter))


def _members(drafter: Any) -> list[SpeculativeProposer]:
    if isinstance(drafter, Mixture):
        return list(drafter.members)
    if isinstance(drafter, SpeculativeProposer):
        return [drafter]
    if isinstance(drafter, str | os.PathLike | Decoder):
        return [load_drafter(drafter)]
    if isinstance(drafter, list | tuple) and drafter:
        return [member for item in drafter for member in _members(item)]
    if callable(drafter) and not isinstance(drafter, type):
        return [FunctionDrafter(drafter)]
    raise ValueError(
        f"drafter is {drafter!r:.80}; use 'lookup', a hub name or folder, a loaded model, an"
        " instance of SpeculativeProposer, a function, a list of one or more of these, or None"
    )
