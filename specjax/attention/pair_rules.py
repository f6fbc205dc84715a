"""What the Hopper and TPU kernels do to a tile of scores: masks, dropout and their gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from specjax.attention.dropout import dropout_factor
from specjax.attention.mask_program import MaskProgram
from specjax.attention.pattern import Pattern, Schedule, Settings, pad_axis
from specjax.attention.softmax import NO_PEAK, score_gradient, softmax_weights
from specjax.hardware import round_up

# Values per query, per key or per pair, each as `[B or 1, H or 1, rows or 1, columns or 1]`.
Tables = dict[str, Array]
# How a kernel gets the named table's values for the tile at hand, in the tile's shape.
Load = Callable[[str], Array]


@dataclass(frozen=True)
class PairRules:
    """The static side of a kernel's pattern."""

    settings: Settings
    # None if it is known at trace time that every tile is full or empty.
    visible: Callable[[Load], Array] | None

    def masked(self, scores: Array, load: Load) -> Array:
        """The scores of a partial tile, with -inf where the pair does not attend."""
        return scores if self.visible is None else jnp.where(self.visible(load), scores, -jnp.inf)

    def dropped(self, weights: Array, load: Load) -> Array:
        """The weights after dropout."""
        rate = self.settings.dropout
        return weights * dropout_factor(load("seeds"), load("keys"), rate) if rate else weights

    def gradients(self, scores: Array, d_weights: Array, load: Load) -> tuple[Array, Array]:
        """The gradient of the scores, and the weights that the values were multiplied by."""
        probs = self.probabilities(scores, load)
        weights, scale = self.dropped(probs, load), self.settings.scale
        return score_gradient(probs, weights, d_weights, load("delta"), scale), weights

    def probabilities(self, scores: Array, load: Load) -> Array:
        """The forward pass's weights before dropout."""
        return softmax_weights(scores, load("lse"), self.settings.scale)


def prepare(
    pattern: Pattern,
    shape: tuple[int, int],
    statistics: tuple[Array, Array] | None = None,
    transposed: bool = False,
) -> tuple[PairRules, Schedule, Tables]:
    """What a kernel needs, for inputs that are padded to whole tiles.

    Args:
        pattern: The call's pattern.
        shape: The rows and columns of a tile.
        statistics: For a backward pass, the log-sums and deltas, as `[B, H, Q]`.
        transposed: Whether rows are keys, and not queries.
    """
    settings = pattern.settings
    block_m, block_n = shape[::-1] if transposed else shape
    queries = jnp.arange(round_up(settings.q_len, block_m), dtype=jnp.int32)
    keys = jnp.arange(round_up(settings.kv_len, block_n), dtype=jnp.int32)
    blocks = pattern.blocks(block_m, block_n)
    schedule = Schedule.of(blocks.swapaxes(2, 3) if transposed else blocks)

    visible = None
    tables: Tables = {}
    if pattern.mask is not None or (schedule.full != schedule.live).any():
        program = MaskProgram.trace(pattern.visible)
        visible, tables = program.split(pattern.rows, pattern.heads, queries, keys)
    if pattern.seeds is not None:
        tables["seeds"] = pad_axis(pattern.seeds, 2, block_m)[..., None]
        tables["keys"] = keys[None, None, None]
    if statistics is not None:
        # A huge log-sum makes the added queries give every key a weight of 0.
        tables["lse"] = pad_axis(statistics[0], 2, block_m, -NO_PEAK)[..., None]
        tables["delta"] = pad_axis(statistics[1], 2, block_m)[..., None]
    if transposed:
        tables = {name: table.swapaxes(2, 3) for name, table in tables.items()}
    return PairRules(settings, visible), schedule, tables


def broadcast_index(shape: tuple[int, ...], *index: Array) -> tuple[Any, ...]:
    """An index into the leading axes of an array that has size 1 where it does not vary."""
    return tuple(at if size > 1 else 0 for at, size in zip(index, shape))
