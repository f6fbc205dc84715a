"""Times a training step (forward, backward, update) in specjax and in speculators.

    python -m benchmarks.training PYTHON [--kinds eagle3 dspark]

PYTHON is an interpreter with torch and speculators 0.9.0. Both get the same exported drafter,
tokens and target states, and compute in bf16 on float32 weights. speculators dumps the target's
states beforehand, so the target's pass is timed apart. On a CPU without bf16 instructions torch is
far slower in that type, which its Muon always uses: add `--dtype float32 --optimizer adamw`.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
from flax import nnx

from benchmarks.speculators_check import export_for_peer, fresh_network, random_batch, run_peer
from benchmarks.workload import DRAFT_MODEL, machine, print_header, print_row
from specjax.checkpoints import load_model
from specjax.models import Decoder
from specjax.training.config import LossSettings, OptimizerSettings
from specjax.training.objectives import create_objective
from specjax.training.optimizer import create_optimizer
from specjax.training.teacher import Teacher, target_states
from specjax.training.trainer import Frozen, Programs

DRAFTERS = {
    "eagle3": {"draft_vocab_size": 8192},
    "dflash": {"draft_vocab_size": 8192},
    "dspark": {"draft_vocab_size": 8192},
    "dflash2": {},
}
PROMPT, ANSWER = 94, 160


def best_seconds(function: Callable[[], object]) -> float:
    """The first call compiles."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready(function())
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def time_kind(
    target: Decoder, kind: str, documents: int, optimizer: str, folder: Path
) -> tuple[float, float]:
    """The seconds of the drafter's step and of the target's pass."""
    network = fresh_network(target, kind, **DRAFTERS[kind])
    # One anchor in 16 tokens, as in speculators' defaults.
    objective = create_objective(LossSettings(max_anchors=16 * documents), network.config)
    batch = random_batch(objective, documents, PROMPT, ANSWER)
    states = export_for_peer(folder, network, target, batch)
    graph, weights, buffers = nnx.split(network, nnx.Param, ...)
    frozen = Frozen(Teacher.of(target, network.draft_token_ids), graph, buffers)
    programs = Programs(
        objective,
        create_optimizer(OptimizerSettings(name=optimizer), lambda _: 1e-3, target.dtype),
        weights,
    )
    state, gradient = programs.start(weights)

    def step() -> jax.Array:
        nonlocal state, gradient
        gradient, _ = programs.accumulate(gradient, state.weights, frozen, batch, states)
        state, gradient, norm = programs.update(state, gradient)
        return norm

    taps = (*network.config.taps, target.config.num_layers)
    return best_seconds(step), best_seconds(lambda: target_states(target, batch.packed, taps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("--model", default=DRAFT_MODEL)
    parser.add_argument("--kinds", nargs="+", choices=DRAFTERS, default=["eagle3", "dspark"])
    parser.add_argument("--documents", type=int, default=8, help=f"of {PROMPT + ANSWER} tokens")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--optimizer", choices=["muon", "adamw"], default="muon")
    args = parser.parse_args()
    target, tokens = load_model(args.model, dtype=args.dtype), args.documents * (PROMPT + ANSWER)
    title = f"Training tokens per second, {tokens:,} a step, {args.model}, {machine()}"
    print_header(title, ["Kind", "specjax", "speculators", "Ratio", "The target's pass"])
    for kind in args.kinds:
        with tempfile.TemporaryDirectory() as folder:
            ours, target_pass = time_kind(
                target, kind, args.documents, args.optimizer, Path(folder)
            )
            Path(folder, "setting.json").write_text(json.dumps([args.dtype, args.optimizer]))
            run_peer(args.python, "time", [Path(folder)])
            theirs = json.loads(Path(folder, "peer.json").read_text())
        rates = [f"{tokens / seconds:,.0f}" for seconds in (ours, theirs, target_pass)]
        print_row(kind, *rates[:2], f"{theirs / ours:.2f}", rates[2])


if __name__ == "__main__":
    main()
