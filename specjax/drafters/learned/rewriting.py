"""Conventions that a change of the weights absorbs, so that no network has to know them."""

import re
from collections.abc import Mapping

import numpy as np

from specjax.drafters.learned.config import DrafterConfig
from specjax.drafters.learned.keys import section
from specjax.models.fields import Fields

Tensors = dict[str, np.ndarray]


def in_plain_attention(tensors: Mapping[str, np.ndarray], layers: Fields, head_dim: int) -> Tensors:
    """A block drafter's weights with `is_neox_style` and `attention_value_scale` worked in."""
    interleaved = not layers.flag("is_neox_style", True)
    scale = section(layers, "dflash_config").number("attention_value_scale", 1)

    def rewrite(name: str, tensor: np.ndarray) -> np.ndarray:
        if scale != 1 and ".v_proj." in name and tensor.dtype.kind not in "biu":
            return tensor.astype(np.float32) * np.float32(scale)
        has_heads = tensor.ndim and len(tensor) % head_dim == 0  # Misfits are refused later.
        if interleaved and has_heads and re.search(r"\.[qk]_(proj|norm)\.", name):
            # Scores stay the same when Q and K reorder their channels alike.
            pairs = tensor.reshape(-1, head_dim // 2, 2, *tensor.shape[1:])
            return pairs.swapaxes(1, 2).reshape(tensor.shape)
        return tensor

    return {name: rewrite(name, tensor) for name, tensor in tensors.items()}


def in_layer_order(tensors: Tensors, config: DrafterConfig) -> Tensors:
    """The weights that read the taps from the lowest up, which is how vLLM gives them."""
    if not config.tap_order:
        return tensors
    order, moved = np.argsort(config.tap_order), {}
    for name in tensors.keys() & {"fc.weight", "input_norm.weight"}:
        by_tap = np.split(tensors[name], len(order), axis=-1)
        moved[name] = np.concatenate([by_tap[old] for old in order], axis=-1)
    for new, old in enumerate(order if config.fc_norm else ()):
        moved[f"fc_norm.{new}.weight"] = tensors[f"fc_norm.{old}.weight"]
    return tensors | moved
