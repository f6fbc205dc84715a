"""The options of `load` that shape an engine."""

from dataclasses import dataclass
from numbers import Integral
from typing import get_args

from specjax.decoding.shapes import MAX_DRAFTS
from specjax.sampling import Rule

_RANGES = {
    "max_length": (2, None),
    "batch_size": (1, None),
    "cache_bytes": (1, None),
    "draft_tokens": (0, MAX_DRAFTS),
}


@dataclass(frozen=True)
class EngineSettings:
    """None leaves a choice to the engine."""

    max_length: int | None = None
    batch_size: int | None = None
    cache_bytes: int | None = None
    draft_tokens: int | None = None
    verifier: Rule | None = None
    attention: str | None = None

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name)) is None:
                continue
            is_whole = isinstance(value, Integral) or (isinstance(value, float) and value % 1 == 0)
            if not is_whole or isinstance(value, bool) or not least <= value <= (most or value):
                allowed = f"from {least} to {most}" if most else f"of at least {least}"
                raise ValueError(f"{name} is {value!r:.80}; use None or an integer {allowed}.")
            vars(self)[name] = int(value)
        if self.verifier not in (None, *get_args(Rule)):
            raise ValueError(f"verifier is {self.verifier!r}; use None or one of {get_args(Rule)}.")
