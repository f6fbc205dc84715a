"""Drafters that depend on whether the target's checkpoint has MTP modules."""

from dataclasses import replace
from typing import Any

from specjax.checkpoints import Checkpoint
from specjax.drafters.draft_model import DraftModel, is_target
from specjax.drafters.interface import DrafterOptions, SpeculativeProposer
from specjax.drafters.learned import load_learned
from specjax.drafters.lookup import LookupDrafter
from specjax.drafters.mixture import Mixture
from specjax.drafters.trees import TreeShape
from specjax.models import Decoder


class OwnModules(SpeculativeProposer):
    """The target's MTP modules."""

    def __init__(self, **shape: Any) -> None:
        TreeShape(**shape)  # Refuses a bad one now.
        self.shape = shape

    def bind(self, target: Decoder, options: DrafterOptions) -> SpeculativeProposer:
        if target.info.mtp_checkpoint is None:
            raise ValueError(
                f"{target.info.name} has no MTP modules; use 'lookup' or another drafter"
            )
        options = replace(options, random_weights=options.random_weights or target.info.is_random)
        return load_learned(target.info.mtp_checkpoint, **self.shape).bind(target, options)


class DefaultDrafter(OwnModules):
    """Lookup, together with the target's MTP modules if it has any."""

    def bind(self, target: Decoder, options: DrafterOptions) -> SpeculativeProposer:
        own = [OwnModules(**self.shape)] if target.info.mtp_checkpoint else []
        return Mixture([*own, LookupDrafter(**self.shape)]).bind(target, options)


class NamedModel(OwnModules):
    """A language model. The target's own name means its MTP modules, if it has any."""

    def __init__(self, checkpoint: Checkpoint, **shape: Any) -> None:
        super().__init__(**shape)
        self.checkpoint = checkpoint

    def bind(self, target: Decoder, options: DrafterOptions) -> SpeculativeProposer:
        if target.info.mtp_checkpoint and is_target(self.checkpoint, target):
            return super().bind(target, options)
        return DraftModel(self.checkpoint, **self.shape).bind(target, options)
