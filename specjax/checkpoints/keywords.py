"""Keywords that the loading functions don't take, answered with the one that they do."""

import difflib
import inspect
from collections.abc import Callable, Collection
from functools import wraps
from typing import ParamSpec, TypeVar

from specjax.sampling.params import OTHER_LIBRARIES, SamplingParams

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_ELSEWHERE = {
    "model": "pretrained_model_name_or_path model_name model_path",
    "drafter": "speculative_config speculative_model assistant_model draft_model",
    "draft_tokens": "num_speculative_tokens num_assistant_tokens prompt_lookup_num_tokens",
    "max_length": "max_model_len max_seq_len max_seq_length context_length n_ctx",
    "batch_size": "max_num_seqs max_batch_size max_running_requests",
    "cache_bytes": "kv_cache_memory_bytes gpu_memory_utilization mem_fraction_static",
    "mesh": "tensor_parallel_size data_parallel_size tp_size tp_plan device_map device",
    "dtype": "torch_dtype",
    "quantize": "quantization quantization_config load_in_8bit load_in_4bit",
    "attention": "attn_implementation attention_backend",
    "random_weights": "load_format",
    "generation_config": "override_generation_config",
}
_OURS = {theirs: ours for ours, names in _ELSEWHERE.items() for theirs in names.split()}
_ADVICE = {
    "trust_remote_code": "Leave it out: a checkpoint runs no code of its own.",
    "enable_lora": "Pass the adapter's folder or name as the model.",
    "token": "Set HF_TOKEN, or run `hf auth login`.",
    "cache_dir": "Set HF_HUB_CACHE.",
    "local_files_only": "Set HF_HUB_OFFLINE=1.",
    "trainable": "Pass it to load_model.",
}


def checks_keywords(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Turns the TypeError for an unknown keyword into a ValueError with advice."""
    known = list(inspect.signature(function).parameters)

    @wraps(function)
    def checked(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        for name in keywords:
            if name not in known:
                advice = _ADVICE.get(name) or _advice(name, known)
                raise ValueError(f"{function.__name__} has no setting {name!r}. {advice}")
        return function(*args, **keywords)

    return checked


def _advice(name: str, known: Collection[str]) -> str:
    setting = OTHER_LIBRARIES.get(name, name)
    if name not in _ELSEWHERE and setting in SamplingParams.__dataclass_fields__:
        return f"Pass {setting!r} to generate or chat."
    for nearest in difflib.get_close_matches(name, [*known, *_ELSEWHERE, *_OURS], 1, 0.7):
        ours = _OURS.get(nearest, nearest)
        return f"Did you mean {ours!r}?" if ours in known else f"Pass {ours!r} to specjax.load."
    return f"Use {', '.join(known)}."
