"""Times each feature through Python and through the command line, on a small and a large model."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

import specjax
from benchmarks.workload import DRAFT_MODEL, TARGET, machine, print_header, print_row
from specjax.drafters import learned

QUESTION = "Explain, step by step, how a canal lock lifts a boat."
LONG_PROMPT = " ".join(f"Entry {i}: the gauge read {i * 37 % 101} mm." for i in range(60))
TOKENS, DRAFTS = 32, 5
# Options are compared per step with fixed drafts, since they change the text.
OPTIONS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top 5 logprobs": {"logprobs": 5},
    "top-p 0.9": {"top_p": 0.9, "seed": 0},
    "repetition penalty": {"repetition_penalty": 1.1},
}
SPECJAX = (sys.executable, "-m", "specjax")


def seconds(function: Callable[[], Any]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def run(*command: Any) -> str:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout.decode()


def through_python(name: str) -> dict[str, float]:
    started, model = time.perf_counter(), specjax.load_model(name)
    figures = {"Load, s": time.perf_counter() - started}
    engine, chat = specjax.load(model, draft_tokens=DRAFTS), [{"role": "user", "content": QUESTION}]
    sampling = {"max_new_tokens": TOKENS, "ignore_eos": True}
    engine.chat([chat], **sampling)
    for option, settings in OPTIONS.items():
        engine.reset()
        stats = engine.chat([chat], **sampling, **settings)[0].stats
        figures[f"Step, {option}, ms"] = 1e3 * stats.decode_seconds / stats.steps
    for label, call in (("Generate", engine.chat), ("Stream", engine.stream)):
        engine.reset()
        figures[f"{label} {TOKENS} tokens, s"] = seconds(lambda c=call: list(c(chat, **sampling)))
    [answer] = engine.generate(LONG_PROMPT, max_new_tokens=1)
    figures["Long prompt, tokens/s"] = len(answer.prompt_token_ids) / answer.stats.prefill_seconds
    config = learned.DrafterConfig.for_target(model.config, "eagle3")
    network = jax.block_until_ready(learned.create_network(config, model, jax.random.key(0)))
    with tempfile.TemporaryDirectory() as folder:
        figures["Export, s"] = seconds(lambda: learned.save_network(network, model, Path(folder)))
    return figures


def through_command_line(name: str) -> dict[str, float]:
    generate = (*SPECJAX, "generate", "--model", name)
    figures = {}

    def stats(prompt: str, **settings: Any) -> dict[str, Any]:
        flags = (f"--{key.replace('_', '-')}={value}" for key, value in settings.items())
        return json.loads(run(*generate, prompt, "--json", "--ignore-eos", *flags))

    for option in ("greedy", "top 5 logprobs", "top-p 0.9"):
        own = stats(QUESTION, max_new_tokens=TOKENS, draft_tokens=DRAFTS, **OPTIONS[option])[
            "stats"
        ]
        figures[f"Step, {option}, ms"] = 1e3 * own["decode_seconds"] / own["steps"]
    answer = stats(LONG_PROMPT, max_new_tokens=1, draft_tokens=DRAFTS)
    figures["Long prompt, tokens/s"] = answer["prompt_tokens"] / answer["stats"]["prefill_seconds"]
    return figures


def training_start(name: str, folder: Path) -> float:
    """Seconds from `specjax train` to the metrics of its first steps."""
    row = {"input_ids": list(range(10, 138)), "loss_mask": [1] * 128}
    (folder / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 8)
    config = {"target": name, "drafter": "eagle3", "data": ["rows.jsonl"], "steps": 1}
    config |= {"output": str(folder / "run"), "sequence_length": 128}
    (folder / "train.yaml").write_text(json.dumps(config))
    metrics, started = folder / "run/metrics.jsonl", time.perf_counter()
    command = (*SPECJAX, "train", folder / "train.yaml")
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not (metrics.exists() and metrics.stat().st_size):
            assert process.poll() is None, "training failed"
            time.sleep(0.05)
        process.kill()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[DRAFT_MODEL, TARGET])
    models = parser.parse_args().models
    print_header(f"Start-up on {machine()}", ["Command", "s"])
    commands = {
        "specjax --help": (*SPECJAX, "--help"),
        "import specjax": (sys.executable, "-c", "import specjax"),
        "from specjax import load": (sys.executable, "-c", "from specjax import load"),
    }
    for label, command in commands.items():
        print_row(f"`{label}`", min(seconds(lambda c=command: run(*c)) for _ in range(3)))

    columns = {}
    for name in models:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["JAX_COMPILATION_CACHE_DIR"] = folder  # Empty, for the commands alone.
            shell = through_command_line(name)
            shell["Training's first step, s"] = training_start(name, Path(folder))
        size = name.rpartition("/")[2]
        columns |= {f"{size}, Python": through_python(name), f"{size}, command": shell}
    print_header("Features", ["Feature", *columns])
    for feature in dict.fromkeys(feature for column in columns.values() for feature in column):
        print_row(feature, *(column.get(feature, "") for column in columns.values()))


if __name__ == "__main__":
    main()
