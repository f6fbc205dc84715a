"""Which tokens of a conversation are the assistant's, found from the chat template itself."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from specjax.checkpoints import Tokenizer
from specjax.training.store import Document

# Private-use characters, which no template trims, escapes or looks for.
_MARKER = "\ue000\ue001\ue000"


def chat_document(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]], extras: Mapping[str, Any]
) -> Document:
    """The conversation's tokens, with each answer and the token that ends its turn supervised.

    An answer is the text that changes when its message is swapped for a marker. That needs no
    tags in the template, and holds where a template rewrites earlier turns, as Qwen3's does.
    """

    def render(conversation: Sequence[Mapping[str, Any]]) -> str:
        return tokenizer.render_chat(conversation, **{**extras, "add_generation_prompt": False})

    text = render(messages)
    try:
        encoding = tokenizer.backend.encode(text, add_special_tokens=False)
    except (TypeError, UnicodeError):
        raise ValueError("the conversation is not valid Unicode") from None
    starts, ends = np.array(encoding.offsets, int).reshape(-1, 2).T
    mask = np.zeros(len(starts), bool)
    for turn, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        marked = [
            *messages[:turn],
            {"role": "assistant", "content": _MARKER},
            *messages[turn + 1 :],
        ]
        before, found, after = render(marked).partition(_MARKER)
        start = _shared_length(text, before)
        end = len(text) - _shared_length(text[start:][::-1], after[::-1])
        if found and start < end:
            end_of_turn = len(text) - len(text[end:].lstrip())
            mask |= (ends > start) & (starts <= end_of_turn)
    return Document(np.array(encoding.ids, np.int32), mask)


def _shared_length(text: str, other: str) -> int:
    """How many characters both start with."""
    if text.startswith(other):
        return len(other)
    return next((i for i, (a, b) in enumerate(zip(text, other)) if a != b), len(text))
