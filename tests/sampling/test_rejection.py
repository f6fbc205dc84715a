import json

import jax
import numpy as np
import pytest

from specjax.sampling import block_sample, rejection_sample
from specjax.structures import SpecDecodeMetadata
from tests.sampling.cases import P, Q, assert_follows
from tests.support import shared_file

KEY = jax.random.key(0)


def test_greedy_cases_match_vllm():
    for case in json.loads(shared_file("golden/vllm_vectors.json").read_text())["greedy"]["cases"]:
        metadata = SpecDecodeMetadata.from_drafts(case["draft"])
        target = np.eye(10)[np.concatenate(case["target_argmax"])]
        assert rejection_sample(KEY, metadata, None, target).tolist() == case["expected"]


@pytest.mark.parametrize(
    ("sample", "sampled", "tokens_per_step"),
    [(rejection_sample, True, 1.96), (rejection_sample, False, 1.24), (block_sample, True, 2.04)],
)
def test_tokens_follow_the_target(sample, sampled, tokens_per_step):
    rows = 100_000
    drafts = np.random.default_rng(0).choice(3, (rows, 2), p=Q if sampled else [0, 0, 1])
    metadata = SpecDecodeMetadata.from_drafts(drafts.tolist())
    q = np.tile(Q, (2 * rows, 1)) if sampled else None
    tokens = np.asarray(jax.jit(sample)(KEY, metadata, q, np.tile(P, (3 * rows, 1))))
    assert_follows(tokens[:, 0], P)
    assert (tokens >= 0).sum(1).mean() == pytest.approx(tokens_per_step, abs=0.01)


@pytest.mark.parametrize("sample", [rejection_sample, block_sample])
def test_ragged_rows_and_drafts_that_cannot_be_right(sample):
    metadata = SpecDecodeMetadata.from_drafts([[1, 2], [], [7, 0], [0], [-5]])
    target = np.eye(3)[[1, 2, 0, 2, 1, 0, 0, 1, 1, 2, 2]].astype(np.float16)
    with pytest.raises(ValueError, match=r"target_probs must have shape \[11, vocab\]"):
        sample(KEY, metadata, None, target[:10])
    with pytest.raises(ValueError, match=r"draft_probs must be None or have shape \[6, 3\]"):
        sample(KEY, metadata, np.ones((6, 4)), target)
    tokens = sample(KEY, metadata, np.full((6, 3), 1 / 3), target)
    assert tokens.tolist() == [[1, 2, 0], [2, -1, -1], [1, -1, -1], [1, -1, -1], [2, -1, -1]]


def test_a_batch_without_drafts_samples_plainly():
    metadata = SpecDecodeMetadata.from_drafts([[], []])
    tokens = rejection_sample(jax.random.PRNGKey(0), metadata, np.zeros((0, 3)), np.eye(3)[[2, 1]])
    assert tokens.tolist() == [[2], [1]]
