"""The sampling settings and the tokens of a batch of requests, as arrays."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax.hardware import AnyArray
from specjax.sampling.hashing import Stream, fold
from specjax.sampling.params import SamplingParams
from specjax.sampling.selection import SHORTLIST
from specjax.structures import PAD

# Requests that stay within these widths share one compiled step.
LIST_WIDTHS = {"bias_ids": 512, "bias_values": 512, "stop_ids": 64}
TOP_WIDTH = 20


class SamplingNeeds(NamedTuple):
    """What is static about some requests' settings, and so decides which programs serve them."""

    stages: frozenset[str] = frozenset()
    biases: int = LIST_WIDTHS["bias_ids"]
    stops: int = LIST_WIDTHS["stop_ids"]
    top: int = TOP_WIDTH

    def union(self, other: Self) -> Self:
        return type(self)(self.stages | other.stages, *map(max, self[1:], other[1:]))

    def covers(self, other: Self) -> bool:
        return self == other or self.union(other) == self


@register_dataclass
@dataclass(frozen=True)
class TokenHistory:
    """Each row's prompt and committed output. Whatever lies past `lengths` is ignored."""

    tokens: Int[AnyArray, "batch length"]
    lengths: Int[AnyArray, " batch"]
    prompt_lengths: Int[AnyArray, " batch"]


@register_dataclass
@dataclass(frozen=True)
class SamplingBatch:
    """One row of resolved `SamplingParams` per request.

    Attributes:
        temperature: 0 for a greedy row.
        top_k: 0 for no limit.
        bias_ids: The tokens that `bias_values` applies to, padded with -1.
        stop_ids: The tokens that end the row, padded with -1.
        min_lengths: Stop tokens are banned while the row, prompt included, is shorter than this.
        max_lengths: The row ends at this length, prompt included.
        key: What the row's noise depends on, besides position and token.
        shared_noise: Whether the row must get plain decoding's very tokens, not only their law.
        top_width: The static number of alternatives listed with each log-probability.
        stages: The optional stages to run, whichever rows use them. None decides at run time.
    """

    temperature: Float[Array, " batch"]
    top_k: Int[Array, " batch"]
    top_p: Float[Array, " batch"]
    min_p: Float[Array, " batch"]
    repetition_penalty: Float[Array, " batch"]
    presence_penalty: Float[Array, " batch"]
    frequency_penalty: Float[Array, " batch"]
    bias_ids: Int[Array, "batch biases"]
    bias_values: Float[Array, "batch biases"]
    stop_ids: Int[Array, "batch stops"]
    min_lengths: Int[Array, " batch"]
    max_lengths: Int[Array, " batch"]
    key: UInt32[Array, "batch 2"]
    shared_noise: Bool[Array, " batch"]
    wants_logprobs: Bool[Array, " batch"]
    processed_logprobs: Bool[Array, " batch"]
    top_width: int = field(default=TOP_WIDTH, metadata={"static": True})
    stages: frozenset[str] | None = field(default=None, metadata={"static": True})

    @classmethod
    def for_request(
        cls,
        params: SamplingParams,
        *,
        prompt_length: int,
        max_length: int,
        prompt_index: int = 0,
        sample_index: int = 0,
        entropy: int = 0,
        shared_noise: bool = False,
    ) -> Self:
        """A batch of one row, in NumPy arrays.

        Args:
            params: Settings that have been through `resolve`.
            prompt_length: The number of tokens in the prompt.
            max_length: The engine's limit on prompt and output together.
            prompt_index: Which prompt of the call this is. It changes the noise.
            sample_index: Which of the prompt's `n` samples this is. It changes the noise.
            entropy: Stands in for the seed of a request that has none.
            shared_noise: Forces sample-and-match verification on a request without a seed.
        """
        seeded = params.seed is not None
        bias = params.logit_bias or {}
        penalties = ("repetition_penalty", "presence_penalty", "frequency_penalty")
        floats = {
            name: getattr(params, name) for name in ("temperature", "top_p", "min_p", *penalties)
        }
        biases = [value if value > -1e30 else -np.inf for value in bias.values()]
        integers = {
            "top_k": params.top_k,
            "bias_ids": list(bias),
            "stop_ids": params.stop_token_ids,
        }
        flags = {
            "shared_noise": shared_noise or seeded or params.temperature == 0,
            "wants_logprobs": params.logprobs is not None,
            "processed_logprobs": params.logprobs_mode == "processed",
        }
        groups: list[tuple[dict[str, Any], type]] = [
            (floats | {"bias_values": biases}, np.float32),
            (integers, np.int32),
            (flags, np.bool_),
        ]
        row: dict[str, Any] = {
            name: _join(name, [np.array([value], dtype)])
            for values, dtype in groups
            for name, value in values.items()
        }
        row |= own_fields(params, prompt_length, max_length, prompt_index, sample_index, entropy)
        return cls(**row, top_width=_bucket(params.logprobs or 0, TOP_WIDTH))

    @classmethod
    def stack(cls, rows: Sequence[Self | None]) -> Self:
        """Join rows into a batch. `None` is a greedy row with no room."""
        filled = [vars(row or _IDLE) for row in rows]
        arrays = {name: _join(name, [row[name] for row in filled]) for name in ARRAY_FIELDS}
        return cls(**arrays, top_width=max(row["top_width"] for row in filled))

    def take(self, rows: Int[Array, " n"]) -> Self:
        return jax.tree.map(lambda array: array[rows], self)

    def uses(self, stage: str) -> Bool[AnyArray, " batch"]:
        """Which rows an optional stage may change."""
        return _STAGES[stage](self)

    def when(self, stage: str, run: Callable[[], Any], skip: Callable[[], Any]) -> Any:
        """`run()` if the batch has this stage, and else `skip()`."""
        if self.stages is None:
            return jax.lax.cond(self.uses(stage).any(), run, skip)
        return run() if stage in self.stages else skip()

    def without(self, stage: str) -> Self:
        """These settings with a static stage left out."""
        return dataclasses.replace(self, stages=self.stages and self.stages - {stage})

    def needs(self, *, prompt_logprobs: bool = False) -> SamplingNeeds:
        """Of a batch on the host."""
        used = [stage for stage in _STAGES if self.uses(stage).any()]
        stages = frozenset(used + ["prompt logprobs"] * prompt_logprobs)
        return SamplingNeeds(stages, self.bias_ids.shape[1], self.stop_ids.shape[1], self.top_width)

    def for_sampled_drafts(self, lengths: Int[Array, " batch"]) -> Self:
        """These settings with the noise that a sampled chain is drawn with.

        Rows with `shared_noise` keep theirs. The others get noise that no verifier uses, and that
        is new at every step: block verification looks at drafts that it then discards, so drawing
        them again with the same noise would bias the output.
        """
        fresh = fold(fold(self.key, Stream.DRAFT), lengths)
        return dataclasses.replace(self, key=jnp.where(self.shared_noise[:, None], self.key, fresh))


ARRAY_FIELDS = tuple(f.name for f in dataclasses.fields(SamplingBatch) if not f.metadata)

_STAGES: dict[str, Callable[[SamplingBatch], Any]] = {
    "penalties": lambda rows: (
        (rows.bias_ids[:, 0] >= 0)
        | (rows.min_lengths > 0)
        | (rows.repetition_penalty != 1)
        | (rows.presence_penalty != 0)
        | (rows.frequency_penalty != 0)
    ),
    "filters": lambda rows: (rows.top_k > 0) | (rows.top_p < 1) | (rows.min_p > 0),
    # For filters that may keep more tokens than the shortlist has.
    "search": lambda rows: (rows.top_k > SHORTLIST) | ((rows.top_k == 0) & (rows.top_p < 1)),
    "noise": lambda rows: rows.temperature > 0,
    "ratio": lambda rows: ~rows.shared_noise,
    "logprobs": lambda rows: rows.wants_logprobs,
}


def own_fields(
    params: SamplingParams,
    prompt_length: int,
    max_length: int,
    prompt_index: int,
    sample_index: int,
    entropy: int,
) -> dict[str, Any]:
    """The fields in which requests with the same settings differ. See `for_request`."""
    source = f"{entropy if params.seed is None else params.seed:x} {prompt_index} {sample_index}"
    key = np.frombuffer(hashlib.blake2b(source.encode(), digest_size=8).digest(), "<u4")
    least, most = params.min_new_tokens, params.max_new_tokens or max_length
    shortest = min(prompt_length + least, max_length) if least else 0
    return {
        "key": np.array([key], np.uint32),
        "min_lengths": np.array([shortest], np.int32),
        "max_lengths": np.array([min(prompt_length + most, max_length)], np.int32),
    }


def _bucket(size: int, smallest: int) -> int:
    return smallest if size <= smallest else 1 << (size - 1).bit_length()


def _join(name: str, rows: Sequence[np.ndarray]) -> Any:
    """Concatenate one field's rows, padding lists to a common bucket."""
    if name not in LIST_WIDTHS:
        return np.concatenate(rows) if len(rows) > 1 else rows[0]
    width = _bucket(max(row.shape[1] for row in rows), LIST_WIDTHS[name])
    joined = np.full((len(rows), width), PAD, rows[0].dtype)
    for target, row in zip(joined, rows):
        target[: row.shape[1]] = row[0]
    return joined


_IDLE = SamplingBatch.for_request(SamplingParams().resolve({}, 1), prompt_length=0, max_length=0)
