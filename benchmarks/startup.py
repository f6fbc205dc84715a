"""Seconds from the start of a process to its first token, with and without programs on disk.

With `--random-weights`, a config.json is enough. Subtract the first row to leave the weights out.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.workload import TARGET, print_header, print_row

QUESTION = "Explain, step by step, how a canal lock lifts a boat."
LOAD = (
    "import specjax; specjax.load_model({model!r}, random_weights={random}); print(1, flush=True)"
)
GENERATE = """
import specjax
engine = specjax.load({model!r}, {drafter!r}, random_weights={random})
if engine.tokenizer:
    next(engine.stream([{{"role": "user", "content": {question!r}}}]))
else:
    engine.generate([list(range(40))], max_new_tokens=1)
print(1, flush=True)
"""


def first_output(command: list[str], cache: str) -> float:
    """Seconds to the first byte that a process writes."""
    started, environment = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": cache}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)  # It would make a cold start warm.
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, env=environment
        ) as process,
    ):
        if not process.stdout.read(1):
            errors.seek(0)
            raise SystemExit(f"{command} wrote nothing:\n{errors.read()}")
        elapsed = time.perf_counter() - started
        process.terminate()
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=TARGET)
    parser.add_argument("--drafter", nargs="+", default=["lookup"])
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    # The hub's own cache stays where it is.
    cache_home = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    os.environ.setdefault("HF_HOME", f"{cache_home}/huggingface")
    fields = vars(args) | {"random": args.random_weights, "question": QUESTION}
    commands = {
        "A script that only loads the model": ["-c", LOAD.format(**fields)],
        "A script's first token": ["-c", GENERATE.format(**fields)],
    }
    if not args.random_weights:
        drafters = [f"--drafter={name}" for name in args.drafter]
        command = ["-m", "specjax", "generate", QUESTION, "--model", args.model, *drafters]
        commands["The command's first token"] = command
    times = {label: [] for label in commands}
    for _ in range(args.repeats):
        for label, command in commands.items():
            with tempfile.TemporaryDirectory() as cache:
                times[label].append([first_output([sys.executable, *command], cache) for _ in "cw"])

    print_header(f"Start-up of {args.model}", ["Process", "Cold, s", "Warm, s", "Warm / loading"])
    loading = None
    for label, pairs in times.items():
        cold, warm = map(statistics.median, zip(*pairs))
        loading = loading or warm
        print_row(label, cold, warm, warm / loading)


if __name__ == "__main__":
    main()
