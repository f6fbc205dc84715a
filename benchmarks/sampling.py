"""Time verification and a drafter's use of the logits pipeline under each sampling option.

    python -m benchmarks.sampling

Verification gets a chain of 31 drafts, of which 3 are accepted. The drafter's call processes 8
rows of logits, adds noise and takes the best 8 tokens of each.
"""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.workload import machine, print_header, print_row
from specjax import sampling
from specjax.structures import SpecDecodeMetadata, SpeculativeProposals

VOCAB, DRAFTS, ACCEPTED, LENGTH = 49_152, 31, 3, 2048
OPTIONS: dict[str, dict[str, Any]] = {
    "Greedy": {},
    "Temperature": {"temperature": 1.0},
    "Top-k 50, top-p 0.9": {"top_k": 50, "top_p": 0.9},
    "Top-p that keeps most of the vocabulary": {"top_p": 0.999},
    "Penalties and bias": {"repetition_penalty": 1.1, "logit_bias": {7: -1.0}},
    "Top 20 logprobs": {"logprobs": 20},
}


@jax.jit
def verify(logits: Any, metadata: Any, proposals: Any, settings: Any, history: Any) -> Any:
    scores = sampling.score_logits(logits, metadata, proposals, settings, history)
    return sampling.verify(proposals, scores, settings, history, active=np.ones(1, bool))


@jax.jit
def draft(logits: Any, settings: Any, history: Any) -> Any:
    processed = sampling.process_logits(logits, settings, history)
    positions = history.lengths[:, None]
    return sampling.top_candidates(sampling.add_noise(processed, settings, positions), 8)


def milliseconds(function: Callable[..., Any], *arguments: Any) -> float:
    arguments = jax.device_put(arguments)
    times = []
    for _ in range(21):
        start = time.perf_counter()
        jax.block_until_ready(function(*arguments))
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    random = np.random.default_rng(0)
    logits = random.normal(size=(DRAFTS + 1, VOCAB)).astype(np.float32)
    logits[:, 0] = 16  # Token 0 has a probability of 0.99.
    drafts = [0] * ACCEPTED + [1] * (DRAFTS - ACCEPTED)
    proposals = SpeculativeProposals(np.array([drafts]))
    metadata = SpecDecodeMetadata.from_drafts([drafts])
    tokens = random.integers(1, VOCAB, (1, LENGTH))
    history = sampling.TokenHistory(tokens, np.array([LENGTH // 2]), np.array([LENGTH // 4]))

    title = f"Sampling on {machine()}"
    print_header(title, ["Option", "Verification, ms", "Branch-free, ms", "Drafter's call, ms"])
    for name, options in OPTIONS.items():
        params = sampling.SamplingParams(**options).resolve({}, VOCAB)
        settings = sampling.SamplingBatch.for_request(
            params, prompt_length=LENGTH // 4, max_length=LENGTH, entropy=1
        )
        assert verify(logits, metadata, proposals, settings, history).counts == ACCEPTED + 1
        verifying = milliseconds(verify, logits, metadata, proposals, settings, history)
        drafting = milliseconds(draft, logits[None, :8], settings, history)
        static = dataclasses.replace(settings, stages=settings.needs().stages)
        straight = milliseconds(verify, logits, metadata, proposals, static, history)
        print_row(name, verifying, straight, drafting)


if __name__ == "__main__":
    main()
