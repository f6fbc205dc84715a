"""Runs every GPU check and benchmark, or the named parts, and prints Markdown rows."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu import shapes, toy
from benchmarks.gpu.parts import EVALUATION_FILES, TRAINING_FILES, all_parts
from benchmarks.gpu.runner import Runner

DEVICE = "import jax; print(f'{jax.devices()[0].device_kind}, jax {jax.__version__}')"


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="by default, all")
    add("--list", action="store_true", help="show the parts")
    add("--toy", action="store_true", help="toy sizes on a CPU, with inputs of its own")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder that holds it")
    add("--data", type=Path, default=Path(), help="the folder of the prompt files")
    add("--work", type=Path, default=Path("runs/gpu"), help="for programs and the trained drafter")
    add("--output", type=Path, help="for results.md and log.txt; by default the work folder")
    add("--peer-python", default=sys.executable, help="has torch and transformers")
    add("--seconds", type=float, default=480, help="the limit of each part")
    return parser


def prepare(args: argparse.Namespace) -> Runner:
    output = args.output or args.work
    for folder in (args.work, output):
        folder.mkdir(parents=True, exist_ok=True)
    shapes.write_configs(args.work, args.toy)
    environment = {
        "JAX_PLATFORMS": "cpu" if args.toy else "cuda,cpu",
        # specjax keeps its programs there too, and XLA what it has tuned.
        "JAX_COMPILATION_CACHE_DIR": str(args.work.resolve() / "programs"),
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "",  # JAX refuses it beside the name that parts set.
    }
    if args.toy:
        toy.write_model(Path(args.model))
        toy.write_prompts(args.data / name for name in (*EVALUATION_FILES, *TRAINING_FILES))
        quick = "JAX_DISABLE_MOST_OPTIMIZATIONS", "TORCHDYNAMO_DISABLE", "OMP_NUM_THREADS"
        environment |= dict.fromkeys(quick, "1")
    return Runner(output, args.seconds, environment, args.peer_python, args.toy)


def main() -> None:
    parser = arguments()
    args = parser.parse_intermixed_args()
    if args.toy:
        args.data = args.work = args.work / "toy"
        args.model = str(args.work / "model")
    parts = {part.name: part for part in all_parts(args)}
    if unknown := [name for name in args.parts if name not in parts]:
        parser.error(f"there is no part {unknown[0]!r}; see --list")
    if args.list:
        print("\n".join(f"{name:26}{part.about}" for name, part in parts.items()))
        return
    runner = prepare(args)
    # In a process of its own, which gives the GPU's memory back.
    ask = [sys.executable, "-c", DEVICE]
    device = subprocess.run(ask, env=os.environ | runner.environment, stdout=subprocess.PIPE)
    if device.returncode or (device.stdout.startswith(b"cpu") and not args.toy):
        raise SystemExit("JAX finds no GPU. On a CPU, add --toy.")
    for number in (signal.SIGINT, signal.SIGTERM):  # So that the running part ends too.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    runner.say(f"\n# {'Toy sizes on ' if args.toy else ''}{device.stdout.decode()}")
    raise SystemExit(not runner.run_all(parts[name] for name in args.parts or parts))


if __name__ == "__main__":
    main()
