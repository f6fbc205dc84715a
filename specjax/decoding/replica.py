"""The rows of one replica: who is seated, the pages that they hold, and their arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from specjax.decoding.pages import PagePool
from specjax.decoding.request import Request
from specjax.decoding.step import Outcome, Rows
from specjax.sampling import SamplingBatch, TokenHistory

# Pages are reserved this far ahead, so that the device's loop seldom has to stop for more.
RUN_AHEAD = 32


@dataclass(frozen=True)
class Limits:
    """What an engine's requests must keep to."""

    max_length: int
    max_drafts: int
    scratch_slots: int
    """Slots past a row's length that drafts may fill."""
    lookahead: int
    """Tokens past a reused prefix that a drafter's cache of that prefix depends on."""


class Replica:
    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self.pool, self._limits = pool, limits
        self.running: list[Request] = []  # The oldest first.

    def admit(self, request: Request) -> tuple[int, int] | None:
        """Seats a request on its longest cached prefix, unless pages are short.

        Returns the page in which that prefix ends and the request's own copy of it, to be made.
        """
        pool = self.pool
        prefix = pool.find(request.tokens)
        reused = max(min(prefix.length - self._limits.lookahead, request.reusable), 0)
        shared = prefix.pages[: reused // pool.page_size]
        pool.share(shared)
        needed = self._pages_needed(request) - len(shared)
        # A page to spare for each row that runs, or the newcomer would soon be evicted.
        if needed + len(self.running) > pool.available:
            pool.release(shared)
            return None
        request.pages = shared + pool.allocate(needed)
        request.cached, request.prefill_end = reused, len(request.tokens) - request.only_proposes
        request.seat = self._free_seats(len(self.running) + 1)[0]
        self.running.append(request)
        own = request.pages[len(shared)]
        return prefix.pages[len(shared)] if reused % pool.page_size else own, own

    def is_prefilling(self, prompt: list[int]) -> bool:
        return any(request.unread and request.prompt == prompt for request in self.running)

    def reserve(self) -> list[Request]:
        """Gives each row the pages for its next steps. Evicts and returns the youngest if short."""
        evicted = []
        for request in list(self.running):
            while request.pages and (missing := self._missing_pages(request)) > 0:
                if missing <= self.pool.available:
                    request.pages += self.pool.allocate(missing)
                else:
                    evicted.append(self.running[-1])
                    self.unseat(evicted[-1])
        return evicted

    def unseat(self, request: Request) -> None:
        """Takes back a request's seat and pages, whose contents stay until they are needed."""
        self.running.remove(request)
        self._remember(request)
        self.pool.release(request.pages)
        request.pages = []

    def reads(self, prompt_tokens: int) -> list[int]:
        """One token for each row that decodes, and chunks for the rest, within `prompt_tokens`."""
        left = prompt_tokens - sum(not request.unread for request in self.running)
        reads = []
        for request in self.running:
            reads.append(min(request.unread, left) if request.unread else 1)
            left -= min(request.unread, left)
        return reads

    def rows(self, reads: Sequence[int], sampling: SamplingBatch, width: int) -> Rows:
        """The running requests as arrays, with idle rows after them."""
        running, limits, size = self.running, self._limits, len(sampling.temperature)
        tokens = np.zeros((size, width), np.int32)
        page_table = np.zeros((size, self.pool.pages_for(width + limits.scratch_slots)), np.int32)
        for row, request in enumerate(running):
            tokens[row, : len(request.tokens)] = request.tokens
            page_table[row, : len(request.pages)] = request.pages

        def column(values: Sequence[int], dtype: type = np.int32, idle: int = 0) -> np.ndarray:
            return np.array([*values, *[idle] * (size - len(values))], dtype)

        return Rows(
            history=TokenHistory(
                tokens,
                column([len(request.tokens) for request in running], idle=1),
                column([len(request.prompt) for request in running], idle=1),
            ),
            sampling=sampling,
            page_table=page_table,
            seats=column([request.seat for request in running] + self._free_seats(size)),
            cached_lengths=column([request.cached for request in running]),
            reads=column(reads),
            decoding=column([not request.unread for request in running], bool),
            room=column([self._horizon(request) - 1 for request in running]),
            wants_prompt_logprobs=column([r.prompt_logprobs is not None for r in running], bool),
        )

    def hand_out(self, rows: Rows, outcome: Outcome) -> None:
        """Gives each request the tokens and scores of the steps that ran on `rows`."""
        start = 0
        for row, request in enumerate(self.running):
            prefilled = bool(request.unread)
            if prefilled and outcome.prompt_logprobs is not None:
                end = start + int(rows.reads[row])
                request.take_chunk(outcome.prompt_logprobs[0, start:end])
                start = end
            for step in range(outcome.steps):
                if not request.finish_reason:
                    request.take_verdict(outcome.verdicts, step, row)
            if prefilled and not request.unread:
                self._remember(request)

    def longest(self) -> int:
        """A length that no row passes before the host looks again."""
        horizons = (self._horizon(request) for request in self.running)
        return max(horizons, default=0) + self._limits.scratch_slots

    def _remember(self, request: Request) -> None:
        self.pool.remember(request.tokens[: request.cached], request.pages)

    def _horizon(self, request: Request) -> int:
        return min(len(request.tokens) + RUN_AHEAD, request.max_length)

    def _pages_needed(self, request: Request) -> int:
        return self.pool.pages_for(self._horizon(request) + self._limits.scratch_slots)

    def _missing_pages(self, request: Request) -> int:
        return self._pages_needed(request) - len(request.pages)

    def _free_seats(self, size: int) -> list[int]:
        taken = {request.seat for request in self.running}
        return [seat for seat in range(size) if seat not in taken][: size - len(taken)]
