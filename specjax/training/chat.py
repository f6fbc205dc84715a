"""Which tokens of a conversation are the assistant's, found from the chat template itself."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import dropwhile
from typing import Any

import numpy as np

from specjax.checkpoints import Tokenizer
from specjax.checkpoints.chat import MARKER
from specjax.prompts import read_messages
from specjax.prompts.messages import Message, chat_variables
from specjax.training.store import Document

Render = Callable[[list[Message]], str]


def chat_document(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]], extras: Mapping[str, Any]
) -> Document:
    """The conversation's tokens, with each answer and the token that ends its turn supervised."""
    variables = chat_variables(messages, extras) | {"add_generation_prompt": False}

    def render(turns: list[Message]) -> str:
        return tokenizer.render_chat(turns, **variables)

    turns = read_messages(messages)
    text = render(turns)
    try:
        encoding = tokenizer.backend.encode(text, add_special_tokens=False)
    except (TypeError, UnicodeError):
        raise ValueError("the conversation is not valid Unicode") from None
    starts, ends = np.array(encoding.offsets, int).reshape(-1, 2).T
    mask = np.zeros(len(starts), bool)
    for index, turn in enumerate(turns):
        # OpenAI's and Axolotl's ways of leaving an answer out.
        if turn["role"] == "assistant" and turn.get("weight", 1) and turn.get("train", True):
            start, end = _span(render, turns, index, text)
            if start < end and not _is_dropped(render, turns, index, text):
                end_of_turn = len(text) - len(text[end:].lstrip())
                mask |= (ends > start) & (starts <= end_of_turn)
    return Document(np.array(encoding.ids, np.int32), mask)


def _is_dropped(render: Render, turns: list[Message], index: int, text: str) -> bool:
    """A template without tool calls leaves an empty answer, which must not be learned."""
    if turns[index]["content"] or "tool_calls" not in turns[index]:
        return False
    empty = {"role": "assistant", "content": ""}
    with suppress(ValueError):
        return render([*turns[:index], empty, *turns[index + 1 :]]) == text
    return False


def _span(render: Render, turns: list[Message], index: int, text: str) -> tuple[int, int]:
    """An answer is the text that changes when its message is swapped for a marker.

    That needs no tags in the template, and holds where a template rewrites earlier turns, as
    Qwen3's does.
    """
    earlier, turn, later = turns[:index], turns[index], turns[index + 1 :]

    def around_marker(following: list[Message]) -> tuple[str, str, str]:
        marker = {"role": "assistant", "content": MARKER}
        try:
            return render([*earlier, marker, *following]).partition(MARKER)
        except ValueError:  # Some templates demand a reasoning of every answer.
            return render([*earlier, marker | {"reasoning": ""}, *following]).partition(MARKER)

    has_result = bool(later) and later[0]["role"] in ("tool", "ipython")
    marked = (
        render([*earlier, turn, later[0] | {"content": MARKER}, *later[1:]]) if has_result else ""
    )
    if MARKER not in marked:
        before, found, after = around_marker(later)
        start = _shared_length(text, before)
        end = len(text) - _shared_length(text[start:][::-1], after[::-1])
        return (start, end) if found else (0, 0)
    # A tool's result may need its call, so here the marker goes in without the results.
    next_question = list(dropwhile(lambda turn: turn["role"] != "user", later))
    start = _shared_length(text, around_marker(next_question)[0])
    as_last = render([*earlier, turn]).rstrip()
    call = as_last[_shared_length(as_last, around_marker([])[0]) :]
    return start, start + _length_of_call(text[start : _shared_length(text, marked)], call) - 1


def _length_of_call(text: str, as_last: str) -> int:
    """Where a call ends in `text`, given its form as the last turn, which may differ at one end."""
    endings = (as_last[-size:] for size in range(min(len(as_last), 64), 0, -1))
    ending = next((ending for ending in endings if ending in text), None)
    return max(text.rfind(ending) + len(ending) if ending else 0, _shared_length(text, as_last))


def _shared_length(text: str, other: str) -> int:
    """How many characters both start with."""
    if text.startswith(other):
        return len(other)
    return next((i for i, (a, b) in enumerate(zip(text, other)) if a != b), len(text))
