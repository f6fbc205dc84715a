"""Networks with weights: from a checkpoint, fresh for training, or random for benchmarks."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Int

from specjax import models
from specjax.checkpoints import Checkpoint, check_fit, load_weights
from specjax.checkpoints.files import MASK_FILE, WEIGHTS, WEIGHTS_INDEX
from specjax.checkpoints.layouts import SeparateTensors
from specjax.drafters.learned import layouts
from specjax.drafters.learned.config import BLOCK_KINDS, MTP, DrafterConfig
from specjax.drafters.learned.dflash import DFlash2Network, DFlashNetwork, DSparkNetwork
from specjax.drafters.learned.eagle3 import Eagle3Network
from specjax.drafters.learned.heads import BlockConvolution
from specjax.drafters.learned.mtp import MtpNetwork
from specjax.drafters.learned.multi_layer import MultiLayerNetwork
from specjax.drafters.learned.network import DraftNetwork
from specjax.drafters.learned.pickled import read_mask_embedding, read_pickled
from specjax.drafters.learned.rewriting import in_plain_attention
from specjax.drafters.trees import drafter_quantization
from specjax.linear import take_rows
from specjax.models import Decoder, Placement
from specjax.models.weights import Progress

PICKLED_WEIGHTS = "pytorch_model.bin"
NETWORKS: dict[str, type[DraftNetwork]] = {
    "eagle3": Eagle3Network,
    "mtp": MtpNetwork,
    "multi_layer_eagle": MultiLayerNetwork,
    "dflash": DFlashNetwork,
    "dspark": DSparkNetwork,
    "dflash2": DFlash2Network,
}
_COMPARED_ROWS = 4096


def is_learned(checkpoint: Checkpoint) -> bool:
    """Whether it holds a drafter that reads a target's hidden states."""
    if checkpoint.config.get("model_type") in layouts.ASSISTANT_TYPES:
        return True
    if layout := layouts.layout_of(checkpoint.config):
        return layout is not layouts.qwen_module  # That is a language model in the first place.
    # Only the weights' names tell some EAGLE-3 configs from those of a one-layer Llama.
    if checkpoint.config.get("num_hidden_layers") != 1:
        return False
    try:
        return layouts.layout_of(checkpoint.config, _stored_tensors(checkpoint)) is not None
    except ValueError:
        return False


def load_network(
    drafter: str | os.PathLike[str] | Checkpoint,
    target: Decoder,
    *,
    trainable: bool = False,
    random_weights: bool = False,
    progress: Progress | None = None,
) -> DraftNetwork:
    """A published or exported drafter, on the target's devices and in its type.

    With `trainable` its weights are the stored ones, as plain float32 arrays.
    """
    checkpoint = drafter if isinstance(drafter, Checkpoint) else Checkpoint(drafter)
    if checkpoint.config.get("model_type") in layouts.ASSISTANT_TYPES:
        raise ValueError(f"{checkpoint.name} is an assistant, which can draft but not be trained")
    if not (layouts.layout_of(checkpoint.config) or is_learned(checkpoint)):
        raise ValueError(f"{checkpoint.name} is no EAGLE-3, MTP, DFlash, DSpark or DFlash2 drafter")
    if checkpoint.adapter_config is not None:
        raise ValueError(f"{checkpoint.name} holds an adapter; merge it into the drafter first")
    # First without the weights, so that a misfit is refused before they are downloaded.
    config = _read_config(checkpoint, target, None)
    if random_weights:
        return random_network(config, target, progress)

    stored = _stored_tensors(checkpoint)
    names = layouts.canonical_names(checkpoint.config, stored)
    tensors = {name: stored[source] for name, source in names.items()}
    if config.kind == MTP:
        tensors = dict(SeparateTensors(tensors, config.decoder))
    tables = {
        layouts.EMBEDDING: target.embed,
        layouts.HEAD: lambda ids: take_rows(target.head, ids),
    }
    for name, rows_of in tables.items():
        if name in tensors and _repeats(tensors[name], rows_of, target):
            del tensors[name]
    if config.kind in BLOCK_KINDS:
        layers = layouts.layer_keys(checkpoint.config)
        tensors = in_plain_attention(tensors, layers, config.decoder.attention.head_dim)
        tensors |= _mask_embedding(checkpoint, config)
    config = _read_config(checkpoint, target, tensors)
    token_ids = _read_vocabulary(tensors, config, checkpoint.name)
    blueprint = NETWORKS[config.kind](config, replicated(token_ids, target))
    placement = (
        Placement("float32", None, target.mesh, True) if trainable else fast_placement(target)
    )
    check_fit(blueprint, placement, checkpoint.name)
    return load_weights(
        blueprint,
        tensors,
        placement,
        source=checkpoint.name,
        ignore={"d2t", "t2d"},
        progress=progress,
    )


def create_network(
    config: DrafterConfig,
    target: Decoder,
    key: Array,
    *,
    draft_token_ids: Int[ArrayLike, " Vd"] | None = None,
) -> DraftNetwork:
    """Float32 weights to start training from. Traceable.

    A reduced vocabulary needs sorted `draft_token_ids`, and gets those rows of the target's head.
    """
    wanted = (config.draft_vocab_size,) if config.has_reduced_vocabulary else None
    given = None if draft_token_ids is None else np.shape(draft_token_ids)
    if given != wanted:
        raise ValueError(
            f"draft_token_ids has the shape {given}; draft_vocab_size implies {wanted}"
        )
    token_ids = None if draft_token_ids is None else jnp.asarray(draft_token_ids, jnp.int32)
    config = replace(config, own_embedding=False, own_head=token_ids is not None)
    network = models.initial_weights(NETWORKS[config.kind](config, token_ids), key)
    if network.lm_head is not None and token_ids is not None:
        network.lm_head.weight.set_value(take_rows(target.head, token_ids))
    for _, module in nnx.iter_graph(network):
        if isinstance(module, BlockConvolution):
            module.become_identity()
    return network


def random_network(
    config: DrafterConfig, target: Decoder, progress: Progress | None = None
) -> DraftNetwork:
    """Random weights, held as for decoding. They show a drafter's cost and nothing else."""
    token_ids = np.arange(config.draft_vocab_size) if config.has_reduced_vocabulary else None
    blueprint = NETWORKS[config.kind](config, replicated(token_ids, target))
    check_fit(blueprint, fast_placement(target), f"the {config.kind} drafter")
    return models.random_weights(blueprint, fast_placement(target), progress)


def fast_placement(target: Decoder) -> Placement:
    return replace(target.placement, quantize=drafter_quantization(target))


def _read_config(checkpoint: Checkpoint, target: Decoder, names: Mapping | None) -> DrafterConfig:
    try:
        return layouts.read_config(checkpoint.config, target.config, names)
    except ValueError as error:
        raise ValueError(
            f"{checkpoint.name} cannot draft for {target.info.name}: {error}"
        ) from None


def _stored_tensors(checkpoint: Checkpoint) -> Mapping[str, np.ndarray]:
    """Safetensors where there are any, and otherwise the pickled file."""

    def has(*names: str) -> bool:
        return any((checkpoint.folder / name).exists() for name in names)

    for name in (WEIGHTS, PICKLED_WEIGHTS):
        if not has(WEIGHTS, WEIGHTS_INDEX, PICKLED_WEIGHTS):
            checkpoint.fetch(name)
    if has(PICKLED_WEIGHTS) and not has(WEIGHTS, WEIGHTS_INDEX):
        return read_pickled(checkpoint.folder / PICKLED_WEIGHTS)
    return checkpoint.tensors


def _mask_embedding(checkpoint: Checkpoint, config: DrafterConfig) -> dict[str, np.ndarray]:
    if not (path := checkpoint.folder / MASK_FILE).exists():
        return {}
    return {layouts.MASK_EMBEDDING: read_mask_embedding(path, config.mask_token_id)}


def _repeats(table: np.ndarray, rows_of: Callable[[Array], Array], target: Decoder) -> bool:
    """Whether a stored table is a copy of the target's, which need not be held twice."""
    if table.shape != (target.config.vocab_size, target.config.hidden_size):
        return False
    chunks = np.array_split(np.arange(len(table)), -(-len(table) // _COMPARED_ROWS))
    return all(
        bool(jnp.array_equal(rows_of(jnp.asarray(ids)), table[ids].astype(target.dtype)))
        for ids in chunks
    )


def _read_vocabulary(tensors: Mapping, config: DrafterConfig, source: str) -> np.ndarray | None:
    """`d2t` holds each draft token's target id, minus its own."""
    if not config.has_reduced_vocabulary:
        return None
    size, vocab, offsets = config.draft_vocab_size, config.decoder.vocab_size, tensors.get("d2t")
    if offsets is None or offsets.shape != (size,) or offsets.dtype.kind != "i":
        found = "no d2t" if offsets is None else f"a d2t of {offsets.dtype}{list(offsets.shape)}"
        raise ValueError(f"{source} has {found}; its draft vocabulary needs {size} integers")
    token_ids = np.arange(size) + offsets
    if token_ids.min() < 0 or token_ids.max() >= vocab or len(np.unique(token_ids)) < size:
        raise ValueError(
            f"d2t in {source} gives ids from {token_ids.min()} to {token_ids.max()}; they must be"
            f" distinct, and from 0 to {vocab - 1}"
        )
    return token_ids


def replicated(token_ids: np.ndarray | None, target: Decoder) -> Array | None:
    if token_ids is None:
        return None
    sharding = None if target.mesh is None else NamedSharding(target.mesh, PartitionSpec())
    return jax.device_put(token_ids.astype(np.int32), sharding)
