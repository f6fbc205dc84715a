"""Groups of config keys that several layouts share."""

from collections.abc import Collection, Mapping
from typing import Any

from specjax.models.fields import Fields

Settings = dict[str, Any]

_DECODER_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "hidden_act"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "mlp_bias"),
    *("max_position_embeddings", "rms_norm_eps", "layer_types", "sliding_window"),
    *("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"),
)
# Keys that vLLM obeys and no network here does, each with the value that leaves it off.
_UNSUPPORTED = {
    "use_aux_hidden_state": True,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
}


def section(given: Fields, key: str) -> Fields:
    return Fields(given.get(key, {}), key)


def with_sections(given: Fields) -> Fields:
    """A config's keys, under those of its `eagle_config` and `dflash_config`."""
    eagle, dflash = section(given, "eagle_config"), section(given, "dflash_config")
    return Fields(given.values | eagle.values | dflash.values)


def decoder_fields(layers: Fields, family: str) -> Settings:
    return {key: layers.get(key) for key in _DECODER_KEYS if key in layers} | {"model_type": family}


def pick(given: Fields, defaults: Mapping[str, Any]) -> Settings:
    """A key whose default is None is required."""
    return {key: given.get(key, default) for key, default in defaults.items()}


def read_taps(
    given: Fields, key: str, default: Collection[int] = (), offset: int = 0
) -> tuple[int, ...]:
    """With an `offset` of 1, the config counts layers by their output."""
    if key not in given and default:
        return tuple(default)
    ids = given.get(key)
    if not isinstance(ids, list) or any(type(layer) is not int for layer in ids):
        raise ValueError(f"{key} is {ids!r}; it must be a list of layer numbers")
    return tuple(layer + offset for layer in ids)


def with_runtime_keys(settings: Settings, layers: Fields) -> Settings:
    """Obeys or refuses what vLLM reads beside the layers' shape, whoever wrote the config."""
    options, kind = with_sections(layers), settings["kind"]
    for key, off in _UNSUPPORTED.items():
        options.require(key, off)
    if "dspark_draft_topk" in options:
        raise ValueError("dspark_draft_topk is not supported; remove it, and all tokens are ranked")
    if kind == "eagle3":
        layers.require("is_causal", True)
    elif (causal := _causality(layers)) is not None:
        settings = settings | {"causal_blocks": causal, "sliding_window_non_causal": not causal}
    if kind not in ("eagle3", "dflash"):
        layers.require("logit_scale", 1)
    elif "logit_scale" in layers:
        scale = Fields(settings).number("output_multiplier", 1) * layers.number("logit_scale")
        settings = settings | {"output_multiplier": scale}
    return settings


def _causality(layers: Fields) -> bool | None:
    """Of a block in all layers. Without either key, each layer's type decides."""
    if "is_causal" in layers:
        return layers.flag("is_causal")
    dflash = section(layers, "dflash_config")
    return dflash.flag("causal") if "causal" in dflash else None
