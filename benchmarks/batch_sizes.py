"""Speed at each batch size as a multiple of plain decoding's, with nothing tuned."""

import time

import jax.numpy as jnp
import numpy as np

import specjax
from benchmarks.workload import Workload, arguments, machine, print_header, print_row

LONGEST_PROMPT = 64  # Short prompts, so that the time goes to decoding.


def always_wrong(tokens: jnp.ndarray, length: jnp.ndarray) -> jnp.ndarray:
    return jnp.zeros(8, jnp.int32)


def tokens_per_second(engine: specjax.Engine, prompts: list[list[int]], tokens: int) -> float:
    """Of the whole call, prefill included, from empty tables and without compilation."""
    started = time.perf_counter()
    engine.generate(prompts, max_new_tokens=tokens, ignore_eos=True)
    return len(prompts) * tokens / (time.perf_counter() - started)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--tokens", type=int, default=96, help="per prompt; a third above 16 rows")
    parser.add_argument("--rounds", type=int, default=3)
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
        tokens = args.tokens // (3 if size > 16 else 1)
        for engine in engines:
            engine.generate([[1]] * size, max_new_tokens=3, ignore_eos=True)
            engine.reset()
        rounds = []
        for _ in range(args.rounds):  # The engines take turns, since a machine's speed drifts.
            rounds.append([])
            for engine in engines:
                rounds[-1].append(tokens_per_second(engine, prompts, tokens))
                engine.reset()
        speeds = np.array(rounds)
        ratios = np.median(speeds[:, 1:] / speeds[:, :1], axis=0)
        print_row(size, np.median(speeds[:, 0]), *ratios)


if __name__ == "__main__":
    main()
