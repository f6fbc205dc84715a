"""What int8 weights gain in plain decoding, and what they cost in perplexity.

python -m benchmarks.int8 spec_bench.jsonl
"""

import argparse
import math
from functools import partial

import jax
import numpy as np

import specjax
from benchmarks.workload import TARGET, Workload, machine, print_header, print_row, undisturbed

NEW_TOKENS = 32


def measure(model: str, quantize: str | None, prompt: list[int], texts: list[list[int]]) -> tuple:
    """Gigabytes of weights, tokens a second, and the log-probability of each token of `texts`."""
    engine = specjax.load(model, None, quantize=quantize, batch_size=1)
    gigabytes = sum(leaf.nbytes for leaf in jax.tree.leaves(engine.model)) / 1e9
    greedy = {"max_new_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
    answer = partial(engine.generate, [prompt], **greedy)
    speed = max(undisturbed(engine, answer)[0].stats.tokens_per_second for _ in range(3))
    scored = engine.generate(texts, max_new_tokens=1, prompt_logprobs=True)
    engine.reset()  # The next engine needs the memory and the cores.
    return gigabytes, speed, np.concatenate([text.prompt_logprobs[1:] for text in scored])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", help="JSON Lines prompts; the longest are scored")
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--passages", type=int, default=8, help="how many, of 256 tokens each")
    options = parser.parse_args()
    workload = Workload(options.model, options.files)
    texts = [passage[:256] for passage in workload.passages(options.passages)]

    columns = ["Weights", "GB", "Tokens/s", "Speed-up", "Perplexity", "Mean change of a logprob"]
    print_header(f"{options.model} on {machine()}, {sum(map(len, texts))} tokens scored", columns)
    results = [measure(options.model, form, workload.warm_up, texts) for form in (None, "int8")]
    _, own_speed, own_logprobs = results[0]
    for name, (gigabytes, speed, logprobs) in zip(["As stored", "int8"], results):
        change = f"{np.abs(logprobs - own_logprobs).mean():.3f}"
        print_row(name, gigabytes, speed, speed / own_speed, math.exp(-logprobs.mean()), change)


if __name__ == "__main__":
    main()
