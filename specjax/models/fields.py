"""Checked access to the values of a `config.json`."""

import sys
from collections.abc import Mapping
from typing import Any

# Far above any published model, yet low enough that a damaged config is refused at once.
MAX_SIZE = 2**31 - 1
MAX_LAYERS = 1024
MAX_EXPERTS = 4096
MAX_HEAD_DIM = 4096


class Fields:
    """A config's values by type. A null counts as absent, and a bad value is refused by name."""

    def __init__(self, values: Any, name: str = "the config") -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{name} is {values!r}; it must be a JSON object")
        self.values = {key: value for key, value in values.items() if value is not None}
        self.nulls = values.keys() - self.values.keys()

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key, default)
        if value is None:
            raise ValueError(f"{key} is missing")
        return value

    def size(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_SIZE
    ) -> int:
        return _checked_size(key, self.get(key, default), least, most)

    def sizes(
        self, key: str, layers: int, default: Any = None, *, least: int = 1, most: int = MAX_SIZE
    ) -> list[int]:
        """One size per layer, from an integer or a list."""
        return [_checked_size(key, v, least, most) for v in self.per_layer(key, layers, default)]

    def per_layer(self, key: str, layers: int, default: Any = None) -> list[Any]:
        value = self.get(key, default)
        if not isinstance(value, list | tuple):
            return [value] * layers
        if len(value) < layers:
            raise ValueError(f"{key} has {len(value)} entries; it needs {layers}, one per layer")
        return list(value[:layers])

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
            raise ValueError(f"{key} is {value!r}; it must be a positive number")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if key in self else None

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise ValueError(f"{key} is {value!r}; it must be true or false")
        return bool(value)

    def require(self, key: str, supported: Any) -> None:
        """Refuses a feature that the decoder lacks, unless the config leaves it off."""
        if self.values.get(key, supported) != supported:
            raise ValueError(f"{key} is {self.values[key]!r}; only {supported!r} is supported")


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The language model's keys, also where they are a section of a multimodal config."""
    if config.get("text_config") is None:
        return config
    inner, outer = Fields(config["text_config"], "text_config"), Fields(config)
    tied = {"tie_word_embeddings": True} if outer.flag("tie_word_embeddings") else {}
    return {
        **config,
        **inner.values,
        **tied,
        "model_type": config.get("model_type"),
        "text_config": None,
    }


def _checked_size(key: str, value: Any, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(f"{key} is {value!r}; it must be an integer from {least} to {most}")
    return value
