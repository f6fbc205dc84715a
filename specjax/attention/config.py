"""The settings of `flash_attention`."""

import math
from dataclasses import dataclass, field
from numbers import Integral, Real


@dataclass(frozen=True)
class FlashAttentionConfig:
    """Hashable, so that it can be a static argument of `jax.jit`.

    Attributes:
        block_size_m: Queries per tile. None takes the back end's choice for the head size.
        block_size_n: Keys per tile, likewise.
        is_causal: Whether a query sees no later key. With unequal lengths the ends are aligned.
        dropout: The chance that an attention weight is dropped.
        scale: What the scores are multiplied by. None means `1 / sqrt(head size)`.
        long_inputs: Whether the back end's choice is its larger tiling, for long inputs.
    """

    block_size_m: int | None = None
    block_size_n: int | None = None
    is_causal: bool = False
    dropout: float = 0.0
    scale: float | None = None
    long_inputs: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("block_size_m", "block_size_n"):
            if getattr(self, name) is not None:
                check_size(name, getattr(self, name))
        if not (isinstance(self.dropout, Real) and 0 <= self.dropout < 1):
            raise ValueError(f"dropout is {self.dropout!r}; use a number from 0 to below 1.")
        scale = self.scale
        if scale is not None and not (isinstance(scale, Real) and 0 < scale < math.inf):
            raise ValueError(f"scale is {scale!r}; use a positive Python number or None.")

    @classmethod
    def causal(cls, scale: float | None = None) -> "FlashAttentionConfig":
        """Each query sees the keys up to its own."""
        return cls(is_causal=True, scale=scale)

    @classmethod
    def bidirectional(cls, scale: float | None = None) -> "FlashAttentionConfig":
        """Each query sees every key."""
        return cls(scale=scale)

    @classmethod
    def long_sequence(cls, scale: float | None = None) -> "FlashAttentionConfig":
        """Causal, with each back end's tiles for inputs of many thousand tokens."""
        return cls(is_causal=True, scale=scale, long_inputs=True)

    def tiles_or(self, usual: tuple[int, int], long: tuple[int, int]) -> tuple[int, int]:
        """The block sizes, with a back end's choices in place of None."""
        block_m, block_n = long if self.long_inputs else usual
        return self.block_size_m or block_m, self.block_size_n or block_n


def check_size(name: str, size: object) -> None:
    """Raises ValueError unless `size` is a positive integer."""
    if not isinstance(size, Integral) or int(size) < 1:
        raise ValueError(f"{name} is {size!r}; use a positive integer.")
