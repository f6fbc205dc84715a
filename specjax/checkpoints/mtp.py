"""Where a checkpoint keeps its modules for multi-token prediction, which belong to a drafter."""

from collections.abc import Collection, Mapping
from typing import Any

from specjax.checkpoints.files import Checkpoint
from specjax.models.families.qwen3_5 import MTP_PREFIX
from specjax.models.fields import MAX_LAYERS, Fields, text_config


def appended_modules(config: Mapping[str, Any], names: Collection[str]) -> list[str]:
    """The tensors of modules that follow the layers, as in DeepSeek's layout."""
    fields = Fields(config)
    count = fields.size("num_nextn_predict_layers", 0, least=0, most=MAX_LAYERS)
    layers = (fields.size("num_hidden_layers") + k for k in range(count))
    prefixes = tuple(f"model.layers.{layer}." for layer in layers)
    return [name for name in names if name.startswith(prefixes)]


def has_mtp(checkpoint: Checkpoint, random_weights: bool) -> bool:
    """Fine-tunes often drop the tensors and keep the keys, so those count only without weights."""
    if random_weights:
        stated = text_config(checkpoint.config)
        return bool(stated.get("num_nextn_predict_layers") or stated.get("mtp_num_hidden_layers"))
    names = checkpoint.tensors
    return bool(appended_modules(checkpoint.config, names)) or any(
        name.startswith(MTP_PREFIX) for name in names
    )
