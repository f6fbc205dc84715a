"""From whatever `drafter=` may be to a proposer."""

import difflib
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

_LOOKUP = "our name for that is 'lookup'"
_PLAIN = "for plain decoding pass None, or `--drafter none` to a command"
_CHECKPOINT = "pass that drafter's hub name (owner/name) or folder, whose config tells its kind"
# What other libraries call their methods, without case and punctuation.
_METHODS = {
    **dict.fromkeys(("lookup", "ngram", "ngramgpu", "suffix", "suffixdecoding", "pld"), _LOOKUP),
    **dict.fromkeys(("promptlookup", "promptlookupdecoding", "lookahead", "recycling"), _LOOKUP),
    **dict.fromkeys(("eagle3", "dflash", "dflash2", "dspark", "multilayereagle"), _CHECKPOINT),
    **dict.fromkeys(("draft", "draftmodel", "standalone", "assistant"), _CHECKPOINT),
    **dict.fromkeys(("none", "off", "plain"), _PLAIN),
    **dict.fromkeys(("mtp", "nextn", "deepseekmtp"), "our name for a model's own modules is 'mtp'"),
    **dict.fromkeys(
        ("eagle", "eagle2", "medusa", "mlpspeculator"),
        "that method is not supported; pass the hub name or folder of an EAGLE-3 or DFlash drafter",
    ),
}


def load_drafter(
    name: str | os.PathLike[str] | Decoder, *, depth: int | None = None, top_k: int | None = None
) -> SpeculativeProposer:
    """A proposer with a chosen shape, for `drafter=`. Its weights are loaded with the engine.

    Args:
        name: `"lookup"`, `"mtp"` for the target's own modules, `"auto"` for both where it has
            them, a hub name or folder whose config tells its kind, or a loaded model.
        depth: The most drafts on one path. None deepens the tree for as long as that pays.
        top_k: The most children of a node, so that 1 gives a chain. None leaves it to their values.
    """
    if isinstance(name, Decoder):
        return DraftModel(name, depth=depth, top_k=top_k)
    # The learned drafters are built on this package's modules.
    from specjax.drafters.learned import is_learned, load_learned
    from specjax.drafters.own import DefaultDrafter, NamedModel, OwnModules

    methods = {"auto": DefaultDrafter, "lookup": LookupDrafter, "mtp": OwnModules}
    if isinstance(name, str) and name in methods and (name == "lookup" or not os.path.isdir(name)):
        return methods[name](depth=depth, top_k=top_k)
    try:
        _refuse_method(name)
        checkpoint = Checkpoint(name)
    except ValueError as error:
        raise ValueError(f"the drafter is neither 'lookup' nor a checkpoint: {error}") from None
    if is_learned(checkpoint):
        return load_learned(checkpoint, depth=depth, top_k=top_k)
    return NamedModel(checkpoint, depth=depth, top_k=top_k)


def as_proposer(drafter: Drafter) -> Mixture:
    """One proposer with calibrated values, for one drafter or a list of them."""
    return Mixture(_members(drafter))


def _refuse_method(name: Any) -> None:
    """A bare word is never worth asking the hub for: every drafter there has an owner."""
    if not isinstance(name, str) or "/" in name or os.path.exists(os.path.expanduser(name)):
        return
    word = "".join(filter(str.isalnum, name.lower()))
    nearest = difflib.get_close_matches(word, _METHODS, n=1, cutoff=0.75)
    advice = _METHODS[nearest[0]] if nearest else "a hub name has the form owner/name"
    raise ValueError(f"no folder is named {name!r}; {advice}")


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
