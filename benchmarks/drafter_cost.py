"""Each learned drafter's step as a multiple of a plain step, at real shapes with random weights.

Random weights show cost alone: they say nothing of acceptance or speed-up. Every row has a fixed
depth and size, so it does the work of a trained drafter. On an H100, give it Qwen/Qwen3-8B.
"""

import argparse

import jax
import numpy as np

import specjax
from benchmarks.step_cost import SAMPLING, step_seconds
from benchmarks.workload import print_header, print_row, random_prompts
from specjax.drafters.learned import KINDS, DrafterConfig, load_learned, random_network

# The published drafters' shapes: EAGLE-3 has 32,000 tokens, and block drafters read five taps.
DRAFT_VOCABULARY, BLOCK_TAPS = 32000, 5
# Each kind's depth, and the nodes of its tree. Its chain has as many nodes as it is deep.
SHAPES = {
    "eagle3": (5, 31),
    "multi_layer_eagle": (3, 15),
    "dflash": (15, 31),
    "dspark": (8, 31),
    "dflash2": (7, 31),
}


def published_shape(target: specjax.models.ModelConfig, kind: str) -> DrafterConfig:
    options: dict = {"sliding_window": None}
    if kind == "eagle3":
        options["draft_vocab_size"] = min(DRAFT_VOCABULARY, target.vocab_size)
    elif kind != "multi_layer_eagle":
        taps = np.linspace(2, target.num_layers - 2, BLOCK_TAPS).round()
        options["taps"] = sorted(set(map(int, taps)))
    return DrafterConfig.for_target(target, kind, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name, a folder or a config.json")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--chains-only", action="store_true")
    parser.add_argument("--sampling", choices=SAMPLING, default="greedy")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    model = specjax.load_model(args.model, dtype="bfloat16", random_weights=True)
    [prompt] = random_prompts(model, 1, args.context)

    title = f"{args.model} on {jax.devices()[0].device_kind}, batch 1, context {args.context}"
    title += f", {args.sampling}"
    print_header(title, ["Drafter", "Depth", "Drafts", "ms a step", "Plain steps"])
    plain = step_seconds(specjax.load(model, None), prompt, args.tokens, **SAMPLING[args.sampling])
    print_row("none", 0, 0, 1e3 * plain, 1.0)
    for kind in args.kinds:
        network = random_network(published_shape(model.config, kind), model)
        depth, nodes = SHAPES[kind]
        for name, top_k, drafts in [("chain", 1, depth), ("tree", None, nodes)]:
            if top_k == 1 or not args.chains_only:
                drafter = load_learned(network, depth=depth, top_k=top_k)
                engine = specjax.load(model, drafter, draft_tokens=drafts)
                seconds = step_seconds(engine, prompt, args.tokens, **SAMPLING[args.sampling])
                print_row(f"{kind} {name}", depth, drafts, 1e3 * seconds, seconds / plain)


if __name__ == "__main__":
    main()
