"""Going on from a folder in format 1, which knew models by name and had a lone seed sample."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from specjax.training.config import DataFile, TrainConfig
from specjax.training.hosts import is_leader, wait_for_all
from specjax.training.storage import AnyPath

_PRINTED_ORDER = (
    *("max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "seed", "n"),
    *("stop", "stop_token_ids", "ignore_eos", "logprobs", "logprobs_mode", "prompt_logprobs"),
    "skip_special_tokens",
)


def upgraded(
    stored: Mapping[str, Any], config: TrainConfig, current: Mapping[str, Any], default_dtype: str
) -> dict[str, Any]:
    """The stored settings as format 2 has them. A model of the same name counts as the same."""
    settings = dict(stored, dtype=stored.get("dtype") or default_dtype)
    if stored.get("target") == config.target:
        settings["target"] = current["target"]
    drafter = stored.get("drafter")
    if isinstance(drafter, dict) and drafter.get("start_from") == config.drafter.start_from:
        settings["drafter"] = drafter | {"start_from": current["drafter"]["start_from"]}
    return settings


def data_key(
    config: TrainConfig, file: DataFile, digest: str, sampling: Mapping[str, Any], limit: int
) -> str:
    """The name of a data file's folder. `sampling` holds the settings that are not defaults."""
    names = [name for name in dict.fromkeys((*_PRINTED_ORDER, *sampling)) if name in sampling]
    printed = f"SamplingParams({', '.join(f'{name}={sampling[name]!r}' for name in names)})"
    selection = {name: getattr(file, name) for name in ("max_rows", "answers", "regenerate")}
    inputs = [digest, selection, config.target, config.chat_template_kwargs, printed, limit]
    return hashlib.sha256(json.dumps(inputs, default=str).encode()).hexdigest()[:16]


def adopt(folder: AnyPath, old_key: str) -> AnyPath | None:
    """The folder of format 1 that stands for `folder`, if any.

    It keeps its name, which other runs may use. An empty file in it binds it to its first heir.
    """
    mark, older = f"{folder.name}.key", folder.with_name(old_key)
    found = next((path.parent for path in folder.parent.glob(f"*/{mark}")), None)
    is_free = not found and older.exists() and not any(older.glob("*.key"))
    wait_for_all("looked for format 1", folder)
    if is_free and is_leader():
        (older / mark).write_bytes(b"")
    wait_for_all("adopted format 1", folder)
    return older if is_free else found
