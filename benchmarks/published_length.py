"""Tokens per second from a measured step time and EAGLE-3's published accepted length.

It is a quotient and no end-to-end run: the weights are random, and the lengths were measured by
others, for Llama-3.1-8B-Instruct on MT-Bench. Give it that model's config.json.
"""

import argparse
from typing import NamedTuple

import specjax
from benchmarks.drafter_cost import published_shape
from benchmarks.step_cost import step_seconds
from benchmarks.workload import machine, print_header, print_row, random_prompts
from specjax.drafters.learned import load_learned, random_network


class Published(NamedTuple):
    """As SGLang counts: `nodes` includes the root, and `length` the target's own token."""

    depth: int
    top_k: int
    nodes: int
    length: float
    source: str


# Its comment of 2025-03-10 gives the depth. The width and size are of SGLang's other examples.
SGLANG = "[SGLang](https://github.com/sgl-project/sglang/pull/4247); top-k and nodes are assumed"
# The entries of lmsys/sglang-EAGLE3-LLaMA3.1-Instruct-8B.
SPECFORGE = (
    "[SpecForge](https://github.com/sgl-project/SpecForge/blob/a6b6b023"
    "/docs/spec_bundle/public/raw_data/data.json)"
)
PUBLISHED = (
    Published(8, 8, 64, 5.39, SGLANG),
    Published(7, 1, 8, 3.91, SPECFORGE),
    Published(5, 8, 64, 4.68, SGLANG),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name, a folder or a config.json")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    model = specjax.load_model(args.model, dtype="bfloat16", random_weights=True)
    network = random_network(published_shape(model.config, "eagle3"), model)
    [prompt] = random_prompts(model, 1, args.context)

    title = "Published accepted length over measured step time, not an end-to-end run"
    title += f": {args.model} on {machine()}, random weights, context {args.context}"
    columns = ["Depth", "Top-k", "Nodes", "Published length", "Source", "Measured ms a step"]
    print_header(title, [*columns, "Derived tokens/s"])
    for case in PUBLISHED:
        drafter = load_learned(network, depth=case.depth, top_k=case.top_k)
        engine = specjax.load(model, drafter, draft_tokens=case.nodes - 1)
        seconds = step_seconds(engine, prompt, args.tokens)
        print_row(*case, 1e3 * seconds, case.length / seconds)


if __name__ == "__main__":
    main()
