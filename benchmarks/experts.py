"""A one-token step with 64 experts and top-2, against a dense model of the same active size.

python -m benchmarks.experts [--transformers PYTHON_WITH_TORCH]
"""

import argparse
import json
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

import jax
from safetensors.numpy import save_file

import specjax
from benchmarks.peers.systems import Job, Run, specjax_system, transformers_system
from benchmarks.workload import machine, print_header, print_row
from specjax.models import named_tensors

WIDTH = 1024
DENSE = {
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 8192,
    "hidden_size": 1024,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "intermediate_size": 2 * WIDTH,
    "pad_token_id": 0,
}
EXPERTS = DENSE | {
    "model_type": "qwen3_moe",
    "num_experts": 64,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": WIDTH,
}
# Sampled, so that the tokens vary, and the experts with them.
JOB = Job([list(range(1, 17))] * 3, tokens=64, temperature=1.0, seed=0)
WARM_UP = Job(JOB.prompts[:1], tokens=4, temperature=1.0, seed=0)


def step_milliseconds(system: AbstractContextManager[Run]) -> float:
    with system as run:
        return min(1000 * answer.seconds / answer.decoded for answer in run(JOB))


def measure(config: dict, python: Path | None) -> list[float]:
    """specjax's time and, on the same weights, that of transformers."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        model = specjax.load_model(folder, random_weights=True)
        times = [step_milliseconds(specjax_system(model, None, WARM_UP))]
        if python:
            tensors = jax.device_get(named_tensors(model.blueprint(), model))
            save_file(tensors, Path(folder, "model.safetensors"))
            del model, tensors
            times.append(step_milliseconds(transformers_system(python, {"model": folder}, WARM_UP)))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transformers", type=Path, help="a Python with torch and transformers")
    python = parser.parse_args().transformers
    [dense], (experts, *peer) = measure(DENSE, None), measure(EXPERTS, python)
    print_header(f"A one-token step on {machine()}", ["Model", "System", "ms", "Against dense"])
    print_row("Dense", "specjax", dense, 1.0)
    for system, time in zip(["specjax", "transformers"], [experts, *peer]):
        print_row("64 experts, top 2", system, time, time / dense)


if __name__ == "__main__":
    main()
