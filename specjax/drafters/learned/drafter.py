"""From a checkpoint or a network to the proposer of its kind."""

from specjax.checkpoints import Checkpoint
from specjax.drafters.interface import DrafterOptions, SpeculativeProposer
from specjax.drafters.learned.assistant import AssistantProposer
from specjax.drafters.learned.block_proposer import DFlash2Proposer, DFlashProposer, DSparkProposer
from specjax.drafters.learned.eagle3_proposer import Eagle3Proposer
from specjax.drafters.learned.layouts import ASSISTANT_TYPES
from specjax.drafters.learned.loading import load_network
from specjax.drafters.learned.multi_layer_proposer import MultiLayerProposer
from specjax.drafters.learned.network import DraftNetwork
from specjax.drafters.learned.proposer import NetworkProposer
from specjax.drafters.trees import TreeShape
from specjax.models import Decoder

PROPOSERS: dict[str, type[NetworkProposer]] = {
    "eagle3": Eagle3Proposer,
    "mtp": Eagle3Proposer,
    "multi_layer_eagle": MultiLayerProposer,
    "dflash": DFlashProposer,
    "dspark": DSparkProposer,
    "dflash2": DFlash2Proposer,
}


def load_learned(
    source: Checkpoint | DraftNetwork, *, depth: int | None = None, top_k: int | None = None
) -> SpeculativeProposer:
    """A proposer for a network in memory, or for a checkpoint that is loaded with the engine."""
    shape = TreeShape(depth, top_k)
    if isinstance(source, Checkpoint) and source.config.get("model_type") in ASSISTANT_TYPES:
        return AssistantProposer(source, shape)
    if isinstance(source, Checkpoint):
        return _Unloaded(source, shape)
    return PROPOSERS[source.config.kind](source, shape)


class _Unloaded(SpeculativeProposer):
    """A config's default taps and the weights' type and devices all wait for the target."""

    def __init__(self, checkpoint: Checkpoint, shape: TreeShape) -> None:
        self.checkpoint, self.shape = checkpoint, shape

    def bind(self, target: Decoder, options: DrafterOptions) -> SpeculativeProposer:
        network = load_network(
            self.checkpoint,
            target,
            random_weights=options.random_weights,
            progress=options.progress,
        )
        return PROPOSERS[network.config.kind](network, self.shape).bind(target, options)
