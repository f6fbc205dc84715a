"""From a row of one of the usual data set formats to its prompt."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

Conversation = list[dict[str, Any]]
Prompt = str | list[int] | Conversation

# In order of precedence: data sets often add a flattened `text` or `prompt` to a richer field.
PROMPT_FIELDS = ("messages", "conversations", "turns", "prompt", "question", "instruction", "text")
ID_FIELDS = ("id", "question_id", "task_id", "custom_id")
TASK_FIELDS = ("category", "task")

_SHAREGPT_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "model"), "assistant"
)


@dataclass(frozen=True)
class Row:
    """One row of a prompt file.

    Attributes:
        data: Its fields, as read.
        where: Its file and line, for messages.
        source: The task that it belongs to if it names none, such as its file's name.
    """

    data: Mapping[str, Any]
    where: str
    source: str = "all"

    @property
    def id(self) -> Any:
        """The row's own id, or `None`."""
        return self.data.get(self._first_of(ID_FIELDS))

    @property
    def task(self) -> str:
        """Its category. MT-Bench's eight count as one, as they do in Spec-Bench."""
        if self.data.get("question_id") in range(81, 161) and self.later_turns():
            return "mt_bench"
        return str(self.data.get(self._first_of(TASK_FIELDS), self.source))

    def prompt(self, *, keep_answer: bool = False) -> Prompt:
        """Its text, token ids or conversation. Of `turns` this is the first.

        A stored answer at the end of a conversation is dropped, unless `keep_answer` is set.
        """
        field = self._first_of(PROMPT_FIELDS)
        if not field:
            found = ", ".join(map(repr, self.data)) or "no field"
            raise self._fault(f"no prompt: found {found:.200}; use {', '.join(PROMPT_FIELDS)}")
        prompt = self._read(field, self._turns()[0] if field == "turns" else self.data[field])
        system = self.data.get("system")
        if system and isinstance(system, str) and not isinstance(prompt[0], int):
            prompt = as_conversation(prompt)
            if prompt[0]["role"] != "system":
                prompt = [{"role": "system", "content": system}, *prompt]
        return self._unanswered(prompt) if is_conversation(prompt) and not keep_answer else prompt

    def prompt_for(self, tokenizer: Any, *, raw: bool = False) -> Prompt:
        """The prompt, with text made a user's message if the tokenizer has a chat template."""
        is_chat = not raw and tokenizer is not None and tokenizer.has_chat_template
        return as_conversation(self.prompt()) if is_chat else self.prompt()

    def later_turns(self) -> list[str]:
        """The user's messages after the first, in a row of `turns`."""
        return self._turns()[1:] if self._first_of(PROMPT_FIELDS) == "turns" else []

    def _first_of(self, fields: Sequence[str]) -> str:
        # A table exported as JSON gives every row every column, with the unused ones empty.
        present = [field for field in fields if self.data.get(field) is not None]
        filled = [field for field in present if self.data[field] not in ("", [])]
        return (filled or present or [""])[0]

    def _fault(self, problem: str) -> ValueError:
        return ValueError(f"{self.where}: {problem}.")

    def _turns(self) -> list[str]:
        turns = self.data["turns"]
        turns = turns if isinstance(turns, list) else [turns]
        if not turns or not all(isinstance(turn, str) and turn for turn in turns):
            raise self._fault(f"`turns` must be a list of the user's messages; got {turns!r:.60}")
        return turns

    def _read(self, field: str, value: Any) -> Any:
        is_chat = field in ("messages", "conversations")
        if value and isinstance(value, list | tuple):
            if field == "prompt" and all(type(item) is int for item in value):
                return list(value)
            return [self._message(field, message) for message in value]
        if value and isinstance(value, str) and not is_chat:
            return self._with_input(value) if field == "instruction" else value
        expected = "a list of messages" if is_chat else "text"
        raise self._fault(f"`{field}` must be {expected}, and not empty; got {value!r:.60}")

    def _with_input(self, instruction: str) -> str:
        """Alpaca's `input`, Dolly's `context` or Self-Instruct's first instance goes below."""
        match self.data:
            case {"instances": [{"input": extra}, *_]}:
                pass
            case _:
                extra = self.data.get(self._first_of(("input", "context")))
        # pandas writes an empty cell as NaN.
        is_empty = extra is None or extra != extra or not str(extra).strip()
        return instruction if is_empty else f"{instruction}\n\n{extra}"

    def _message(self, field: str, message: Any) -> dict[str, Any]:
        match message:
            case {"role": str(role), "content": str()} | {"role": str(role), "tool_calls": [_, *_]}:
                return {**message, "role": _role(role)}
            case {"role": str(role), "content": [*parts]} if all(map(_is_text_part, parts)):
                return {
                    **message,
                    "role": _role(role),
                    "content": "".join(p["text"] for p in parts),
                }
            case {"from": str(role), "value": str(text)}:
                return {"role": _role(role), "content": text}
        example = '{"role": "user", "content": "Hello"}'
        raise self._fault(f"`{field}` must hold text messages like {example}; got {message!r:.60}")

    def _unanswered(self, conversation: Conversation) -> Conversation:
        roles = [message["role"] for message in conversation]
        while roles and roles[-1] == "assistant":
            roles.pop()
        if not roles:
            raise self._fault("the conversation has only the assistant's messages; add a user's")
        return conversation[: len(roles)]


@contextmanager
def naming_rows(rows: Sequence[Row]) -> Iterator[None]:
    """Adds the file and line to an engine's error about the prompt with some index."""
    try:
        yield
    except (ValueError, FloatingPointError) as error:
        if found := re.search(r"^Prompt (\d+): |(?<=logits for )prompt (\d+)", str(error)):
            where = rows[int(found[1] or found[2])].where
            error.args = (str(error).replace(found[0], f"{where}: " if found[1] else where, 1),)
        raise


def _role(name: str) -> str:
    """Chat templates compare roles exactly, and some drop a message whose role they don't know."""
    name = name.strip().lower()
    return _SHAREGPT_ROLES.get(name, name)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def as_conversation(prompt: Any) -> Any:
    """Text as one message from the user. A conversation or token ids stay as they are."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
