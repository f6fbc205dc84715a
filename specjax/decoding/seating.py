"""The running requests: their seats, the pages that they hold, and their part of a step.

Each replica has seats and pages of its own. A step's work here is by request or by whole array, so
it does not grow with the replicas.
"""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from specjax.attention.page_pool import PagePool
from specjax.decoding.budget import Extent
from specjax.decoding.request import Request
from specjax.decoding.retention import StateSlots, WindowPages, save_points
from specjax.decoding.runner import Arrival
from specjax.decoding.sizes import Sizes
from specjax.decoding.step import Outcome, Rows
from specjax.structures import SpeculativeProposals


class Launched(NamedTuple):
    """The requests of a step, those that read prompts first."""

    requests: list[Request]
    places: tuple[np.ndarray, np.ndarray]
    """The replica and the row of each."""
    chunks: list[slice]
    """Of the first few, among their replica's prompt tokens."""


class Seating:
    def __init__(self, sizes: Sizes) -> None:
        self._sizes, replicas = sizes, range(sizes.replicas)
        self.pools = [PagePool(sizes.num_pages, sizes.page_size) for _ in replicas]
        self.windows = [WindowPages(sizes) for _ in replicas if sizes.window_pages]
        self.states = [StateSlots(sizes) for _ in replicas if sizes.state_slots]
        self.running: list[Request] = []  # The oldest first.
        self.prefilling: list[Request] = []  # Those whose last chunk has not come back.
        self.new_prompts: dict[bytes, Request] = {}  # Other samples wait to reuse their prefill.
        # By replica: its rows, their blocks of slots, those with unread tokens, and those tokens.
        self.rows, self.blocks, self.reading, self.unread = np.zeros((4, sizes.replicas), int)
        self._free_seats = [list(range(sizes.rows)) for _ in replicas]
        shape = sizes.replicas, sizes.rows, sizes.pages_for(sizes.max_length)
        self._page_table = np.zeros(shape, np.int32)

    @property
    def longest(self) -> int:
        return max([len(request.tokens) for request in self.running], default=0)

    def extent(self) -> Extent:
        width = self._sizes.lasting_width(self.longest)
        return Extent(int(self.rows.max()), int(self.blocks.max()), width)

    def extent_with(self, request: Request, replica: int | None) -> Extent:
        """Of a replica once it has this request too, or of the request alone."""
        rows, blocks = (0, 0) if replica is None else (self.rows[replica], self.blocks[replica])
        width = self._sizes.lasting_width(len(request.tokens))
        return Extent(int(rows) + 1, int(blocks) + self.blocks_needed(request), width)

    def blocks_needed(self, request: Request) -> int:
        return self._sizes.blocks_for(self._pages_needed(request))

    def admit(self, request: Request, replica: int) -> Arrival | None:
        """Seats a request on its longest cached prefix, unless pages are short."""
        pool = self.pools[replica]
        prefix = pool.find(request.tokens)
        if (known := request.prompt_logprobs) is not None and len(known) < len(request.prompt):
            known += pool.find_logprobs(request.prompt)[len(known) :]
        lookahead, saved = self._sizes.lookahead, None
        windows = self.windows[replica] if self.windows else None
        reused = matched = max(min(prefix.length - lookahead, request.reusable), 0)
        if windows:
            reused = windows.reusable(prefix.pages, reused)
        if self.states:
            limit = min(prefix.length, len(request.tokens) - lookahead, request.reusable)
            reused, saved = self.states[replica].find(request.tokens, limit)
        shared = prefix.pages[: reused // pool.page_size]
        pool.share(shared)
        fits = self._has_room(request, replica, len(shared), to_spare=True)
        if not fits or (self.states and not self.states[replica].admit(request, saved)):
            pool.release(shared)
            return None
        request.replica, request.seat = replica, heapq.heappop(self._free_seats[replica])
        self.rows[replica] += 1
        self._extend(request, shared)
        # Drafts that are only proposed follow the prompt's last token, which stays unread.
        request.prefilled, request.prefill_end = reused, len(request.tokens) - request.call.proposes
        self._set_unread(request, request.prefill_end - reused)
        self.running.append(request)
        if request.unread:
            self.prefilling.append(request)
        request.save_points = save_points(request, matched, lookahead)
        if request.save_points if self.states else request.unread > lookahead:
            self.new_prompts[request.prompt_key] = request
        own = request.pages[len(shared)]
        source = prefix.pages[len(shared)] if reused % pool.page_size else own
        forks = [source, own, 0, 0]
        if windows:
            beside_source = windows.beside[source]  # Before it may be taken for the new page.
            windows.hold(request, len(shared) + 1)
            forks[2:] = windows.beside[own] if source == own else beside_source, windows.beside[own]
        return replica, request.seat, request.tokens, (len(request.prompt), reused, *forks)

    def reserve(self) -> Request | None:
        """Gives each row the pages for its next step, or names the newest of a full replica."""
        for request in self.running:
            if len(request.tokens) >= request.outgrows_pages_at:
                if not self._has_room(request, request.replica, len(request.pages)):
                    return next(r for r in reversed(self.running) if r.replica == request.replica)
                self._extend(request, request.pages)
        return None

    def unseat(self, request: Request, is_exact: bool) -> None:
        """Takes back a request's seat and pages, whose contents stay until they are needed.

        `is_exact` says that the device has read none of its tokens past `request.cached`.
        """
        self.running.remove(request)
        self.rows[request.replica] -= 1
        if request in self.prefilling:
            self._end_prefill(request)
        if request.error is None:
            self._remember(request)
        if self.windows:
            self.windows[request.replica].unseat(request)
        if self.states:
            self.states[request.replica].unseat(request, is_exact)
        self.pools[request.replica].release(request.pages)
        heapq.heappush(self._free_seats[request.replica], request.seat)
        self._set_pages(request, [])

    def fill(self, rows: Rows, room: int, proposing: Request | None = None) -> Launched:
        """Writes blank `rows`: chunks of prompts within `room`, then the requests that decode."""
        decoding = [r for r in self.running if not r.unread and not r.call.proposes]
        if proposing is not None:
            decoding, room = [proposing], 0
        reading: list[Request] = []
        chunks: list[slice] = []
        ends, rooms = np.zeros_like(self.rows), room - (self.rows - self.reading)
        if self.windows:
            rooms = np.minimum(rooms, self._sizes.chunk)
            for request in self.running:
                self.windows[request.replica].release_before(request, request.launched)
        for request in self.prefilling:
            start = int(ends[request.replica])
            most = (
                self.states[request.replica].until_save(request) if self.states else request.unread
            )
            if (chunk := min(most, int(rooms[request.replica]) - start)) > 0:
                reading.append(request)
                chunks.append(slice(start, start + chunk))
                ends[request.replica] += chunk
                self._set_unread(request, request.unread - chunk)
        requests = reading + decoding
        replicas = np.array([request.replica for request in requests], int)
        counts = np.bincount(replicas, minlength=len(self.rows))
        ranks = np.argsort(np.argsort(replicas, kind="stable"))
        places = replicas, ranks - (np.cumsum(counts) - counts)[replicas]
        _place_seats(rows.seats, places, [request.seat for request in requests])
        rows.reads[places] = [chunk.stop - chunk.start for chunk in chunks] + [1] * len(decoding)
        rows.decoding[places] = np.arange(len(requests)) >= len(reading)
        wants = [request.prompt_logprobs is not None for request in reading]
        rows.wants_prompt_logprobs[places[0][: len(wants)], places[1][: len(wants)]] = wants
        every = np.arange(len(self.rows))[:, None]
        rows.page_table[:] = self._page_table[every, rows.seats, : rows.page_table.shape[-1]]
        if rows.window_table is not None:
            self._hold_windows(reading, decoding)
            rows.window_table[:] = [own.beside[t] for own, t in zip(self.windows, rows.page_table)]
        if rows.state_slots is not None and requests:
            rows.state_slots[places] = [self.states[r.replica].launch(r) for r in requests]
            for states in self.states:
                states.end_launch()
        return Launched(requests, places, chunks)

    def hand_out(self, launched: Launched, result: Outcome | SpeculativeProposals) -> list[Request]:
        """Gives each request its part of a step. Returns those that have news for the scheduler."""
        requests, places, chunks = launched
        if isinstance(result, SpeculativeProposals):
            drafts = replace(result, notes=None)
            for request in requests:
                request.proposals = jax.tree.map(lambda array: array[places], drafts)
            return [request for request in requests if not request.done]
        read_in_place: dict[str, Any] = {"top_ids": (), "top_logprobs": ()}
        small = replace(result.verdict, **read_in_place)
        verdict = jax.tree.map(lambda array: array[places], small)
        for request, replica, chunk in zip(requests, places[0], chunks):
            if not request.done and result.prompt_logprobs is not None:
                request.take_chunk(result.prompt_logprobs[replica, chunk])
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
                    place = places[0][row], places[1][row]
                    request.take_logprobs(scores[start:end], result.verdict, place)
            if (request.finish_reason or request.watched or request.error) and row >= len(chunks):
                news.append(request)
        for request in news[: len(chunks)]:
            if request.prefilled == request.prefill_end and not (request.done or request.error):
                self._end_prefill(request)
                self._remember(request)
        return [request for request in news if not request.done]

    def _has_room(self, request: Request, replica: int, held: int, to_spare: bool = False) -> bool:
        """A newcomer needs a page `to_spare` for each row that runs, or it is soon preempted."""
        needed = self._pages_needed(request)
        if needed - held + to_spare * self.rows[replica] > self.pools[replica].available:
            return False
        return not self.windows or self.windows[replica].has_room(request, needed, to_spare)

    def _hold_windows(self, reading: list[Request], decoding: list[Request]) -> None:
        for request in reading:
            stop = -(-(request.prefill_end - request.unread) // self._sizes.page_size)
            self.windows[request.replica].hold(request, stop)
        for request in decoding:
            self.windows[request.replica].hold(request, len(request.pages))

    def _end_prefill(self, request: Request) -> None:
        self.prefilling.remove(request)
        self._set_unread(request, 0)
        if self.new_prompts.get(request.prompt_key) is request:
            del self.new_prompts[request.prompt_key]

    def _remember(self, request: Request) -> None:
        pool, logprobs = self.pools[request.replica], request.prompt_logprobs or ()
        pool.remember(request.tokens[: request.cached], request.pages, logprobs)

    def _pages_needed(self, request: Request) -> int:
        """The step in flight may add a whole tree before the next one runs."""
        length = len(request.tokens) + self._sizes.max_drafts + 1
        return self._sizes.pages_for(min(length, request.max_length))

    def _set_unread(self, request: Request, unread: int) -> None:
        self.unread[request.replica] += unread - request.unread
        self.reading[request.replica] += bool(unread) - bool(request.unread)
        request.unread = unread

    def _set_pages(self, request: Request, pages: list[int]) -> None:
        blocks_for = self._sizes.blocks_for
        self.blocks[request.replica] += blocks_for(len(pages)) - blocks_for(len(request.pages))
        self._page_table[request.replica, request.seat, : len(pages)] = request.pages = pages

    def _extend(self, request: Request, held: Sequence[int]) -> None:
        sizes, missing = self._sizes, self._pages_needed(request) - len(held)
        self._set_pages(request, [*held, *self.pools[request.replica].allocate(missing)])
        slots = len(request.pages) * sizes.page_size - sizes.scratch_slots
        request.outgrows_pages_at = slots - (0 if slots >= request.max_length else sizes.max_drafts)


def _place_seats(seats: np.ndarray, places: tuple[np.ndarray, np.ndarray], used: list[int]) -> None:
    """Idle rows get distinct seats that no other row of their replica has."""
    replicas, size = seats.shape
    is_used = np.zeros((replicas, size + 1), bool)
    is_used[places[0], np.minimum(used, size).astype(int)] = True
    # The unused seats come last, where the idle rows are.
    seats[:] = np.argsort(~is_used[:, :size], kind="stable")
    seats[places] = used
