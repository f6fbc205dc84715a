"""Saves a network in the speculators layout, or in specjax's own where that cannot express it."""

import json
import os
import shlex
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.typing import DTypeLike
from safetensors.numpy import save_file

from specjax.checkpoints.files import CONFIG, MASK_FILE, WEIGHTS, read_json, replacing
from specjax.drafters.learned.config import BLOCK_KINDS, SETTINGS, DrafterConfig
from specjax.drafters.learned.layouts import EMBEDDING, HEAD, STORED_SETTINGS, VERSION, VERSION_KEY
from specjax.drafters.learned.network import DraftNetwork
from specjax.drafters.learned.rewriting import in_layer_order
from specjax.linear import to_dense
from specjax.models import Decoder, named_tensors
from specjax.paths import local_path

# The release whose config classes and loaders this layout follows.
_SPECULATORS_VERSION = "0.9.0"
_ARCHITECTURES = {
    "eagle3": "Eagle3DraftModel",
    "mtp": "MTPDraftModel",
    "dflash": "DFlashDraftModel",
    "dspark": "DSparkDraftModel",
    "dflash2": "DFlash2DraftModel",
}


def save_network(
    network: DraftNetwork,
    target: Decoder,
    folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
) -> None:
    """Writes a folder that `load_drafter` opens, in `dtype` or else the target's type.

    Each file appears whole or not at all, the config last. On several hosts, all must call it.
    """
    folder, marks = (
        local_path(folder, "the export's folder"),
        {"speculators_model_type", VERSION_KEY},
    )
    if (folder / CONFIG).exists() and marks.isdisjoint(read_json(folder / CONFIG)):
        raise ValueError(f"{folder} holds a checkpoint that is no export; choose another folder")
    if (folder / MASK_FILE).exists():
        raise ValueError(f"{folder} holds another drafter's {MASK_FILE}; choose another folder")
    dtype, config = jnp.dtype(dtype or target.dtype), network.config
    weights = named_tensors(network.blueprint(), network)
    if not fits_speculators(config):
        description = _own_config(config)
    else:
        description = _speculators_config(config, target)
        if config.kind == "eagle3":  # Its readers expect both tables, even as mere copies.
            weights.setdefault(EMBEDDING, to_dense(target.embed_tokens.weight.get_value()))
            weights.setdefault(HEAD, to_dense(target.head))
    tensors = {name: _on_host(weight.astype(dtype)) for name, weight in weights.items()}
    tensors = in_layer_order(tensors, config)
    if network.draft_token_ids is not None:
        token_ids = _on_host(network.draft_token_ids).astype(np.int64)
        tensors["d2t"] = token_ids - np.arange(len(token_ids))
        tensors["t2d"] = np.isin(np.arange(config.decoder.vocab_size), token_ids)
    if jax.process_index() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / WEIGHTS) as path:
            _save_tensors(tensors, path)
        with replacing(folder / CONFIG) as path:
            path.write_text(json.dumps(description | {"dtype": dtype.name}, indent=2) + "\n")


def fits_speculators(config: DrafterConfig) -> bool:
    """Whether speculators computes the same as this drafter."""
    decoder = config.decoder
    scales = config.input_embedding_scale, config.output_multiplier
    is_scaled = scales != (1, 1) or config.final_logit_softcapping
    if config.normed_last_tap or config.own_mask_embedding or is_scaled:
        return False
    if config.kind == "eagle3":
        more_tokens = config.token_in_every_layer and decoder.num_layers > 1
        return config.norm_before_head and not more_tokens
    if config.kind in BLOCK_KINDS:
        return not (config.causal_blocks or (config.window_follows_slot and _has_window(config)))
    one_plain_module = decoder.num_layers == 1 and decoder.model_type == "qwen3"
    is_reduced = config.has_reduced_vocabulary or _has_window(config)
    return one_plain_module and config.norm_output and not is_reduced


def serve_command(config: DrafterConfig, target: str, folder: str | os.PathLike[str]) -> str | None:
    """The command with which vLLM serves the export, or None if vLLM lacks this drafter."""
    if not fits_speculators(config) or not _runs_in_vllm(config):
        return None
    speculation = {
        "model": os.fspath(folder),
        "method": "dflash" if config.kind == "dflash2" else config.kind,
        "num_speculative_tokens": config.chain_length,
    }
    name, revision = _hub_name(target)
    model = [name, "--revision", revision] if revision else [name]
    return shlex.join(["vllm", "serve", *model, "--speculative-config", json.dumps(speculation)])


def _hub_name(target: str) -> tuple[str, str]:
    """The name and the revision, which other libraries take apart."""
    name, _, revision = target.partition("@")
    return (target, "") if os.path.exists(os.path.expanduser(target)) else (name, revision)


def _runs_in_vllm(config: DrafterConfig) -> bool:
    if config.kind == "dspark":  # It always builds a Markov head, and only the plain one.
        return config.markov_rank > 0 and config.markov_head_type == "vanilla"
    return config.kind != "multi_layer_eagle" and not config.sample_from_anchor


def _save_tensors(tensors: dict[str, np.ndarray], path: Path) -> None:
    """safetensors makes its file private. A new file shows the umask without changing it."""
    path.unlink(missing_ok=True)
    path.touch()
    mode = stat.S_IMODE(path.stat().st_mode)
    save_file(tensors, path, {"format": "pt"})
    with suppress(OSError):  # A mounted bucket may have no modes.
        path.chmod(mode)


def _own_config(config: DrafterConfig) -> dict[str, Any]:
    return {VERSION_KEY: VERSION} | {name: getattr(config, name) for name in STORED_SETTINGS}


def _speculators_config(config: DrafterConfig, target: Decoder) -> dict[str, Any]:
    """Every flag is explicit, since speculators' and vLLM's defaults differ."""
    name = "mtp" if config.kind == "multi_layer_eagle" else config.kind
    method = {"proposal_type": "greedy", "speculative_tokens": config.chain_length}
    on_disk = os.path.exists(path := os.path.expanduser(target.info.name))
    verifier = {
        "name_or_path": os.path.abspath(path) if on_disk else _hub_name(target.info.name)[0],
        "architectures": target.info.checkpoint_config.get("architectures") or [],
    }
    description = {
        "architectures": [_ARCHITECTURES[name]],
        "speculators_model_type": name,
        "speculators_version": _SPECULATORS_VERSION,
        "speculators_config": {
            "algorithm": name,
            "default_proposal_method": "greedy",
            "proposal_methods": [method | {"accept_tolerance": 0.0, "verifier_accept_k": 1}],
            "verifier": verifier,
        },
        "tie_word_embeddings": False,
    }
    layers = description["transformer_layer_config"] = _layer_config(config)
    if name == "mtp":
        count = target.config.num_layers
        layers |= {"num_hidden_layers": count, "layer_types": ["full_attention"] * count}
        return description | {"num_nextn_predict_layers": 1}

    description |= {setting: getattr(config, setting) for setting in SETTINGS[config.kind]}
    description |= {"draft_vocab_size": config.draft_vocab_size}
    description |= {"target_hidden_size": config.tap_size}
    if name == "eagle3":
        layers["num_aux_hidden_states"] = len(config.taps)  # vLLM would assume three.
        return description | {"eagle_aux_hidden_state_layer_ids": list(config.taps)}
    # vLLM applies this flag to full layers too, and for DSpark it reads only `is_causal`.
    if config.sliding_window_non_causal or not _has_window(config):
        description["sliding_window_non_causal"], layers["is_causal"] = True, False
    taps = {"aux_hidden_state_layer_ids": list(config.taps)}
    return description | taps | {"mask_token_id": config.mask_token_id}


def _layer_config(config: DrafterConfig) -> dict[str, Any]:
    decoder, given = config.decoder, config.decoder_fields
    windows = [layer.window for layer in decoder.layers]
    rope = {"rope_theta": given.get("rope_theta") or 10000.0}
    rope |= given.get("rope_scaling") or given.get("rope_parameters") or {}
    rope.setdefault("rope_type", rope.get("type", "default"))
    return {
        "model_type": decoder.model_type,
        "vocab_size": decoder.vocab_size,
        "hidden_size": decoder.hidden_size,
        "intermediate_size": decoder.intermediate_size,
        "num_hidden_layers": decoder.num_layers,
        "num_attention_heads": decoder.attention.num_heads,
        "num_key_value_heads": decoder.attention.num_kv_heads,
        "head_dim": decoder.attention.head_dim,
        "hidden_act": "silu",
        "attention_bias": decoder.attention.qkv_bias,
        "mlp_bias": decoder.mlp_bias,
        "max_position_embeddings": decoder.max_length,
        "rms_norm_eps": decoder.rms_norm_eps,
        "rope_theta": rope["rope_theta"],
        "rope_parameters": rope,
        "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
        "sliding_window": max(filter(None, windows), default=None),
        "use_sliding_window": any(windows),
        "tie_word_embeddings": False,
    }


def _has_window(config: DrafterConfig) -> bool:
    return any(layer.window for layer in config.decoder.layers)


def _on_host(array: jax.Array) -> np.ndarray:
    if not array.is_fully_addressable:
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.ascontiguousarray(array)
