"""Counts CUDA errors in many prefills, while a second process keeps the same GPU busy.

    python -m benchmarks.shared_card CONFIG [--variant default-graphs+branches] [--attention xla]

An error ends its process's use of the GPU, so a new process goes on with the count. An interrupted
run still prints its row. Errors fail the run, unless they are a variant's.
"""

import argparse
import os
import re
import subprocess
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp

import specjax
from benchmarks.workload import print_header, print_row, random_prompts

PROMPTS_A_CALL = 20
CUDA_ERROR = re.compile(r"CUDA_ERROR_\w+|cudaError\w+|CUBLAS_STATUS_\w+")


def keep_busy() -> None:
    size = 64 if jax.default_backend() == "cpu" else 4096
    x = jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16)
    product = jax.jit(lambda x: jnp.tanh(x @ x))
    product(x).block_until_ready()
    print("busy", flush=True)
    while True:
        x = product(product(x)).block_until_ready()


def prefill(args: argparse.Namespace) -> None:
    """Prints a line for each prefill that succeeds. With one row, each is a step of its own."""
    model = specjax.load_model(args.model, random_weights=True)
    engine = specjax.load(model, None, batch_size=1, attention=args.attention)
    for left in range(args.prefills, 0, -PROMPTS_A_CALL):
        prompts = random_prompts(model, min(left, PROMPTS_A_CALL), args.length, seed=left)
        try:
            for _ in engine.completions(prompts, max_new_tokens=1, temperature=0.7):
                print("done", flush=True)
        except Exception:
            traceback.print_exc()
            os._exit(1)  # An orderly exit would wait for a device that no longer answers.


@contextmanager
def started(*arguments: str) -> Iterator[subprocess.Popen]:
    command = [sys.executable, "-m", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def supervise(args: argparse.Namespace) -> None:
    this = ["benchmarks.shared_card", *sys.argv[1:]]
    worker = ["benchmarks.variant", args.variant, *this] if args.variant else this
    done, errors = 0, Counter()
    columns = ["Variant", "Attention", "Prefills", "Failures", "Errors"]
    print_header(f"Prefills of {args.length} tokens on a shared card, {args.model}", columns)
    try:
        with started(*this, "--role=neighbour") as neighbour:
            while (line := neighbour.stdout.readline()) not in ("busy\n", ""):
                sys.stderr.write(line)
            while done < args.prefills and neighbour.poll() is None:
                left = f"--prefills={args.prefills - done}"
                with started(*worker, "--role=prefill", left) as process:
                    found = []
                    for line in process.stdout:
                        if line == "done\n":
                            done += 1
                        else:
                            found += CUDA_ERROR.findall(line)
                            sys.stderr.write(line)
                    # XLA also logs errors that it survives, so only those of a crash count.
                    if process.wait():
                        if not found:
                            raise SystemExit("The prefills failed, and not with a CUDA error.")
                        errors[found[-1]] += 1
                        done += 1
            if neighbour.poll() is not None:
                raise SystemExit(f"The second process ended early. {neighbour.stdout.read()}")
    finally:
        setting = args.variant or "none", args.attention or "default"
        print_row(*setting, done, errors.total(), ", ".join(errors))
    if errors and not args.variant:
        raise SystemExit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name, a folder or a config.json")
    parser.add_argument("--prefills", type=int, default=20_000)
    parser.add_argument("--length", type=int, default=200, help="tokens of a prompt")
    parser.add_argument("--variant", help="changes of benchmarks.variant")
    parser.add_argument("--attention")
    parser.add_argument("--role", help=argparse.SUPPRESS)
    args = parser.parse_args()
    # Two processes must fit on the card.
    os.environ |= {"XLA_CLIENT_MEM_FRACTION": "0.3"}
    {None: supervise, "prefill": prefill, "neighbour": lambda _: keep_busy()}[args.role](args)


if __name__ == "__main__":
    main()
