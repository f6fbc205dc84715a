"""What the engine's benchmarks share: the models, the prompts and Markdown tables."""

import argparse
import os
import platform
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np

from specjax.checkpoints import Checkpoint, Tokenizer
from specjax.decoding import Engine
from specjax.models import Decoder
from specjax.prompts import as_conversation, read_rows

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Run before any timing. It shares no topic with the evaluation prompts.
WARM_UP = "List a few uses of a garden shed."

T = TypeVar("T")


def arguments(description: str | None, files: str = "+") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("files", nargs=files, help="JSON Lines prompts: Spec-Bench, HumanEval")
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--draft-model", default=DRAFT_MODEL)
    return parser


class Workload:
    """Prompts by task, as token ids, so that every system reads the very same input."""

    def __init__(
        self, model: str, files: Iterable[str], share: slice = slice(None), **variables: object
    ) -> None:
        """Only the `share` of each task's prompts is used. `variables` go to the chat template."""
        self._variables = variables
        self.tokenizer = Tokenizer.from_checkpoint(Checkpoint(model))
        self.warm_up = self.chat(WARM_UP)
        tasks = defaultdict(list)
        for file in files:
            for row in read_rows(file):
                tasks[row.task].append(row.prompt())
        self._tasks = {task: list(map(self.chat, own[share])) for task, own in tasks.items()}

    def chat(self, prompt: str) -> list[int]:
        return self.tokenizer.encode_chat(as_conversation(prompt), **self._variables)

    def everything(self) -> list[tuple[str, list[int]]]:
        return [(task, ids) for task, prompts in self._tasks.items() for ids in prompts]

    def spread(self, per_task: int) -> list[tuple[str, list[int]]]:
        """Evenly spaced prompts of each task, with the tasks taking turns."""
        return [
            (task, prompts[(2 * i + 1) * len(prompts) // (2 * per_task)])
            for i in range(per_task)
            for task, prompts in self._tasks.items()
        ]

    def mixed(self, count: int, longest: int = 10**9) -> list[list[int]]:
        """`count` different prompts, of all the tasks that have some within `longest` tokens."""
        for per_task in range(1, count + 1):
            found = {tuple(ids): ids for _, ids in self.spread(per_task) if len(ids) <= longest}
            if len(found) >= count:
                break
        return list(found.values())[:count]

    def passages(self, count: int) -> list[list[int]]:
        """Long prompts without their openings, so that no system finds a prefix cached."""
        prompts = sorted((ids for _, ids in self.spread(count)), key=len)
        return [ids[len(self.warm_up) :] for ids in prompts[-count:]]


def random_prompts(model: Decoder, count: int, length: int, seed: int = 0) -> list[list[int]]:
    random = np.random.default_rng(seed)
    return random.integers(model.config.vocab_size, size=(count, length)).tolist()


def undisturbed(engine: Engine, measure: Callable[[], T]) -> T:
    """Runs `measure`, and then `reset`, until the engine compiles nothing meanwhile."""
    programs = engine._scheduler.runner.programs.ready
    while True:
        known, result = len(programs), measure()
        engine.reset()
        if len(programs) == known:
            return result


def machine() -> str:
    if (device := jax.devices()[0]).platform != "cpu":
        return device.device_kind
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {k.strip(): v.strip() for k, _, v in (line.partition(":") for line in lines)}
    name = fields.get("model name", platform.processor())
    return f"{name} (family {fields.get('cpu family', '?')}), {os.cpu_count()} cores"


def print_row(*cells: object) -> None:
    texts = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(texts) + " |", flush=True)


def print_header(title: str, columns: Sequence[str]) -> None:
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))
