"""A sum over rows, taken a chunk at a time together with its gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

ChunkLoss = Callable[[PyTree, PyTree, PyTree], tuple[Float[Array, ""], PyTree]]


def chunked_sum(
    loss: ChunkLoss,
    weights: PyTree,
    rows: PyTree,
    labels: PyTree,
    needed: Bool[Array, "batch rows"],
    chunk_size: int,
) -> tuple[Float[Array, ""], PyTree]:
    """Sums `loss(weights, rows, labels)` over chunks of axis 1, and joins its results per row.

    The sum has gradients for `weights` and `rows`. Each chunk is differentiated on the spot, so
    its logits are neither kept nor computed twice, and the loop can stop after the last chunk
    with a `needed` row. Other rows must add nothing to the loss, and their results mean nothing.
    """
    count = needed.shape[1]
    chunk_size = min(chunk_size, count)
    order = jnp.argsort(~needed, axis=1, stable=True)
    # The last chunk is filled up with an index past the end, which reads as zeros.
    padded = jnp.pad(order, ((0, 0), (0, -count % chunk_size)), constant_values=count)
    fixed_weights, fixed_rows = jax.lax.stop_gradient((weights, rows))

    def differentiate(start: Int[Array, ""] | int) -> tuple[PyTree, PyTree]:
        indices = jax.lax.dynamic_slice_in_dim(padded, start, chunk_size, axis=1)
        (value, results), (weight_grads, row_grads) = jax.value_and_grad(
            loss, argnums=(0, 1), has_aux=True
        )(fixed_weights, *take_rows((fixed_rows, labels), indices))
        return (value, weight_grads), (results, row_grads)

    def add_chunk(index: Int[Array, ""], carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        start = index * chunk_size
        sums, parts = differentiate(start)

        def place(whole: Array, part: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(whole, part, start, axis=1)

        return optax.tree.add(carry[0], sums), jax.tree.map(place, carry[1], parts)

    def whole_zeros(part: Any) -> Array:
        return jnp.zeros(padded.shape + part.shape[2:], part.dtype)

    sums, parts = jax.eval_shape(differentiate, 0)
    empty = optax.tree.zeros_like(sums), jax.tree.map(whole_zeros, parts)
    chunks = -(-needed.sum(axis=1).max() // chunk_size)
    (value, weight_grads), parts = jax.lax.fori_loop(0, chunks, add_chunk, empty)
    results, row_grads = take_rows(parts, jnp.argsort(order, axis=1))
    return _with_gradient(value, (weights, rows), (weight_grads, row_grads)), results


def take_rows(tree: PyTree, indices: Int[Array, "batch ..."]) -> PyTree:
    """`leaf[b, indices[b]]` for each leaf, with zeros past the end."""
    take = jax.vmap(lambda leaf, index: leaf.at[index].get(mode="fill", fill_value=0))
    return jax.tree.map(lambda leaf: take(leaf, indices), tree)


@jax.custom_vjp
def _with_gradient(value: Array, inputs: PyTree, gradient: PyTree) -> Array:
    return value


def _scale_gradient(gradient: PyTree, factor: Array) -> tuple[None, PyTree, None]:
    return None, jax.tree.map(lambda leaf: (factor * leaf).astype(leaf.dtype), gradient), None


_with_gradient.defvjp(lambda value, _, gradient: (value, gradient), _scale_gradient)
