"""The layouts whose config is a Hugging Face one, with the drafter's own keys added."""

from collections.abc import Collection

from specjax.drafters.learned.config import SETTINGS, default_taps
from specjax.drafters.learned.keys import (
    Settings,
    decoder_fields,
    pick,
    read_taps,
    section,
    with_sections,
)
from specjax.models import ModelConfig
from specjax.models.fields import MAX_LAYERS, Fields

_FULL, _SLIDING = "full_attention", "sliding_attention"
_VLLM_TAPS = "eagle_aux_hidden_state_layer_ids"
# In vLLM's order of precedence: the section, the key, and what turns an id into a tap.
_TAP_KEYS = (
    ("dflash_config", "target_layer_ids", 1),
    (None, "dspark_target_layer_ids", 1),
    (None, "target_layer_ids", 1),
    ("dflash_config", "layer_ids", 0),
    ("eagle_config", "layer_ids", 0),
    ("eagle_config", _VLLM_TAPS, 1),  # As SpecForge and ModelOpt train it.
)
_SCALING = {"input_embedding_scale": 1, "output_multiplier": 1, "final_logit_softcapping": 0}


def deepspec(given: Fields, target: ModelConfig) -> Settings:
    settings: Settings = {"taps": _taps(given, ()), "normed_last_tap": True}
    if "Qwen3Eagle3Model" in str(given.get("architectures")):
        wiring = {"depth": given.get("ttt_length", 7), "token_in_every_layer": True}
        return settings | _eagle3(given, "qwen3") | wiring
    options = with_sections(given)
    settings |= _block(given) | pick(options, {"block_size": None}) | _dspark(options)
    has_heads = settings["markov_rank"] or settings["enable_confidence_head"]
    return settings | {
        "kind": "dspark" if has_heads else "dflash",
        "window_follows_slot": _SLIDING in settings["decoder_fields"]["layer_types"],
    }


def zlab(given: Fields, target: ModelConfig) -> Settings:
    """Block drafters from z-lab, SpecForge and ModelOpt."""
    options, layers = with_sections(given), target.num_layers
    count = given.size("num_hidden_layers", most=MAX_LAYERS)
    spread = [round(1 + i * (layers - 4) / max(count - 1, 1)) for i in range(count)]
    default = [layer + 1 for layer in (spread if count > 1 else [layers // 2])]
    settings = _block(given) | {
        "block_size": options.get("block_size", 16),
        "taps": _taps(given, default),
        "normed_last_tap": True,
        "window_follows_slot": True,
        "sample_from_anchor": options.flag("sample_from_anchor"),
    }
    kind = options.get("projector_type", "dflash2" if "selector_rank" in options else "dflash")
    if kind == "dspark":
        settings |= _dspark(options)
    elif kind == "dflash2":
        own = [name for name in SETTINGS[kind] if name.startswith(("conv_", "selector_"))]
        settings |= pick(options, dict.fromkeys(own))
    elif kind != "dflash":
        raise ValueError(f"projector_type is {kind!r}; use dflash, dflash2 or dspark")
    return settings | {"kind": kind}


def midlayer(given: Fields, target: ModelConfig) -> Settings:
    """EAGLE-3 from SafeAILab, SpecForge, AngelSlim and ModelOpt."""
    settings = _eagle3(given, "llama")
    # AngelSlim copies HunYuan's `alpha` into the config, but trains with plain RoPE.
    for key in ("rope_scaling", "rope_parameters"):
        if "alpha" in (scaling := section(given, key)):
            theta = scaling.get("rope_theta", given.get("rope_theta", 10000))
            settings["decoder_fields"][key] = {"rope_theta": theta}
    return settings | {"taps": _taps(given, default_taps(target.num_layers)), "depth": 7}


def _eagle3(given: Fields, family: str) -> Settings:
    # Configs copy the target's layer types, of which vLLM heeds only those with a window.
    has_window = "sliding_window" in given
    types = [_SLIDING if has_window and t == _SLIDING else _FULL for t in _layer_types(given)]
    layers = {"num_hidden_layers": len(types), "layer_types": types}
    flags: Settings = {name: with_sections(given).flag(name) for name in SETTINGS["eagle3"]}
    return flags | {"kind": "eagle3", "decoder_fields": decoder_fields(given, family) | layers}


def _block(given: Fields) -> Settings:
    options, types = with_sections(given), _layer_types(given)
    # Unlike the layers that `layer_types` names, those that `use_swa` makes slide are not causal.
    all_slide = options.flag("use_swa") and _SLIDING not in types
    decoder = decoder_fields(given, "qwen3")
    decoder["layer_types"] = [_SLIDING] * len(types) if all_slide else types
    if "swa_window_size" in options and _SLIDING in decoder["layer_types"]:
        decoder["sliding_window"] = options.size("swa_window_size")
    settings = {"decoder_fields": decoder, "sliding_window_non_causal": all_slide}
    return settings | pick(options, {"mask_token_id": None} | _SCALING)


def _layer_types(given: Fields) -> list[str]:
    count = given.size("num_hidden_layers", 1, most=MAX_LAYERS)
    first = count
    if given.get("model_type", "") in ("qwen2", "qwen3") and given.flag("use_sliding_window"):
        first = given.size("max_window_layers", 28, least=0) if "sliding_window" in given else count
    implied = [_SLIDING if layer >= first else _FULL for layer in range(count)]
    return given.per_layer("layer_types", count, implied)


def _dspark(options: Fields) -> Settings:
    heads = {"markov_rank": 0, "markov_head_type": "vanilla", "sample_from_anchor": True}
    off = {"enable_confidence_head": False, "confidence_head_with_markov": False}
    return pick(options, heads | off)


def _taps(given: Fields, default: Collection[int]) -> tuple[int, ...]:
    if given.get(_VLLM_TAPS, []) != []:  # vLLM gives the states in the order of the layers.
        return tuple(sorted(read_taps(given, _VLLM_TAPS)))
    for name, key, offset in _TAP_KEYS:
        if (place := section(given, name) if name else given).get(key, []) != []:
            return read_taps(place, key, offset=offset)
    return read_taps(given, "target_layer_ids", default)
