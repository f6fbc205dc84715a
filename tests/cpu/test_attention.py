"""The Numba cache attention. test_targets.py runs this file on other CPU types too."""

import mmap
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from specjax.attention import PagedCache, RaggedBatch
from tests.attention.paged_cases import PagedCase, check_stale_entries

TABLE = np.array([[2, 0, 1]])
STATM = Path("/proc/self/statm")
each_dtype = pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
rows = st.tuples(st.integers(0, 150), st.integers(0, 20), st.integers(0, 40))


@each_dtype
@settings(max_examples=5)
@given(
    rows=st.lists(rows, min_size=1, max_size=3),
    heads=st.sampled_from([(1, 1), (9, 3), (8, 1), (20, 20)]),
    head_dim=st.sampled_from([7, 32, 80]),
    page_size=st.sampled_from([5, 16, 64, 100]),
    window=st.sampled_from([None, 3, 70]),
)
@example(
    rows=[(70, 1, 128), (0, 0, 0), (9, 99, 0)], heads=(8, 4), head_dim=64, page_size=64, window=None
)
@example(rows=[(140, 2, 9)], heads=(2, 1), head_dim=256, page_size=100, window=50)
def test_matches_dense_attention(dtype, rows, heads, head_dim, page_size, window):
    case = PagedCase(tuple(rows), dtype, *heads, head_dim, page_size, window)
    case.check(case.run("cpu"))


@each_dtype
@pytest.mark.parametrize("head_dim", [300, 512])
def test_sinks_and_heads_of_several_chunks(dtype, head_dim):
    case = PagedCase(((140, 2, 9), (0, 50, 0)), dtype, 10, 2, head_dim, scale=0.05, has_sinks=True)
    case.check(case.run("cpu"))


def test_stale_entries_behind_a_window_change_nothing():
    check_stale_entries("cpu")


def random_heads(dtype, tokens, spread=1.0):
    """Q, K and V with 2 heads of size 32."""
    values = np.random.default_rng(0).normal(size=(3, tokens, 2, 32)) * spread
    return values.astype(jnp.dtype(dtype))


def one_row(first, count):
    return RaggedBatch.causal(np.array([count]), jnp.array([first]), TABLE, count)


def written(dtype, k, v):
    cache = PagedCache.create(TABLE.size, 64, 2, 32, dtype, implementation="cpu")
    return cache.write(one_row(0, len(k)), k, v)


@each_dtype
@pytest.mark.parametrize("sinks", [None, np.array([35.3, 50.7])], ids=["plain", "sinks"])
def test_a_tree_node_gets_the_bits_of_plain_decoding(dtype, sinks):
    # The spread makes the peak rise often. The path's nodes lie among the others' NaN.
    prefix, path = 100, np.array([0, 3, 4, 27, 28, 50])
    q, k, v = random_heads(dtype, prefix + 60, spread=4.0)
    others = prefix + np.setdiff1d(np.arange(60), path)
    k[others] = v[others] = np.nan
    sees = np.eye(60, dtype=bool)
    sees[np.ix_(path, path)] = np.tri(len(path), dtype=bool)

    @jax.jit
    def in_tree_and_alone(q, k, v):
        cache = written(dtype, k, v)
        tree = one_row(prefix, 60).with_tree(np.array([prefix]), np.zeros(60, int), sees)
        in_tree = cache.attend(q[prefix:], tree, sinks=sinks)[path]
        cache = cache.move(TABLE, prefix + path[None], prefix + np.arange(len(path))[None])
        alone = [
            cache.attend(q[prefix + node][None], one_row(prefix + depth, 1), sinks=sinks)
            for depth, node in enumerate(path)
        ]
        return in_tree, jnp.concatenate(alone)

    in_tree, alone = (np.asarray(out, np.float32) for out in in_tree_and_alone(q, k, v))
    assert np.isfinite(alone).all()
    np.testing.assert_array_equal(in_tree, alone)


@pytest.mark.parametrize("poisoned", [1, 2], ids=["key", "value"])
def test_a_visible_nan_reaches_the_output(poisoned):
    q, k, v = heads = random_heads("float32", 8)
    heads[poisoned, 5, 1, 3] = np.nan
    out = jax.jit(lambda q, k, v: written("float32", k, v).attend(q, one_row(0, 8)))(q, k, v)
    expected = np.zeros((8, 2), bool)
    expected[5:, 1] = True
    np.testing.assert_array_equal(np.isnan(out).any(axis=2), expected)


def test_a_donated_cache_is_updated_in_place():
    q, k, v = random_heads("bfloat16", 4)

    def steps(cache):
        def step(index, carry):
            cache = carry[0].write(one_row(4 * index, 4), k, v)
            out = cache.attend(carry[1], one_row(4 * index, 4))
            accepted = 1 + out[:1, 0, :3].argmax(axis=1, keepdims=True)
            return cache.move(TABLE, accepted, jnp.array([[1]])), out

        return jax.lax.fori_loop(0, 3, step, (cache, q))

    cache = jax.eval_shape(lambda: PagedCache.create(999, 64, 2, 32, "bfloat16"))
    memory = jax.jit(steps, donate_argnums=0).lower(cache).compile().memory_analysis()
    assert cache.implementation == "cpu"
    assert memory.temp_size_in_bytes < cache.keys.size // 10


@pytest.mark.skipif(not STATM.exists(), reason="needs Linux's /proc")
def test_new_pools_take_no_memory_until_used():
    def resident_bytes():
        return int(STATM.read_text().split()[1]) * mmap.PAGESIZE

    def pools():
        return [PagedCache.create(4096, 64, 4, 64, "bfloat16") for _ in range(2)]

    create = jax.jit(pools).lower().compile()
    before = resident_bytes()
    caches = jax.block_until_ready(create())
    assert resident_bytes() - before < caches[0].keys.nbytes // 4


@pytest.mark.parametrize(("dtype", "head_dim"), [("float16", 64), ("float32", 544)])
def test_what_the_kernel_cannot_take_goes_to_xla_or_is_refused(dtype, head_dim):
    create = partial(PagedCache.create, 2, 8, 1, head_dim, dtype)
    assert jax.eval_shape(create).implementation == "xla"
    with pytest.raises(ValueError, match=f"'cpu' cannot.*found ({dtype}|{head_dim})"):
        create(implementation="cpu")
