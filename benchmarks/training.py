"""Times a training step (forward, backward, update) in specjax and in speculators.

    python -m benchmarks.training [PYTHON] [--kinds eagle3 dspark]

PYTHON is an interpreter with torch and speculators 0.9.0. Both get the same exported drafter,
tokens and target states, and compute in bf16 on float32 weights. speculators dumps the target's
states beforehand, so the target's pass is timed apart. On a CPU without bf16 instructions torch is
far slower in that type, which its Muon always uses: add `--dtype float32 --optimizer adamw`.
"""

import argparse
import json
import multiprocessing
import shutil
import tempfile
from pathlib import Path

import jax
from flax import nnx
from safetensors.numpy import save_file

from benchmarks.speculators_check import (
    export_for_peer,
    fresh_network,
    peer_loss,
    random_batch,
    run_peer,
)
from benchmarks.timing import milliseconds
from benchmarks.workload import DRAFT_MODEL, machine, print_header, print_row
from specjax.checkpoints import load_model
from specjax.models import Decoder, named_tensors
from specjax.training.config import OptimizerSettings
from specjax.training.objectives import create_objective
from specjax.training.optimizer import create_optimizer
from specjax.training.teacher import Teacher, target_states
from specjax.training.trainer import Frozen, Programs

KINDS = ("eagle3", "dflash", "dspark", "dflash2")


def random_target(config: str, dtype: str, folder: Path) -> Decoder:
    """Of a target, speculators reads only the tensors outside its layers."""
    folder.mkdir()
    shutil.copy(config, folder / "config.json")
    target = load_model(folder, dtype=dtype, random_weights=True)
    tensors = named_tensors(target.blueprint(), target)
    outer = {name: tensor for name, tensor in tensors.items() if ".layers." not in name}
    save_file(jax.device_get(outer), folder / "model.safetensors")
    return target


def time_kind(kind: str, args: argparse.Namespace, folder: Path) -> tuple[str, float, float]:
    """The device, and the milliseconds of the drafter's step and of the target's pass."""
    if args.model.endswith(".json"):
        target = random_target(args.model, args.dtype, folder / "target")
    else:
        target = load_model(args.model, dtype=args.dtype)
    reduced = {} if kind == "dflash2" else {"draft_vocab_size": args.draft_vocab_size}
    network = fresh_network(target, kind, **reduced)
    # One anchor in 16 tokens, as in speculators' defaults.
    anchors = (args.documents * (args.prompt + args.answer) + 15) // 16
    objective = create_objective(peer_loss(anchors), network.config)
    batch = jax.device_put(random_batch(objective, args.documents, args.prompt, args.answer))
    states = export_for_peer(folder, network, target, batch)
    graph, weights, buffers = nnx.split(network, nnx.Param, ...)
    frozen = Frozen(Teacher.of(target, network.draft_token_ids), graph, buffers)
    settings = OptimizerSettings(name=args.optimizer)
    optimizer = create_optimizer(settings, lambda _: 1e-3, target.dtype)
    programs = Programs(objective, optimizer, weights, single_pass=True)
    state, gradient = programs.start(weights)

    def step() -> jax.Array:
        nonlocal state, gradient
        gradient, _ = programs.accumulate(gradient, state.weights, frozen, batch, states)
        state, gradient, norm = programs.update(state, gradient)
        return norm

    taps = (*network.config.taps, target.config.num_layers)
    calls = step, lambda: target_states(target, batch.packed, taps)
    return machine(), *(milliseconds(call, jax.block_until_ready) for call in calls)


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", nargs="?", help="without it, only specjax is timed")
    parser.add_argument("--model", default=DRAFT_MODEL, help="a config.json gives random weights")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["eagle3", "dspark"])
    parser.add_argument("--documents", type=int, default=8)
    parser.add_argument("--prompt", type=int, default=94, help="tokens in each document")
    parser.add_argument("--answer", type=int, default=160, help="tokens in each document")
    parser.add_argument("--draft-vocab-size", type=int, default=8192)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--optimizer", choices=["muon", "adamw"], default="muon")
    return parser


def main() -> None:
    args = arguments().parse_args()
    tokens = args.documents * (args.prompt + args.answer)

    def rate(time: float) -> str:
        return f"{1000 * tokens / time:,.0f}"

    title = f"Training tokens per second, {tokens:,} a step, {args.model}"
    print_header(title, ["Kind", "Device", "specjax", "speculators", "Ratio", "The target's pass"])
    for kind in args.kinds:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            # JAX gives a device's memory back only when its process ends.
            with multiprocessing.get_context("spawn").Pool(1) as process:
                device, ours, target_pass = process.apply(time_kind, (kind, args, folder))
            peer = "", ""
            if args.python:
                (folder / "setting.json").write_text(json.dumps([args.dtype, args.optimizer]))
                run_peer(args.python, "time", [folder])
                theirs = json.loads((folder / "peer.json").read_text())
                peer = rate(theirs), theirs / ours
        print_row(kind, device, rate(ours), *peer, rate(target_pass))


if __name__ == "__main__":
    main()
