"""PEFT's LoRA adapters, merged into their base model's tensors as those are read."""

import math
import re
from collections import ChainMap, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from specjax.checkpoints.files import ADAPTER_CONFIG, Checkpoint
from specjax.checkpoints.layouts import family_views, text_name
from specjax.checkpoints.tensors import TensorFiles
from specjax.models import ModelConfig
from specjax.models.decoder import EMBEDDING, HEAD
from specjax.models.fields import Fields

_OBEYED = "r lora_alpha rank_pattern alpha_pattern use_rslora use_dora modules_to_save"
# These only decided which tensors the file holds, or matter only in training.
_WITHOUT_EFFECT = (
    "target_modules exclude_modules layers_to_transform layers_pattern bias ensure_weight_tying"
    " base_model_name_or_path revision peft_version auto_mapping inference_mode lora_dropout"
    " fan_in_fan_out megatron_core qalora_group_size eva_config loftq_config runtime_config"
)
_CHOICES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    # The other ways change the base model's weights too, or how the factors are applied.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_FACTOR = re.compile(r"(.+)\.lora_((?:embedding_)?[AB]|magnitude_vector)(?:\.weight)?")
_OTHER_WAY = "merge it with peft's merge_and_unload(), and load the result"


class _Update(NamedTuple):
    """Adds `scale * left @ right`. DoRA then gives each row the length in `magnitudes`."""

    left: np.ndarray
    right: np.ndarray
    scale: float
    magnitudes: np.ndarray | None


def check_adapter(checkpoint: Checkpoint) -> None:
    """Refuses every setting that is on and unknown, since peft keeps adding variants of LoRA."""
    for key, value in (checkpoint.adapter_config or {}).items():
        known = key in f"{_OBEYED} {_WITHOUT_EFFECT}".split() or value in _CHOICES.get(key, ())
        if value and not known:
            raise ValueError(
                f"{ADAPTER_CONFIG} of {checkpoint.name} sets {key} to {value!r:.80}, which is not"
                f" supported; {_OTHER_WAY}"
            )


class Adapter:
    """The whole tensors that an adapter brings, and its low-rank updates."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._settings, self._name = Fields(checkpoint.adapter_config), checkpoint.name
        self._whole: dict[str, np.ndarray] = {}
        factors: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for stored, tensor in TensorFiles([checkpoint.adapter_weights()]).items():
            name = text_name(stored.removeprefix("base_model.model."))
            if match := _FACTOR.fullmatch(name):
                factors[match[1]][match[2]] = tensor
            else:
                self._whole[name.replace(".base_layer.", ".")] = tensor
        self._copied = self._settings.get("modules_to_save", [])
        if not isinstance(self._copied, list):
            raise ValueError(f"modules_to_save is {self._copied!r:.80}; it must be a list of names")
        if not (factors or self._whole):
            raise ValueError(f"the adapter {self._name} holds no tensors; save it again")
        try:
            self._updates = {f"{m}.weight": self._update(m, f) for m, f in factors.items()}
        except (ValueError, re.error) as error:
            raise ValueError(f"the adapter {self._name}: {error}") from None

    def apply(
        self, base: Mapping[str, Any], config: ModelConfig
    ) -> tuple[Mapping[str, Any], ModelConfig]:
        """The tensors that `merge` starts from, and their config. A tied table comes as two."""

        def is_used(name: str, shape: tuple[int, ...]) -> bool:
            return family_views(name, shape, config) != {}

        whole = {name: x for name, x in self._whole.items() if is_used(name, x.shape)}
        self._updates = {
            name: x for name, x in self._updates.items() if is_used(name, x.left.shape)
        }
        if config.tie_word_embeddings and EMBEDDING in base:
            # A table that peft did not copy for training is still the one that both ends share.
            shared = [n for n in (EMBEDDING, HEAD) if not any(f"{m}." in n for m in self._copied)]
            table = next((whole[name] for name in shared if name in whole), base[EMBEDDING])
            whole = dict.fromkeys((EMBEDDING, HEAD), table) | whole
        tensors = ChainMap(whole, base)  # type: ignore[arg-type]
        for name, (left, right, _, _) in self._updates.items():
            shape = (len(left), right.shape[1])
            if name not in tensors or tensors[name].shape != shape:
                found = tensors[name].shape if name in tensors else "no such tensor"
                raise ValueError(
                    f"the adapter {self._name} updates {name} as {shape}, but its base model has"
                    f" {found}; check base_model_name_or_path, or {_OTHER_WAY}"
                )
        # Tokens may have been added for the fine-tune.
        if EMBEDDING in whole and whole[EMBEDDING].ndim == 2:
            config = replace(config, vocab_size=len(whole[EMBEDDING]))
        if not self._updates.keys().isdisjoint((EMBEDDING, HEAD)):
            config = replace(config, tie_word_embeddings=False)
        return tensors, config

    def merge(self, name: str, tensor: np.ndarray) -> np.ndarray:
        """In float32, so that the sum is rounded only once."""
        if name not in self._updates:
            return tensor
        left, right, scale, magnitudes = self._updates[name]
        merged = (scale * left.astype(np.float32)) @ right.astype(np.float32)
        merged += tensor
        if magnitudes is not None:
            merged *= (magnitudes.astype(np.float32) / np.linalg.norm(merged, axis=1))[:, None]
        return merged

    def _update(self, module: str, factors: dict[str, np.ndarray]) -> _Update:
        dora = self._settings.flag("use_dora")
        if factors.keys() == {"embedding_A", "embedding_B"} and not dora:
            left, right = factors["embedding_A"].T, factors["embedding_B"].T
        elif factors.keys() == {"A", "B", *["magnitude_vector"] * dora}:
            left, right = factors["B"], factors["A"]
        else:
            raise ValueError(
                f"{module} has the factors {', '.join(factors)} and use_dora is {dora}, which is"
                f" not supported; {_OTHER_WAY}"
            )
        rank = self._for_module(module, "rank_pattern", "r")
        magnitudes = factors.get("magnitude_vector")
        odd_magnitudes = magnitudes is not None and magnitudes.shape != left.shape[:1]
        if left.shape[1:] != (rank,) or right.shape[:-1] != (rank,) or odd_magnitudes:
            shapes = {name: factor.shape for name, factor in factors.items()}
            raise ValueError(f"{module} has the rank {rank:g}, but its factors are {shapes}")
        alpha = self._for_module(module, "alpha_pattern", "lora_alpha")
        scale = alpha / (math.sqrt(rank) if self._settings.flag("use_rslora") else rank)
        return _Update(left, right, scale, magnitudes)

    def _for_module(self, module: str, patterns: str, default: str) -> float:
        by_pattern = Fields(self._settings.get(patterns, {}), patterns)
        for pattern in by_pattern.values:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return by_pattern.number(pattern)
        return self._settings.number(default, 8)
