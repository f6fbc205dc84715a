"""Where a step's flat tokens sit in the paged cache, and which slots each of them sees."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, Int32

WORD_BITS = 32
TREE_WORDS = 4
MAX_TREE_SLOTS = WORD_BITS * TREE_WORDS


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RaggedBatch:
    """T tokens of B rows, side by side, with padding only at the end.

    Attributes:
        row_starts: Row b owns tokens `row_starts[b]:row_starts[b + 1]`. Rows may be empty.
        page_table: Slot s of row b lives in page `page_table[b, s // page_size]`.
        rows: Each token's row, clipped to a valid one for padding.
        slots: Where a token's key and value are written; consecutive within a row.
        positions: Each token's place in its text, for RoPE and windows.
        visible_from: A token sees the slots from this one ...
        visible_until: ... up to but not including this one ...
        tree_bits: ... and slot `visible_until + j` where bit j is set.
        row_limit: A static bound on the tokens of one row, by which tiles are sized.
        window_table: The `page_table` of caches that slide. Entries behind a window are stale.
        state_slots: Where a row's recurrent state is read, and where it is written. None means
            that row b has slot b.
        tree_limit: A static bound on the slots that a row's tree spans.
        trunk_limit: A static bound on a row's other tokens, if `row_limit` is not the best.
    """

    row_starts: Int[Array, " B+1"]
    page_table: Int[Array, "B P"]
    rows: Int[Array, " T"]
    slots: Int[Array, " T"]
    positions: Int[Array, " T"]
    visible_from: Int[Array, " T"]
    visible_until: Int[Array, " T"]
    tree_bits: Int32[Array, "T 4"]
    row_limit: int | None = field(default=None, metadata={"static": True})
    window_table: Int[Array, "B P"] | None = None
    state_slots: Int[Array, "B 2"] | None = None
    tree_limit: int = field(default=0, metadata={"static": True})
    trunk_limit: int | None = field(default=None, metadata={"static": True})

    @property
    def longest_row(self) -> int:
        """The most tokens that a row can have."""
        return min(self.row_limit or len(self.rows), len(self.rows))

    @property
    def most_tokens(self) -> int:
        """The tokens past these are padding in every batch of this shape."""
        return min(len(self.page_table) * self.longest_row, len(self.rows))

    @property
    def valid(self) -> Bool[Array, " T"]:
        """False for padding."""
        return jnp.arange(self.rows.shape[0]) < self.row_starts[-1]

    @staticmethod
    def causal(
        counts: Int[Array, " B"],
        first_slots: Int[Array, " B"],
        page_table: Int[Array, "B P"],
        size: int,
        row_limit: int | None = None,
    ) -> "RaggedBatch":
        """`counts[b]` tokens from `first_slots[b]` on, each seeing its row up to itself."""
        row_starts = starts_of(jnp.asarray(counts))
        rows, offsets = locate(row_starts, size)
        valid = jnp.arange(size) < row_starts[-1]
        slots = jnp.where(valid, jnp.asarray(first_slots, jnp.int32)[rows] + offsets, 0)
        return RaggedBatch(
            row_starts=row_starts,
            page_table=jnp.asarray(page_table, jnp.int32),
            rows=rows,
            slots=slots,
            positions=slots,
            visible_from=jnp.zeros_like(slots),
            visible_until=slots + valid,
            tree_bits=jnp.zeros((size, TREE_WORDS), jnp.int32),
            row_limit=row_limit,
        )

    def with_tree(
        self,
        prefix_lengths: Int[Array, " B"],
        positions: Int[Array, " T"],
        sees: Bool[Array, "T n"],
    ) -> "RaggedBatch":
        """Makes tree nodes of the tokens at or past their row's prefix; the rest stay as they are.

        Node t has `positions[t]`, and sees the prefix and slot `prefix + j` where `sees[t, j]`.
        """
        prefix = jnp.asarray(prefix_lengths, jnp.int32)[self.rows]
        in_tree = self.valid & (self.slots >= prefix)
        return replace(
            self,
            positions=jnp.where(in_tree, positions, self.positions),
            visible_until=jnp.where(in_tree, prefix, self.visible_until),
            tree_bits=jnp.where(in_tree[:, None], pack_bits(sees), self.tree_bits),
            tree_limit=sees.shape[1],
        )

    def in_pool(self, slides: bool) -> "RaggedBatch":
        """The batch as a paged cache reads it: with that cache's table, and no other."""
        table = self.window_table if slides and self.window_table is not None else self.page_table
        return replace(self, page_table=table, window_table=None, state_slots=None)

    def padded(self, size: int) -> "RaggedBatch":
        """The same batch with padding up to `size` tokens."""
        by_token = ("rows", "slots", "positions", "visible_from", "visible_until", "tree_bits")
        arrays: dict[str, Any] = {name: pad_tokens(getattr(self, name), size) for name in by_token}
        return replace(self, **arrays, row_limit=self.longest_row)

    def windowed(self, window: int | None) -> "RaggedBatch":
        """Limits each token to the last `window` positions, its own included."""
        if window is None:
            return self
        oldest = self.positions - window + 1
        # Ancestors lie at rising slots, so the k-th set bit is at position visible_until + k.
        sees = unpack_bits(self.tree_bits)
        positions = self.visible_until[:, None] + jnp.cumsum(sees, axis=1) - 1
        return replace(
            self,
            visible_from=jnp.clip(oldest, self.visible_from, self.visible_until),
            tree_bits=pack_bits(sees & (positions >= oldest[:, None])),
        )


def pad_tokens(x: Array, size: int) -> Array:
    return jnp.pad(x, [(0, size - len(x))] + [(0, 0)] * (x.ndim - 1))


def starts_of(counts: Int[Array, " B"]) -> Int[Array, " B+1"]:
    """Where each run begins when runs of these lengths lie side by side, then their total."""
    return jnp.pad(jnp.cumsum(counts, dtype=jnp.int32), (1, 0))


def locate(starts: Int[Array, " B+1"], size: int) -> tuple[Int[Array, " n"], Int[Array, " n"]]:
    """For each of `size` flat indices, its run and its offset there. Padding joins the last."""
    index = jnp.arange(size, dtype=jnp.int32)
    runs = (index[:, None] >= starts[None, 1:-1]).sum(axis=1, dtype=jnp.int32)
    return runs, index - starts[runs]


def pack_bits(flags: Bool[Array, "T n"]) -> Int32[Array, "T 4"]:
    """Flag j becomes bit `j % 32` of word `j // 32`."""
    count, width = flags.shape
    if width > MAX_TREE_SLOTS:
        raise ValueError(f"A tree spans {width} slots, but at most {MAX_TREE_SLOTS} are supported.")
    flags = jnp.pad(flags, ((0, 0), (0, MAX_TREE_SLOTS - width))).astype(jnp.int32)
    shifts = jnp.arange(WORD_BITS, dtype=jnp.int32)
    return (flags.reshape(count, TREE_WORDS, WORD_BITS) << shifts).sum(axis=2, dtype=jnp.int32)


def unpack_bits(words: Int32[Array, "T 4"]) -> Bool[Array, "T 128"]:
    """The inverse of `pack_bits`."""
    bits = (words[:, :, None] >> jnp.arange(WORD_BITS, dtype=jnp.int32)) & 1
    return bits.reshape(len(words), MAX_TREE_SLOTS) == 1


def is_visible(slot: Array, start: Array, until: Array, *tree_words: Array) -> Array:
    """`RaggedBatch`'s rule. It is elementwise, so that it runs in XLA and in both kernels."""
    node = slot - until
    word = jnp.zeros_like(node)
    for index, bits in enumerate(tree_words):
        word = jnp.where(node >> 5 == index, bits, word)
    in_tree = lax.shift_right_logical(word, node & (WORD_BITS - 1)) & 1 == 1
    return ((slot >= start) & (node < 0)) | in_tree
