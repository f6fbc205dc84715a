"""The host's time for each request of a large batch, with a stub in the place of the device.

The stub's step takes no time and gives each row one token of real text. JAX's dispatch is left out.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import specjax
from benchmarks.workload import DRAFT_MODEL, machine, print_header, print_row
from specjax.checkpoints import Checkpoint
from specjax.decoding.programs import Programs
from specjax.decoding.sizes import StepShape
from specjax.decoding.step import Outcome
from specjax.sampling import Verdict

TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def stub(key: Any, text: np.ndarray) -> Any:
    random = np.random.default_rng(0)

    def step(weights: Any, state: Any, inputs: Any) -> Any:
        rows, shape = inputs[1], inputs[1].reads.shape
        slots, never = np.zeros((*shape, key.drafts + 1), np.int32), np.zeros(shape, bool)
        ids = slots + text[random.integers(len(text), size=(*shape, 1))]
        # A chunk that fills the step is not its prompt's last.
        last = ((rows.reads > 0) & ~rows.decoding).sum(axis=1, keepdims=True) - 1
        is_cut = (np.arange(key.rows) == last) & (
            rows.reads.sum(axis=1, keepdims=True) == key.reads
        )
        counts = ((rows.reads > 0) & ~is_cut).astype(np.int32)
        ids[np.arange(key.drafts + 1) >= counts[..., None]] = -1
        top = np.zeros((*slots.shape, key.needs.top), np.int32)
        verdict = Verdict(ids, counts, slots, never, ~never, 0.0 * slots, top, top)
        return state, Outcome(verdict, np.zeros((shape[0], key.reads)), never[:, 0])

    return step if isinstance(key, StepShape) else lambda weights, state, inputs: ([0], ())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default=DRAFT_MODEL)
    parser.add_argument("--requests", type=int, default=1024)
    parser.add_argument("--replicas", type=int, default=1, help="that share the 256 rows")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.replicas)
    mesh = jax.make_mesh((args.replicas,), ("data",)) if args.replicas > 1 else None
    source = Checkpoint(args.tokenizer)
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "tokenizer.json").write_bytes((source.folder / "tokenizer.json").read_bytes())
        (Path(name) / "config.json").write_text(json.dumps(source.config | TINY))
        model = specjax.load_model(name, random_weights=True, mesh=mesh)
    text = np.array(
        model.info.tokenizer.encode((Path(__file__).parents[1] / "README.md").read_text())
    )
    random = np.random.default_rng(0)
    prompts = [random.choice(text, random.integers(20, 100)).tolist() for _ in range(args.requests)]

    print_header(
        f"{args.requests} requests, 256 at a time, on {machine()}", ["Case", "ms a request"]
    )
    with mock.patch.object(Programs, "build", lambda _, key: stub(key, text)):
        engine = specjax.load(model, batch_size=256, max_length=2048)
        for label, options in {"Text": {}, "With logprobs": {"logprobs": 0}}.items():
            params = [
                specjax.SamplingParams(max_new_tokens=random.integers(80, 400), **options)
                for _ in prompts
            ]
            times = []
            for _ in range(3):
                engine.reset()
                started = time.perf_counter()
                engine.generate(prompts, params=params)
                times.append(time.perf_counter() - started)
            print_row(label, 1e3 * min(times) / args.requests)


if __name__ == "__main__":
    main()
