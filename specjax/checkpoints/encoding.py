"""A call's prompts, in whatever form, as checked token ids of one model."""

from collections.abc import Mapping, Sequence
from typing import Any

from specjax.checkpoints.tokenizer import Tokenizer
from specjax.models import Decoder
from specjax.prompts import is_conversation
from specjax.prompts.messages import chat_variables
from specjax.structures import as_python

# Longer text cannot fit, whatever it holds, so it is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 256


def as_list(items: Any, name: str) -> list[Any]:
    """The prompts or conversations of a call. A lone one counts as a list of one."""
    items = as_python(items)
    if isinstance(items, str) or is_conversation(items):
        return [items]
    if isinstance(items, Mapping | bytes) or not hasattr(items, "__iter__"):
        raise ValueError(f"{name} is {items!r:.80}; pass a list of {name}.")
    items = list(map(as_python, items))
    return [items] if items and isinstance(items[0], int) else items


class PromptEncoder:
    def __init__(self, model: Decoder, max_length: int) -> None:
        self._info, self._vocab_size = model.info, model.config.vocab_size
        self._max_length = max_length

    def tokenizer(self, needed_for: str, instead: str) -> Tokenizer:
        if self._info.tokenizer is None:
            raise ValueError(
                f"{self._info.name} has no tokenizer.json, which {needed_for} need; pass {instead}."
            )
        return self._info.tokenizer

    def encode(self, item: Any, chat_template_kwargs: Mapping[str, Any]) -> list[int]:
        chat = is_conversation(item)
        if chat:
            tokenizer = self.tokenizer("conversations", "token ids")
            variables = chat_variables(item, chat_template_kwargs)
            if variables.get("continue_final_message") and variables.get("add_generation_prompt"):
                raise ValueError(
                    "continue_final_message and add_generation_prompt exclude each other."
                )
            item = tokenizer.render_chat(item, **chat_template_kwargs)
        if isinstance(item, str) and item:
            if len(item) > MAX_CHARACTERS_PER_TOKEN * self._max_length:
                raise self._too_long(f"{len(item):,} characters")
            # A chat template writes any BOS token itself.
            item = self.tokenizer("text prompts", "token ids").encode(item, not chat)
        ids = as_python(item)
        if not isinstance(ids, Sequence) or isinstance(ids, bytes):
            raise ValueError(f"it is {item!r:.80}; pass a string or a list of token ids.")
        if not ids:
            raise ValueError("it is empty; pass at least one token.")
        if len(ids) >= self._max_length:
            raise self._too_long(f"{len(ids):,} tokens")
        # Python's own integers are the usual case, and are checked at C speed.
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < self._vocab_size:
            return list(ids)
        ids = list(map(as_python, ids))
        for token in ids:
            is_integer = isinstance(token, int) and not isinstance(token, bool)
            if not is_integer or not 0 <= token < self._vocab_size:
                raise ValueError(
                    f"it holds {token!r:.80}, but token ids are the integers of the vocabulary, "
                    f"0 to {self._vocab_size - 1}."
                )
        return ids

    def _too_long(self, size: str) -> ValueError:
        return ValueError(
            f"it is too long: {size} leave no room for a new token within max_length "
            f"{self._max_length}. Shorten it, or raise max_length if the model allows."
        )
