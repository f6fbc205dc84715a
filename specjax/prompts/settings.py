"""What a row says about how it is to be answered, under our names, OpenAI's or vLLM's."""

import dataclasses
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from specjax.prompts.messages import MEDIA_KEYS, decoded, is_absent, read_tools

_OTHER_NAMES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "num_return_sequences": "n",
    "stop_strings": "stop",
    "stop_sequences": "stop",
}
_NESTED = ("sampling_params", "generation_config", "generation_kwargs")
_VARIABLES = (
    "documents",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "enable_thinking",
    "reasoning_effort",
)
TEMPLATE_FIELDS = ("tools", "functions", "chat_template_kwargs", *_VARIABLES)
READ_AS = {name: name for name in ("tools", "documents", "enable_thinking", "reasoning_effort")}
READ_AS["functions"] = "tools"
"""The variable that a template must name for each of these fields to have an effect."""

# Keys that would change the answer and have no setting here, with the values that change nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "function_call": ("auto", "none"),
    "best_of": (1,),
    "num_beams": (1,),
    "typical_p": (1,),
} | dict.fromkeys(
    (
        *MEDIA_KEYS,
        *(f"guided_{kind}" for kind in ("json", "regex", "choice", "grammar")),
        *("structured_outputs", "use_beam_search", "echo", "suffix", "bad_words"),
        *("allowed_token_ids", "truncate_prompt_tokens", "include_stop_str_in_output"),
        "no_repeat_ngram_size",
    ),
    (),
)


def refuse_unsupported(fields: Mapping[str, Any]) -> None:
    for name in _UNSUPPORTED.keys() & fields.keys():
        if fields[name] and fields[name] not in _UNSUPPORTED[name]:
            raise ValueError(f"`{name}` is not supported; remove it, or rename it to keep it")


def template_variables(fields: Mapping[str, Any]) -> dict[str, Any]:
    given = decoded(fields.get("chat_template_kwargs")) or {}
    if not isinstance(given, Mapping) or "messages" in given:
        raise ValueError(
            f"`chat_template_kwargs` must be an object of variables; got {given!r:.60}"
        )
    variables = {
        **given,
        **{name: _from_cell(fields[name]) for name in _VARIABLES if fields.get(name, "") != ""},
    }
    functions = read_tools(fields.get("functions")) or []
    tools = read_tools(fields.get("tools")) or []
    tools += [{"type": "function", "function": function} for function in functions]
    return variables | ({"tools": tools} if tools else {})


@cache
def sampling_fields() -> set[str]:
    from specjax.sampling import SamplingParams  # It needs JAX, which reading a file does not.

    ours = (field.name for field in dataclasses.fields(SamplingParams))
    return {*ours, *_OTHER_NAMES, *_NESTED, "top_logprobs", "do_sample"}


def sampling_settings(given: Mapping[str, Any], temperature: float) -> dict[str, Any]:
    """Keywords for `SamplingParams`, from a row's `sampling_fields`."""
    pairs = [pair for pair in given.items() if pair[0] not in _NESTED]
    for name in _NESTED:
        if not isinstance(nested := given.get(name, {}), Mapping):
            raise ValueError(f"`{name}` must be an object; got {nested!r:.60}")
        pairs += (pair for pair in nested.items() if not is_absent(pair[1]))
    settings: dict[str, Any] = {}
    for name, value in pairs:
        ours = _OTHER_NAMES.get(name, name)
        if value == "":
            continue
        if ours != "stop":
            value = _from_cell(value)
        elif isinstance(listed := decoded(value), list) and all(type(x) is str for x in listed):
            value = listed or value
        if settings.setdefault(ours, value) != value:
            raise ValueError(f"`{name}` is a second, different value for {ours}; keep one")
    # OpenAI's chat API has a flag and a count.
    if isinstance(settings.get("logprobs"), bool):
        settings["logprobs"] = 0 if settings["logprobs"] else None
    if "top_logprobs" in settings:
        settings["logprobs"] = settings.pop("top_logprobs")
    if (samples := settings.pop("do_sample", None)) is not None:
        settings["temperature"] = settings.get("temperature", temperature) if samples else 0
    return settings


def _from_cell(value: Any) -> Any:
    """A table writes numbers and flags as text, and integers as floats in a column with gaps."""
    if isinstance(value, str) and re.fullmatch(
        r"true|false|-?\d{1,20}(\.\d+)?", value.strip().lower()
    ):
        with suppress(ValueError):
            value = json.loads(value.lower())
    return int(value) if isinstance(value, float) and value.is_integer() else value
