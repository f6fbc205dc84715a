"""Speed at each batch size as a multiple of plain decoding's, with nothing tuned.

With `--random-weights`, a config.json is enough and the prompts are random. Such a model's text
says nothing about how often a drafter is right.
"""

import time
from functools import partial

import jax.numpy as jnp
import numpy as np

import specjax
from benchmarks.workload import (
    Workload,
    arguments,
    machine,
    print_header,
    print_row,
    random_prompts,
    undisturbed,
)

DRAFTERS = ("lookup", "model+lookup", "wrong")


def always_wrong(tokens: jnp.ndarray, length: jnp.ndarray) -> jnp.ndarray:
    return jnp.zeros(8, jnp.int32)


def tokens_per_second(engine: specjax.Engine, prompts: list[list[int]], tokens: int) -> float:
    """Of the whole call, prefill included."""
    started = time.perf_counter()
    engine.generate(prompts, max_new_tokens=tokens, ignore_eos=True)
    return len(prompts) * tokens / (time.perf_counter() - started)


def main() -> None:
    parser = arguments(__doc__, files="*")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--drafters", nargs="+", choices=[*DRAFTERS, "model"], default=DRAFTERS)
    # Short prompts, so that the time goes to decoding.
    parser.add_argument("--longest", type=int, default=64, help="tokens of a prompt")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 4, 16, 64])
    parser.add_argument("--tokens", type=int, default=96, help="per prompt; a third above 16 rows")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if bool(args.files) == args.random_weights:
        parser.error("give either files of prompts or --random-weights")
    model = specjax.load_model(args.model, random_weights=args.random_weights)
    draw = Workload(args.model, args.files).mixed if args.files else partial(random_prompts, model)
    known = {
        "lookup": ("lookup", "lookup"),
        "model": (args.draft_model, args.draft_model),
        "model+lookup": ("draft model and lookup", [args.draft_model, "lookup"]),
        "wrong": ("always wrong", always_wrong),
    }
    drafters = dict(known[name] for name in args.drafters)
    engines = [specjax.load(model, drafter) for drafter in (None, *drafters.values())]
    title = f"Batch sizes of {args.model} on {machine()}"
    title += ", random weights" if args.random_weights else ""
    print_header(title, ["Batch", "Plain tokens/s", *drafters])
    for size in args.sizes:
        prompts, tokens = draw(size, args.longest), args.tokens // (3 if size > 16 else 1)
        turns = [(e, partial(tokens_per_second, e, prompts, tokens)) for e in engines]
        # The engines take turns, since a machine's speed drifts.
        speeds = np.array([[undisturbed(*turn) for turn in turns] for _ in range(args.rounds)])
        ratios = np.median(speeds[:, 1:] / speeds[:, :1], axis=0)
        print_row(len(prompts), np.median(speeds[:, 0]), *ratios)


if __name__ == "__main__":
    main()
