"""Stand-ins for the real model and the prompt files."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models

WEIGHTS = Path(__file__).parents[2] / "tests/golden/targets/llama"
TEMPLATE = "{% for m in messages %}{{ m.content }}\n{% endfor %}>"


def write_model(folder: Path) -> None:
    """A tiny reference checkpoint, with a token for each character."""
    shutil.copytree(WEIGHTS, folder, dirs_exist_ok=True)
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    tokenizer = Tokenizer(models.BPE({chr(i): i for i in range(size)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "generation_config.json").write_text('{"eos_token_id": 2, "pad_token_id": 2}')


def write_prompts(files: Iterable[Path]) -> None:
    for file in files:
        texts = (f"Of {file.stem}, what is the {n}th line, and what follows?" for n in range(8))
        file.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
