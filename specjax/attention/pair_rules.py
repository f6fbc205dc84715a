"""What the Hopper and TPU kernels do to a tile of scores: masks, dropout and their gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from specjax.attention.dropout import dropout_factor
from specjax.attention.mask_program import MaskProgram
from specjax.attention.pattern import Pattern, Schedule, Settings, pad_axis
from specjax.attention.softmax import NO_PEAK, score_gradient, softmax_weights


class Tables(NamedTuple):
    """Values per query, per key or per pair, as `[B or 1, H or 1, rows or 1, columns or 1]`."""

    mask: tuple[Array, ...]
    seeds: Array | None


class Tile(NamedTuple):
    """A kernel's view of one tile. All are functions, so that only what is used is computed."""

    rows: Callable[[], Array]
    columns: Callable[[], Array]
    load: Callable[[Array], Array]


@dataclass(frozen=True)
class PairRules:
    """The static side of a kernel's pattern. Rows are queries, or keys if `transposed`."""

    settings: Settings
    transposed: bool
    rule: Callable[..., Array]
    # False if it is known at trace time that every tile is full or empty.
    has_partial_tiles: bool

    def masked(self, scores: Array, tile: Tile, tables: Tables) -> Array:
        """The scores with -inf where the pair does not attend."""
        indices = (
            (tile.columns(), tile.rows()) if self.transposed else (tile.rows(), tile.columns())
        )
        return jnp.where(self.rule(*indices, *map(tile.load, tables.mask)), scores, -jnp.inf)

    def dropout(self, tile: Tile, tables: Tables) -> Callable[[Array], Array]:
        """A function that applies this tile's dropout."""
        if tables.seeds is None:
            return lambda weights: weights
        keys = tile.rows() if self.transposed else tile.columns()
        factor = dropout_factor(tile.load(tables.seeds), keys, self.settings.dropout)
        return lambda weights: weights * factor

    def gradients(
        self, scores: Array, d_probs: Array, lse: Array, delta: Array, tile: Tile, tables: Tables
    ) -> tuple[Array, Array]:
        """The gradient of the scores, and the weights that the values were multiplied by."""
        drop, scale = self.dropout(tile, tables), self.settings.scale
        probs = softmax_weights(scores, lse, scale)
        return score_gradient(probs, drop(d_probs), delta, scale), drop(probs)


def prepare(
    pattern: Pattern, block_rows: int, block_columns: int, transposed: bool = False
) -> tuple[PairRules, Schedule, Tables]:
    """What a kernel with such tiles needs, for inputs that are padded to whole tiles."""
    settings = pattern.settings
    block_m, block_n = (block_columns, block_rows) if transposed else (block_rows, block_columns)
    queries, keys = (
        jnp.arange(length + -length % block, dtype=jnp.int32)
        for length, block in ((settings.q_len, block_m), (settings.kv_len, block_n))
    )
    rule, mask = MaskProgram.trace(pattern.visible).split(
        pattern.rows, pattern.heads, queries, keys
    )
    seeds = None if pattern.seeds is None else pad_axis(pattern.seeds, 2, block_m)[..., None]
    blocks = pattern.blocks(block_m, block_n)
    if transposed:
        blocks, mask = blocks.swapaxes(2, 3), tuple(table.swapaxes(2, 3) for table in mask)
        seeds = None if seeds is None else seeds.swapaxes(2, 3)
    schedule = Schedule.of(blocks)
    partial = pattern.mask is not None or bool((schedule.full != schedule.live).any())
    return PairRules(settings, transposed, rule, partial), schedule, Tables(mask, seeds)


def pad_statistics(lse: Array, delta: Array, block_m: int) -> tuple[Array, Array]:
    """Pads `[B, H, Q]` to whole tiles, so that the added queries give every key a weight of 0."""
    return pad_axis(lse, 2, block_m, -NO_PEAK), pad_axis(delta, 2, block_m)


def broadcast_index(shape: tuple[int, ...], *index: Array) -> tuple[Array | int, ...]:
    """An index into the leading axes of an array that has size 1 where it does not vary."""
    return tuple(at if size > 1 else 0 for at, size in zip(index, shape))
