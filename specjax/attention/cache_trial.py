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

_PAGES = 6
_PROMPTS = (200, 61)  # The second row's tree will cross a page.
_PARENTS = (0, 0, 0, 1, 2, 4)
_PARTIAL_HALF = 32  # The trees turn only 64 channels, as Qwen3.5 does.


def exercise(
    kind: type["PagedCache"], page_size: int, kv_heads: int, head_dim: int, dtype: jnp.dtype
) -> list[jax.Array]:
    """The attention of two prefills, of their trees, and of a token after a rollback and a fork."""
    table, nodes = jnp.arange(2 * _PAGES)[::-1].reshape(2, _PAGES), len(_PARENTS)
    ancestors = np.eye(nodes, dtype=bool)
    for node, parent in enumerate(_PARENTS):
        ancestors[node] |= ancestors[parent]
    sees, path = jnp.tile(ancestors, (2, 1)), np.flatnonzero(ancestors[-1])
    lengths = jnp.array(_PROMPTS)

    def projection(
        tokens: int, group: int, half: int, has_norm: bool, offset: float | None = None
    ) -> Projection:
        turns = draw(0, np.float32, tokens, half)
        angles = Angles(*map(jnp.asarray, (np.cos(turns), np.sin(turns))))
        scales = draw(1, dtype, 2, head_dim) if has_norm else (None, None)
        query, key = (Rotation(angles, x, 1e-6, False, offset) for x in scales)
        joined = draw(tokens, dtype, tokens, 1, (group + 2) * kv_heads, head_dim)
        return Projection(jnp.asarray(joined), query, key, kv_heads)

    def sinks(qkv: Projection) -> jax.Array:
        """High enough to count beside hundreds of keys."""
        return jnp.asarray(4 + draw(2, dtype, qkv.query_heads), dtype)

    @jax.jit
    def run(prompts: Projection, trees: Projection, last: Projection) -> list[jax.Array]:
        cache = kind.allocate(2 * _PAGES, page_size, kv_heads, head_dim, dtype, None)
        batch = RaggedBatch.causal(lengths, 0 * lengths, table, len(prompts.joined))
        q, k, v = prompts.heads()
        cache = cache.write(batch, k, v)
        prefilled = cache.attend(q, batch, sinks=sinks(prompts))
        batch = RaggedBatch.causal(0 * lengths + nodes, lengths, table, 2 * nodes, nodes)
        batch = batch.with_tree(lengths, lengths.repeat(nodes) + sees.sum(1) - 1, sees)
        verified, cache = cache.write_and_attend(batch, trees, 0.5 / head_dim**0.5, sinks(trees))
        moves = (lengths[:, None] + offsets for offsets in (path, jnp.arange(len(path))))
        _, cache = kind.move_all([cache, cache], table, *moves)
        # The first row goes on alone, on a copy of its last page. The window makes the moved slots
        # count, which among hundreds they would not.
        entry = _PROMPTS[0] // page_size
        cache = cache.copy_pages(table[:1, entry], table[1:, -1])
        forked = table[:1].at[0, entry].set(table[1, -1])
        batch = RaggedBatch.causal(jnp.ones(1, int), lengths[:1] + len(path), forked, 1)
        return [prefilled, verified, cache.write_and_attend(batch.windowed(nodes), last)[0]]

    half = head_dim // 2
    prompts = projection(sum(_PROMPTS) + 3, 4, half, False)
    trees = projection(2 * nodes, 4, min(half, _PARTIAL_HALF), True, offset=1.0)
    return run(prompts, trees, projection(1, 3, half, True))
