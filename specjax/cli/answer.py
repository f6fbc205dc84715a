"""`specjax generate PROMPT`: one prompt, streamed."""

import sys
from collections.abc import Iterable
from typing import Any

from specjax import display
from specjax.cli.output import as_record, write
from specjax.cli.startup import Session
from specjax.decoding import Completion, Stream
from specjax.journal import json_line
from specjax.prompts import MAX_ROW_CHARACTERS, Row, naming_rows
from specjax.report import say


def answer(session: Session, text: str | None, *, as_json: bool, color: bool) -> None:
    text = _piped_prompt() if text in (None, "-") else text
    if not text:
        raise ValueError("The prompt is empty. Give one, pipe one in, or use --input.")
    row = session.with_system(Row({"prompt": text}, "The prompt"))
    engine = session.load()
    prompt = row.prompt_for(engine.tokenizer, raw=session.prompting.raw, extras=session.extras)
    settings: dict[str, Any] = {"params": session.params, "chat_template_kwargs": session.extras}

    with naming_rows([row]):
        if session.params.n == 1 and not as_json:
            answers = [_stream(engine.stream(prompt, **settings), color)]
        else:
            finished = dict(engine.completions([prompt], **settings))
            answers = [finished[index] for index in sorted(finished)]
            lines = [
                json_line(as_record(each))
                if as_json
                else _text(each.pieces, each.from_draft, color)
                for each in answers
            ]
            write("".join(lines) if as_json else "\n\n".join(lines) + "\n")
    for each in answers:
        say(_summary(each))


def _piped_prompt() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as file:
            text = file.read(MAX_ROW_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise ValueError("Standard input is not UTF-8 text.") from None
    if len(text) > MAX_ROW_CHARACTERS:
        raise ValueError(f"Standard input is over the limit of {MAX_ROW_CHARACTERS:,} characters.")
    return text.removesuffix("\n")


def _stream(stream: Stream, color: bool) -> Completion:
    try:
        for piece in stream:
            write(_text(piece, stream.from_draft[-len(piece) :] if color else (), color))
    finally:
        write("\n")
    assert stream.completion is not None
    return stream.completion


def _text(pieces: Iterable[str], from_draft: Iterable[bool], color: bool) -> str:
    """A pipe gets the model's very text, and a terminal none of its control characters."""
    if color:
        return display.coloured_text(pieces, from_draft)
    text = "".join(pieces)
    return display.printable(text) if sys.stdout.isatty() else text


def _summary(answer: Completion) -> str:
    stats = answer.stats
    cut = ", cut at the length limit" if answer.finish_reason == "length" else ""
    return (
        f"{len(answer.token_ids)} tokens{cut}: {stats.tokens_per_step:.2f} tokens per step, "
        f"{stats.tokens_per_second:.1f} tokens per second "
        f"(prefill {stats.prefill_seconds:.2f} s, compilation {stats.compile_seconds:.1f} s)"
    )
