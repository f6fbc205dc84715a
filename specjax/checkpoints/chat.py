"""A conversation as the model's text."""

from collections.abc import Mapping, Sequence
from typing import Any

from specjax.checkpoints import templates

Messages = Sequence[Mapping[str, Any]]


def render_chat(
    named: Mapping[str, str],
    special_tokens: Mapping[str, Any],
    messages: Messages,
    add_generation_prompt: bool,
    extras: Mapping[str, Any],
) -> str:
    _check_messages(messages)
    name = "tool_use" if extras.get("tools") and "tool_use" in named else "default"
    if name not in named:
        raise ValueError("the model has no default chat template; pass plain prompts instead")
    variables = {"tools": None, "documents": None, **special_tokens, **extras}
    variables |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
    return templates.render(named[name], variables)


def template_extras(given: Any) -> Mapping[str, Any]:
    """A user's `chat_template_kwargs`, checked."""
    extras = {} if given is None else given
    if not isinstance(extras, Mapping) or not all(isinstance(name, str) for name in extras):
        example = '{"enable_thinking": False}'
        raise ValueError(f"chat_template_kwargs is {given!r:.80}; pass names as in {example}.")
    if "messages" in extras:
        raise ValueError("chat_template_kwargs holds 'messages'; pass those as the conversation.")
    return extras


def _check_messages(messages: Any) -> None:
    example = '{"role": "user", "content": "Hello"}'
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"the conversation is {messages!r:.80}; pass a list such as [{example}]")
    for index, message in enumerate(messages):
        has_role = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not has_role or (message.get("content") is None and not message.get("tool_calls")):
            raise ValueError(f"message {index} is {message!r:.80}; it must be like {example}")
