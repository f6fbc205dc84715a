"""The host's ledger of cache pages: who holds each, and which prefix it still contains."""

import bisect
import hashlib
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

Tokens = tuple[int, ...]
Logprobs = Sequence[float | None]


@dataclass(frozen=True)
class Prefix:
    """The first `length` tokens of a text, found in `pages`; the last may be part full."""

    pages: list[int]
    length: int


class Ledger(ABC):
    """Hands out pages, and remembers what is in those given back until they are needed again.

    Low page numbers are used first, and no more idle pages are remembered than were ever held at
    once, or `least_kept`. So where memory is committed on first touch, it follows what is in use.
    """

    def __init__(self, num_pages: int, least_kept: int = 0) -> None:
        self.num_pages, self._most_idle = num_pages, least_kept
        self._blank = list(reversed(range(num_pages)))
        self._holders: Counter[int] = Counter()
        # Remembered and unheld, the least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.num_pages - len(self._holders)

    def allocate(self, count: int) -> list[int]:
        """Takes `count` pages, which must be `available`."""
        self._most_idle = max(self._most_idle, len(self._holders) + count)
        while len(self._blank) < count or len(self._idle) > self._most_idle:
            oldest, _ = self._idle.popitem(last=False)
            self._forget(oldest)
            self._blank.append(oldest)
        pages = [self._blank.pop() for _ in range(count)]
        self._holders.update(pages)
        return pages

    def share(self, pages: Sequence[int]) -> None:
        """Adds a holder to pages that are remembered."""
        self._holders.update(pages)
        for page in pages:
            self._idle.pop(page, None)

    def release(self, pages: Sequence[int], *, forget_first: bool = False) -> None:
        # Last pages first, since a page is of no use once the one before it is gone.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if self._remembers(page):
                self._idle[page] = None
                self._idle.move_to_end(page, last=not forget_first)
            else:
                self._blank.append(page)

    @abstractmethod
    def _remembers(self, page: int) -> bool: ...

    @abstractmethod
    def _forget(self, page: int) -> None: ...


class PagePool(Ledger):
    """The pages of keys and values, and the tokens in them."""

    def __init__(self, num_pages: int, page_size: int) -> None:
        super().__init__(num_pages)
        self.page_size, self._contents = page_size, _Index(page_size)
        # Apart, since of several pages with the same tokens only some have their logprobs.
        self._scored = _Index(page_size)
        self._logprobs: dict[int, Logprobs] = {}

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

    def _remembers(self, page: int) -> bool:
        return page in self._contents

    def _forget(self, page: int) -> None:
        self._contents.forget(page)
        self._scored.forget(page)
        self._logprobs.pop(page, None)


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
        # Of equal pages the newest is found, whose window is likeliest to be there too.
        bisect.insort_left(self._index.setdefault(digest, []), (run, page), key=itemgetter(0))

    def find(self, tokens: Sequence[int]) -> Prefix:
        pages, length = [], 0
        for digest, run in _runs(tokens, self.page_size):
            entries = self._index.get(digest, [])
            at = bisect.bisect_left(entries, run, key=itemgetter(0))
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
            del entries[
                entries.index((run, page), bisect.bisect_left(entries, run, key=itemgetter(0)))
            ]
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
