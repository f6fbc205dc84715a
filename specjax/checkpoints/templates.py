"""Chat templates, rendered as transformers renders them and with no access to Python."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from specjax.checkpoints.files import Checkpoint, read_text


def read_templates(checkpoint: Checkpoint, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    """The templates by name. Template files replace those of `tokenizer_config.json`."""
    paths = {
        path.stem: path for path in checkpoint.folder.glob("additional_chat_templates/*.jinja")
    }
    if (default := checkpoint.folder / "chat_template.jinja").exists():
        paths["default"] = default
    if paths:
        return {name: read_text(path) for name, path in paths.items()}
    stated = tokenizer_config.get("chat_template") or []
    if isinstance(stated, str):
        return {"default": stated}
    try:
        return {entry["name"]: entry["template"] for entry in stated}
    except (TypeError, KeyError):
        raise ValueError(
            f"chat_template in the tokenizer_config.json of {checkpoint.name} must be a string,"
            " or a list of objects with a name and a template"
        ) from None


def render(template: str, variables: dict[str, Any]) -> str:
    try:
        return _compile(template).render(variables)
    except Exception as error:  # A template is a program, and can fail in any of Python's ways.
        raise ValueError(f"the chat template failed: {error}") from None


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for trainers, and emits its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment.from_string(template)
