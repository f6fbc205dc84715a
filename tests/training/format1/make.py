"""Wrote `runs.zip` with commit 864a40a: PYTHONPATH=THAT_CLONE python tests/training/format1/make.py

`answering` was stopped while it generated answers, and `training` after two steps. `unbroken` has
the answers and metrics of the whole run.
"""

import json
import shutil
import tempfile
from pathlib import Path

from specjax.training import read_config, train

HERE = Path(__file__).parent


def config(output, **changes):
    """Format 1 hashes the target's name, so it is relative to the clone's root."""
    settings = {
        "target": "tiny",
        "drafter": {"kind": "dflash", "num_layers": 1, "block_size": 4},
        "data": [HERE / "prompts.jsonl"],
        "steps": 4,
        "output": output,
        "sequence_length": 32,
        "batch_size": 2,
        "loss": {"max_anchors": 8},
        "optimizer": {"schedule": "constant", "warmup": 0},
        "generation": {"seed": 5, "stop_token_ids": [7], "logit_bias": {7: -9}},
        "held_out": 0.25,
    }
    target = {"target": "tests/golden/drafters/targets/qwen3"}
    return read_config(settings | changes).model_copy(update=target)


def remove(folder, *patterns):
    for path in [path for pattern in patterns for path in folder.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def main(root):
    rows = (json.dumps({"prompt": [3, 4, 5, last]}) + "\n" for last in range(10, 14))
    (HERE / "prompts.jsonl").write_text("".join(rows))
    export = ("config.json", "model.safetensors")
    training = train(config(root / "training", steps=2)).output
    remove(training, *export)

    answering = shutil.copytree(training, root / "answering")
    remove(answering, "checkpoints", "metrics.jsonl", "data/*/answers.[it]*")
    [journal] = answering.glob("data/*/answers.jsonl")
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(lines[:2]) + lines[2][:20])

    unbroken = train(config(shutil.copytree(training, root / "unbroken"))).output
    remove(unbroken, "checkpoints", "run.*", "data/*/*.tokens", "data/*/*.npy", *export)
    shutil.make_archive(str(HERE / "runs"), "zip", root)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
