"""Text for terminals and notebooks. What a model or a user wrote is only ever shown as text."""

import html
import itertools
import re
from collections.abc import Iterable, Sequence

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_GREEN, _PLAIN = "\x1b[32m", "\x1b[0m"
# Translucent, so that they suit light and dark notebooks.
_BACKGROUNDS = {True: "rgba(0, 158, 115, 0.28)", False: "rgba(230, 159, 0, 0.36)"}


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a terminal takes no command from it."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text.replace("\r", ""))


def coloured_text(pieces: Iterable[str], from_draft: Iterable[bool]) -> str:
    """Text for a terminal, with accepted drafts in green."""
    return "".join(
        f"{_GREEN}{printable(text)}{_PLAIN}" if drafted else printable(text)
        for text, drafted in _runs(pieces, from_draft)
    )


def coloured_html(pieces: Iterable[str], from_draft: Sequence[bool], tokens_per_step: float) -> str:
    """Text for a notebook, on a background that tells drafts from the target's own tokens."""

    def span(text: str, drafted: bool) -> str:
        style = f"background-color: {_BACKGROUNDS[drafted]}; border-radius: 2px"
        return f'<span style="{style}">{_escape(text)}</span>'

    drafts = sum(from_draft)
    legend = (
        span(f"{drafts} accepted drafts", True),
        span(f"{len(from_draft) - drafts} tokens from the target", False),
        f"{tokens_per_step:.2f} tokens per step",
    )
    text = "".join(itertools.starmap(span, _runs(pieces, from_draft)))
    # A notebook looks for formulas everywhere but in preformatted text.
    return (
        f'<div><pre style="white-space: pre-wrap; line-height: 1.5">{text}</pre>'
        f"<small>{' &middot; '.join(legend)}</small></div>"
    )


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """An aligned Markdown table. The first row is the header, and the first column has names."""
    cells = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells))
    cells.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    lines = ([name.ljust(first), *map(str.rjust, rest, widths)] for name, *rest in cells)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def html_table(rows: Sequence[Sequence[str]]) -> str:
    """The same table for a notebook."""

    def line(row: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{_escape(cell)}</{tag}>' for cell in row)}</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    return f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _runs(pieces: Iterable[str], from_draft: Iterable[bool]) -> Iterable[tuple[str, bool]]:
    for drafted, run in itertools.groupby(zip(pieces, from_draft), key=lambda pair: pair[1]):
        if text := "".join(piece for piece, _ in run):
            yield text, drafted
