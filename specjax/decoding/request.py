"""One sample of one prompt, from its admission to its `Completion`."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from specjax.checkpoints.text import TextBuilder
from specjax.decoding.completion import Completion, Stats
from specjax.sampling import SamplingBatch, SamplingNeeds, SamplingParams, Verdict
from specjax.structures import SpeculativeProposals

if TYPE_CHECKING:
    from specjax.decoding.calls import Call


@dataclass(eq=False, slots=True)
class Request:
    """`tokens` is the prompt and then the answer. Until `done`, only the scheduler changes it."""

    name: str
    index: int
    prompt: list[int]
    prompt_key: bytes
    params: SamplingParams
    sampling: SamplingBatch
    needs: SamplingNeeds
    text: TextBuilder
    prompt_logprobs: list[float | None] | None
    """Those known so far, in a list that the prompt's samples share."""
    max_drafts: int

    call: Call = field(init=False)
    tokens: array[int] = field(init=False)
    max_length: int = field(init=False)
    watched: bool = field(init=False)
    """Its text is needed token by token. Otherwise it is decoded at the end, which is faster."""
    done: bool = False
    finish_reason: Literal["stop", "length"] | None = None
    error: BaseException | None = None
    proposals: SpeculativeProposals | None = None

    replica: int = 0
    seat: int = 0
    pages: list[int] = field(default_factory=list)
    outgrows_pages_at: int = 0
    prefill_end: int = 0
    unread: int = 0
    """The tokens that no launched step reads: of its prompt, or of its text after preemption."""
    prefilled: int = 0
    save_points: list[int] = field(default_factory=list)
    """The lengths at which its state is worth keeping for other requests."""

    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    step_lengths: list[int] = field(default_factory=list)
    ends_in_draft: bool = False
    ends_in_stop_token: bool = False
    compile_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    charged_until: float = 0.0

    def __post_init__(self) -> None:
        self.tokens = array("i", self.prompt)
        if total := getattr(self.params, "total_length", None):
            self._limit_to(total)
        self.max_length = int(self.sampling.max_lengths[0])
        self.watched = bool(self.params.stop)

    def _limit_to(self, total: int) -> None:
        if len(self.prompt) >= total:
            raise ValueError(
                f"The {len(self.prompt):,} tokens of {self.name} leave no room within the "
                f"max_length of generation_config.json, {total}. Pass max_new_tokens=."
            )
        if total < int(self.sampling.max_lengths[0]):
            limit: Any = np.full_like(self.sampling.max_lengths, total)
            self.sampling = replace(self.sampling, max_lengths=limit)

    @property
    def cached(self) -> int:
        """How many of its tokens are known to be in the cache."""
        return len(self.tokens) - 1 if len(self.tokens) > self.prefill_end + 1 else self.prefilled

    @property
    def launched(self) -> int:
        """How many tokens the launched steps read, at least."""
        return self.prefill_end - self.unread if self.unread else len(self.tokens) - 1

    @property
    def ended_on_device(self) -> bool:
        """So that no step has read more than is `cached`."""
        return self.error is None and (self.finish_reason == "length" or self.ends_in_stop_token)

    @property
    def reusable(self) -> int:
        """How many tokens may come from a cached prefix without a logprob being skipped."""
        known = self.prompt_logprobs
        if known is not None and len(known) < len(self.prompt):
            return len(known) - 1
        return len(self.tokens) - 1

    @property
    def from_draft(self) -> list[bool]:
        ends = list(accumulate(self.step_lengths, initial=0))
        flags = [True] * ends[-1]
        for end in ends[1 : len(ends) - self.ends_in_draft]:
            flags[end - 1] = False
        return flags

    def take_chunk(self, logprobs: np.ndarray) -> None:
        """Notes that a chunk was read, with the logprob of the token after each of its own."""
        if self.prompt_logprobs is not None:
            wanted = logprobs[: max(len(self.prompt) - 1 - self.prefilled, 0)]
            if np.isnan(wanted).any():
                return self.fail_on_logits()
            start = self.prefilled + 1
            self.prompt_logprobs[start : start + len(wanted)] = wanted.tolist()
        self.prefilled += len(logprobs)

    def take_tokens(self, ids: list[int], stopped: bool) -> None:
        """Appends the tokens of one step, up to a stop string."""
        if self.watched:
            least = (self.params.min_new_tokens or 0) - (len(self.tokens) - len(self.prompt))
            for count, token in enumerate(ids[: len(ids) - stopped], 1):
                if self.text.add(token, may_stop=count > least):
                    self.ends_in_draft, self.finish_reason = count < len(ids), "stop"
                    ids, stopped = ids[:count], False
                    break
        self.tokens.fromlist(ids)
        self.step_lengths.append(len(ids))
        if (stopped or len(self.tokens) == self.max_length) and not self.finish_reason:
            self.finish_reason, self.ends_in_stop_token = "stop" if stopped else "length", stopped
            if self.watched:
                self.text.finish([], stop_token=stopped)

    def take_logprobs(
        self, logprobs: list[float], verdict: Verdict, place: tuple[int, int]
    ) -> None:
        """Of the tokens that the last step added."""
        count, top = self.step_lengths[-1], self.params.logprobs
        self.logprobs += logprobs[:count]
        if top:
            ids, best = verdict.top_ids[place][:count, :top], verdict.top_logprobs[place][:count]
            self.top_logprobs += map(dict, map(zip, ids.tolist(), best.tolist()))

    def fail_on_logits(self) -> None:
        if self.done:  # A stop string ended it before this step.
            return
        self.error = FloatingPointError(
            f"The model gave non-finite logits for {self.name}, at or before token "
            f"{len(self.tokens)}. Check its weights, or use a wider dtype."
        )

    def charge(self, clock: float) -> None:
        """Adds the time since the last charge, which is due at the first token at least."""
        seconds, self.charged_until = clock - self.charged_until, clock
        if len(self.step_lengths) > 1:
            self.decode_seconds += seconds
        else:
            self.prefill_seconds += seconds

    def completion(self) -> Completion:
        """For one reader, once the request is `done`. Raises the error that ended it, if any."""
        if self.error is not None:
            raise self.error
        assert self.finish_reason is not None
        ids, top = self.tokens[len(self.prompt) :].tolist(), self.params.logprobs
        if not self.watched:
            stopped = self.ends_in_stop_token
            self.text.finish(ids[: len(ids) - stopped], stop_token=stopped)
        return Completion(
            text=self.text.text,
            token_ids=ids,
            prompt_token_ids=list(self.prompt),
            finish_reason=self.finish_reason,
            logprobs=None if top is None else self.logprobs,
            top_logprobs=None if top is None else self.top_logprobs or [{} for _ in ids],
            prompt_logprobs=self.prompt_logprobs and list(self.prompt_logprobs),
            pieces=self.text.pieces(),
            from_draft=self.from_draft,
            stats=Stats(
                self.step_lengths[1:],
                self.compile_seconds,
                self.prefill_seconds,
                self.decode_seconds,
                self.max_drafts,
            ),
        )
