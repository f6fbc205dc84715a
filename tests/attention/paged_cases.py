"""Ragged batches over shuffled pages, with a dense NumPy answer that shares no code with them."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from specjax.attention import PagedCache, RaggedBatch
from specjax.attention.rotary import Angles, Projection, Rotation


def draw_sinks(heads, dtype):
    """From none at all to one that outweighs a thousand keys, in no order."""
    return (
        np.random.default_rng(2)
        .permutation([-np.inf, *np.linspace(8, 2, heads - 1)])
        .astype(jnp.dtype(dtype))
    )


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
    scale: float | None = None
    has_sinks: bool = False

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
        self.sinks = draw_sinks(self.q_heads, self.dtype) if self.has_sinks else None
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
        return jax.jit(lambda q: self.attend(self.cache(implementation, mesh), q))(self.q)

    def attend(self, cache, q):
        return cache.attend(q, self.batch(), self.scale, self.sinks)

    def expected(self):
        out = np.zeros(self.q.shape)
        for token, (row, slots) in enumerate(self.visible):
            k, v = (
                np.repeat(x[row, slots].astype(float), self.q_heads // self.kv_heads, axis=1)
                for x in (self.k, self.v)
            )
            scores = np.einsum("hd,shd->hs", self.q[token].astype(float), k)
            scores *= self.scale or self.head_dim**-0.5
            if self.has_sinks:
                scores = np.column_stack([scores, self.sinks.astype(float)])
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            weights /= weights.sum(axis=1, keepdims=True)
            out[token] = np.einsum("hs,shd->hd", weights[:, : len(v)], v)
        return out

    def check(self, out):
        out = np.asarray(out, np.float32)
        tolerance = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}[self.dtype]
        np.testing.assert_allclose(out, self.expected(), atol=tolerance)
        assert not out[len(self.visible) :].any()


def check_stale_entries(implementation):
    """Entries behind a window lead to another request's page, and change no bit of the result."""
    rows = (700, 1, 6), (196, 3, 0), (0, 0, 0)  # The second row's window begins with a page.
    case = PagedCase(rows, "bfloat16", window=69)
    case.v[2, :64:2], case.v[2, 1:64:2] = np.inf, jnp.finfo(jnp.bfloat16).max
    case.k[2, 1:64:2] = jnp.finfo(jnp.bfloat16).max
    is_behind = np.arange(case.table.shape[1]) < (case.cached[:, None] - case.window + 1) // 64
    cache = jax.jit(lambda: case.cache(implementation))()
    attend = jax.jit(lambda q, table: cache.attend(q, replace(case.batch(), page_table=table)))
    stale = attend(case.q, np.where(is_behind, case.table[2, 0], case.table))
    case.check(stale)
    np.testing.assert_array_equal(stale, attend(case.q, case.table))


def layer_step(rows, tokens, heads, kv_heads, head_dim, half):
    """`write_and_attend` with a norm, a scale and sinks, and its abstract arguments."""

    def step(cache, joined, angles, norm, sinks, counts, lengths, table):
        rotation = Rotation(Angles(*angles), norm, 1e-6, False, 1.0)
        batch = RaggedBatch.causal(counts, lengths, table, tokens)
        qkv = Projection(joined, rotation, rotation, kv_heads)
        return cache.write_and_attend(batch, qkv, 1.0, sinks)

    _, (cache, *_, per_row, table) = cache_step(rows, tokens, head_dim, kv_heads)
    shapes = (tokens, 1, heads + 2 * kv_heads, head_dim), (head_dim,), (heads,)
    joined, norm, sinks = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes)
    angles = [jax.ShapeDtypeStruct((tokens, half), "float32")] * 2
    return step, (cache, joined, angles, norm, sinks, per_row, per_row, table)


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
