"""The one reader of messages: from OpenAI's, ShareGPT's and data sets' forms to transformers'."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

Message = dict[str, Any]

_EXAMPLE = '{"role": "user", "content": "Hello"}'
_CALL = "function_call"
_ROLES = {
    spelling: role
    for role, others in {
        "system": (),
        "developer": (),
        "ipython": (),
        "user": ("human",),
        "assistant": ("gpt", "chatgpt", "bing", "bard", "model"),
        "tool": ("observation", "function", "function_response", "tool_response"),
        _CALL: ("function-call", "tool_call"),
    }.items()
    for spelling in (role, *others)
}
_TEXT_PARTS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}
_TEXT_PARTS |= {"text": "text", "thinking": "thinking"}
MEDIA_KEYS = ("image", "images", "audio", "audios", "video", "videos")


class Conversation(list[Message]):
    """Messages, with the template's variables that belong to them alone, such as `tools`."""

    def __init__(self, messages: Iterable[Message], variables: Mapping[str, Any] = {}) -> None:
        super().__init__(messages)
        self.variables = variables


class WrittenCall(Message):
    """A turn whose tool calls came as its text, which a template without tool calls needs back."""

    text: str


def chat_variables(prompt: Any, extras: Mapping[str, Any]) -> dict[str, Any]:
    """The template's variables: a conversation's own win over `extras`."""
    return {**extras, **getattr(prompt, "variables", {})}


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and _is_object(prompt[0])


def as_conversation(prompt: Any) -> Any:
    """Text as one message from the user. A conversation or token ids stay as they are."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def is_absent(value: Any) -> bool:
    """A table gives every row every column, and pandas writes an empty cell as NaN."""
    return value is None or (isinstance(value, float) and value != value)


def read_messages(messages: Any) -> list[Message]:
    """New messages with `role` and `content`. Keys that only a template knows are kept."""
    turns = decoded(messages)
    # Arrow keeps a list of messages as columns.
    columns: list[Any] = list(turns.values()) if isinstance(turns, Mapping) else [None]
    if all(isinstance(x, list) and len(x) == len(columns[0]) for x in columns):
        turns = [dict(zip(turns, values)) for values in zip(*columns)]
    if not isinstance(turns, list | tuple) or not turns:
        raise ValueError(f"the conversation is {messages!r:.80}; pass a list such as [{_EXAMPLE}]")
    read = []
    for index, turn in enumerate(turns):
        try:
            read.append(_read_turn(_plain(turn)))
        except ValueError as error:
            raise ValueError(f"message {index} {error}") from None
    return read


def read_tools(tools: Any) -> list[dict[str, Any]] | None:
    """Their JSON schemas, or None if there are none."""
    listed = None if is_absent(tools) else decoded(tools)
    if not listed:
        return None
    schemas = [decoded(x) for x in (listed if isinstance(listed, list | tuple) else [listed])]
    if not all(isinstance(schema, Mapping) for schema in schemas):
        raise ValueError(f"tools is {tools!r:.80}; pass a list of JSON schemas")
    return list(map(dict, schemas))


def _read_turn(turn: Any) -> Message:
    given = dict(turn) if isinstance(turn, Mapping) else {}
    message = {key: value for key, value in given.items() if not is_absent(value)}
    for key in ("role", "from"):
        # Templates compare roles exactly, and some drop a message whose role they don't know.
        if isinstance(name := message.get(key), str):
            message[key] = _ROLES.get(name.strip().lower(), name)
    role, content = _either(message, "role", "from"), _either(message, "content", "value")
    if not isinstance(role, str):
        raise ValueError(f"is {turn!r:.80}; it must be like {_EXAMPLE}")
    if media := [key for key in MEDIA_KEYS if _plain(message.get(key))]:
        raise ValueError(f"has `{media[0]}`, but only text can be read")
    calls = _calls(message.pop("tool_calls", None)) + _calls(message.pop(_CALL, None))
    written = content if role == _CALL else getattr(turn, "text", None)
    if role == _CALL:
        role, content, calls = "assistant", None, calls + _calls(content)
    if calls:
        message["tool_calls"] = calls
    reasoning = _either(message, "reasoning_content", "reasoning")
    if reasoning is not None:  # Templates read one name or the other.
        message |= {"reasoning_content": reasoning, "reasoning": reasoning}
    content = message.pop("refusal", content) if _plain(content) in (None, "") else content
    if content is None and not (calls or reasoning or message.get("thinking")):
        raise ValueError(f"is {turn!r:.80}; it must be like {_EXAMPLE}")
    message = {"role": role, "content": _content(_plain(content), role), **message}
    if isinstance(written, str):
        message = WrittenCall(message)
        message.text = written
    return message


def _either(message: Message, *names: str) -> Any:
    """Takes out the value that has one of these names."""
    values = [message.pop(name) for name in names if name in message]
    values = [value for value in values if _plain(value) != ""] or values
    if len(values) > 1 and values[0] != values[1]:
        raise ValueError(f"has both `{names[0]}` and `{names[1]}`, which differ; keep one")
    return values[0] if values else None


def _content(content: Any, role: str) -> Any:
    """Text, or a list of several parts. A tool may also answer with any JSON."""
    if content is None or isinstance(content, str):
        return content or ""
    items = list(map(_plain, content if isinstance(content, list | tuple) else [content]))
    if role == "tool" and not (items and all(map(_is_typed_part, items))):
        return content
    parts = list(map(_part, items))
    if len(parts) > 1 or any(part["type"] != "text" for part in parts):
        return parts
    return parts[0]["text"] if parts else ""


def _is_typed_part(item: Any) -> bool:
    kind = item.get("type") if isinstance(item, Mapping) else None
    return isinstance(kind, str) and (kind in _TEXT_PARTS or any(x in kind for x in MEDIA_KEYS))


def _part(item: Any) -> dict[str, str]:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    kind = item.get("type") or "text" if isinstance(item, Mapping) else None
    if not isinstance(kind, str) or not isinstance(text := item.get(_TEXT_PARTS.get(kind)), str):
        raise ValueError(f"holds {item!r:.60}, but only text can be read")
    return {"type": kind, kind: text} if kind == "thinking" else {"type": "text", "text": text}


def _calls(value: Any) -> list[dict[str, Any]]:
    value = decoded(value) or []
    calls = map(decoded, value if isinstance(value, list | tuple) else [value])
    # A table fills an unused structure with nulls.
    return [_call(x) for x in calls if not isinstance(x, Mapping) or any(x.values())]


def _call(call: Any) -> dict[str, Any]:
    """In OpenAI's shape, but with the arguments as an object, which is what templates expect."""
    function = decoded(call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        example = '{"name": "add", "arguments": {"a": 1}}'
        raise ValueError(f"has the tool call {call!r:.60}; it must be like {example}")
    given = function.get("arguments")
    arguments = decoded(function.get("parameters") if is_absent(given) else given) or {}
    if not isinstance(arguments, Mapping):
        raise ValueError(f"has the tool arguments {arguments!r:.60}; they must be a JSON object")
    own = ("function", "name", "arguments", "parameters")
    others = {key: value for key, value in call.items() if key not in own and value is not None}
    function = {"name": function["name"], "arguments": dict(arguments)}
    return {**others, "type": "function", "function": function}


def decoded(value: Any) -> Any:
    """Data sets often keep a structure as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else _plain(value)
    except (ValueError, RecursionError):
        return value.strip()


def _is_object(value: Any) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "model_dump")


def _plain(value: Any) -> Any:
    """The OpenAI client's objects, and pandas' arrays, as Python's own."""
    if hasattr(value, "model_dump"):
        return value.model_dump()
    return value.tolist() if hasattr(value, "tolist") else value
