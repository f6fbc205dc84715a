"""Reads the config and the weight names of each layout in which drafters are published."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields, replace
from typing import Any

from specjax.drafters.learned.config import (
    BLOCK_KINDS,
    SETTINGS,
    DrafterConfig,
    default_taps,
    require_equal,
)
from specjax.models import ModelConfig
from specjax.models.fields import MAX_LAYERS, Fields

VERSION_KEY = "specjax_drafter_version"
VERSION = 1
SPECULATORS_TYPES = {kind: kind for kind in ("eagle3", *BLOCK_KINDS)} | {"mtp": "multi_layer_eagle"}
EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"

Settings = dict[str, Any]
Layout = Callable[[Fields, ModelConfig], Settings]

_DECODER_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "hidden_act"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "mlp_bias"),
    *("max_position_embeddings", "rms_norm_eps", "layer_types", "sliding_window"),
    *("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"),
)
_DEEPSEEK_PARTS = {
    "enorm": "token_layernorm",
    "hnorm": "hidden_layernorm",
    "eh_proj": "input_proj",
    "shared_head.norm": "final_layernorm",
}


def layout_of(config: Mapping[str, Any], names: Collection[str] = ()) -> Layout | None:
    """The reader for a checkpoint, or None if it is no learned drafter.

    The order matters, since different layouts give the same `architectures`.
    """
    architectures = str(config.get("architectures"))
    if VERSION_KEY in config:
        return _specjax
    if "speculators_model_type" in config:
        return _speculators
    if "Qwen3DSparkModel" in architectures or "Qwen3Eagle3Model" in architectures:
        return _deepspec
    if "dflash_config" in config or "DFlash" in architectures:
        return _zlab
    has_midlayer = any(name.startswith("midlayer.") for name in names)
    if has_midlayer or "draft_vocab_size" in config or "Eagle3" in architectures:
        return _midlayer
    return _deepseek if config.get("num_nextn_predict_layers") else None


def read_config(
    config: Mapping[str, Any], target: ModelConfig, names: Collection[str] | None
) -> DrafterConfig:
    """A published config for this target. `names` are the canonical ones of its tensors, if any."""
    layout = layout_of(config) or _midlayer
    given = Fields(config)
    if "num_target_layers" in given:
        require_equal("number of layers", given.size("num_target_layers"), target.num_layers)
    settings = layout(given, target)
    if layout is _midlayer and any(".q_norm." in name for name in names or ()):
        settings["decoder_fields"]["model_type"] = "qwen3"
    decoder = Fields(settings["decoder_fields"])
    vocab, width = decoder.size("vocab_size"), decoder.size("hidden_size")
    settings.setdefault("tap_size", given.size("target_hidden_size", width))
    settings.setdefault("draft_vocab_size", given.size("draft_vocab_size", vocab))
    settings["own_embedding"] = EMBEDDING in names if names else settings["tap_size"] != width
    needs_head = settings["draft_vocab_size"] != vocab or settings["tap_size"] != width
    settings["own_head"] = needs_head or HEAD in (names or ())
    drafter = DrafterConfig(**settings)
    drafter.check_fit(target)
    return replace(
        drafter, normed_last_tap=drafter.normed_last_tap and target.num_layers in drafter.taps
    )


def canonical_names(config: Mapping[str, Any], stored: Collection[str]) -> dict[str, str]:
    """The stored name of each of the drafter's tensors, by the name that speculators gives it."""
    if layout_of(config) is _deepseek:
        return _deepseek_names(Fields(config).size("num_hidden_layers"), stored)
    return {
        re.sub(r"(?<=_codebook)\.weight$", "", re.sub(r"^midlayer\.", "layers.0.", name)): name
        for name in stored
        if "rotary_emb." not in name and not name.startswith("verifier_")
    }


def _deepseek_names(first: int, stored: Collection[str]) -> dict[str, str]:
    """The modules follow the target's layers. Their embeddings and heads repeat the target's."""
    names = {}
    for name in stored:
        match = re.fullmatch(r"model\.layers\.(\d+)\.(.+)\.(weight|bias)", name)
        if (
            match
            and int(match[1]) >= first
            and match[2] not in ("embed_tokens", "shared_head.head")
        ):
            part = _DEEPSEEK_PARTS.get(match[2], match[2])
            names[f"mtp_layers.{int(match[1]) - first}.{part}.{match[3]}"] = name
    return names


def _specjax(given: Fields, target: ModelConfig) -> Settings:
    if (version := given.get(VERSION_KEY)) != VERSION:
        raise ValueError(
            f"{VERSION_KEY} is {version!r}; this specjax reads {VERSION}, so update it"
        )
    names = [setting.name for setting in fields(DrafterConfig) if setting.init]
    return {name: given.get(name) for name in names} | {"taps": _taps(given, "taps", ())}


def _speculators(given: Fields, target: ModelConfig) -> Settings:
    name = given.get("speculators_model_type")
    if name not in list(SPECULATORS_TYPES):
        raise ValueError(
            f"speculators_model_type is {name!r}; use one of {', '.join(SPECULATORS_TYPES)}"
        )
    kind = SPECULATORS_TYPES[name]
    layers = Fields(given.get("transformer_layer_config"), "transformer_layer_config")
    default = default_taps(target.num_layers)
    if kind in BLOCK_KINDS:
        return _pick(given, SETTINGS[kind] | {"block_size": 8, "mask_token_id": None}) | {
            "kind": kind,
            "decoder_fields": _decoder(layers, "qwen3"),
            "taps": _taps(given, "aux_hidden_state_layer_ids", default),
        }
    settings: Settings = {"kind": kind, "depth": _speculative_tokens(given)}
    if kind == "eagle3":
        settings["decoder_fields"] = _decoder(layers, _family(layers, "llama", "qwen3"))
        settings["taps"] = _taps(given, "eagle_aux_hidden_state_layer_ids", default)
        return settings | _pick(given, dict.fromkeys(SETTINGS[kind], False))
    # For `mtp` the layer config is the target's own.
    require_equal("number of layers", layers.size("num_hidden_layers"), target.num_layers)
    one_layer = {"num_hidden_layers": 1, "layer_types": None}
    settings["decoder_fields"] = _decoder(layers, _family(layers, "qwen3")) | one_layer
    return settings | {"taps": (target.num_layers,), "norm_output": True}


def _deepspec(given: Fields, target: ModelConfig) -> Settings:
    settings = {
        "decoder_fields": _decoder(given, "qwen3"),
        "taps": _taps(given, "target_layer_ids", (), offset=1),
        "normed_last_tap": True,
    }
    if "Qwen3Eagle3Model" in str(given.get("architectures")):
        depth = given.get("ttt_length", 7)
        return settings | {"kind": "eagle3", "depth": depth, "token_in_every_layer": True}
    block = _pick(given, {"block_size": None, "mask_token_id": None})
    settings |= block | _dspark_heads(given) | {"sample_from_anchor": True}
    has_heads = settings["markov_rank"] or settings["enable_confidence_head"]
    return settings | {"kind": "dspark" if has_heads else "dflash"}


def _zlab(given: Fields, target: ModelConfig) -> Settings:
    options = Fields(given.values | Fields(given.get("dflash_config", {}), "dflash_config").values)
    count, layers = given.size("num_hidden_layers", most=MAX_LAYERS), target.num_layers
    spread = [round(1 + i * (layers - 4) / max(count - 1, 1)) for i in range(count)]
    default = [layer + 1 for layer in (spread if count > 1 else [layers // 2])]
    scaling = {"input_embedding_scale": 1, "output_multiplier": 1, "final_logit_softcapping": 0}
    settings = _pick(options, {"block_size": 16, "mask_token_id": None} | scaling) | {
        "kind": "dflash",
        "decoder_fields": _decoder(given, "qwen3"),
        "taps": _taps(options, "target_layer_ids", default, offset=1),
        "normed_last_tap": True,
        "window_follows_slot": True,
        "causal_blocks": given.flag("is_causal", False),
        "sliding_window_non_causal": not given.flag("is_causal", True),
    }
    if "projector_type" in options:
        options.require("projector_type", "dspark")
        return settings | _dspark_heads(options) | {"kind": "dspark", "sample_from_anchor": True}
    if "selector_rank" in options:
        own = [name for name in SETTINGS["dflash2"] if name.startswith(("conv_", "selector_"))]
        return settings | _pick(options, dict.fromkeys(own)) | {"kind": "dflash2"}
    return settings


def _midlayer(given: Fields, target: ModelConfig) -> Settings:
    """EAGLE-3 from SafeAILab, SpecForge and AngelSlim."""
    decoder = _decoder(given, "llama") | {"num_hidden_layers": 1, "layer_types": None}
    # AngelSlim copies HunYuan's `alpha` into the config, but trains with plain RoPE.
    for key in ("rope_scaling", "rope_parameters"):
        if "alpha" in (scaling := Fields(given.get(key, {}), key)):
            decoder[key] = {"rope_theta": scaling.get("rope_theta", given.get("rope_theta", 10000))}
    options = Fields(given.get("eagle_config", {}), "eagle_config")
    default = default_taps(target.num_layers)
    return {
        "kind": "eagle3",
        "decoder_fields": decoder,
        "taps": _taps(options, "eagle_aux_hidden_state_layer_ids", default, offset=1),
        "fc_norm": given.flag("fc_norm"),
        "norm_before_head": given.flag("norm_output", True),
        "depth": 7,
    }


def _deepseek(given: Fields, target: ModelConfig) -> Settings:
    """A target's own MTP modules, in DeepSeek's layout."""
    require_equal("number of layers", given.size("num_hidden_layers"), target.num_layers)
    count = given.size("num_nextn_predict_layers")
    modules: Settings = {"num_hidden_layers": count, "layer_types": None, "mlp_only_layers": []}
    return {
        "kind": "multi_layer_eagle",
        "decoder_fields": given.values | modules,
        "taps": (target.num_layers,),
        "normed_last_tap": True,
        "depth": count if count > 1 else 3,
    }


def _decoder(given: Fields, family: str) -> Settings:
    return {key: given.get(key) for key in _DECODER_KEYS if key in given} | {"model_type": family}


def _family(layers: Fields, *known: str) -> str:
    family = layers.get("model_type", "qwen3")
    if family not in known:
        raise ValueError(f"the layers' model_type is {family!r}; use {' or '.join(known)}")
    return family


def _pick(given: Fields, defaults: Mapping[str, Any]) -> Settings:
    """A key whose default is None is required."""
    return {key: given.get(key, default) for key, default in defaults.items()}


def _dspark_heads(given: Fields) -> Settings:
    off = {"enable_confidence_head": False, "confidence_head_with_markov": False}
    return _pick(given, {"markov_rank": 0, "markov_head_type": "vanilla"} | off)


def _taps(given: Fields, key: str, default: Collection[int], offset: int = 0) -> tuple[int, ...]:
    """With an `offset` of 1, the config counts layers by their output."""
    if key not in given and default:
        return tuple(default)
    ids = given.get(key)
    if not isinstance(ids, list) or any(type(layer) is not int for layer in ids):
        raise ValueError(f"{key} is {ids!r}; it must be a list of layer numbers")
    return tuple(layer + offset for layer in ids)


def _speculative_tokens(given: Fields) -> int:
    methods = Fields(given.get("speculators_config", {})).get("proposal_methods", [])
    first = methods[0] if isinstance(methods, list) and methods else {}
    return Fields(first, "a proposal method").size("speculative_tokens", 3)
