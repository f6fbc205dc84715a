"""What commands write to standard output."""

import math
import sys
from typing import Any

import jax

from specjax.decoding import Completion

ANSWER_FIELDS = (
    *("text", "finish_reason", "token_ids", "prompt_tokens", "stats"),
    *("logprobs", "top_logprobs", "prompt_token_ids", "prompt_logprobs"),
)
_STATS = (
    "steps",
    "accepted_lengths",
    "tokens_per_step",
    "tokens_per_second",
    "prefill_seconds",
    "decode_seconds",
    "compile_seconds",
)


def write(text: str) -> None:
    if jax.process_index() == 0:
        sys.stdout.write(text)
        sys.stdout.flush()


def as_record(answer: Completion) -> dict[str, Any]:
    record: dict[str, Any] = {
        "text": answer.text,
        "finish_reason": answer.finish_reason,
        "token_ids": answer.token_ids,
        "prompt_tokens": len(answer.prompt_token_ids),
    }
    if answer.top_logprobs is not None:
        record["logprobs"] = answer.logprobs
        # JSON has no infinity, so tokens that a filter removed are left out.
        record["top_logprobs"] = [
            {token: value for token, value in top.items() if math.isfinite(value)}
            for top in answer.top_logprobs
        ]
    if answer.prompt_logprobs is not None:
        record["prompt_token_ids"] = answer.prompt_token_ids
        record["prompt_logprobs"] = answer.prompt_logprobs
    return record | {"stats": {name: getattr(answer.stats, name) for name in _STATS}}
