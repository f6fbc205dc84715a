"""All that an engine asks of a paged cache, at a small size, for comparing a back end with XLA."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from specjax.attention.ragged import RaggedBatch
from specjax.attention.rotary import Angles, Projection, Rotation
from specjax.trials import draw

if TYPE_CHECKING:
    from specjax.attention.cache import PagedCache

_GROUP, _PAGES = 4, 6
_PROMPTS = (200, 61)  # The second row's tree will cross a page.
_PARENTS = (0, 0, 0, 1, 2, 4)


def exercise(
    kind: type["PagedCache"], page_size: int, kv_heads: int, head_dim: int, dtype: jnp.dtype
) -> list[jax.Array]:
    """The attention of two prefills, of their trees, and of one more token after a rollback."""
    table, nodes = jnp.arange(2 * _PAGES)[::-1].reshape(2, _PAGES), len(_PARENTS)
    ancestors = np.eye(nodes, dtype=bool)
    for node, parent in enumerate(_PARENTS):
        ancestors[node] |= ancestors[parent]
    sees, path = jnp.tile(ancestors, (2, 1)), jnp.flatnonzero(ancestors[-1])
    lengths = jnp.array(_PROMPTS)

    def projection(tokens: int) -> Projection:
        turns = draw(0, np.float32, tokens, head_dim // 2)
        angles = Angles(*map(jnp.asarray, (np.cos(turns), np.sin(turns))))
        query, key = (Rotation(angles, x, 1e-6, False) for x in draw(1, dtype, 2, head_dim))
        joined = draw(tokens, dtype, tokens, 1, (_GROUP + 2) * kv_heads, head_dim)
        return Projection(jnp.asarray(joined), query, key, kv_heads)

    @jax.jit
    def run(prompts: Projection, trees: Projection, last: Projection) -> list[jax.Array]:
        cache = kind.allocate(2 * _PAGES, page_size, kv_heads, head_dim, dtype, None)
        batch = RaggedBatch.causal(lengths, 0 * lengths, table, len(prompts.joined))
        q, k, v = prompts.heads()
        cache = cache.write(batch, k, v)
        prefilled = cache.attend(q, batch)
        batch = RaggedBatch.causal(0 * lengths + nodes, lengths, table, 2 * nodes, nodes)
        batch = batch.with_tree(lengths, lengths.repeat(nodes) + sees.sum(1) - 1, sees)
        verified, cache = cache.write_and_attend(batch, trees)
        moves = (lengths[:, None] + offsets for offsets in (path, jnp.arange(len(path))))
        _, cache = kind.move_all([cache, cache], table, *moves)
        # The window makes the moved slots count, which among hundreds they would not.
        batch = RaggedBatch.causal(lengths * 0 + 1, lengths + len(path), table, 2, 1)
        return [prefilled, verified, cache.write_and_attend(batch.windowed(nodes), last)[0]]

    return run(*map(projection, (sum(_PROMPTS) + 3, 2 * nodes, 2)))
