"""`specjax generate --input`: a file of prompts, answered in order and resumable."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import jax

from specjax.cli.job_output import JobOutput, open_output
from specjax.cli.job_rows import JobRows
from specjax.cli.output import as_record
from specjax.cli.startup import Session
from specjax.decoding import Completion, Engine
from specjax.models.replicas import agree
from specjax.paths import local_path
from specjax.prompts import read_rows, refuse_rows
from specjax.report import progress_bar, say

# Bounds the answers that wait in memory for an earlier row.
REQUESTS_AT_ONCE = 4096
_FAILED = 2  # A row's state, beside 0 for missing and 1 for done.
_ADVICE = "Nothing was answered. With --keep-going, such a row gets an error record."


def run(session: Session, input_file: str, output: str | None, *, keep_going: bool) -> None:
    path = None if output is None else local_path(output, "--output")
    source = os.path.expanduser(input_file)
    if path and path.exists() and os.path.exists(source) and path.samefile(source):
        raise ValueError("--input and --output are the same file; name another for the answers.")
    rows = JobRows(session, read_rows(input_file, keep_faults=True))
    if len(rows.faults) == len(rows) and not keep_going:  # No need to load the model for that.
        refuse_rows(list(rows.faults.values()))
    is_leader = jax.process_index() == 0
    if is_leader:
        _ = rows.model_identity  # Now, since the files may change once they are loaded.
    with open_output(path if is_leader else None, rows) as out:
        states = (_FAILED if i in out.errors else int(out.has(i)) for i in range(len(rows)))
        *agreed, limit = agree(session.mesh, [*states, out.max_length])
        missing = [index for index, state in enumerate(agreed) if not state]
        failed = [index for index, state in enumerate(agreed) if state == _FAILED]
        complete = f"{output} already holds the answers to all {len(rows)} prompts."
        if not missing and all(index in rows.faults for index in failed):
            return say(complete)
        if not keep_going and (early := [rows.faults[i] for i in missing if i in rows.faults]):
            say(f"{early[0]} Loading the model to check the other rows.")
        engine = session.load(max_length=limit or session.loading.max_length)
        rows.check(engine, missing + failed)
        if not keep_going:
            refuse_rows([rows.faults[index] for index in missing if index in rows.faults], _ADVICE)
        if any(index not in rows.faults for index in failed):
            out.drop_errors()
            missing, keep_going = sorted(missing + failed), True
        if not missing:
            return say(complete)
        if len(missing) < len(rows):
            say(f"Resuming after {len(rows) - len(missing)} of {len(rows)} prompts.")
        if others := rows.other_names():
            say(f"Copied beside the answers, and not shown to the model: {', '.join(others):.300}.")
        # On a terminal the answers themselves show the progress.
        watched = output is None and sys.stdout.isatty()
        bar = progress_bar("Answering", len(rows), len(rows) - len(missing))
        with nullcontext(lambda done: None) if watched else bar as advance:
            summary = _answer(engine, rows, missing, out, keep_going, advance)
        say(summary)


def _answer(
    engine: Engine,
    rows: JobRows,
    missing: Sequence[int],
    out: JobOutput,
    keep_going: bool,
    advance: Callable[[int], None],
) -> str:
    began, done = time.perf_counter(), len(rows) - len(missing)
    answers = tokens = steps = 0
    for index in missing:
        if index in rows.faults:
            out.add(index, [{"error": rows.faults[index]}])
            done += 1
    for group in _groups(rows, [index for index in missing if index not in rows.faults]):
        places = [(index, sample) for index in group for sample in range(rows.params[index].n)]
        finished: dict[int, dict[int, Any]] = defaultdict(dict)
        for place, answer in rows.start(engine, group):
            index, sample = places[place]
            finished[index][sample] = answer
            if isinstance(answer, Completion):
                answers, steps = answers + 1, steps + answer.stats.steps
                tokens += len(answer.token_ids)
            elif isinstance(answer, FloatingPointError):
                rows.fail(index, answer)
            else:
                raise answer
            if len(finished[index]) == rows.params[index].n:
                samples = [each for _, each in sorted(finished.pop(index).items())]
                if index not in rows.faults:
                    out.add(index, [_record(each, engine.max_length) for each in samples])
                elif keep_going:
                    out.add(index, [{"error": rows.faults[index]}])
                advance(done := done + 1)
    failed = [rows.faults[index] for index in missing if index in rows.faults]
    if not keep_going:
        refuse_rows(failed, "The other answers are kept; --keep-going gives an error record.")
    return (
        f"{answers} answers, {tokens} tokens: {(tokens - answers) / max(steps, 1):.2f} tokens per "
        f"step, {tokens / (time.perf_counter() - began):.1f} tokens per second "
        "(prefill and compilation included)"
    ) + (f". Rows with an error record: {len(failed)}. First: {failed[0]}" if failed else "")


def _groups(rows: JobRows, indices: Sequence[int]) -> list[list[int]]:
    groups: list[list[int]] = []
    requests = REQUESTS_AT_ONCE
    for index in indices:
        if (requests := requests + rows.params[index].n) > REQUESTS_AT_ONCE:
            groups.append([])
            requests = rows.params[index].n
        groups[-1].append(index)
    return groups


def _record(answer: Completion, max_length: int) -> dict[str, Any]:
    """An answer that the engine's limit cut names it, since the limit may follow free memory."""
    is_full = len(answer.prompt_token_ids) + len(answer.token_ids) == max_length
    is_cut = is_full and answer.finish_reason == "length"
    return as_record(answer) | ({"max_length": max_length} if is_cut else {})
