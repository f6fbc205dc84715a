"""Block-sparse masks."""

import functools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int8

from specjax.attention.config import check_size
from specjax.attention.mask_program import KEY, QUERY, MaskProgram, tabulate
from specjax.attention.masks import MaskMod, check_coverage
from specjax.hardware import hardware, round_up

EMPTY, PARTIAL, FULL = range(3)
_GLYPHS = ("· ", "░░", "██")
_PICTURE_CELLS = 32


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class BlockMask:
    """A mask function, and which blocks of pairs it leaves empty, partial or full.

    Attention skips the empty blocks and evaluates the function in the partial ones only. Make
    one with `create_block_mask`, and print it for a picture.

    Attributes:
        blocks: 0 for an empty block, 1 for a partial and 2 for a full one. The batch and head
            axes have size 1 where the mask does not vary.
        mask_mod: The function, with the arrays that it closed over as leaves.
        shape: `(B, H, Q_LEN, KV_LEN)`. A `B` or `H` of 1 fits any batch or number of heads.
        block_size: The queries, and the keys, in a block.
    """

    blocks: Int8[Array, "B H query_blocks key_blocks"]
    mask_mod: MaskProgram
    shape: tuple[int, int, int, int] = field(metadata={"static": True})
    block_size: int = field(metadata={"static": True})

    def to_dense(self) -> Bool[Array, "B H Q KV"]:
        """The whole matrix."""
        indices = [jnp.arange(size, dtype=jnp.int32) for size in self.shape]
        return tabulate(self.mask_mod, indices, frozenset(range(4)))

    def sparsity(self) -> float:
        """The fraction of blocks that are skipped."""
        return float(np.mean(np.asarray(self.blocks) == EMPTY))

    def blocks_of(self, block_m: int, block_n: int) -> Int8[Array, "B H m n"]:
        """`blocks` for tiles of another size. A tile is partial if its blocks disagree."""
        blocks = self.blocks
        for axis, tile in ((QUERY, block_m), (KEY, block_n)):
            length = self.shape[axis]
            starts = np.arange(0, length, tile)
            first = starts // self.block_size
            last = (np.minimum(starts + tile, length) - 1) // self.block_size
            covered = np.minimum(
                first[:, None] + np.arange((last - first).max() + 1), last[:, None]
            )
            parts = jnp.take(blocks, covered, axis=axis)
            blocks = classify((parts != EMPTY).any(axis + 1), (parts == FULL).all(axis + 1))
        return blocks

    def picture(self, b: int = 0, h: int = 0) -> str:
        """One batch row's and head's blocks, merged if there are too many to show."""
        cell = self.block_size * -(-max(self.blocks.shape[2:]) // _PICTURE_CELLS)
        cells = np.asarray(self.blocks_of(cell, cell))
        rows = np.broadcast_to(cells, (*self.shape[:2], *cells.shape[2:]))[b, h]
        return "\n".join("".join(_GLYPHS[kind] for kind in row).rstrip() for row in rows)

    def __repr__(self) -> str:
        title = f"BlockMask(shape={self.shape}, block_size={self.block_size}"
        if isinstance(self.blocks, jax.core.Tracer) or not isinstance(self.blocks, jax.Array):
            return f"{title})"
        return f"{title}, sparsity={self.sparsity():.0%})\n{self.picture()}"


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    *,
    block_size: int = 128,
) -> BlockMask:
    """Sorts a mask's blocks into empty, partial and full, one strip of queries at a time.

    Args:
        mask_mod: A function of the scalars `(b, h, q_index, kv_index)` that is true where the
            pair attends. It may close over arrays, traced ones included.
        B: The batch size, or None if every row has row 0's mask.
        H: The number of query heads, or None if every head has head 0's mask.
        Q_LEN: The number of queries.
        KV_LEN: The number of keys.
        block_size: The queries, and the keys, in a block.
    """
    shape = (1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN)
    for name, size in zip(("B", "H", "Q_LEN", "KV_LEN", "block_size"), (*shape, block_size)):
        check_size(name, size)
    check_coverage(mask_mod, shape[0], Q_LEN)
    program = MaskProgram.trace(mask_mod)
    return BlockMask(_survey(program, shape, block_size), program, shape, block_size)


def classify(some: Array, every: Array) -> Array:
    """The kind of a block, from whether some and whether all of its pairs attend."""
    return some.astype(np.int8) + every.astype(np.int8)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _survey(program: MaskProgram, shape: tuple[int, ...], block_size: int) -> Array:
    rows, heads = (jnp.arange(size, dtype=jnp.int32) for size in shape[:2])
    # The last block repeats its last index, which changes neither "some" nor "all".
    queries, keys = (
        jnp.minimum(jnp.arange(round_up(size, block_size), dtype=jnp.int32), size - 1)
        for size in shape[2:]
    )

    def strip(strip_queries: Array) -> Array:
        pairs = tabulate(program, (rows, heads, strip_queries, keys), program.axes() | {QUERY, KEY})
        by_block = (*pairs.shape[:2], -1, block_size)
        some, every = pairs.any(QUERY).reshape(by_block), pairs.all(QUERY).reshape(by_block)
        return classify(some.any(-1), every.all(-1))

    # On an accelerator, one strip is over before the next can be launched.
    together = None if hardware() == "cpu" else 16
    strips = lax.map(strip, queries.reshape(-1, block_size), batch_size=together)
    return jnp.moveaxis(strips, 0, QUERY)
