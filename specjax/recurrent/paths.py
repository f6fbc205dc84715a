"""A ragged batch as a recurrent layer sees it: each row is a trunk, and then a tree of drafts."""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specjax.attention.ragged import RaggedBatch, unpack_bits


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Paths:
    """The trunk's tokens always stay, so they enter the state as they are read.

    Attributes:
        trunks: How many of each row's tokens are no drafts.
        sources: The slot that a row's state is read from, or -1 at the start of its text.
        targets: The slot that it is written to.
        taps: Each token's last few ancestors and itself, as indices into the batch's tokens
            followed by the tokens that each row's state remembers.
    """

    batch: RaggedBatch
    trunks: Int[Array, " B"]
    sources: Int[Array, " B"]
    targets: Int[Array, " B"]
    taps: Int[Array, "T taps"]

    @classmethod
    def of(cls, batch: RaggedBatch, taps: int) -> Self:
        starts, rows, size = batch.row_starts[:-1], batch.rows, len(batch.rows)
        every_row = jnp.arange(len(starts), dtype=jnp.int32)
        back = jnp.arange(taps, dtype=jnp.int32)[::-1]
        trunks = jnp.diff(batch.row_starts)
        places = (jnp.arange(size, dtype=jnp.int32) - starts[rows])[:, None] - back
        if batch.tree_limit:
            sees = _ancestors(batch)
            depths = sees.sum(-1, keepdims=True, dtype=jnp.int32)
            trunks -= ((rows == every_row[:, None]) & (depths.T > 0)).sum(-1, dtype=jnp.int32)
            distances = jnp.where(sees, depths - jnp.cumsum(sees, axis=-1), -1)
            nodes = (distances[:, None] == back[:, None]).argmax(-1).astype(jnp.int32)
            past_trunk = jnp.where(back < depths, nodes, depths - 1 - back)
            places = jnp.where(depths > 0, trunks[rows, None] + past_trunk, places)
        firsts = jnp.where(places < 0, size + (rows[:, None] + 1) * (taps - 1), starts[rows, None])
        sources, targets = (every_row,) * 2 if batch.state_slots is None else batch.state_slots.T
        sources = jnp.where(batch.slots[starts] == 0, -1, sources)
        return cls(batch, trunks, sources, targets, firsts + places)

    @property
    def trunk_limit(self) -> int:
        limit = self.batch.trunk_limit
        return self.batch.longest_row if limit is None else limit

    @property
    def tree_starts(self) -> Int[Array, " B"]:
        return self.batch.row_starts[:-1] + self.trunks

    @property
    def ancestors(self) -> Bool[Array, "T nodes"]:
        return _ancestors(self.batch)


def _ancestors(batch: RaggedBatch) -> Bool[Array, "T nodes"]:
    return unpack_bits(batch.tree_bits)[:, : batch.tree_limit]
