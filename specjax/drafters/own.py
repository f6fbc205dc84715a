"""Drafters that depend on whether the target's checkpoint has MTP modules."""

from dataclasses import replace

from specjax.checkpoints import Checkpoint
from specjax.drafters.draft_model import DraftModel, is_target
from specjax.drafters.interface import DrafterOptions, SpeculativeProposer
from specjax.drafters.learned import load_learned
from specjax.drafters.lookup import LookupDrafter
from specjax.drafters.mixture import Mixture
from specjax.drafters.trees import TreeShape
from specjax.models import Decoder
from specjax.report import LOG


class _Pending(SpeculativeProposer):
    """What it becomes waits for the target."""

    def __init__(self, *, depth: int | None = None, top_k: int | None = None) -> None:
        self.shape = TreeShape(depth, top_k)

    @property
    def limits(self) -> dict[str, int | None]:
        return {"depth": self.shape.depth, "top_k": self.shape.top_k}


class OwnModules(_Pending):
    """The target's MTP modules."""

    def bind(self, target: Decoder, options: DrafterOptions) -> SpeculativeProposer:
        if (checkpoint := target.info.mtp_checkpoint) is None:
            raise ValueError(f"{target.info.name} has no MTP modules; use another drafter")
        options = replace(options, random_weights=options.random_weights or target.info.is_random)
        return load_learned(checkpoint, **self.limits).bind(target, options)


class DefaultDrafter(_Pending):
    """Lookup, together with the target's MTP modules if it has any that can be loaded."""

    def bind(self, target: Decoder, options: DrafterOptions) -> SpeculativeProposer:
        lookup = LookupDrafter(**self.limits)
        if target.info.mtp_checkpoint is not None:
            try:
                return Mixture([OwnModules(**self.limits), lookup]).bind(target, options)
            except (ValueError, OSError) as error:
                LOG.warning(f"Lookup drafts alone, since the MTP modules cannot be used: {error}")
        return lookup.bind(target, options)


class NamedModel(_Pending):
    """A language model. The target's own name means its MTP modules, if it has any."""

    def __init__(self, checkpoint: Checkpoint, **limits: int | None) -> None:
        super().__init__(**limits)
        self.checkpoint = checkpoint

    def bind(self, target: Decoder, options: DrafterOptions) -> SpeculativeProposer:
        if target.info.mtp_checkpoint and is_target(self.checkpoint, target):
            return OwnModules(**self.limits).bind(target, options)
        return DraftModel(self.checkpoint, **self.limits).bind(target, options)
