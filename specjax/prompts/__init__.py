"""Prompt files and conversations: reading JSON Lines, a row's fields, and messages."""

from specjax.prompts.messages import Conversation, as_conversation, is_conversation, read_messages
from specjax.prompts.reader import MAX_ROW_CHARACTERS, read_rows
from specjax.prompts.rows import Prompt, Row, naming_rows, refuse_rows

__all__ = [
    "MAX_ROW_CHARACTERS",
    "Conversation",
    "Prompt",
    "Row",
    "as_conversation",
    "is_conversation",
    "naming_rows",
    "read_messages",
    "read_rows",
    "refuse_rows",
]
