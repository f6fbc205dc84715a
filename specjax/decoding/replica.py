"""The rows of one replica: who is seated, the pages that they hold, and their part of a step."""

import heapq
from itertools import accumulate

import numpy as np

from specjax.attention.page_pool import PagePool
from specjax.decoding.request import Request
from specjax.decoding.runner import Arrival
from specjax.decoding.sizes import Sizes
from specjax.decoding.step import Outcome, Rows
from specjax.structures import SpeculativeProposals

Launched = tuple[list[Request], list[int]]
"""The requests in a step's rows, and the prompt tokens that the first few of them read."""


class Replica:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self.pool = PagePool(sizes.num_pages, sizes.page_size)
        self.running: list[Request] = []  # The oldest first.
        self.prefilling: list[Request] = []  # Those whose last chunk has not come back.
        self.new_prompts: dict[bytes, Request] = {}  # Other samples wait to reuse their prefill.
        self._free_seats = list(range(sizes.rows))
        self._page_table = np.zeros((sizes.rows, sizes.pages_for(sizes.max_length)), np.int32)

    @property
    def unread(self) -> int:
        return sum(request.unread for request in self.prefilling)

    @property
    def decoding(self) -> int:
        return len(self.running) - sum(request.unread > 0 for request in self.prefilling)

    def admit(self, request: Request) -> Arrival | None:
        """Seats a request on its longest cached prefix, unless pages are short."""
        pool, prefix = self.pool, self.pool.find(request.tokens)
        reused = max(min(prefix.length - self._sizes.lookahead, request.reusable), 0)
        shared = prefix.pages[: reused // pool.page_size]
        pool.share(shared)
        # A page to spare for each row that runs, or the newcomer would soon be preempted.
        if self._pages_needed(request) - len(shared) + len(self.running) > pool.available:
            pool.release(shared)
            return None
        request.seat, request.pages = heapq.heappop(self._free_seats), list(shared)
        self._extend(request)
        # Drafts that are only proposed follow the prompt's last token, which stays unread.
        request.prefilled, request.prefill_end = reused, len(request.tokens) - request.call.proposes
        request.unread = request.prefill_end - reused
        self.running.append(request)
        if request.unread:
            self.prefilling.append(request)
        if request.unread > self._sizes.lookahead:
            self.new_prompts[request.prompt_key] = request
        own = request.pages[len(shared)]
        source = prefix.pages[len(shared)] if reused % pool.page_size else own
        return request.seat, request.tokens, (len(request.prompt), reused, source, own)

    def reserve(self) -> bool:
        """Gives each row the pages for its next step. False if there are too few."""
        for request in self.running:
            if len(request.tokens) >= request.outgrows_pages_at:
                if self._pages_needed(request) - len(request.pages) > self.pool.available:
                    return False
                self._extend(request)
        return True

    def unseat(self, request: Request) -> None:
        """Takes back a request's seat and pages, whose contents stay until they are needed."""
        self.running.remove(request)
        if request in self.prefilling:
            self._end_prefill(request)
        if request.error is None:
            self._remember(request)
        self.pool.release(request.pages)
        heapq.heappush(self._free_seats, request.seat)
        request.pages = []

    def fill(self, rows: Rows, room: int, proposing: Request | None = None) -> Launched:
        """Writes blank `rows`: chunks of prompts within `room`, then the requests that decode."""
        decoding = [r for r in self.running if not r.unread and not r.call.proposes]
        if proposing is not None:
            decoding, room = [proposing] if proposing in self.running else [], 0
        reading: list[Request] = []
        chunks: list[int] = []
        for request in self.prefilling:
            if (chunk := min(request.unread, room - len(decoding) - sum(chunks))) > 0:
                rows.wants_prompt_logprobs[len(reading)] = request.prompt_logprobs is not None
                reading.append(request)
                chunks.append(chunk)
                request.unread -= chunk
        requests, size = reading + decoding, len(rows.seats)
        seats = [request.seat for request in requests]
        rows.seats[:] = seats + sorted(set(range(size)).difference(seats))[: size - len(seats)]
        rows.reads[: len(requests)] = chunks + [1] * len(decoding)
        rows.decoding[len(reading) : len(requests)] = True
        rows.page_table[:] = self._page_table[rows.seats, : rows.page_table.shape[1]]
        return requests, chunks

    def hand_out(self, launched: Launched, result: Outcome | SpeculativeProposals) -> list[Request]:
        """Gives each request its part of a step. Returns those that have news for the scheduler."""
        requests, chunks = launched
        if isinstance(result, SpeculativeProposals):
            for request in requests:
                request.proposals = result
            return [request for request in requests if not request.done]
        verdict, logprobs, _ = result
        for request, end, chunk in zip(requests, accumulate(chunks), chunks):
            if not request.done and logprobs is not None:
                request.take_chunk(logprobs[end - chunk : end])
        for row in np.flatnonzero(~verdict.finite).tolist():
            requests[row].fail_on_logits()
        # Flat lists, since one for each row and step would keep the garbage collector busy.
        emitted, end, news = verdict.token_ids >= 0, 0, requests[: len(chunks)]
        ids = verdict.token_ids[emitted].tolist()
        scores = verdict.logprobs[emitted].tolist() if len(verdict.logprobs) else []
        results = zip(requests, verdict.counts.tolist(), verdict.stopped.tolist())
        for row, (request, count, stopped) in enumerate(results):
            start, end = end, end + count
            if count and not (request.done or request.error):
                request.take_tokens(ids[start:end], stopped)
                if request.params.logprobs is not None:
                    request.take_logprobs(scores[start:end], verdict, row)
            if (request.finish_reason or request.watched or request.error) and row >= len(chunks):
                news.append(request)
        for request in news[: len(chunks)]:
            if request.prefilled == request.prefill_end and not (request.done or request.error):
                self._end_prefill(request)
                self._remember(request)
        return [request for request in news if not request.done]

    def _end_prefill(self, request: Request) -> None:
        self.prefilling.remove(request)
        if self.new_prompts.get(request.prompt_key) is request:
            del self.new_prompts[request.prompt_key]

    def _remember(self, request: Request) -> None:
        self.pool.remember(request.tokens[: request.cached], request.pages)

    def _pages_needed(self, request: Request) -> int:
        """The step in flight may add a whole tree before the next one runs."""
        length = len(request.tokens) + self._sizes.max_drafts + 1
        return self._sizes.pages_for(min(length, request.max_length))

    def _extend(self, request: Request) -> None:
        sizes = self._sizes
        request.pages += self.pool.allocate(self._pages_needed(request) - len(request.pages))
        self._page_table[request.seat, : len(request.pages)] = request.pages
        slots = len(request.pages) * sizes.page_size - sizes.scratch_slots
        request.outgrows_pages_at = slots - (0 if slots >= request.max_length else sizes.max_drafts)
