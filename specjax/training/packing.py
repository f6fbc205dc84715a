"""Documents packed into sequences of one length, and the order in which training meets them."""

import bisect
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from specjax.hardware import AnyArray, round_up
from specjax.training.store import Document, TokenStore

MAX_HELD_OUT = 256
"""Documents per file: enough for a steady figure, and quick to evaluate."""


class Packed(NamedTuple):
    """Documents side by side. Padding has document id -1."""

    token_ids: Int[AnyArray, "*batch tokens"]
    positions: Int[AnyArray, "*batch tokens"]
    document_ids: Int[AnyArray, "*batch tokens"]
    loss_mask: Bool[AnyArray, "*batch tokens"]


class Source(NamedTuple):
    """Documents, and how often an epoch goes through them."""

    store: TokenStore
    weight: float
    copies: int = 1
    """How many neighbours answer the same prompt. They are held out together."""


Pack = tuple[tuple[int, int], ...]
"""The documents of one sequence, each as the index of its source and its index there."""


def pack(documents: Sequence[Document], length: int) -> Packed:
    zeros = np.zeros(length, np.int32)
    packed = Packed(zeros, zeros.copy(), zeros - 1, zeros.astype(bool))
    start = 0
    for index, (token_ids, loss_mask) in enumerate(documents):
        span = slice(start, start + len(token_ids))
        packed.token_ids[span] = token_ids
        packed.positions[span] = np.arange(len(token_ids))
        packed.document_ids[span] = index
        packed.loss_mask[span] = loss_mask
        start = span.stop
    return packed


def best_fit(lengths: Int[np.ndarray, " documents"], capacity: int) -> list[list[int]]:
    """Groups of indices whose lengths fit `capacity`: longest first, each into the fullest."""
    groups: list[list[int]] = []
    open_groups: dict[int, list[int]] = {}  # by the room that they have left
    rooms: list[int] = []
    for index in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[index])
        place = bisect.bisect_left(rooms, length)
        if place == len(rooms):
            room, group = capacity, len(groups)
            groups.append([])
        else:
            room = rooms[place]
            group = open_groups[room].pop()
            if not open_groups[room]:
                del rooms[place], open_groups[room]
        groups[group].append(index)
        if room - length not in open_groups:
            bisect.insort(rooms, room - length)
        open_groups.setdefault(room - length, []).append(group)
    return groups


class Corpus:
    """Fixed packs of documents, and a shuffled order that depends only on the seed.

    So the position in the data is the number of sequences read, and the hidden states of a pack
    are the same in every epoch.
    """

    def __init__(self, sources: Sequence[Source], length: int, held_out: float, seed: int) -> None:
        self.sources = [source for source in sources if len(source.store)]
        self.seed = seed
        # A handful of short documents need not pay for a long sequence.
        self.length = min(
            length, round_up(max(int(s.store.lengths.sum()) for s in self.sources), 64)
        )
        self.packs: list[list[Pack]] = []
        self.held_out: list[tuple[int, int]] = []
        for number, (store, _, copies) in enumerate(self.sources):
            prompts = np.random.default_rng([seed, number]).permutation(len(store) // copies)
            order = (prompts[:, None] * copies + np.arange(copies)).ravel().tolist()
            spare = min(int(held_out * len(prompts)), MAX_HELD_OUT // copies) * copies
            self.held_out += [(number, index) for index in order[:spare]]
            self.packs.append(self._packed([(number, index) for index in order[spare:]]))
        self._shares = [
            source.weight * len(packs) for source, packs in zip(self.sources, self.packs)
        ]
        self._order = functools.lru_cache(2 * len(self.packs))(self._shuffled)
        self._turns = functools.lru_cache(2)(self._epoch)

    def __str__(self) -> str:
        documents = sum(len(source.store) for source in self.sources) - len(self.held_out)
        return (
            f"{documents:,} documents in {self.num_packs:,} sequences of {self.length:,} tokens, "
            f"and {len(self.held_out):,} held out"
        )

    @property
    def num_packs(self) -> int:
        return sum(map(len, self.packs))

    @property
    def epoch_length(self) -> int:
        return max(1, round(sum(self._shares)))

    def document(self, source: int, index: int) -> Document:
        return self.sources[source].store[index]

    def count_tokens(self, members: Sequence[tuple[int, int]]) -> int:
        return sum(int(self.sources[source].store.lengths[index]) for source, index in members)

    def read(self, members: Pack) -> Packed:
        return pack([self.document(*member) for member in members], self.length)

    def pack_at(self, position: int) -> Pack:
        """The `position`-th sequence of the run."""
        epoch, place = divmod(position, self.epoch_length)
        source, drawn = self._turns(epoch)[place]
        lap, place = divmod(drawn, len(self.packs[source]))
        return self.packs[source][self._order(source, lap)[place]]

    def evaluation_packs(self) -> list[Pack]:
        """The held-out documents. Data too small to spare any is judged on a few training packs."""
        return self._packed(self.held_out) or [packs[0] for packs in self.packs]

    def _packed(self, members: Sequence[tuple[int, int]]) -> list[Pack]:
        lengths = np.array([self.sources[s].store.lengths[index] for s, index in members], int)
        groups = best_fit(lengths, self.length)
        return [tuple(members[index] for index in group) for group in groups]

    def _shuffled(self, source: int, lap: int) -> Int[np.ndarray, " packs"]:
        return np.random.default_rng([self.seed, source, lap]).permutation(len(self.packs[source]))

    def _epoch(self, epoch: int) -> list[tuple[int, int]]:
        """For each sequence of an epoch, its source and how many that source gave before."""
        # Fractions of a pack carry over from epoch to epoch, so weights hold in the long run.
        before, after = (self._drawn(self.epoch_length * count) for count in (epoch, epoch + 1))
        turns = [(s, n) for s in range(len(before)) for n in range(before[s], after[s])]
        order = np.random.default_rng([self.seed, epoch]).permutation(len(turns))
        return [turns[index] for index in order]

    def _drawn(self, total: int) -> list[int]:
        """How many of the first `total` sequences come from each source."""
        counts = []
        for index, share in enumerate(self._shares):
            counts.append(round(total * (share / sum(self._shares[index:]))))
            total -= counts[-1]
        return counts
