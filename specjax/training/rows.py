"""From a row of a data file to a document, or to a prompt that the target must answer."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from specjax.checkpoints import Tokenizer
from specjax.prompts import Row, is_conversation
from specjax.prompts.messages import chat_variables
from specjax.prompts.rows import ID_FIELDS
from specjax.prompts.settings import sampling_fields
from specjax.training.chat import chat_document
from specjax.training.store import Document


class RowEncoder:
    """Encodes rows for one target. A fault raises `ValueError` with the row's file and line."""

    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, template_kwargs: Mapping[str, Any]
    ) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._template_kwargs = template_kwargs

    def encode(self, row: Row, regenerate: bool = False) -> tuple[Document, bool]:
        """The row's tokens, and whether they are a prompt that still needs its answer."""
        with row.naming():
            if "input_ids" in row.fields:
                return self._tokenized(row.fields), False
            extras = self._template_kwargs
            stored = row.prompt(keep_answer=True)
            continues = chat_variables(stored, extras).get("continue_final_message")
            if not regenerate and not continues and _has_answer(stored):
                return chat_document(self._text_tokenizer(), stored, extras), False  # type: ignore[arg-type]
            prompt = row.prompt_for(self._tokenizer, extras=extras)
            token_ids = self._checked_ids("prompt", self._prompt_ids(prompt))
            return Document(token_ids, np.zeros(len(token_ids), bool)), True

    def _tokenized(self, data: Mapping[str, Any]) -> Document:
        token_ids, mask = self._checked_ids("input_ids", data["input_ids"]), data.get("loss_mask")
        if not isinstance(mask, list) or mask.count(0) + mask.count(1) != len(mask):
            raise ValueError(
                f"`loss_mask` must be a list of 0 and 1 beside `input_ids`, found {mask!r:.60}; "
                "for the target to answer these ids, name them `prompt`"
            )
        if len(mask) != len(token_ids):
            raise ValueError(
                f"`loss_mask` has {len(mask)} entries and `input_ids` {len(token_ids)}; "
                "they must match"
            )
        return Document(token_ids, np.array(mask, bool))

    def _prompt_ids(self, prompt: Any) -> Any:
        if is_conversation(prompt):
            return self._text_tokenizer().encode_chat(prompt, **self._template_kwargs)
        return self._text_tokenizer().encode(prompt) if isinstance(prompt, str) else prompt

    def _text_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError(
                "the row is text, but the target has no tokenizer.json; "
                "give `input_ids` with `loss_mask`, or token ids as `prompt`"
            )
        return self._tokenizer

    def _checked_ids(self, name: str, ids: Any) -> np.ndarray:
        if not isinstance(ids, list) or set(map(type, ids)) != {int}:
            raise ValueError(f"`{name}` must be a list of integers, found {ids!r:.60}")
        if not 0 <= min(ids) <= max(ids) < self._vocab_size:
            raise ValueError(
                f"`{name}` has ids from {min(ids)} to {max(ids)}; "
                f"the target's vocabulary is 0 to {self._vocab_size - 1}"
            )
        return np.array(ids, np.int32)


def unused_fields(row: Row) -> list[str]:
    """Its sampling settings are among them: the config's `generation` decides for all rows."""
    if "input_ids" in row.fields:
        return [name for name in row.fields if name not in ("input_ids", "loss_mask", *ID_FIELDS)]
    return [*row.other_fields(), *(name for name in row.fields if name in sampling_fields())]


def _has_answer(prompt: Any) -> bool:
    return is_conversation(prompt) and any(message["role"] == "assistant" for message in prompt)
