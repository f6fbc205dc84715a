"""JSON Lines as people have it, read a row at a time."""

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from specjax.paths import local_path
from specjax.prompts.rows import PROMPT_FIELDS, Row

MAX_ROW_CHARACTERS = 16_000_000

# Joined files carry a byte-order mark in the middle, and rows cut from an array keep their commas.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_MORE_ON_THE_LINE = re.compile(r"[ \t]*[,;]?[ \t]*[^\s,]")
_NOT_JSON = "it looks like CSV; save it as JSON Lines, as with pandas' to_json(lines=True)"


class _RepeatedKey(Exception): ...


def _as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise _RepeatedKey(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return fields


# pandas writes an empty cell as NaN, which JSON cannot hold.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_as_object, parse_constant=lambda name: None if name == "NaN" else float(name)
)


def read_rows(path: str | os.PathLike[str], *, keep_faults: bool = False) -> Iterator[Row]:
    """The rows of a UTF-8 file of JSON Lines or of one JSON array. `-` is standard input.

    A row is an object, or a string that stands for `{"prompt": string}`. Memory does not grow with
    the file. Faults, a file without rows included, raise `ValueError` with the file and line. With
    `keep_faults`, a bad line outside an array becomes a row that raises when it is used.
    """
    piped = str(path) == "-"
    name = "standard input" if piped else str(path)
    source = sys.stdin.fileno() if piped else local_path(path, "The prompt file")
    try:
        # Bytes that are not UTF-8 are kept as surrogates, so that their line can be named.
        with open(
            source, encoding="utf-8-sig", errors="surrogateescape", closefd=not piped
        ) as file:
            yield from _rows(_Scanner(file, name), "all" if piped else Path(path).stem, keep_faults)
    except OSError as error:
        raise ValueError(f"Cannot read {name}: {error.strerror}.") from None


def _rows(scanner: "_Scanner", file_stem: str, keep_faults: bool) -> Iterator[Row]:
    in_array = scanner.take("[")
    row = None
    while scanner.peek() not in ("", "]"):
        where, indent = scanner.where, scanner.column
        try:
            value = scanner.value()
            if not isinstance(value, dict | str):
                example = '{"prompt": "Hello"}'
                raise ValueError(
                    f"{where}: a row must be an object such as {example}; got {value!r:.60}."
                )
        except ValueError as error:
            if in_array or not keep_faults:
                raise
            row = Row({"line": scanner.skip_row(indent)}, where, file_stem, fault=str(error))
        else:
            is_header = row is None and value in PROMPT_FIELDS
            if isinstance(value, str) and not in_array and (is_header or scanner.line_goes_on()):
                raise ValueError(f"{where}: {_NOT_JSON}.")
            row = Row(value if isinstance(value, dict) else {"prompt": value}, where, file_stem)
        yield row
    if in_array and not scanner.take("]"):
        raise ValueError(f"{scanner.where}: the JSON array is never closed. Is the file cut short?")
    if scanner.peek():
        raise ValueError(f"{scanner.where}: expected one JSON object a line, or one array of them.")
    if row is None:
        raise ValueError(f"{scanner.name} has no rows; write one JSON object a line.")


class _Scanner:
    """Reads JSON values one after another, however they are spread over lines."""

    def __init__(self, file: TextIO, name: str) -> None:
        self.name = name
        self._file, self._ended = file, False
        self._text, self._at, self._line, self.column = "", 0, 1, 0

    @property
    def where(self) -> str:
        return f"{self.name}, line {self._line}"

    def peek(self) -> str:
        """The next character that counts, or nothing at the end. A whole row is then in memory."""
        while True:
            self._move_to(_BETWEEN_ROWS.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._ended or len(self._text) - self._at > 1.25 * MAX_ROW_CHARACTERS:
                return self._text[self._at : self._at + 1]
            self._read_more()

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._move_to(self._at + found)
        return found

    def value(self) -> Any:
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            unterminated = error.msg.startswith("Unterminated")
            self._check_text(len(self._text) if unterminated else error.pos + 1)
            line = self._line + self._text.count("\n", self._at, error.pos)
            place = f"column {error.colno}" + (f" of line {line}" if line != self._line else "")
            raise ValueError(
                f"{self.where}: not valid JSON ({error.msg.removesuffix(' at')} at {place}). "
                'Write one object a line, such as {"prompt": "Hello"}.'
            ) from None
        except _RepeatedKey as error:
            raise ValueError(f"{self.where}: {error.args[0]!r:.60} is given twice.") from None
        except (RecursionError, ValueError):
            raise ValueError(f"{self.where}: too deep a nesting, or too long a number.") from None
        self._check_text(end)
        self._move_to(end)
        return value

    def line_goes_on(self) -> bool:
        return bool(_MORE_ON_THE_LINE.match(self._text, self._at))

    def skip_row(self, indent: int) -> str:
        """Moves to the next line that is indented no deeper. Returns how the skipped text began."""
        next_row = re.compile(rf"\n(?=\ufeff?[ \t]{{0,{indent}}}[^\s\]}}])")
        beginning = self._text[self._at : self._at + 200].partition("\n")[0]
        while not (found := next_row.search(self._text, self._at)) and not self._ended:
            self._move_to(max(len(self._text) - indent - 3, self._at))
            self._read_more()
        self._move_to(found.end() if found else len(self._text))
        return beginning

    def _read_more(self) -> None:
        more = self._file.read(MAX_ROW_CHARACTERS // 2)
        self._text, self._at, self._ended = self._text[self._at :] + more, 0, not more

    def _check_text(self, end: int) -> None:
        if end - self._at > MAX_ROW_CHARACTERS:
            raise ValueError(f"{self.where}: a row may have {MAX_ROW_CHARACTERS:,} characters.")
        if _UNDECODED_BYTE.search(self._text, self._at, end):
            raise ValueError(f"{self.where}: not UTF-8 text. Save the file as UTF-8.")

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        newline = self._text.rfind("\n", self._at, position)
        self.column = position - newline - 1 if newline >= 0 else self.column + position - self._at
        self._at = position
