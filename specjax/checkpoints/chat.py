"""A conversation as the model's text, with what transformers and vLLM give its template."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from specjax.checkpoints import templates
from specjax.prompts.messages import Message, WrittenCall, chat_variables, read_messages, read_tools

Messages = Sequence[Mapping[str, Any]]
Render = Callable[[list[Message]], str]

# Private-use characters, which no template trims, escapes or looks for.
MARKER = "\ue000\ue001\ue000"
CHAT_KEYWORDS = (
    "tools",
    "documents",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
)
"""Template variables that an engine's calls also take as keywords, as transformers does."""


def render_chat(
    named: Mapping[str, str],
    special_tokens: Mapping[str, Any],
    messages: Messages,
    add_generation_prompt: bool,
    extras: Mapping[str, Any],
) -> str:
    """A `Conversation`'s own variables come before `extras`."""
    variables = {"documents": None, **special_tokens, **chat_variables(messages, extras)}
    variables["tools"] = read_tools(variables.get("tools"))
    template = _choose(named, variables.pop("chat_template", None), bool(variables["tools"]))
    continued = variables.pop("continue_final_message", False)
    opens_turn = variables.get("add_generation_prompt", add_generation_prompt)
    variables["add_generation_prompt"] = opens_turn and not continued
    render = partial(_render, template, variables)
    turns = read_messages(messages)
    if "tool_calls" not in template:
        turns = [
            {"role": x["role"], "content": x.text} if isinstance(x, WrittenCall) else x
            for x in turns
        ]
    if "developer" not in template:
        turns = _without_developer(turns)
    if not continued:
        return render(turns)
    return _continue(render, turns, continued if isinstance(continued, str) else "content")


def template_extras(given: Any) -> Mapping[str, Any]:
    """A user's `chat_template_kwargs`, checked."""
    extras = {} if given is None else given
    if not isinstance(extras, Mapping) or not all(isinstance(name, str) for name in extras):
        example = '{"enable_thinking": False}'
        raise ValueError(f"chat_template_kwargs is {given!r:.80}; pass names as in {example}.")
    if "messages" in extras:
        raise ValueError("chat_template_kwargs holds 'messages'; pass those as the conversation.")
    return extras


def _choose(named: Mapping[str, str], asked: Any, has_tools: bool) -> str:
    if asked is None:
        name = "tool_use" if has_tools and "tool_use" in named else "default"
        if name not in named:
            raise ValueError("the model has no default chat template; pass plain prompts instead")
        return named[name]
    if not isinstance(asked, str) or not (asked in named or "{" in asked):
        known = f", or one of {', '.join(named)}" if named else ""
        raise ValueError(f"chat_template is {asked!r:.80}; pass a Jinja template's text{known}")
    return named.get(asked, asked)


def _render(template: str, variables: Mapping[str, Any], turns: list[Message]) -> str:
    def attempt(turns: list[Message]) -> str:
        fitted = [turn | {"content": _content_for(template, turn)} for turn in turns]
        return templates.render(template, {**variables, "messages": fitted})

    try:
        return attempt(turns)
    except ValueError as error:
        if not any("tool_calls" in turn for turn in turns):
            raise
        try:  # Some templates join a call's arguments to other text.
            return attempt(list(map(_with_text_arguments, turns)))
        except ValueError:
            raise error from None


def _content_for(template: str, turn: Message) -> Any:
    """Parts stay parts for a template that reads them, and are otherwise lines of one text."""
    content, is_tool = turn["content"], turn["role"] == "tool"
    if isinstance(content, str):
        needs_parts = not is_tool and not _reads(template, False) and _reads(template, True)
        return [{"type": "text", "text": content}] if needs_parts else content
    if not _are_parts(content) if is_tool else _reads(template, True):
        return content
    return "\n".join(part[part["type"]] for part in content)


def _are_parts(content: Any) -> bool:
    is_list = isinstance(content, list) and bool(content)
    return is_list and all(isinstance(x, dict) and x.get("type") == "text" for x in content)


@cache
def _reads(template: str, as_parts: bool) -> bool:
    content = [{"type": "text", "text": MARKER}] if as_parts else MARKER
    variables = {"messages": [{"role": "user", "content": content}], "tools": None}
    try:
        text = templates.render(template, variables | {"bos_token": "", "eos_token": ""})
    except ValueError:
        return False
    return MARKER in text and f'"{MARKER}"}}' not in text


def _with_text_arguments(turn: Message) -> Message:
    def as_text(function: Mapping[str, Any]) -> dict[str, Any]:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in turn.get("tool_calls", ())]
    return turn | {"tool_calls": calls} if calls else turn


def _without_developer(turns: list[Message]) -> list[Message]:
    """OpenAI's developer messages become one system message at the start, as in vLLM."""
    if not any(turn["role"] == "developer" for turn in turns):
        return turns
    is_system = [turn["role"] in ("system", "developer") for turn in turns]
    texts = (_content_for("", turn) for turn, flag in zip(turns, is_system) if flag)
    others = (turn for turn, flag in zip(turns, is_system) if not flag)
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def _continue(render: Render, turns: list[Message], field: str) -> str:
    """The text up to the end of the last message's `field`, without what would close the turn."""
    *earlier, last = turns
    ending, value = f"{MARKER} ", last.get(field)
    if isinstance(value, list) and _are_parts(value[-1:]):
        marked: Any = [*value[:-1], {"type": "text", "text": value[-1]["text"] + ending}]
    elif isinstance(value, str):
        marked = value + ending
    else:
        raise ValueError(f"continue_final_message is set, but the last message has no {field}")
    twins = ("reasoning", "reasoning_content")
    changes = dict.fromkeys(twins if field in twins else [field], marked)
    text, found, after = render([*earlier, last | changes]).rpartition(MARKER)
    if not found:
        raise ValueError(f"continue_final_message is set, but the template drops that {field}")
    # A template that trims the message would also trim the space before the marker.
    return text if after.startswith(" ") else text.rstrip()
