"""Trains a drafter by a recipe of configs/, with its files elsewhere, and prints what it reached.

An interrupted run resumes, and a finished one is left alone.
"""

import argparse
import time
from pathlib import Path

import yaml

import specjax
from benchmarks.workload import machine, print_header, print_row
from specjax.checkpoints.files import WEIGHTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the recipe's files")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--changes", type=yaml.safe_load, default={}, help="keys, as YAML")
    args = parser.parse_args()
    if (args.output / WEIGHTS).exists():
        print(f"\n{args.output} is already trained.")
        return
    recipe = yaml.safe_load(args.recipe.read_text()) | args.changes
    data = [file | {"path": args.data / file["path"]} for file in recipe["data"]]
    started = time.perf_counter()
    result = specjax.train(recipe | {"target": args.model, "data": data, "output": args.output})
    columns = ["Steps", "Seconds since the last start", "`eal`", "Tokens/step of a chain"]
    print_header(f"{args.recipe.name} on {machine()}", columns)
    seconds = time.perf_counter() - started
    print_row(result.steps, seconds, result.metrics["eal"], result.tokens_per_step)


if __name__ == "__main__":
    main()
