"""The host's ledgers for state that, unlike pages of keys and values, is not kept for every token.

A request can go on from a cached prefix only where such state still exists.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from specjax.attention.page_pool import Ledger
from specjax.decoding.request import Request
from specjax.decoding.sizes import Sizes

# A chat template may end a prompt with tokens that it leaves out when it repeats that turn.
_PROMPT_TAIL = 8
_LEAST_SAVED = 16  # Saving a recurrent state ends a step, which costs about as many tokens.


def save_points(request: Request, matched: int, lookahead: int) -> list[int]:
    """Where later prompts may branch off: where this one left a known text, and near its end."""
    points = [request.prefilled]
    for point in (matched, len(request.tokens) - max(_PROMPT_TAIL, lookahead)):
        if points[-1] + _LEAST_SAVED <= point < request.prefill_end:
            points.append(point)
    return points[1:]


class WindowPages(Ledger):
    """The pages of layers with a sliding window. Each stands beside a page of the main pool.

    A request is promised as many as its window can need, and the pool has a chunk more. So a step
    never lacks one.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes.window_pages, least_kept=2 * sizes.row_window_pages)
        self._sizes = sizes
        self.beside = np.zeros(sizes.num_pages, np.int32)
        self._main_pages: dict[int, int] = {}
        self._held: dict[Request, range] = {}

    def has_room(self, request: Request, pages: int, to_spare: bool) -> bool:
        """For a text of so many pages and, `to_spare`, a page more for each that still grows."""
        sizes = self._sizes
        lengths = [len(other.pages) + to_spare for other in self._held if other is not request]
        promised = sum(min(length, sizes.row_window_pages) for length in (*lengths, pages))
        return promised + sizes.chunk // sizes.page_size <= sizes.window_pages

    def reusable(self, pages: Sequence[int], length: int) -> int:
        """The longest prefix, up to `length`, whose window is still there."""
        while missing := [i for i in self._window(length) if not self._exists(pages[i])]:
            length = missing[-1] * self._sizes.page_size
        return length

    def release_before(self, request: Request, position: int) -> None:
        """Frees the pages that no token from `position` on can see."""
        held, first = self._held[request], self._window(position).start
        for index in range(held.start, first):
            is_wanted = any(index in self._window(point) for point in request.save_points)
            self.release(self._beside(request, [index]), forget_first=not is_wanted)
        self._held[request] = range(max(first, held.start), held.stop)

    def hold(self, request: Request, stop: int) -> None:
        """Extends the request's window to its first `stop` pages."""
        first = self._window(request.prefilled).start
        held = self._held.get(request, range(first, first))
        for page in request.pages[held.stop : stop]:
            if self._exists(page):
                self.share([int(self.beside[page])])
            else:
                [own] = self.allocate(1)
                self.beside[page], self._main_pages[own] = own, page
        self._held[request] = range(held.start, max(stop, held.stop))

    def unseat(self, request: Request) -> None:
        self.release(self._beside(request, self._held.pop(request)))

    def _window(self, position: int) -> range:
        """The pages before `position` that the tokens from there on need."""
        size = self._sizes.page_size
        return range(max(position - self._sizes.window_reach, 0) // size, -(-position // size))

    def _beside(self, request: Request, indices: Sequence[int]) -> list[int]:
        return [int(self.beside[request.pages[index]]) for index in indices]

    def _exists(self, main_page: int) -> bool:
        return self._main_pages.get(int(self.beside[main_page])) == main_page

    def _remembers(self, page: int) -> bool:
        return True

    def _forget(self, page: int) -> None:
        del self._main_pages[page]


@dataclass
class _Slots:
    """Where a request's next step reads its recurrent state, and where it writes it."""

    source: int
    target: int


class StateSlots(Ledger):
    """The slots of recurrent layers: one for each running request, and the rest saved states."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes.state_slots, least_kept=sizes.state_slots - sizes.rows)
        self._saved: dict[int, tuple[int, bytes]] = {}
        self._held: dict[Request, _Slots] = {}
        self._read: list[int] = []

    def find(self, tokens: Sequence[int], limit: int) -> tuple[int, int | None]:
        """The longest prefix, up to `limit`, after which a state was saved, and that slot."""
        found: tuple[int, int | None] = 0, None
        digest, read, text = hashlib.blake2b(), 0, np.asarray(tokens, np.int32)
        for (length, wanted), slot in sorted((key, slot) for slot, key in self._saved.items()):
            if length <= limit:
                digest.update(text[read:length].tobytes())
                found, read = (length, slot) if digest.digest() == wanted else found, length
        return found

    def admit(self, request: Request, saved: int | None) -> bool:
        shared = [] if saved is None else [saved]
        self.share(shared)
        if not self.available:
            self.release(shared)
            return False
        [own] = self.allocate(1)
        self._held[request] = _Slots(own if saved is None else saved, own)
        return True

    def until_save(self, request: Request) -> int:
        """How much of its prompt a request may read in one step."""
        ahead = [point - request.launched for point in request.save_points if self.available]
        return min([distance for distance in ahead if distance > 0], default=request.unread)

    def launch(self, request: Request) -> tuple[int, int]:
        """The slots of a step that takes the request to `request.launched`."""
        slots = self._held[request]
        source, target = slots.source, slots.target
        if source != target:
            self._read.append(source)
        slots.source = target
        if request.unread and request.launched in request.save_points and self.available:
            self._save(request, target, request.launched)
            [slots.target] = self.allocate(1)
        return source, target

    def end_launch(self) -> None:
        """Not sooner, or one row of the step might write the slot that another reads."""
        self.release(self._read)
        self._read.clear()

    def unseat(self, request: Request, is_exact: bool) -> None:
        """`is_exact` says that the device has read no token past `request.cached`."""
        slots = self._held.pop(request)
        if is_exact and request.cached and slots.source == slots.target:
            self._save(request, slots.target, request.cached)
        self.release(list({slots.source, slots.target}))

    def _save(self, request: Request, slot: int, length: int) -> None:
        text = np.asarray(request.tokens[:length], np.int32)
        self._saved[slot] = length, hashlib.blake2b(text.tobytes()).digest()

    def _remembers(self, page: int) -> bool:
        return page in self._saved

    def _forget(self, page: int) -> None:
        del self._saved[page]
