"""Speed at each batch size as a multiple of plain decoding's, with nothing tuned."""

import time

import jax.numpy as jnp

import specjax
from benchmarks.workload import Workload, arguments, machine, print_header, print_row

LONGEST_PROMPT = 64  # Short prompts, so that the time goes to decoding.


def always_wrong(tokens: jnp.ndarray, length: jnp.ndarray) -> jnp.ndarray:
    return jnp.zeros(8, jnp.int32)


def tokens_per_second(engine: specjax.Engine, prompts: list[list[int]], tokens: int) -> float:
    """Of the whole call, prefill included, from empty tables and without compilation."""
    engine.generate([[1]] * len(prompts), max_new_tokens=3, ignore_eos=True)
    engine.reset()
    started = time.perf_counter()
    answers = engine.generate(prompts, max_new_tokens=tokens, ignore_eos=True)
    compiling = max(answer.stats.compile_seconds for answer in answers)
    return len(prompts) * tokens / (time.perf_counter() - started - compiling)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--tokens", type=int, default=96, help="per prompt; a third above 16 rows")
    args = parser.parse_args()
    workload, model = Workload(args.model, args.files), specjax.load_model(args.model)
    drafters = {
        "lookup": "lookup",
        "draft model and lookup": [args.draft_model, "lookup"],
        "always wrong": always_wrong,
    }
    engines = [specjax.load(model, drafter) for drafter in (None, *drafters.values())]
    print_header(f"Batch sizes on {machine()}", ["Batch", "Plain tokens/s", *drafters])
    for size in args.sizes:
        prompts = workload.mixed(size, LONGEST_PROMPT)
        speeds = []
        for engine in engines:
            speeds.append(
                tokens_per_second(engine, prompts, args.tokens // (3 if size > 16 else 1))
            )
            engine.release_cache()
        print_row(size, speeds[0], *(speed / speeds[0] for speed in speeds[1:]))


if __name__ == "__main__":
    main()
