"""The Numba cache attention. test_targets.py runs this file on other CPU types too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from specjax.attention import PagedCache, RaggedBatch
from tests.attention.paged_cases import PagedCase

each_dtype = pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
rows = st.tuples(st.integers(0, 150), st.integers(0, 20), st.integers(0, 40))


def attend(cache, q, batch):
    return np.asarray(jax.jit(lambda cache, q, batch: cache.attend(q, batch))(cache, q, batch))


@each_dtype
@settings(max_examples=5)
@given(
    rows=st.lists(rows, min_size=1, max_size=3),
    heads=st.sampled_from([(1, 1), (9, 3), (8, 1), (20, 20)]),
    head_dim=st.sampled_from([6, 32, 80]),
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
