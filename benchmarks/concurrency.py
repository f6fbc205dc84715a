"""Eight calls at once against one call of eight, and a batch's last row against that row alone.

With `--random-weights`, a config.json is enough, and streams are left out.
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import specjax
from benchmarks.workload import (
    TARGET,
    machine,
    print_header,
    print_row,
    random_prompts,
    undisturbed,
)

TOPICS = ("tides", "bread", "bridges", "bees", "glaciers", "violins", "lenses", "compost")


def side_by_side(engine: specjax.Engine, prompts: list[Any], tokens: int) -> dict[str, Callable]:
    sampling = {"max_new_tokens": tokens, "ignore_eos": True, "temperature": 0}
    generate, stream = (partial(call, **sampling) for call in (engine.generate, engine.stream))

    async def read(prompt: Any) -> list[str]:
        return [piece async for piece in stream(prompt)]

    async def read_all() -> list[list[str]]:
        return await asyncio.gather(*map(read, prompts))

    def in_threads() -> list[Any]:
        with ThreadPoolExecutor(len(prompts)) as threads:
            return list(threads.map(generate, prompts))

    def submitted() -> list[Any]:
        return [future.result() for future in [engine.submit(p, **sampling) for p in prompts]]

    ways = {"One call": lambda: generate(prompts), "Threads": in_threads, "Futures": submitted}
    if engine.tokenizer:
        ways["Streams"] = lambda: list(map(list, [stream(prompt) for prompt in prompts]))
        ways["Async streams"] = lambda: asyncio.run(read_all())
    return ways


def last_row(engine: specjax.Engine, prompt: list[int], rows: int, tokens: int) -> float:
    """Seconds a step of one long answer, once the short ones beside it have ended."""
    lengths = [tokens, *[4] * (rows - 1)]
    params = [specjax.SamplingParams(max_new_tokens=n, ignore_eos=True) for n in lengths]
    prompts = [prompt, *([index] for index in range(1, rows))]
    ends = [(time.perf_counter(), a) for _, a in engine.completions(prompts, params=params)]
    long = ends[-1][1].stats
    if rows == 1:
        return long.decode_seconds / long.steps
    return (ends[-1][0] - ends[-2][0]) / (long.steps - max(a.stats.steps for _, a in ends[:-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=TARGET)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--rows", type=int, default=64, help="of the batch that drains")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    model = specjax.load_model(args.model, random_weights=args.random_weights)
    engine = specjax.load(model)
    prompts = random_prompts(model, len(TOPICS), 32)
    if tokenizer := engine.tokenizer:
        questions = ([{"role": "user", "content": f"Write about {topic}."}] for topic in TOPICS)
        prompts = list(map(tokenizer.encode_chat, questions))

    def compare(title: str, unit: str, engine: specjax.Engine, ways: dict[str, Callable]) -> None:
        times = {label: [] for label in ways}
        for _ in range(args.repeats):
            for label, seconds in ways.items():
                times[label].append(undisturbed(engine, seconds))
        print_header(f"{title}, on {machine()}", ["Case", unit, "Ratio"])
        medians = {label: statistics.median(runs) for label, runs in times.items()}
        for label, median in medians.items():
            print_row(label, median, median / next(iter(medians.values())))

    def timed(function: Callable) -> float:
        started = time.perf_counter()
        function()
        return time.perf_counter() - started

    ways = {k: partial(timed, f) for k, f in side_by_side(engine, prompts, args.tokens).items()}
    compare("Eight prompts", "s", engine, ways)
    # Plain decoding, so that every step is alike.
    plain, sizes = engine.plain(), {"Alone": 1, f"Last of {args.rows}": args.rows}
    step = partial(last_row, plain, prompts[0], tokens=2 * args.tokens)
    compare("One row", "ms a step", plain, {k: lambda n=n: 1e3 * step(n) for k, n in sizes.items()})


if __name__ == "__main__":
    main()
