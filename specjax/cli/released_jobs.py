"""Resuming a job that release 0.1.0 began, whose fingerprints knew a model only by its name."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from specjax.checkpoints.files import GENERATION_CONFIG
from specjax.cli.job_rows import JobRows
from specjax.sampling import SamplingParams
from specjax.sampling.params import UNSET

_SETTINGS = """max_new_tokens min_new_tokens temperature top_k top_p min_p repetition_penalty
presence_penalty frequency_penalty logit_bias seed n stop stop_token_ids ignore_eos logprobs
logprobs_mode prompt_logprobs""".split()  # noqa: SIM905
_PROMPTS = ("messages", "conversations", "turns", "prompt", "question", "instruction", "text")
_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model"), "assistant"
)
_DEFAULTS = SamplingParams()


def is_released_fingerprint(rows: JobRows, index: int, fingerprint: Any) -> bool:
    session, data = rows.session, dict(rows.rows[index].data)
    data["system"] = data.get("system") or session.prompting.system
    # A row that the release could not read has no such fingerprint.
    with suppress(LookupError, TypeError, AttributeError):
        if fingerprint == _fingerprint(rows, session.params, prompt := _prompt(data)):
            return True
        unset = replace(session.params, temperature=UNSET)
        if fingerprint == _fingerprint(rows, unset, prompt):
            return session.params.temperature == _temperature_of_lone_seed(rows, unset)
    return False


def refuse_lone_seed(rows: JobRows, output: Path) -> None:
    if temperature := _temperature_of_lone_seed(rows, rows.session.params):
        raise ValueError(
            f"{output} was begun when --seed alone turned sampling on, which it no longer does. "
            f"Add --temperature {temperature:g} to resume it."
        )


def _temperature_of_lone_seed(rows: JobRows, params: SamplingParams) -> float | None:
    """What the release sampled at, if nothing but the seed made it sample."""
    model = rows.checkpoint.optional_json(GENERATION_CONFIG)
    filters = (params.temperature, params.top_p, params.min_p)
    asked = params.n > 1 or params.top_k not in (UNSET, 0, -1) or set(filters) != {UNSET}
    if params.seed is None or asked or model.get("do_sample"):
        return None
    return 1.0 if model.get("temperature") is None else model["temperature"]


def _fingerprint(rows: JobRows, params: SamplingParams, prompt: Any) -> str:
    session, loading = rows.session, rows.session.loading
    folder = os.path.expanduser(loading.model)
    model = os.path.realpath(folder) if os.path.exists(folder) else loading.model
    weights = (model, loading.dtype, loading.quantize, loading.random_weights)
    changed = (name for name in _SETTINGS if getattr(params, name) != getattr(_DEFAULTS, name))
    given = ", ".join(f"{name}={getattr(params, name)!r}" for name in changed)
    settings = (
        f"({weights!r}, {loading.max_length!r}, SamplingParams({given}), "
        f"{session.prompting.raw!r}, {session.extras!r})"
    )
    return hashlib.blake2b(ascii((settings, prompt)).encode(), digest_size=6).hexdigest()


def _prompt(data: Mapping[str, Any]) -> Any:
    """As the release read it."""
    name = next(filter(data.get, _PROMPTS), "")
    prompt = data[name][0] if name == "turns" and isinstance(data[name], list) else data[name]
    if name == "instruction":
        inputs = (data[key] for key in ("input", "context") if data.get(key) not in (None, "", []))
        extra = data["instances"][0]["input"] if data.get("instances") else next(inputs, None)
        prompt = prompt if extra is None or not str(extra).strip() else f"{prompt}\n\n{extra}"
    system = data["system"] if isinstance(data["system"], str) else None
    if isinstance(prompt[0], int) or (isinstance(prompt, str) and not system):
        return prompt
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    messages = list(map(_message, turns))
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    while messages[-1]["role"] == "assistant":
        messages.pop()
    return messages


def _message(turn: Mapping[str, Any]) -> dict[str, Any]:
    message = dict(turn) if "role" in turn else {"role": turn["from"], "content": turn["value"]}
    role = message["role"].strip().lower()
    message["role"] = _ROLES.get(role, role)
    if isinstance(message.get("content"), list) and not message.get("tool_calls"):
        message["content"] = "".join(part["text"] for part in message["content"])
    return message
