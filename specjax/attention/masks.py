"""Mask functions. Each takes scalars `(b, h, q_index, kv_index)` and says if the pair attends."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.typing import ArrayLike
from jaxtyping import Array

from specjax.attention.config import check_size

MaskMod = Callable[[Array, Array, Array, Array], Array]


@dataclass(frozen=True, eq=False)
class _Indexing:
    """A mask function that looks rows and queries up in arrays, whose shapes it knows by name."""

    function: MaskMod
    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    def __call__(self, b: Array, h: Array, q: Array, kv: Array) -> Array:
        return self.function(b, h, q, kv)


def check_coverage(mask_mod: MaskMod, rows: int, queries: int) -> None:
    """Refuses a shipped mask whose arrays are too small, since look-ups past their end clamp."""
    for name, (own_rows, length) in getattr(mask_mod, "shapes", ()):
        if 1 < own_rows < rows or length < queries:
            raise ValueError(
                f"{name} has shape {(own_rows, length)}, but there are {rows} rows of {queries} "
                "queries; give one entry for each."
            )


def causal_mask(b: Array, h: Array, q_index: Array, kv_index: Array) -> Array:
    """A query sees the keys up to its own index."""
    return kv_index <= q_index


def sliding_window_mask(window: int, *, causal: bool = True) -> MaskMod:
    """A query sees the keys less than `window` away, and if `causal` no later one."""
    check_size("window", window)
    # An array is data, not code, so another window compiles nothing.
    reach = jnp.array([window - 1, 0 if causal else window - 1], jnp.int32)
    return lambda b, h, q, kv: (kv >= q - reach[0]) & (kv <= q + reach[1])


def document_mask(document_ids: ArrayLike) -> MaskMod:
    """A query sees its own document. The ids are `[B, T]` or `[T]`; negative ones are padding."""
    ids = _integer_rows("document_ids", document_ids)

    def same_document(b: Array, h: Array, q: Array, kv: Array) -> Array:
        key_document = jnp.where(kv < ids.shape[1], _at(ids, b, kv), -1)
        return (_at(ids, b, q) == key_document) & (_at(ids, b, q) >= 0)

    return _Indexing(same_document, (("document_ids", ids.shape),))


def tree_mask(parents: ArrayLike, prefix_length: ArrayLike = 0) -> MaskMod:
    """Query i is a tree's node i, and sees a prefix of keys, its ancestors and itself.

    Args:
        parents: `[B, N]` or `[N]`: each node's parent, an earlier node, or -1 for none.
        prefix_length: A scalar or `[B]`. Node j is key `prefix_length + j`.
    """
    nodes = _integer_rows("parents", parents)
    if not isinstance(nodes, Tracer) and (np.asarray(nodes) >= np.arange(nodes.shape[1])).any():
        raise ValueError(f"parents is {parents!r:.80}; each must be an earlier node, or -1.")
    first, size = _subtrees(nodes)
    prefixes = jnp.asarray(prefix_length, jnp.int32).reshape(-1, 1)

    def on_path(b: Array, h: Array, q: Array, kv: Array) -> Array:
        node = kv - _at(prefixes, b, 0)
        subtree = jnp.where(node < size.shape[1], _at(size, b, node), 0)
        start, rank = _at(first, b, node), _at(first, b, q)
        return (node < 0) | ((start <= rank) & (rank < start + subtree))

    return _Indexing(on_path, (("parents", size.shape),))


def and_masks(*mask_mods: MaskMod) -> MaskMod:
    """A pair attends if every function lets it."""
    return _combine(operator.and_, mask_mods)


def or_masks(*mask_mods: MaskMod) -> MaskMod:
    """A pair attends if any function lets it."""
    return _combine(operator.or_, mask_mods)


def _combine(join: Callable[[Array, Array], Array], mask_mods: tuple[MaskMod, ...]) -> MaskMod:
    if not mask_mods or not all(map(callable, mask_mods)):
        raise ValueError(f"Found {mask_mods!r}; pass one or more functions of (b, h, q, kv).")
    return _Indexing(
        lambda *indices: functools.reduce(join, (mod(*indices) for mod in mask_mods)),
        tuple(shape for mod in mask_mods for shape in getattr(mod, "shapes", ())),
    )


def _integer_rows(name: str, values: ArrayLike) -> Array:
    array = jnp.asarray(values)
    if array.ndim not in (1, 2) or not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(
            f"{name} is {array.dtype} of shape {array.shape}; use integers of [B, T] or [T]."
        )
    return jnp.atleast_2d(array).astype(jnp.int32)


def _at(rows: Array, b: Array, index: ArrayLike) -> Array:
    return rows[b if len(rows) > 1 else 0, index]


def _subtrees(parents: Array) -> tuple[Array, Array]:
    """Each node's rank in depth-first order, and the size of its subtree.

    A subtree is then a range of ranks, which a kernel can test without a table of all pairs.
    """
    rows, count = jnp.arange(len(parents)), parents.shape[1]
    parents = jnp.where(parents < 0, count, parents)  # A spare node above all roots.

    def add_to_parent(sizes: Array, node: Array) -> tuple[Array, Array]:
        offset = sizes[rows, parents[:, node]]
        return sizes.at[rows, parents[:, node]].add(sizes[:, node]), offset

    def place(node: Array, ranks: Array) -> Array:
        return ranks.at[:, node].set(ranks[rows, parents[:, node]] + offsets[node])

    ones = jnp.ones_like(parents, shape=(len(parents), count + 1))
    sizes, offsets = lax.scan(add_to_parent, ones, jnp.arange(count), reverse=True)
    return lax.fori_loop(0, count, place, ones)[:, :count], sizes[:, :count]
