"""Ragged batches over shuffled pages, with a dense NumPy answer that shares no code with them."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from specjax.attention import PagedCache, RaggedBatch


@dataclass
class PagedCase:
    """`rows` holds (cached tokens, new causal tokens, tree nodes) for each row."""

    rows: tuple[tuple[int, int, int], ...]
    dtype: str = "float32"
    q_heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    page_size: int = 64
    window: int | None = None
    padding: int = 3

    def __post_init__(self):
        rng = np.random.default_rng(0)
        self.cached, chunks, nodes = np.array(self.rows).T
        self.counts, self.prefixes = chunks + nodes, self.cached + chunks
        pages = -(-(self.cached + self.counts).max() // self.page_size) + 1
        self.capacity = int(pages * self.page_size)
        self.table = rng.permutation(len(self.rows) * pages).reshape(-1, pages)
        self.size = int(self.counts.sum()) + self.padding
        self.q = self._normal(rng, self.size, self.q_heads)
        self.k, self.v = (
            self._normal(rng, len(self.rows), self.capacity, self.kv_heads) for _ in "kv"
        )
        self.sees = np.zeros((self.size, 128), bool)
        self.positions = np.zeros(self.size, np.int32)
        self.visible = []
        for row in range(len(self.rows)):
            self._grow_row(rng, row)

    def _normal(self, rng, *shape):
        return rng.normal(size=(*shape, self.head_dim)).astype(jnp.dtype(self.dtype))

    def _grow_row(self, rng, row):
        cached, chunk, nodes = self.rows[row]
        prefix = cached + chunk
        self.k[row, prefix + nodes :] = self.v[row, prefix + nodes :] = np.nan
        paths = [list(range(slot + 1)) for slot in range(cached, prefix)]
        for node in range(nodes):
            parent = rng.integers(-1, node) if node else -1
            above = paths[chunk + parent] if parent >= 0 else list(range(prefix))
            paths.append([*above, prefix + node])
        for path in paths:
            token = len(self.visible)
            self.positions[token] = len(path) - 1
            self.sees[token, [slot - prefix for slot in path if slot >= prefix]] = True
            self.visible.append((row, path[-self.window :] if self.window else path))

    def batch(self):
        batch = RaggedBatch.causal(self.counts, self.cached, self.table, self.size)
        return batch.with_tree(self.prefixes, self.positions, self.sees).windowed(self.window)

    def cache(self, implementation, mesh=None):
        """Every slot is written, those past a row's end with NaN."""
        sizes = (self.table.size, self.page_size, self.kv_heads, self.head_dim)
        cache = PagedCache.create(*sizes, self.dtype, implementation=implementation, mesh=mesh)
        counts = np.full(len(self.rows), self.capacity)
        everything = RaggedBatch.causal(counts, 0 * counts, self.table, int(counts.sum()))
        return cache.write(everything, *(jnp.concatenate(x) for x in (self.k, self.v)))

    def run(self, implementation, mesh=None):
        return jax.jit(lambda q: self.cache(implementation, mesh).attend(q, self.batch()))(self.q)

    def expected(self):
        out = np.zeros(self.q.shape)
        for token, (row, slots) in enumerate(self.visible):
            k, v = (
                np.repeat(x[row, slots].astype(float), self.q_heads // self.kv_heads, axis=1)
                for x in (self.k, self.v)
            )
            scores = np.einsum("hd,shd->hs", self.q[token].astype(float), k) / self.head_dim**0.5
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            out[token] = np.einsum("hs,shd->hd", weights / weights.sum(axis=1, keepdims=True), v)
        return out

    def check(self, out):
        out = np.asarray(out, np.float32)
        tolerance = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}[self.dtype]
        np.testing.assert_allclose(out, self.expected(), atol=tolerance)
        assert not out[len(self.visible) :].any()


def cache_step(rows, tokens, head_dim=128, kv_heads=8, dtype="bfloat16", mesh=None):
    """One layer's write and attention at a real size, and its abstract arguments."""

    def step(cache, q, k, v, counts, lengths, table):
        batch = RaggedBatch.causal(counts, lengths, table, tokens)
        cache = cache.write(batch, k, v)
        return cache.attend(q, batch), cache

    cache = jax.eval_shape(
        lambda: PagedCache.create(2048, 64, kv_heads, head_dim, dtype, mesh=mesh)
    )
    q, kv = (jax.ShapeDtypeStruct((tokens, heads, head_dim), dtype) for heads in (32, kv_heads))
    per_row, table = (jax.ShapeDtypeStruct(shape, "int32") for shape in ((rows,), (rows, 128)))
    return step, (cache, q, kv, kv, per_row, per_row, table)
