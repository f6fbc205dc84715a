"""The target's own answers to prompts, generated in batches and kept as they finish."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import nullcontext

import numpy as np

from specjax.decoding import Engine
from specjax.journal import Journal, Record
from specjax.sampling import SamplingParams
from specjax.training.hosts import as_the_leader_has_it, is_leader, wait_for_all
from specjax.training.journals import resume_journal
from specjax.training.storage import AnyPath
from specjax.training.store import Document, TokenStore, writing

_PROMPTS_AT_ONCE = 4096


def generate_answers(
    engine: Engine,
    prompts: TokenStore,
    params: SamplingParams,
    path: AnyPath,
    vocab_size: int,
    check_held: Callable[[], None],
    progress: Callable[[int], None],
) -> None:
    """Writes a store of each prompt with its answer, going on from any earlier attempt.

    Answers first go to a journal beside it, which is itself valid training data.
    """
    answered = np.zeros(len(prompts), bool)

    def keep(record: Record) -> bool:
        if not _is_answer(record, prompts, vocab_size) or answered[record["index"]]:
            return False
        answered[record["index"]] = True
        return True

    opened = resume_journal(path.with_suffix(".jsonl"), keep, check_held)
    with opened if is_leader() else nullcontext() as journal:
        missing = np.flatnonzero(~as_the_leader_has_it(answered)).tolist()
        records = _answer(engine, prompts, missing, params)
        for done, record in enumerate(records, len(prompts) - len(missing) + 1):
            if journal:
                journal.append([record])
            progress(done)
        if journal:
            journal.sync()
            _store_in_order(journal, path)
    wait_for_all("answers stored", path)


def _answer(
    engine: Engine, prompts: TokenStore, indices: list[int], params: SamplingParams
) -> Iterator[Record]:
    """A seed per prompt makes resuming change nothing."""

    def own_params(index: int) -> SamplingParams:
        if params.seed is None:
            return params
        seed = np.random.default_rng([params.seed, index]).integers(2**31)
        return dataclasses.replace(params, seed=int(seed))

    for start in range(0, len(indices), _PROMPTS_AT_ONCE):
        group = indices[start : start + _PROMPTS_AT_ONCE]
        token_ids = [prompts[index].token_ids.tolist() for index in group]
        for place, answer in engine.completions(token_ids, params=list(map(own_params, group))):
            yield {
                "index": group[place],
                "input_ids": token_ids[place] + answer.token_ids,
                "loss_mask": [0] * len(token_ids[place]) + [1] * len(answer.token_ids),
            }


def _is_answer(record: Record, prompts: TokenStore, vocab_size: int) -> bool:
    """Damage can leave a line that is still JSON."""
    match record:
        case {"index": int(index), "input_ids": list(ids), "loss_mask": list(mask)}:
            asked = mask.count(0)
            return (
                0 <= index < len(prompts)
                and set(map(type, ids)) == {int}
                and 0 <= min(ids) <= max(ids) < vocab_size
                and mask == [0] * asked + [1] * (len(ids) - asked)
                and len(mask) == len(ids)
            )
    return False


def _store_in_order(journal: Journal, path: AnyPath) -> None:
    starts = {entry.record["index"]: entry.start for entry in journal.entries() if entry.record}
    with writing(path) as store:
        for index in sorted(starts):
            row = journal.read(starts[index])
            store.add(Document(np.array(row["input_ids"]), np.array(row["loss_mask"], bool)))
