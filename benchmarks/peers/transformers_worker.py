"""Answers jobs from standard input with transformers. It runs in the peers' own environment."""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM, logging
from transformers.generation import BaseStreamer

# Prompts of like length go together, since a batch pays for its padding.
BATCH_SIZE = 16


class Clock(BaseStreamer):
    """Notes when each run of tokens came. The first is the prompt, the second the prefill's."""

    def __init__(self) -> None:
        self.events: list[tuple[float, int]] = []

    def put(self, value: torch.Tensor) -> None:
        self.events.append((time.perf_counter(), value.numel()))

    def end(self) -> None:
        pass


def load(name: str, dtype: str, device: str) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()


def generate(model: torch.nn.Module, prompts: list[list[int]], options: dict) -> list[dict]:
    width, pad = max(map(len, prompts)), model.generation_config.pad_token_id
    ids = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    ids, mask, clock = ids.to(model.device), mask.to(model.device), Clock()
    rows = model.generate(ids, attention_mask=mask, streamer=clock, **options)[:, width:].tolist()
    _, (start, _), *steps = clock.events
    timing = {
        "decoded": sum(count for _, count in steps),
        "seconds": clock.events[-1][0] - start,
        "steps": len(steps),
    }
    end = model.generation_config.eos_token_id
    return [{"token_ids": r[: r.index(end) + 1] if end in r else r, **timing} for r in rows]


def main() -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    setting = json.loads(sys.argv[1])
    placement = setting.pop("dtype"), setting.pop("device", "cpu")
    model = load(setting.pop("model"), *placement)
    setting["use_cache"] = True  # SmolLM3's config turns it off.
    batch_size = setting.pop("batch_size", BATCH_SIZE)
    if "assistant_model" in setting:
        setting["assistant_model"] = load(setting["assistant_model"], *placement)
    for job in map(json.loads, sys.stdin):
        torch.manual_seed(job["seed"] or 0)
        options = setting | {"max_new_tokens": job["tokens"], "do_sample": job["temperature"] > 0}
        if job["temperature"]:
            options |= {"temperature": job["temperature"], "top_k": 0}
        size = batch_size if job["together"] else 1
        prompts = sorted(job["prompts"], key=len) if job["together"] else job["prompts"]
        batches = (prompts[i : i + size] for i in range(0, len(prompts), size))
        answers = [answer for batch in batches for answer in generate(model, batch, options)]
        print(json.dumps(answers), flush=True)


if __name__ == "__main__":
    main()
