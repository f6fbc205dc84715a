"""`specjax generate --input`: a file of prompts, answered in order and resumable.

The output is the only state. Each line opens with its row's id and a fingerprint of the row's
prompt and of the settings, so a second run can tell which rows are done, and whether the file is
this job's at all.
"""

import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import jax

from specjax.cli.output import as_record, write
from specjax.cli.startup import Session
from specjax.decoding import Completion, Engine
from specjax.journal import json_line
from specjax.models.replicas import agree
from specjax.prompts import Row, naming_rows
from specjax.report import progress_bar, say

# Bounds the answers that wait in memory for an earlier row.
REQUESTS_AT_ONCE = 4096


def run(session: Session, input_file: str, output: str | None) -> None:
    rows = session.rows(input_file)
    openings = _openings(session, rows)
    to_file = output is not None and jax.process_index() == 0
    with _claim(Path(os.path.expanduser(output or ""))) if to_file else nullcontext() as file:
        done = agree(session.mesh, _resume(file, openings, len(rows)) if file else 0)
        if done == len(rows):
            return say(f"{output} already holds the answers to all {done} prompts.")
        if done:
            say(f"Resuming after {done} of {len(rows)} prompts.")

        def save(index: int, answers: Sequence[Completion]) -> None:
            pairs = zip(openings(index), map(as_record, answers))
            text = "".join(json_line(opening | record) for opening, record in pairs)
            if file is None:
                return write(text)
            file.write(text.encode())
            file.flush()

        with naming_rows(rows):
            # On a terminal the answers themselves show the progress.
            watched = output is None and sys.stdout.isatty()
            _answer(session, session.load(), rows, done, save, show_bar=not watched)


def _answer(
    session: Session,
    engine: Engine,
    rows: Sequence[Row],
    done: int,
    save: Callable[[int, Sequence[Completion]], None],
    *,
    show_bar: bool,
) -> None:
    samples = session.params.n
    size = max(REQUESTS_AT_ONCE // samples, 1)

    def start(first: int) -> Iterator[tuple[int, Completion]]:
        raw = session.prompting.raw
        prompts = [row.prompt_for(engine.tokenizer, raw=raw) for row in rows[first : first + size]]
        return engine.completions(
            prompts, params=session.params, chat_template_kwargs=session.extras, first_index=first
        )

    groups = range(done, len(rows), size)
    for first in groups[1:]:
        start(first)  # Refuses a bad prompt now, and not hours into the job.

    began, tokens, steps, finished = time.perf_counter(), 0, 0, done * samples
    bar = progress_bar("Answering", len(rows) * samples, finished)
    with bar if show_bar else nullcontext(lambda done: None) as advance:
        for first in groups:
            waiting: dict[int, Completion] = {}
            for place, answer in start(first):
                waiting[first * samples + place] = answer
                while all(done * samples + sample in waiting for sample in range(samples)):
                    save(done, [waiting.pop(done * samples + sample) for sample in range(samples)])
                    done += 1
                tokens, steps = tokens + len(answer.token_ids), steps + answer.stats.steps
                finished += 1
                advance(finished)
    answers = finished - groups.start * samples
    say(
        f"{answers} answers, {tokens} tokens: {(tokens - answers) / max(steps, 1):.2f} tokens per "
        f"step, {tokens / (time.perf_counter() - began):.1f} tokens per second "
        "(prefill and compilation included)"
    )


Openings = Callable[[int], list[dict[str, Any]]]


def _openings(session: Session, rows: Sequence[Row]) -> Openings:
    """The first fields of each of a row's lines. They leave out what affects only speed."""
    loading = session.loading
    folder = os.path.expanduser(loading.model)
    model = os.path.realpath(folder) if os.path.exists(folder) else loading.model
    weights = (model, loading.dtype, loading.quantize, loading.random_weights)
    settings = repr(
        (weights, loading.max_length, session.params, session.prompting.raw, session.extras)
    )

    def openings(index: int) -> list[dict[str, Any]]:
        row = rows[index]
        digest = hashlib.blake2b(ascii((settings, row.prompt())).encode(), digest_size=6)
        own = {"id": index if row.id is None else row.id, "index": index}
        return [
            own | {"sample": sample, "fingerprint": digest.hexdigest()}
            for sample in range(session.params.n)
        ]

    return openings


@contextmanager
def _claim(path: Path) -> Iterator[BinaryIO]:
    """Opens the output without changing it, for this run alone."""
    existed = path.exists()
    if existed and not path.is_file():
        raise ValueError(f"--output {path} is not a file; name one, or leave it out to print.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b")
    except OSError as error:
        raise ValueError(f"Cannot write to --output {path}: {error.strerror}.") from None
    with file:
        _lock(file)
        try:
            yield file
        finally:
            if not existed and not file.tell():
                file.close()
                path.unlink()


def _lock(file: BinaryIO) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another run is still writing to {file.name}.") from None
        except OSError:
            pass  # Some network file systems have no locks.


def _resume(file: BinaryIO, openings: Openings, rows: int) -> int:
    """How many rows the file has whole. What a kill left of the next one is cut off."""
    expected = (
        (json_line(opening).removesuffix("}\n").encode(), opening is samples[-1])
        for samples in map(openings, range(rows))
        for opening in samples
    )
    done, whole_bytes = 0, 0
    file.seek(0)
    for number, line in enumerate(file, 1):
        opening, ends_row = next(expected, (b"", False))
        if not opening or not opening.startswith(line[: len(opening)]):
            raise ValueError(
                f"{file.name}, line {number}, is not this job's answer: the file is something "
                "else, or the prompts, model or sampling options have changed. It was left as it "
                "is. Choose another --output, or delete it to start again."
            )
        if ends_row and line.endswith(b"\n"):
            done, whole_bytes = done + 1, file.tell()
    if whole_bytes < file.tell():
        file.truncate(whole_bytes)
    return done
