"""Token recycling: bounded tables of what the target said after each context that it scored."""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int, Int32

from specjax.drafters.candidates import pool, token_hash
from specjax.structures import PAD

ORDERS = np.array([1, 2, 3, 5, 8])
"""There is one table for contexts of each of these lengths."""
CANDIDATES = 8
_MOST_ENTRIES = 1 << 16
# The share of an entry that survives an update. Short contexts vary, so their average says more.
_MEMORY = np.array([0.6, 0.5, 0.4, 0.3, 0.2], np.float32)
# Longer contexts that end in a rejected draft hardly recur, and would crowd out those that do.
_LONGEST_REJECTED = 3

Suffixes = Int[Array, "*nodes reach"]
"""The tokens that end at each node, the last one first."""


@register_dataclass
@dataclass(frozen=True)
class RecyclingTables:
    """Hash tables in which a new context replaces the one that had its place."""

    entries: Int32[Array, "orders entries fields"]
    """A context's hash, its candidates and their probabilities' bits, for one gather to read."""

    @classmethod
    def create(cls, vocab_size: int) -> Self:
        size = min(_MOST_ENTRIES, 32 << vocab_size.bit_length())
        return cls(jnp.zeros((len(ORDERS), size, 1 + 2 * CANDIDATES), jnp.int32))

    def read(
        self, suffixes: Suffixes
    ) -> tuple[Int[Array, "*nodes orders C"], Float[Array, "*nodes orders C"]]:
        """Each table's candidates and probabilities; -1 and 0 where it lacks the context."""
        tags, places = self._locate(suffixes)
        entries = self.entries[np.arange(len(ORDERS)), places]
        tag, ids, bits = jnp.split(entries, [1, 1 + CANDIDATES], axis=-1)
        found = tag == tags[..., None]
        return jnp.where(found, ids, PAD), jnp.where(found, bits.view(jnp.float32), 0)

    def write(
        self,
        suffixes: Int[Array, "T reach"],
        ids: Int[Array, "T C"],
        probs: Float[Array, "T C"],
        scored: Bool[Array, " T"],
        kept: Bool[Array, " T"],
    ) -> Self:
        """Blends the target's candidates after each `scored` token into the tables."""
        old_ids, old_probs = self.read(suffixes)
        memory = _MEMORY[:, None] * (old_ids[..., :1] >= 0)
        ids, probs = pool(
            jnp.concatenate([jnp.broadcast_to(ids[:, None], old_ids.shape), old_ids], axis=-1),
            jnp.concatenate([(1 - memory) * probs[:, None], memory * old_probs], axis=-1),
            CANDIDATES,
        )
        tags, places = self._locate(suffixes)
        bits = lax.bitcast_convert_type(probs, jnp.int32)
        entries = jnp.concatenate([tags[..., None], ids, bits], axis=-1)
        size = self.entries.shape[1]
        writes = scored[:, None] & (kept[:, None] | (ORDERS <= _LONGEST_REJECTED))
        places = jnp.where(writes, places, size).T
        places = jnp.where(_outranked(places, kept), size, places)
        orders = np.arange(len(ORDERS))[:, None]
        return type(self)(self.entries.at[orders, places].set(entries.swapaxes(0, 1), mode="drop"))

    def _locate(self, suffixes: Suffixes) -> tuple[Array, Array]:
        places = np.arange(ORDERS[-1])
        hashes = token_hash(suffixes[..., None, : len(places)], places)
        hashes = jnp.where(places < ORDERS[:, None], hashes, 0).sum(-1).astype(jnp.int32)
        # A tag is odd, so that no context matches an empty entry.
        return hashes | 1, (hashes >> 1) & (self.entries.shape[1] - 1)


def _outranked(places: Int[Array, "orders T"], kept: Bool[Array, " T"]) -> Bool[Array, "orders T"]:
    """Leaves one writer for each place, so that copies on several devices stay alike."""
    ranks = jnp.arange(len(kept)) + len(kept) * kept
    return ((places[..., None] == places[:, None]) & (ranks[:, None] < ranks)).any(-1)
