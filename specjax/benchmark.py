"""`bench`: an engine against its own plain decoding, task by task."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from statistics import fmean
from typing import Any

from specjax import display
from specjax.checkpoints.encoding import as_list
from specjax.decoding.completion import Completion
from specjax.decoding.engine import Engine, TemplateExtras
from specjax.prompts import (
    Conversation,
    Prompt,
    Row,
    is_conversation,
    naming_rows,
    read_rows,
    refuse_rows,
)
from specjax.sampling.params import UNSET, SamplingParams, settings_per_prompt

OVERALL = "overall"
SPEC_BENCH_NEW_TOKENS = 1024

_WARM_UP = "List a few uses of a garden shed."
_COLUMNS = {
    "Task": "{}",
    "Answers": "{}",
    "Same": "{}",
    "Tokens/step": "{:.2f}",
    "Tokens/s": "{:.1f}",
    "Plain/s": "{:.1f}",
    "Speed-up": "{:.2f}x",
    "With prefill": "{:.2f}x",
}

Turns = list[Completion]


@dataclass(frozen=True)
class TaskResult:
    """One line of the table. No time includes compilation.

    Attributes:
        answers: One for each turn of each prompt.
        same_answers: How many have plain decoding's very tokens.
        tokens_per_second: Decoding alone, as is `plain_tokens_per_second`.
        speedup: The ratio of those two.
        speedup_with_prefill: As Spec-Bench counts it: the ratio of the mean speeds over prompts,
            each taken over all its turns with their prefills.
    """

    task: str
    answers: int
    same_answers: int
    tokens_per_step: float
    tokens_per_second: float
    plain_tokens_per_second: float
    speedup: float
    speedup_with_prefill: float


class BenchResult(dict[str, TaskResult]):
    """Results by task, and last `"overall"`. It prints as a table, also in a notebook."""

    def __repr__(self) -> str:
        return display.text_table(self._cells())

    def _repr_html_(self) -> str:
        return display.html_table(self._cells())

    def _cells(self) -> list[list[str]]:
        lines = (map(str.format, _COLUMNS.values(), astuple(line)) for line in self.values())
        return [list(_COLUMNS), *map(list, lines)]


def bench(
    engine: Engine,
    prompts: Any,
    *,
    raw: bool = False,
    chat_template_kwargs: TemplateExtras = None,
    progress: Callable[[int], None] | None = None,
    **sampling: Any,
) -> BenchResult:
    """Answers each prompt alone, with the engine's drafter and then without it.

    The drafter's tables are empty at the first prompt. The engine is left as after `reset`.

    Args:
        engine: From `load`.
        prompts: A JSON Lines file; a list of prompts, conversations or rows like that file's; or
            a dictionary from task name to either. A row's `category` is its task, and all its
            `turns` are answered.
        raw: Whether to leave text out of the model's chat template.
        chat_template_kwargs: Extra variables of the template.
        progress: Called with the number of runs done, of two for each prompt.
        sampling: As for `Engine.generate`. `max_new_tokens` defaults to Spec-Bench's 1024,
            or to less where the turns would not fit.
    """
    rows = list(_rows(prompts))
    if not rows:
        raise ValueError("prompts is empty; pass at least one prompt.")
    settings, one_each = settings_per_prompt(sampling, len(rows))
    stated = engine.model.info.generation_config.get("temperature")
    with_own = [row.sampling(params.temperature, stated) for row, params in zip(rows, settings)]
    settings = [_replaced(*triple) for triple in zip(settings, with_own, rows)]
    if (samples := max(params.n for params in settings)) != 1:
        raise ValueError(f"n is {samples}, but bench times one answer at a time; leave it out.")
    progress = progress or (lambda done: None)

    def start(engine: Engine, prompt: Prompt, index: int) -> Iterator[tuple[int, Completion]]:
        params = settings[index]
        if params.max_new_tokens is UNSET:
            # Half of a short context is left for the turns' own text.
            turns = 1 + len(rows[index].later_turns())
            room = max(engine.max_length // (2 * turns) if turns > 1 else engine.max_length, 1)
            params = replace(params, max_new_tokens=min(SPEC_BENCH_NEW_TOKENS, room))
        with naming_rows(rows):
            return engine.completions(
                [prompt],
                chat_template_kwargs=chat_template_kwargs,
                first_index=index,
                params=[params] if one_each or "seed" in with_own[index] else params,
            )

    firsts, faults = [], []
    for index, row in enumerate(rows):  # Refuses every bad prompt before any runs.
        try:
            firsts.append(row.prompt_for(engine.tokenizer, raw=raw, extras=chat_template_kwargs))
            start(engine, firsts[-1], index)
        except ValueError as error:
            faults.append(str(error))
    refuse_rows(faults)

    drafted: list[Turns] = []
    for index, prompt in _timed_run(engine, firsts):
        drafted.append([answer for _, answer in start(engine, prompt, index)])
        for turn in rows[index].later_turns():
            prompt = _with_turn(prompt, drafted[-1][-1].text, turn)
            drafted[-1] += [answer for _, answer in start(engine, prompt, index)]
        progress(index + 1)

    plain_engine, plain = engine.plain(), []
    for index, turns in _timed_run(plain_engine, drafted):
        # The same inputs, even where sampling led an earlier turn elsewhere.
        runs = (start(plain_engine, turn.prompt_token_ids, index) for turn in turns)
        plain.append([answer for run in runs for _, answer in run])
        progress(len(rows) + index + 1)

    tasks = defaultdict(list)
    for row, pair in zip(rows, zip(drafted, plain)):
        tasks[row.task].append(pair)
    groups = {**tasks, OVERALL: list(zip(drafted, plain))}
    return BenchResult({task: _compare(task, *zip(*pairs)) for task, pairs in groups.items()})


def _replaced(params: SamplingParams, own: Mapping[str, Any], row: Row) -> SamplingParams:
    with row.naming():
        return replace(params, **own) if own else params


def _rows(prompts: Any, task: str = "prompts") -> Iterator[Row]:
    is_file_name = isinstance(prompts, str) and prompts.endswith((".jsonl", ".json"))
    if is_file_name or isinstance(prompts, os.PathLike):
        yield from read_rows(prompts)
    elif isinstance(prompts, Mapping):
        for name, members in prompts.items():
            for row in _rows(members, name):
                yield replace(row, data={**row.data, "category": name})
    else:
        holds_rows = is_conversation(prompts) and not {"role", "from"} & dict(prompts[0]).keys()
        for index, item in enumerate(prompts if holds_rows else as_list(prompts, "prompts")):
            data = item if isinstance(item, Mapping) else {"prompt": item}
            yield item if isinstance(item, Row) else Row(data, f"{task}[{index}]", task)


def _timed_run(engine: Engine, items: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """The numbered items, with the engine warm but blank before them and its memory freed after."""
    ids = engine.tokenizer.encode(_WARM_UP) if engine.tokenizer else [0] * 8
    engine.release_cache()
    engine.generate([ids[: engine.max_length // 2]], max_new_tokens=8, ignore_eos=True)
    engine.reset()
    yield from enumerate(items)
    engine.reset()


def _with_turn(prompt: Any, answer: str, turn: str) -> Prompt:
    if isinstance(prompt, str):
        return f"{prompt}{answer}\n\n{turn}"
    turns = {"role": "assistant", "content": answer}, {"role": "user", "content": turn}
    return Conversation([*prompt, *turns], getattr(prompt, "variables", {}))


def _compare(task: str, drafted: Sequence[Turns], plain: Sequence[Turns]) -> TaskResult:
    ours, theirs = ([answer for turns in side for answer in turns] for side in (drafted, plain))
    speed, plain_speed = _decoding_speed(ours), _decoding_speed(theirs)
    steps = [length for answer in ours for length in answer.stats.accepted_lengths]
    return TaskResult(
        task=task,
        answers=len(ours),
        same_answers=sum(a.token_ids == b.token_ids for a, b in zip(ours, theirs)),
        tokens_per_step=_ratio(sum(steps), len(steps)),
        tokens_per_second=speed,
        plain_tokens_per_second=plain_speed,
        speedup=_ratio(speed, plain_speed),
        speedup_with_prefill=_ratio(fmean(map(_speed, drafted)), fmean(map(_speed, plain))),
    )


def _decoding_speed(answers: Turns) -> float:
    tokens = sum(sum(answer.stats.accepted_lengths) for answer in answers)
    return _ratio(tokens, sum(answer.stats.decode_seconds for answer in answers))


def _speed(turns: Turns) -> float:
    seconds = sum(turn.stats.prefill_seconds + turn.stats.decode_seconds for turn in turns)
    return _ratio(sum(len(turn.token_ids) for turn in turns), seconds)


def _ratio(amount: float, total: float) -> float:
    return amount / total if total else 0.0
