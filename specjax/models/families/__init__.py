"""The families of decoders. Each module here defines a `FAMILY`, and is found by that alone."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from specjax.models.config import ModelConfig
from specjax.models.family import FULL, LINEAR, SLIDING, Family, Names
from specjax.models.fields import Fields, text_config


@functools.cache
def families() -> dict[str, Family]:
    """By `model_type`."""
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    found = (importlib.import_module(name).FAMILY for name in names)
    return {model_type: family for family in found for model_type in family.model_types}


def read_config(config: Mapping[str, Any], tensor_names: Names = None) -> ModelConfig:
    family, fields = with_defaults(config)
    for key, value in (("logit_scale", 1), ("use_mla", False)):
        fields.require(key, value)
    return family.read(fields, tensor_names)


def check_target(stated: Mapping[str, Any], config: ModelConfig) -> None:
    """Refuses the keys that would change a target's logits in transformers or vLLM, but not here.

    A drafter's layers are read from the same keys, and give some of them a meaning.
    """
    family, fields = with_defaults(stated)
    fields.require("is_causal", True)
    for key in ("attention_chunk_size", "llama_4_scaling", "per_layer_config"):
        if fields.get(key, False) and key not in family.obeys:
            raise ValueError(f"{key} is {fields.get(key)!r:.80}; it is not supported")
    has_window = fields.get("use_sliding_window", True) and fields.get("sliding_window", 0)
    if not has_window or fields.size("sliding_window") >= config.max_length:
        return
    used = [SLIDING if x.window else FULL if x.attention else LINEAR for x in config.layers]
    assumed = used if "sliding_window" in family.obeys else SLIDING
    if fields.per_layer("layer_types", config.num_layers, assumed) != used:
        raise ValueError(
            f"sliding_window and layer_types ask for windows that {config.model_type} does not"
            " have in every library; remove them, or use the model_type mistral or qwen3"
        )


def with_defaults(config: Mapping[str, Any]) -> tuple[Family, Fields]:
    model_type = Fields(config).get("model_type")
    if not isinstance(model_type, str) or model_type not in families():
        raise ValueError(f"model_type is {model_type!r}; use one of {', '.join(families())}")
    family, stated = families()[model_type], text_config(config)
    return family, Fields({**stated, **family.defaults, **Fields(stated).values})
