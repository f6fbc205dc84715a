"""A plain step's share of memory bandwidth, and a lookup step's cost, with random weights.

Random weights show cost alone. On a GPU, give it Llama-3.1-8B's config.json.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import specjax
from benchmarks.kernels import memory_bandwidth
from benchmarks.workload import print_header, print_row, random_prompts, undisturbed
from specjax.models import Decoder, count_bytes
from specjax.models.experts import MixtureOfExperts

SAMPLING = {"greedy": {}, "top-p": {"temperature": 0.6, "top_p": 0.9}}
# GB/s, as NVIDIA specifies them.
BANDWIDTHS = {
    "NVIDIA H100 80GB HBM3": 3350,
    "NVIDIA H200": 4800,
    "NVIDIA B200": 8000,
    "NVIDIA A100-SXM4-80GB": 2039,
    "NVIDIA L40S": 864,
    "NVIDIA L4": 300,
}


def step_timer(
    engine: specjax.Engine, prompt: list[int], tokens: int, **sampling: float
) -> Callable[[], float]:
    """Warms the engine up, and gives a function that measures the seconds of its step."""
    sampling = {"temperature": 0, "seed": 0, "ignore_eos": True} | sampling
    # A short answer leaves the device idle while XLA times its kernels.
    engine.generate([prompt], max_new_tokens=4, **sampling)
    engine.reset()

    def measure() -> float:
        [answer] = engine.generate([prompt], max_new_tokens=tokens, **sampling)
        return answer.stats.decode_seconds / answer.stats.steps

    return measure


def step_seconds(
    engine: specjax.Engine, prompt: list[int], tokens: int, **sampling: float
) -> float:
    timer = step_timer(engine, prompt, tokens, **sampling)
    return min(undisturbed(engine, timer) for _ in range(3))


def device_bandwidth() -> float:
    """In GB/s. NaN for an accelerator that is not listed."""
    if (device := jax.devices()[0]).platform == "cpu":
        return memory_bandwidth() / 1e9
    return BANDWIDTHS.get(device.device_kind, math.nan)


def bytes_read(model: Decoder, length: int) -> float:
    """By a plain step, which skips the experts not chosen and the tables that only embed.

    A recurrent state counts twice, since it is written too.
    """
    config, size = model.config, count_bytes(model)
    size -= 0 if config.tie_word_embeddings else count_bytes(model.embed_tokens)
    size -= count_bytes(model.layer_inputs.table) if model.layer_inputs else 0
    for _, module in nnx.iter_graph(model):
        if isinstance(module, MixtureOfExperts):
            unused = 1 - module.config.top_k / module.config.count
            size -= unused * count_bytes((module.gate_up_proj, module.down_proj))
    for layer in config.layers:
        if layer.owns_kv:
            slots = min(length, layer.window or length)
            size += 2 * 2 * layer.mixer.num_kv_heads * layer.mixer.head_dim * slots
        elif not layer.attention:
            size += 2 * 4 * layer.mixer.value_heads * layer.mixer.key_dim * layer.mixer.value_dim
    return size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="hub names, folders or config.json files")
    parser.add_argument(
        "--bandwidth", type=float, help="GB/s; else looked up, or measured on a CPU"
    )
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--nodes", type=int, nargs="*", default=[16, 32])
    parser.add_argument("--sampling", nargs="+", choices=SAMPLING, default=list(SAMPLING))
    parser.add_argument("--rounds", type=int, default=3, help="in which all steps take turns")
    parser.add_argument("--attention")
    parser.add_argument("--quantize")
    args = parser.parse_args()
    options = {"dtype": "bfloat16", "quantize": args.quantize, "random_weights": True}
    models = {name: specjax.load_model(name, **options) for name in args.models}
    timers = {}
    for name, label, nodes in product(models, args.sampling, (1, *args.nodes)):
        [prompt] = random_prompts(models[name], 1, args.context)
        settings = {"draft_tokens": nodes - 1, "attention": args.attention}
        settings |= {"batch_size": 1, "max_length": args.context + args.tokens}
        engine = specjax.load(models[name], "lookup" if nodes > 1 else None, **settings)
        timers[name, label, nodes] = step_timer(engine, prompt, args.tokens, **SAMPLING[label])
        undisturbed(engine, timers[name, label, nodes])
    # A shared machine's bandwidth drifts, so each time goes with what was measured next to it.
    runs, probes = defaultdict(list), defaultdict(list)
    for _, name in product(range(args.rounds), models):
        probes[name].append(args.bandwidth or device_bandwidth())
        for case in (case for case in timers if case[0] == name):
            runs[case].append(timers[case]())

    bandwidths = np.array(list(probes.values()))
    title = f"{jax.devices()[0].device_kind}, {bandwidths.min():.0f} to {bandwidths.max():.0f} GB/s"
    title += f", context {args.context}, {args.quantize or 'bfloat16'} weights"
    title += f", {args.attention} attention" if args.attention else ""
    print_header(title, ["Model", "Step", "Sampling", "ms", "Plain steps", "Share of bandwidth"])
    for (name, label, nodes), found in runs.items():
        seconds, plain, bandwidth = map(np.array, (found, runs[name, label, 1], probes[name]))
        share = (
            bytes_read(models[name], args.context + args.tokens // 2) / seconds / bandwidth / 1e9
        )
        step = f"lookup, {nodes} nodes" if nodes > 1 else "plain"
        medians = np.median([1e3 * seconds, seconds / plain, share], axis=1)
        print_row(Path(name).name.removesuffix(".json"), step, label, *medians)


if __name__ == "__main__":
    main()
