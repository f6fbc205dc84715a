"""One sample of one prompt, from its admission to its `Completion`."""

from array import array
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from specjax.decoding.completion import Completion, Stats
from specjax.decoding.text import TextBuilder
from specjax.sampling import SamplingBatch, SamplingParams, Verdict


@dataclass(eq=False)
class Request:
    """`tokens` is the prompt and then the answer; the target has read the first `cached`."""

    name: str
    index: int
    prompt: list[int]
    params: SamplingParams
    sampling: SamplingBatch
    text: TextBuilder
    prompt_logprobs: list[float | None] | None
    """Those known so far, in a list that the prompt's samples share."""
    max_drafts: int
    only_proposes: bool = False
    """The prompt's last token stays unread, as the root of the drafts."""

    tokens: "array[int]" = field(init=False)
    max_length: int = field(init=False)
    finish_reason: Literal["stop", "length"] | None = None
    seat: int = 0
    pages: list[int] = field(default_factory=list)
    cached: int = 0
    prefill_end: int = 0

    from_draft: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    step_lengths: list[int] = field(default_factory=list)
    compile_seconds: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0

    def __post_init__(self) -> None:
        self.tokens = array("i", self.prompt)
        self.max_length = int(self.sampling.max_lengths[0])

    @property
    def unread(self) -> int:
        """The tokens left to prefill: of its prompt, or of its text after losing its pages."""
        return max(self.prefill_end - self.cached, 0)

    @property
    def reusable(self) -> int:
        """How many tokens may come from a cached prefix without a logprob being skipped."""
        known = self.prompt_logprobs
        if known is not None and len(known) < len(self.prompt):
            return len(known) - 1
        return len(self.tokens) - 1

    def take_chunk(self, logprobs: np.ndarray) -> None:
        """Notes that a chunk was read, with the logprob of the token after each of its own."""
        if self.prompt_logprobs is not None:
            wanted = logprobs[: max(len(self.prompt) - 1 - self.cached, 0)]
            self._require_finite(not np.isnan(wanted).any())
            self.prompt_logprobs[self.cached + 1 : self.cached + 1 + len(wanted)] = wanted.tolist()
        self.cached += len(logprobs)

    def take_verdict(self, verdicts: Verdict, step: int, row: int) -> None:
        """Appends the tokens of one step, up to a stop string."""
        self._require_finite(bool(verdicts.finite[step, row]))
        count, before = int(verdicts.counts[step, row]), len(self.tokens)
        for i, token in enumerate(verdicts.token_ids[step, row, :count].tolist()):
            self.from_draft.append(i < count - 1)
            if (k := self.params.logprobs) is not None:
                at = step, row, i
                self.logprobs.append(float(verdicts.logprobs[at]))
                best = zip(verdicts.top_ids[at][:k].tolist(), verdicts.top_logprobs[at].tolist())
                self.top_logprobs.append(dict(best))
            self._append(token, is_stop=i == count - 1 and bool(verdicts.stopped[step, row]))
            if self.finish_reason:
                break
        if count:
            self.step_lengths.append(len(self.tokens) - before)
            self.cached = len(self.tokens) - 1

    def charge(self, seconds: float, compile_seconds: float, *, decoding: bool) -> None:
        self.compile_seconds += compile_seconds
        if decoding:
            self.decode_seconds += seconds
        else:
            self.prefill_seconds += seconds

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        wants_logprobs = self.params.logprobs is not None
        return Completion(
            text=self.text.text,
            token_ids=self.tokens[len(self.prompt) :].tolist(),
            prompt_token_ids=list(self.prompt),
            finish_reason=self.finish_reason,
            logprobs=self.logprobs if wants_logprobs else None,
            top_logprobs=self.top_logprobs if wants_logprobs else None,
            prompt_logprobs=self.prompt_logprobs and list(self.prompt_logprobs),
            pieces=self.text.pieces(),
            from_draft=self.from_draft,
            stats=Stats(
                accepted_lengths=self.step_lengths[1:],
                compile_seconds=self.compile_seconds,
                prefill_seconds=self.prefill_seconds,
                decode_seconds=self.decode_seconds,
                max_drafts=self.max_drafts,
            ),
        )

    def _append(self, token: int, *, is_stop: bool) -> None:
        self.tokens.append(token)
        may_stop = len(self.tokens) - len(self.prompt) > (self.params.min_new_tokens or 0)
        if is_stop:
            self.text.skip()
        elif self.text.add(token, may_stop=may_stop):
            self.finish_reason = "stop"
            return
        if is_stop or len(self.tokens) == self.max_length:
            self.finish_reason = "stop" if is_stop else "length"
            self.text.flush()

    def _require_finite(self, finite: bool) -> None:
        if not finite:
            raise FloatingPointError(
                f"The model gave non-finite logits for {self.name}, at or before token "
                f"{len(self.tokens)}. Check its weights, or use a wider dtype."
            )
