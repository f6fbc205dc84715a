"""Reads the config and the weight names of each layout in which drafters are published."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields, replace
from typing import Any

from specjax.drafters.learned.config import (
    BLOCK_KINDS,
    MTP,
    SETTINGS,
    DrafterConfig,
    default_taps,
    require_equal,
)
from specjax.drafters.learned.flat_layouts import deepspec, midlayer, zlab
from specjax.drafters.learned.keys import (
    Settings,
    decoder_fields,
    pick,
    read_taps,
    with_runtime_keys,
)
from specjax.models import ModelConfig
from specjax.models.families import qwen3_5
from specjax.models.fields import Fields, text_config

VERSION_KEY = "specjax_drafter_version"
VERSION = 1
SPECULATORS_TYPES = {kind: kind for kind in ("eagle3", *BLOCK_KINDS)} | {"mtp": "multi_layer_eagle"}
ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
EMBEDDING, HEAD, MASK_EMBEDDING = "embed_tokens.weight", "lm_head.weight", "mask_embedding"

STORED_SETTINGS = [
    setting.name
    for setting in fields(DrafterConfig)
    if setting.init and setting.name not in ("tap_order", "own_mask_embedding")
]
"""The keys of specjax's own layout. The tensors tell the rest."""

Layout = Callable[[Fields, ModelConfig], Settings]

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
        return deepspec
    if "dflash_config" in config or "DFlash" in architectures:
        return zlab
    if "DSparkDraftModel" in architectures and config.get("model_type") == "qwen3":
        return deepspec
    has_midlayer = any(name.startswith("midlayer.") for name in names)
    if has_midlayer or "draft_vocab_size" in config or "Eagle3" in architectures:
        return midlayer
    if config.get("model_type") in qwen3_5.FAMILY.model_types:
        return qwen_module
    return _deepseek if config.get("num_nextn_predict_layers") else None


def read_config(
    config: Mapping[str, Any], target: ModelConfig, names: Collection[str] | None
) -> DrafterConfig:
    """A published config for this target. `names` are the canonical ones of its tensors, if any."""
    layout = layout_of(config) or midlayer
    given = Fields(config)
    if "num_target_layers" in given:
        require_equal("number of layers", given.size("num_target_layers"), target.num_layers)
    settings = layout(given, target)
    if settings["kind"] not in ("multi_layer_eagle", MTP):
        settings = with_runtime_keys(settings, layer_keys(config))
    if layout is midlayer and any(".q_norm." in name for name in names or ()):
        settings["decoder_fields"]["model_type"] = "qwen3"
    decoder = Fields(settings["decoder_fields"])
    vocab, width = decoder.size("vocab_size"), decoder.size("hidden_size")
    settings.setdefault("tap_size", given.size("target_hidden_size", width))
    settings.setdefault("draft_vocab_size", given.size("draft_vocab_size", vocab))
    settings["own_embedding"] = EMBEDDING in names if names else settings["tap_size"] != width
    needs_head = settings["draft_vocab_size"] != vocab or settings["tap_size"] != width
    settings["own_head"] = needs_head or HEAD in (names or ())
    settings["own_mask_embedding"] = MASK_EMBEDDING in (names or ())
    drafter = DrafterConfig(**settings)
    drafter.check_fit(target)
    return replace(
        drafter, normed_last_tap=drafter.normed_last_tap and target.num_layers in drafter.taps
    )


def layer_keys(config: Mapping[str, Any]) -> Fields:
    """The part of a config that vLLM builds the layers from."""
    key = "transformer_layer_config"
    return Fields(config.get(key), key) if layout_of(config) is _speculators else Fields(config)


def canonical_names(config: Mapping[str, Any], stored: Collection[str]) -> dict[str, str]:
    """The stored name of each of the drafter's tensors, by the name that speculators gives it."""
    if layout_of(config) is _deepseek:
        return _deepseek_names(Fields(config).size("num_hidden_layers"), stored)
    if layout_of(config) is qwen_module:
        # As in vLLM, every step runs the first layer.
        own = (name for name in stored if re.match(r"mtp\.(?!layers\.[1-9])", name))
        return {name.removeprefix(qwen3_5.MTP_PREFIX): name for name in own}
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
    settings = {name: given.get(name) for name in STORED_SETTINGS}
    return settings | {"taps": read_taps(given, "taps")}


def _speculators(given: Fields, target: ModelConfig) -> Settings:
    name = given.get("speculators_model_type")
    if name not in list(SPECULATORS_TYPES):
        raise ValueError(
            f"speculators_model_type is {name!r}; use one of {', '.join(SPECULATORS_TYPES)}"
        )
    kind = SPECULATORS_TYPES[name]
    layers = Fields(given.get("transformer_layer_config"), "transformer_layer_config")
    if kind in BLOCK_KINDS:
        # Checkpoints that are older than a flag lack it, and get vLLM's default.
        absent = {"sample_from_anchor": False, "sliding_window_non_causal": kind != "dspark"}
        return pick(given, SETTINGS[kind] | absent | {"block_size": 8, "mask_token_id": None}) | {
            "kind": kind,
            "decoder_fields": decoder_fields(layers, "qwen3"),
            "taps": _speculators_taps(given, "aux_hidden_state_layer_ids", target),
        }
    settings: Settings = {"kind": kind, "depth": _speculative_tokens(given)}
    if kind == "eagle3":
        settings["decoder_fields"] = decoder_fields(layers, _family(layers, "llama", "qwen3"))
        settings["taps"] = _speculators_taps(given, "eagle_aux_hidden_state_layer_ids", target)
        absent = dict.fromkeys(SETTINGS[kind], False) | {"norm_before_residual": True}
        return settings | pick(given, absent)
    # For `mtp` the layer config is the target's own.
    require_equal("number of layers", layers.size("num_hidden_layers"), target.num_layers)
    one_layer = {"num_hidden_layers": 1, "layer_types": None}
    settings["decoder_fields"] = decoder_fields(layers, _family(layers, "qwen3")) | one_layer
    return settings | {"taps": (target.num_layers,), "norm_output": True}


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


def qwen_module(given: Fields, target: ModelConfig) -> Settings:
    """The MTP module inside a Qwen3.5 or Qwen3-Next: one of its layers with full attention."""
    stated = Fields(text_config(given.values))
    require_equal("number of layers", stated.size("num_hidden_layers"), target.num_layers)
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    return {
        "kind": MTP,
        "decoder_fields": stated.values | one_layer,
        "taps": (target.num_layers,),
        "normed_last_tap": True,
        "norm_output": True,
    }


def _family(layers: Fields, *known: str) -> str:
    family = layers.get("model_type", known[0])
    if family not in known:
        raise ValueError(f"the layers' model_type is {family!r}; use {' or '.join(known)}")
    return family


def _speculators_taps(given: Fields, key: str, target: ModelConfig) -> tuple[int, ...]:
    taps = read_taps(given, key, default_taps(target.num_layers))
    # speculators trains on vLLM's states, which come in the order of the layers. Exports of
    # specjax, which lack this key, list the taps as their weights read them.
    return tuple(sorted(taps)) if "transformers_version" in given else taps


def _speculative_tokens(given: Fields) -> int:
    methods = Fields(given.get("speculators_config", {})).get("proposal_methods", [])
    first = methods[0] if isinstance(methods, list) and methods else {}
    return Fields(first, "a proposal method").size("speculative_tokens", 3)
