"""What a request returns."""

from dataclasses import dataclass, field
from typing import Literal

from specjax import display


@dataclass(frozen=True, repr=False)
class Stats:
    """How a completion was decoded. Only `compile_seconds` includes compilation.

    The first new token comes from the prefill, so `accepted_lengths` sums to one less than the
    number of new tokens. Times are wall times of the steps that the request took part in.
    """

    accepted_lengths: list[int]
    compile_seconds: float
    prefill_seconds: float
    decode_seconds: float
    max_drafts: int = 0
    """The most drafts that the engine gives a row in one step."""

    @property
    def steps(self) -> int:
        """Target passes after the prefill."""
        return len(self.accepted_lengths)

    @property
    def tokens_per_step(self) -> float:
        return sum(self.accepted_lengths) / self.steps if self.steps else 0.0

    @property
    def tokens_per_second(self) -> float:
        return sum(self.accepted_lengths) / self.decode_seconds if self.steps else 0.0

    @property
    def acceptance_by_position(self) -> list[float]:
        """The share of steps that accepted at least 1, 2, ... `max_drafts` drafts."""
        return [
            sum(length > position for length in self.accepted_lengths) / max(self.steps, 1)
            for position in range(1, self.max_drafts + 1)
        ]

    def __repr__(self) -> str:
        return (
            f"Stats(steps={self.steps}, tokens_per_step={self.tokens_per_step:.2f}, "
            f"tokens_per_second={self.tokens_per_second:.1f}, "
            f"prefill_seconds={self.prefill_seconds:.2f}, "
            f"compile_seconds={self.compile_seconds:.2f})"
        )


@dataclass(frozen=True)
class Completion:
    """One answer. A stop token or stop string stays in `token_ids` and is left out of `text`.

    `pieces` is `text` token by token, and `from_draft` says which tokens were accepted drafts.
    Without a tokenizer the text is empty.
    """

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int] = field(repr=False)
    finish_reason: Literal["stop", "length"]
    logprobs: list[float] | None = field(repr=False)
    top_logprobs: list[dict[int, float]] | None = field(repr=False)
    prompt_logprobs: list[float | None] | None = field(repr=False)
    pieces: list[str] = field(repr=False)
    from_draft: list[bool] = field(repr=False, compare=False)
    stats: Stats = field(compare=False)

    def _repr_html_(self) -> str:
        pieces = self.pieces if any(self.pieces) else [f"{token} " for token in self.token_ids]
        return display.coloured_html(pieces, self.from_draft, self.stats.tokens_per_step)
