"""A plain step's share of memory bandwidth, and a lookup step's cost, with random weights.

Random weights show cost alone. On an H100, give it Llama-3.1-8B's config.json and
`--bandwidth 3350`.
"""

import argparse

import jax
import numpy as np

import specjax
from benchmarks.kernels import memory_bandwidth
from benchmarks.workload import print_header, print_row

SAMPLING = {"greedy": {}, "top-p": {"temperature": 0.6, "top_p": 0.9}}


def step_seconds(
    engine: specjax.Engine, prompt: list[int], tokens: int, **sampling: float
) -> float:
    sampling = {"temperature": 0, "seed": 0, "ignore_eos": True} | sampling
    engine.generate([prompt], max_new_tokens=4, **sampling)
    times = []
    for _ in range(3):
        engine.reset()
        [answer] = engine.generate([prompt], max_new_tokens=tokens, **sampling)
        times.append(answer.stats.decode_seconds / answer.stats.steps)
    engine.release_cache()
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name, a folder or a config.json")
    parser.add_argument("--bandwidth", type=float, help="GB/s; measured if left out, on a CPU")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--nodes", type=int, nargs="+", default=[16, 32])
    args = parser.parse_args()
    model = specjax.load_model(args.model, dtype="bfloat16", random_weights=True)
    config, bandwidth = model.config, args.bandwidth or memory_bandwidth() / 1e9
    # An embedding table of its own is not read, bar one row.
    table = 0 if config.tie_word_embeddings else 2 * config.vocab_size * config.hidden_size
    per_token = 2 * 2 * config.num_kv_layers * config.num_kv_heads * config.head_dim
    read = sum(x.nbytes for x in jax.tree.leaves(model)) - table
    read += per_token * (args.context + args.tokens // 2)
    prompt = np.random.default_rng(0).integers(config.vocab_size, size=args.context).tolist()

    title = f"{args.model} on {jax.devices()[0].device_kind}, {bandwidth:.0f} GB/s"
    print_header(title, ["Step", "Sampling", "ms", "Plain steps", "Share of bandwidth"])
    for label, sampling in SAMPLING.items():
        plain = None
        for nodes in (1, *args.nodes):
            engine = specjax.load(model, "lookup" if plain else None, draft_tokens=nodes - 1)
            seconds = step_seconds(engine, prompt, args.tokens, **sampling)
            name, plain = f"lookup, {nodes} nodes" if plain else "plain", plain or seconds
            print_row(name, label, 1e3 * seconds, seconds / plain, read / seconds / bandwidth / 1e9)


if __name__ == "__main__":
    main()
