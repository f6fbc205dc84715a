"""Prompt files: reading JSON Lines, and finding the prompt in a row."""

from specjax.prompts.reader import MAX_ROW_CHARACTERS, read_rows
from specjax.prompts.rows import (
    Conversation,
    Prompt,
    Row,
    as_conversation,
    is_conversation,
    naming_rows,
)

__all__ = [
    "MAX_ROW_CHARACTERS",
    "Conversation",
    "Prompt",
    "Row",
    "as_conversation",
    "is_conversation",
    "naming_rows",
    "read_rows",
]
