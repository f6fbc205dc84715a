"""From a row of one of the usual data set formats to its prompt, settings and other fields."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from specjax.prompts import settings
from specjax.prompts.messages import (
    Conversation,
    Message,
    as_conversation,
    chat_variables,
    decoded,
    is_absent,
    is_conversation,
    read_messages,
)

Prompt = str | list[int] | list[Message]

# In order of precedence: data sets often add a flattened `text` or `prompt` to a richer field.
_CHAT_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = (*_CHAT_FIELDS[:2], "turns", "prompt", "question", "instruction", "text")
ID_FIELDS = ("id", "question_id", "task_id", "custom_id")
TASK_FIELDS = ("category", "task")
_SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
_LISTED_ROWS = 1000
_BATCH_URLS = ("/chat/completions", "/completions")


@dataclass(frozen=True)
class Row:
    """One row of a prompt file. Faults raise `ValueError` with its file and line.

    Attributes:
        data: Its fields, as read.
        where: Its file and line, for messages.
        source: The task that it belongs to if it names none, such as its file's name.
        default_system: The system message if it has none.
        fault: Why it could not be read at all.
    """

    data: Mapping[str, Any]
    where: str
    source: str = "all"
    default_system: str | None = None
    fault: str | None = None

    @cached_property
    def fields(self) -> dict[str, Any]:
        """Those that have a value, with the `body` of an OpenAI batch row among them."""
        fields = dict(self.data)
        if self._is_batch_row:
            body = fields.pop("body")
            fields = {k: v for k, v in fields.items() if k not in ("method", "url")} | {**body}
        return {name: value for name, value in fields.items() if not is_absent(value)}

    @property
    def id(self) -> Any:
        """The row's own id, or `None`."""
        return self.fields.get(self._first_of(ID_FIELDS))

    @property
    def task(self) -> str:
        """Its category. MT-Bench's eight count as one, as they do in Spec-Bench."""
        if self.fields.get("question_id") in range(81, 161) and self.later_turns():
            return "mt_bench"
        return str(self.fields.get(self._first_of(TASK_FIELDS), self.source))

    def prompt(self, *, keep_answer: bool = False) -> Prompt:
        """Its text, token ids or conversation. Of `turns` this is the first.

        A stored answer at the end is dropped, unless `keep_answer` is set or the row continues it.
        """
        prompt, _ = self._parsed
        if not isinstance(prompt, Conversation):
            return prompt
        if keep_answer or prompt.variables.get("continue_final_message"):
            return prompt
        asked = [index for index, turn in enumerate(prompt) if turn["role"] != "assistant"]
        if not asked:
            raise self._fault("the conversation has only the assistant's messages; add a user's")
        return Conversation(prompt[: asked[-1] + 1], prompt.variables)

    def prompt_for(
        self, tokenizer: Any, *, raw: bool = False, extras: Mapping[str, Any] | None = None
    ) -> Prompt:
        """The prompt, with text made a user's message if the tokenizer has a chat template."""
        extras = extras or {}
        prompt = self.prompt(keep_answer=bool(extras.get("continue_final_message")))
        variables = chat_variables(prompt, extras)
        has_template = tokenizer is not None and tokenizer.has_chat_template
        if (has_template or "chat_template" in variables) and not (raw or self.is_raw):
            return as_conversation(prompt)
        # A template's variables alone make no conversation of text.
        text, _ = self._bare_prompt()
        return text if isinstance(text, str) and len(prompt) == 1 else prompt

    @property
    def is_raw(self) -> bool:
        """OpenAI's completions take their text as it is."""
        return self._is_batch_row and "messages" not in self.fields

    def sampling(self, *temperatures: Any) -> dict[str, Any]:
        """Its own keywords of `SamplingParams`. `do_sample` takes the first temperature above 0."""
        usable = (x for x in temperatures if isinstance(x, int | float) and x > 0)
        with self.naming():
            names = settings.sampling_fields()
            given = {name: value for name, value in self.fields.items() if name in names}
            return settings.sampling_settings(given, next(usable, 1.0))

    def other_fields(self, template: str | None = None) -> dict[str, Any]:
        """Those that have no part in its id or settings, or in its prompt under this `template`."""
        used = {*self._parsed[1], *settings.sampling_fields(), self._first_of(ID_FIELDS)}
        if template is not None:
            template += str(self.fields.get("chat_template", ""))
            used -= {field for field, name in settings.READ_AS.items() if name not in template}
        return {name: value for name, value in self.fields.items() if name not in used}

    def later_turns(self) -> list[str]:
        """The user's messages after the first, in a row of `turns`."""
        is_listed = self._first_of(PROMPT_FIELDS) == "turns"
        with self.naming():
            return (
                self._turns()[1:] if is_listed and not is_conversation(self.fields["turns"]) else []
            )

    @contextmanager
    def naming(self) -> Iterator[None]:
        """Puts the row's place in front of a `ValueError`."""
        try:
            yield
        except ValueError as error:
            problem = re.sub(r"^Prompt \d+: ", "", str(error))
            raise error if problem.startswith(self.where) else self._fault(problem) from None

    @property
    def _is_batch_row(self) -> bool:
        return isinstance(self.data.get("body"), Mapping) and (
            "custom_id" in self.data or "url" in self.data
        )

    @cached_property
    def _parsed(self) -> tuple[Prompt, set[str]]:
        """The prompt with any stored answer, and the fields that it was made of."""
        with self.naming():
            if self.fault:
                raise ValueError(self.fault)
            url = self.data.get("url") if self._is_batch_row else None
            if url and not str(url).rstrip("/").endswith(_BATCH_URLS):
                raise ValueError(f"`url` is {url!r:.60}; use /v1{' or /v1'.join(_BATCH_URLS)}")
            settings.refuse_unsupported(self.fields)
            prompt, used = self._bare_prompt()
            return self._with_context(prompt, used), used

    def _bare_prompt(self) -> tuple[Prompt, set[str]]:
        name = self._first_of((*PROMPT_FIELDS, *_CHAT_FIELDS))
        if not name:
            found = ", ".join(map(repr, self.data)) or "no field"
            raise ValueError(f"no prompt: found {found:.200}; use {', '.join(PROMPT_FIELDS)}")
        value = self.fields[name]
        if name in _CHAT_FIELDS or is_conversation(value):
            try:
                return read_messages(value), {name}
            except ValueError as error:
                raise ValueError(f"`{name}`: {error}") from None
        if name == "turns":
            return self._turns()[0], {name}
        is_list = value and isinstance(value, list | tuple)
        if is_list and name == "prompt" and all(type(item) is int for item in value):
            return list(value), {name}
        if not value or not isinstance(value, str):
            raise ValueError(f"`{name}` must be text, and not empty; got {value!r:.60}")
        inputs = self._inputs() if name in ("question", "instruction") else {}
        return "\n\n".join([value, *filter(str.strip, inputs.values())]), {name, *inputs}

    def _inputs(self) -> dict[str, str]:
        """Alpaca's `input`, Dolly's or SQuAD's `context`, or Self-Instruct's first instance."""
        given = {name: x for name, x in self.fields.items() if name in ("input", "context")}
        match self.fields:
            case {"instances": [{"input": first}, *_]}:
                given = {"instances[0]": first, **given}
        return {name: _as_text(value) for name, value in given.items()}

    def _with_context(self, prompt: Any, used: set[str]) -> Prompt:
        """Adds a system message, earlier turns and template variables, and marks them `used`."""
        variables = settings.template_variables(self.fields)
        used.update(settings.TEMPLATE_FIELDS)
        if isinstance(prompt[0], int):
            if variables:
                raise ValueError(
                    f"token ids have no chat template, which {', '.join(variables)} need"
                )
            return prompt
        opening: list[Message] = []
        if isinstance(prompt, str) and (history := decoded(self.fields.get("history"))):
            opening = _read_history(history)
            used.add("history")
        messages = [*opening, *as_conversation(prompt)]
        if messages[0]["role"] not in ("system", "developer"):
            used.add(name := self._first_of(_SYSTEM_FIELDS))
            if system := self.fields.get(name) or self.default_system:
                messages = read_messages([{"role": "system", "content": system}]) + messages
        is_text = isinstance(prompt, str) and len(messages) == 1 and not variables
        return prompt if is_text else Conversation(messages, variables)

    def _first_of(self, names: Sequence[str]) -> str:
        present = [name for name in names if name in self.fields]
        filled = [name for name in present if self.fields[name] not in ("", [])]
        return (filled or present or [""])[0]

    def _fault(self, problem: str) -> ValueError:
        return ValueError(f"{self.where}: {problem.rstrip('.')}.")

    def _turns(self) -> list[str]:
        turns = self.fields["turns"]
        turns = turns if isinstance(turns, list) else [turns]
        if not turns or not all(isinstance(turn, str) and turn for turn in turns):
            raise ValueError(f"`turns` must be a list of the user's messages; got {turns!r:.60}")
        return turns


def _as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    is_nested = isinstance(value, list | dict)
    return (
        json.dumps(value, ensure_ascii=False)
        if is_nested
        else str("" if is_absent(value) else value)
    )


def _read_history(history: Any) -> list[Message]:
    """Messages, or Alpaca's pairs of question and answer."""
    if isinstance(history, list) and all(isinstance(x, list) and len(x) == 2 for x in history):
        roles = ("user", "assistant")
        history = [{"role": r, "content": text} for pair in history for r, text in zip(roles, pair)]
    try:
        return read_messages(history)
    except ValueError as error:
        raise ValueError(f"`history`: {error}") from None


def refuse_rows(faults: Sequence[str], advice: str = "") -> None:
    """Raises one `ValueError` that lists them, if there are any."""
    if len(faults) > 1:
        more = ["..."] * (len(faults) > _LISTED_ROWS)
        heading = f"{len(faults):,} rows cannot be used. {advice}".strip()
        raise ValueError("\n".join([heading, *faults[:_LISTED_ROWS], *more]))
    if faults:
        raise ValueError(f"{faults[0]} {advice}".strip())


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
