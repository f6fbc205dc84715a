"""The target's own answers to prompts, generated in batches and kept as they finish."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from specjax.decoding import Engine
from specjax.sampling import SamplingParams
from specjax.training.run_folder import is_leader, wait_for_all
from specjax.training.store import Document, TokenStore, writing

_PROMPTS_AT_ONCE = 4096


def generate_answers(
    engine: Engine,
    prompts: TokenStore,
    params: SamplingParams,
    path: Path,
    progress: Callable[[int], None],
) -> None:
    """Writes a store of each prompt with its answer, going on from any earlier attempt.

    Answers first go to a JSON Lines file beside it, which is itself valid training data.
    """
    journal = path.with_suffix(".jsonl")
    places, size = _read_journal(journal)
    wait_for_all("journal read")
    missing = [index for index in range(len(prompts)) if index not in places]
    with journal.open("ab") if is_leader() else nullcontext() as file:
        if file:
            file.truncate(size)
        for done, (index, line) in enumerate(
            _answer(engine, prompts, missing, params), len(places)
        ):
            places[index], size = size, size + len(line)
            if file:
                file.write(line)
                file.flush()
            progress(done + 1)
    if is_leader():
        _store_in_order(journal, places, path)
    wait_for_all("answers stored")


def _answer(
    engine: Engine, prompts: TokenStore, indices: list[int], params: SamplingParams
) -> Iterator[tuple[int, bytes]]:
    """Each prompt's index and journal line. A seed per prompt makes resuming change nothing."""

    def own_params(index: int) -> SamplingParams:
        if params.seed is None:
            return params
        seed = np.random.default_rng([params.seed, index]).integers(2**31)
        return dataclasses.replace(params, seed=int(seed))

    for start in range(0, len(indices), _PROMPTS_AT_ONCE):
        group = indices[start : start + _PROMPTS_AT_ONCE]
        token_ids = [prompts[index].token_ids.tolist() for index in group]
        for place, answer in engine.completions(token_ids, params=list(map(own_params, group))):
            row = {
                "index": group[place],
                "input_ids": token_ids[place] + answer.token_ids,
                "loss_mask": [0] * len(token_ids[place]) + [1] * len(answer.token_ids),
            }
            yield group[place], (json.dumps(row, separators=(",", ":")) + "\n").encode()


def _read_journal(journal: Path) -> tuple[dict[int, int], int]:
    """Where each answer's line starts, and where the last whole line ends."""
    places, size = {}, 0
    if journal.exists():
        with journal.open("rb") as file:
            for line in file:
                if line.endswith(b"\n"):
                    places[json.loads(line)["index"]] = size
                    size += len(line)
    return places, size


def _store_in_order(journal: Path, places: dict[int, int], path: Path) -> None:
    with journal.open("rb") as file, writing(path) as store:
        for index in sorted(places):
            file.seek(places[index])
            row = json.loads(file.readline())
            store.add(Document(np.array(row["input_ids"]), np.array(row["loss_mask"], bool)))
