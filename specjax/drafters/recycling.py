"""Token recycling: bounded tables of what the target said after each context that it scored."""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int, Int32

from specjax.drafters.candidates import pool, token_hash
from specjax.sampling import top_candidates
from specjax.structures import PAD

CONTEXTS = ((0,), (0, 1), (0, 1, 2), tuple(range(8)), (1,), (0, 2))
"""Each table's key, as distances from the last token. Two have a gap, and so match more often."""
SPAN = 8
CANDIDATES = 8

_IN_CONTEXT = np.array([[back in context for back in range(SPAN)] for context in CONTEXTS])
# A long context that ends in a rejected draft hardly recurs, and would crowd out those that do.
_TAKES_REJECTED = _IN_CONTEXT.sum(-1) < SPAN
_MOST_ENTRIES = 1 << 16
_MEMORY = 0.5  # The share of an entry that survives an update.
_COUNTS_PER_TOKEN = 256  # Integers add up alike on every device that holds a copy.

Suffixes = Int[Array, "*nodes reach"]
"""The tokens that end at each node, the last one first."""


@register_dataclass
@dataclass(frozen=True)
class RecyclingTables:
    """Hash tables in which a new context replaces the one that had its place."""

    entries: Int32[Array, "tables entries fields"]
    """A context's hash, its candidates and their probabilities' bits, for one gather to read."""
    counts: Int32[Array, " vocab"]
    """How much the target expected each token after tokens that it met for the first time."""
    common: tuple[Int[Array, " C"], Float[Array, " C"]]
    """The best of `counts` and their shares: the candidates after a context that no table has."""

    @classmethod
    def create(cls, vocab_size: int) -> Self:
        size = min(_MOST_ENTRIES, 32 << vocab_size.bit_length())
        return cls(
            entries=jnp.zeros((len(CONTEXTS), size, 1 + 2 * CANDIDATES), jnp.int32),
            counts=jnp.zeros(max(vocab_size, CANDIDATES), jnp.int32),
            common=(jnp.full(CANDIDATES, PAD, jnp.int32), jnp.zeros(CANDIDATES, jnp.float32)),
        )

    def read(
        self, suffixes: Suffixes
    ) -> tuple[Int[Array, "*nodes tables C"], Float[Array, "*nodes tables C"]]:
        """Each table's candidates and probabilities; -1 and 0 where it lacks the context."""
        tags, places = self._locate(suffixes)
        entries = self.entries[np.arange(len(CONTEXTS)), places]
        tag, ids, bits = jnp.split(entries, [1, 1 + CANDIDATES], axis=-1)
        found = tag == tags[..., None]
        return jnp.where(found, ids, PAD), jnp.where(found, bits.view(jnp.float32), 0)

    def write(
        self,
        suffixes: Int[Array, "T reach"],
        ids: Int[Array, "T n"],
        probs: Float[Array, "T n"],
        scored: Bool[Array, " T"],
        kept: Bool[Array, " T"],
    ) -> Self:
        """Blends the target's candidates after each `scored` token into the tables."""
        old_ids, old_probs = self.read(suffixes)
        known = old_ids[..., :1] >= 0
        counts, common = self._count(ids, probs * (scored[:, None] & ~known[:, 0]))
        ids, probs = pool(
            jnp.concatenate([ids[:, None].repeat(len(CONTEXTS), 1), old_ids], axis=-1),
            jnp.concatenate([(1 - _MEMORY * known) * probs[:, None], _MEMORY * old_probs], axis=-1),
            CANDIDATES,
        )
        tags, places = self._locate(suffixes)
        new = jnp.concatenate([tags[..., None], ids, probs.view(jnp.int32)], axis=-1)
        nowhere = self.entries.shape[1]
        places = jnp.where(scored[:, None] & (kept[:, None] | _TAKES_REJECTED), places, nowhere)
        places = jnp.where(_outranked(places.T, kept).T, nowhere, places)
        entries = self.entries.at[np.arange(len(CONTEXTS)), places].set(new, mode="drop")
        return type(self)(entries, counts, common)

    def _count(self, ids: Array, probs: Array) -> tuple[Array, tuple[Array, Array]]:
        counts = self.counts.at[ids].add((_COUNTS_PER_TOKEN * probs).astype(jnp.int32), mode="drop")
        total = counts.sum()
        best, ids = top_candidates(counts.astype(jnp.float32), CANDIDATES)
        common = jnp.where(best > 0, ids, PAD), best / jnp.maximum(total, 1)
        return jnp.where(total > 1 << 30, counts // 2, counts), common

    def _locate(self, suffixes: Suffixes) -> tuple[Array, Array]:
        hashes = token_hash(suffixes[..., None, :SPAN], np.arange(SPAN))
        hashes = jnp.where(_IN_CONTEXT, hashes, 0).sum(-1).astype(jnp.int32)
        # A tag is odd, so that no context matches an empty entry.
        return hashes | 1, (hashes >> 1) & (self.entries.shape[1] - 1)


def _outranked(places: Int[Array, "tables T"], kept: Bool[Array, " T"]) -> Bool[Array, "tables T"]:
    """Leaves one writer for each place, so that copies on several devices stay alike."""
    ranks = jnp.arange(len(kept)) + len(kept) * kept
    return ((places[..., None] == places[:, None]) & (ranks[:, None] < ranks)).any(-1)
