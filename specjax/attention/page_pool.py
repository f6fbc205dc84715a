"""The host's ledger of cache pages: who holds each, and which prefix it still contains."""

import bisect
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

Tokens = tuple[int, ...]
Logprobs = Sequence[float | None]


@dataclass(frozen=True)
class Prefix:
    """The first `length` tokens of a text, found in `pages`; the last may be part full."""

    pages: list[int]
    length: int


class PagePool:
    """Hands out pages, and remembers the tokens in those given back until they are needed again.

    Low page numbers are used first, and no more idle pages are remembered than were ever held at
    once. So where memory is committed on first touch, it follows the tokens in use.
    """

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.num_pages, self.page_size = num_pages, page_size
        self._blank = list(reversed(range(num_pages)))
        self._holders: Counter[int] = Counter()
        self._idle: dict[int, None] = {}  # Remembered and unheld, the least recently used first.
        self._most_held = 0
        self._contents = _Index(page_size)
        # Apart, since of several pages with the same tokens only some have their logprobs.
        self._scored = _Index(page_size)
        self._logprobs: dict[int, Logprobs] = {}

    @property
    def available(self) -> int:
        return self.num_pages - len(self._holders)

    def allocate(self, count: int) -> list[int]:
        """Takes `count` pages, which must be `available`."""
        self._most_held = max(self._most_held, len(self._holders) + count)
        while len(self._blank) < count or len(self._idle) > self._most_held:
            oldest = next(iter(self._idle))
            del self._idle[oldest]
            self._contents.forget(oldest)
            self._scored.forget(oldest)
            self._logprobs.pop(oldest, None)
            self._blank.append(oldest)
        pages = [self._blank.pop() for _ in range(count)]
        self._holders.update(pages)
        return pages

    def share(self, pages: Sequence[int]) -> None:
        """Adds a holder to pages that `find` returned."""
        self._holders.update(pages)
        for page in pages:
            self._idle.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        # Last pages first, since a page is of no use once the one before it is gone.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._contents:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def remember(
        self, tokens: Sequence[int], pages: Sequence[int], logprobs: Logprobs = ()
    ) -> None:
        """Notes that `pages` hold the keys and values of `tokens`, and any first `logprobs`."""
        size = self.page_size
        for index, (page, (digest, run)) in enumerate(zip(pages, _runs(tokens, size))):
            self._contents.file(page, digest, run)
            known = logprobs[index * size : index * size + len(run)]
            if len(known) > len(self._logprobs.get(page, ())):
                self._scored.file(page, digest, run[: len(known)])
                self._logprobs[page] = known

    def find(self, tokens: Sequence[int]) -> Prefix:
        """The longest remembered prefix of `tokens`."""
        return self._contents.find(tokens)

    def find_logprobs(self, tokens: Sequence[int]) -> list[float | None]:
        """Those of the longest prefix of `tokens` that was remembered with them."""
        prefix = self._scored.find(tokens)
        return [value for page in prefix.pages for value in self._logprobs[page]][: prefix.length]


class _Index:
    """Pages, each filed under a digest of all the tokens before it and sorted by its own."""

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self._index: dict[bytes, list[tuple[Tokens, int]]] = {}
        self._contents: dict[int, tuple[bytes, Tokens]] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._contents

    def file(self, page: int, digest: bytes, run: Tokens) -> None:
        self.forget(page)
        self._contents[page] = digest, run
        bisect.insort(self._index.setdefault(digest, []), (run, page))

    def find(self, tokens: Sequence[int]) -> Prefix:
        pages, length = [], 0
        for digest, run in _runs(tokens, self.page_size):
            entries = self._index.get(digest, [])
            at = bisect.bisect_left(entries, (run,))
            neighbours = entries[max(at - 1, 0) : at + 1]
            matches = ((_common_length(run, held), page) for held, page in neighbours)
            shared, page = max(matches, default=(0, 0))
            if shared:
                pages.append(page)
                length += shared
            if shared < self.page_size:
                break
        return Prefix(pages, length)

    def forget(self, page: int) -> None:
        if page in self._contents:
            digest, run = self._contents.pop(page)
            entries = self._index[digest]
            del entries[bisect.bisect_left(entries, (run, page))]
            if not entries:
                del self._index[digest]


def _runs(tokens: Sequence[int], page_size: int) -> Iterator[tuple[bytes, Tokens]]:
    before = hashlib.blake2b(digest_size=16)
    for start in range(0, len(tokens), page_size):
        run = tuple(tokens[start : start + page_size])
        yield before.digest(), run
        before.update(np.array(run, np.int32).tobytes())


def _common_length(a: Tokens, b: Tokens) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))
