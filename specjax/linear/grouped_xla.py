"""The grouped product's kernels in plain XLA: a loop for a CPU, and two without one for a GPU."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax.hardware import precision_for
from specjax.linear import dense
from specjax.linear.grouped_tiles import Tiles

Products = Float[Array, "tiles tile out"]


def loop_product(tiles: Tiles, weight: Array) -> Products:
    """One XLA product for each live tile."""

    def multiply(index: Array, results: Array) -> Array:
        matrix = weight[tiles.groups[index]].astype(tiles.rows.dtype)
        return results.at[index].set(dense.product(tiles.rows[index], matrix))

    results = jnp.zeros((*tiles.rows.shape[:2], weight.shape[1]), jnp.float32)
    return jax.lax.fori_loop(0, tiles.live[0], multiply, results)


def row_product(tiles: Tiles, weight: Array) -> Products:
    """For tiles of one row."""
    return dense.gathered_product(tiles.rows[:, 0], weight, tiles.groups)[:, None]


def batched_product(further: int, tiles: Tiles, weight: Array) -> Products:
    """Each group's first tile meets its matrix in place. Up to `further` other tiles get copies."""

    def multiply(rows: Array, matrices: Array) -> Products:
        if dense.needs_integers(rows, matrices):
            return dense.integer_product("gtk,gnk->gtn", rows, matrices)
        operands, precision = (rows, matrices.astype(rows.dtype)), precision_for(rows.dtype)
        return jnp.einsum(
            "gtk,gnk->gtn", *operands, precision=precision, preferred_element_type=jnp.float32
        )

    firsts = (tiles.groups < jnp.arange(len(weight))[:, None]).sum(axis=1)
    results = multiply(tiles.rows[firsts], weight)
    if not further:
        return results[tiles.groups]
    is_further = firsts[tiles.groups] != jnp.arange(len(tiles.groups))
    [others] = jnp.nonzero(is_further, size=further)
    copied = multiply(tiles.rows[others], weight[tiles.groups[others]])
    places = jnp.where(is_further, len(weight) + jnp.cumsum(is_further) - 1, tiles.groups)
    return jnp.concatenate([results, copied])[places]
