"""A checkpoint's generation settings, with a user's changes."""

from collections.abc import Mapping
from typing import Any

from specjax.checkpoints.files import GENERATION_CONFIG, Checkpoint, read_json
from specjax.checkpoints.tokenizer import Tokenizer
from specjax.models.fields import Fields, text_config
from specjax.sampling.defaults import GENERATION_KEYS

_LIBRARY_MAX_LENGTH = 20  # Old releases of transformers wrote this default into configs.


def read_generation(checkpoint: Checkpoint, changes: Mapping[str, Any] | None) -> dict[str, Any]:
    """Without `generation_config.json`, the same keys are taken from `config.json`."""
    path = checkpoint.find(GENERATION_CONFIG)
    if path.exists():
        stated = read_json(path)
    else:
        stated = {
            key: value for key, value in _config(checkpoint).items() if key in GENERATION_KEYS
        }
    if stated.get("max_length") == _LIBRARY_MAX_LENGTH:
        del stated["max_length"]
    if changes is None:
        return stated
    if not isinstance(changes, Mapping):
        raise ValueError(f"generation_config is {changes!r:.80}; pass a dictionary of changes")
    if unknown := [key for key in changes if key not in GENERATION_KEYS and key not in stated]:
        raise ValueError(
            f"generation_config has the key {unknown[0]!r}; use {', '.join(GENERATION_KEYS)}"
        )
    return stated | dict(changes)


def end_tokens(
    checkpoint: Checkpoint,
    generation: Mapping[str, Any],
    tokenizer: Tokenizer | None,
    vocab_size: int,
) -> tuple[int, ...]:
    """A chat fine-tune often states its end token in the tokenizer alone. vLLM stops there too."""
    stated = generation.get("eos_token_id", _config(checkpoint).get("eos_token_id"))
    ids = list(stated) if isinstance(stated, list | tuple) else [] if stated is None else [stated]
    if any(type(token) is not int for token in ids):
        raise ValueError(
            f"eos_token_id of {checkpoint.name} is {stated!r}; use an id or a list of ids"
        )
    ids.append(tokenizer.special_token_id("eos_token") if tokenizer else None)
    return tuple(dict.fromkeys(i for i in ids if i is not None and 0 <= i < vocab_size))


def _config(checkpoint: Checkpoint) -> dict[str, Any]:
    """For generation, a multimodal config's outer keys come first, as in transformers."""
    return {**text_config(checkpoint.config), **Fields(checkpoint.config).values}
