"""Every family against the numbers of its reference implementation."""

from functools import cache

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from specjax.attention import RaggedBatch
from specjax.checkpoints import load_model
from tests.support import TARGETS

CASES = sorted(path.name for path in TARGETS.iterdir() if path.is_dir())
PAGE_TABLE = np.array([[5, 2, 6], [1, 4, 3]], np.int32)


@cache
def golden(case):
    model = load_model(TARGETS / case, dtype="float32")
    return model, load_file(TARGETS / case / "expected.safetensors")


@jax.jit
def read_chunk(model, token_ids, counts, starts, pools):
    batch = RaggedBatch.causal(counts, starts, PAGE_TABLE, len(token_ids))
    normed, tapped, pools = model.forward(token_ids, batch, pools, taps=(1,))
    return model.logits(normed), tapped[0], pools


@pytest.mark.parametrize("case", CASES)
def test_logits_and_hidden_states(case):
    model, expected = golden(case)
    taps = range(model.config.num_layers + 1)
    logits, hidden = jax.jit(lambda model, ids: model(ids, taps=taps))(model, expected["input_ids"])
    np.testing.assert_allclose(logits, expected["logits"], atol=2e-4, rtol=0)
    np.testing.assert_allclose(hidden, expected["hidden_states"], atol=2e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_ragged_chunks_over_the_cache(case):
    model, expected = golden(case)
    pools = jax.jit(lambda: model.init_cache(7, 8))()
    starts = np.zeros(2, np.int32)
    for counts in np.int32([[13, 3], [1, 14], [10, 0], [0, 7]]):
        rows = np.repeat([0, 1], counts)
        columns = np.concatenate([np.arange(s, s + n) for s, n in zip(starts, counts)])
        token_ids = np.pad(expected["input_ids"][rows, columns], (0, 16 - len(rows)))
        logits, hidden, pools = read_chunk(model, token_ids, counts, starts, pools)
        for found, wanted in ((logits, expected["logits"]), (hidden, expected["hidden_states"][1])):
            found = np.asarray(found)[: len(rows)]
            np.testing.assert_allclose(found, wanted[rows, columns], atol=2e-4, rtol=0)
        starts = starts + counts
