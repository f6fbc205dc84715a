"""What the engine's benchmarks share: the models, the prompts and Markdown tables."""

import argparse
import os
import platform
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax

from specjax.checkpoints import Checkpoint, Tokenizer
from specjax.prompts import as_conversation, read_rows

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Run before any timing. It shares no topic with the evaluation prompts.
WARM_UP = "List a few uses of a garden shed."


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("files", nargs="+", help="JSON Lines prompts: Spec-Bench, HumanEval")
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--draft-model", default=DRAFT_MODEL)
    return parser


class Workload:
    """Prompts by task, as token ids, so that every system reads the very same input."""

    def __init__(self, model: str, files: Iterable[str]) -> None:
        self.tokenizer = Tokenizer.from_checkpoint(Checkpoint(model))
        self.warm_up = self.chat(WARM_UP)
        self._tasks = defaultdict(list)
        for file in files:
            for row in read_rows(file):
                self._tasks[row.task].append(row.prompt())

    def chat(self, prompt: str) -> list[int]:
        return self.tokenizer.encode_chat(as_conversation(prompt))

    def everything(self) -> list[tuple[str, list[int]]]:
        return [(task, self.chat(p)) for task, prompts in self._tasks.items() for p in prompts]

    def spread(self, per_task: int) -> list[tuple[str, list[int]]]:
        """Evenly spaced prompts of each task, with the tasks taking turns."""
        return [
            (task, self.chat(prompts[(2 * i + 1) * len(prompts) // (2 * per_task)]))
            for i in range(per_task)
            for task, prompts in self._tasks.items()
        ]

    def mixed(self, count: int, longest: int = 10**9) -> list[list[int]]:
        """`count` prompts of all the tasks that have some of at most `longest` tokens."""
        for per_task in range(1, count + 1):
            prompts = [ids for _, ids in self.spread(per_task) if len(ids) <= longest]
            if len(prompts) >= count:
                break
        return prompts[:count]

    def passages(self, count: int) -> list[list[int]]:
        """Long prompts without their openings, so that no system finds a prefix cached."""
        prompts = sorted((ids for _, ids in self.spread(count)), key=len)
        return [ids[len(self.warm_up) :] for ids in prompts[-count:]]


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
