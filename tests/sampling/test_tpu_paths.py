"""What a TPU does in place of scatters gives exactly what other devices get."""

import dataclasses

import jax
import numpy as np
import pytest

from specjax.drafters.trees import Prediction, TreeShape, tree_from_depths
from specjax.sampling import SamplingBatch, TokenHistory, process_logits, selection, tally
from tests.drafters.cases import context_of, paths_of
from tests.sampling.cases import branch_free, settings


def traced_anew(function, *args):
    """The result, and whether it took a scatter."""
    traced = jax.jit(lambda *args: function(*args)).trace(*args)
    return traced.lower().compile()(*args), "scatter" in str(traced.jaxpr)


@pytest.mark.parametrize(("vocab", "width", "depth"), [(1000, 2500, 3), (256, 40, 0)])
def test_penalties_and_biases(vocab, width, depth, monkeypatch):
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, vocab, (4, width), np.int32)
    tokens[0, ::3] = vocab - 1  # More often than bfloat16 can count.
    lengths, prompt_lengths = np.array(
        [[width, width - 9, 1, 30], [7, width // 2, 1, 30]], np.int32
    )
    biases = {7 * i: rng.normal() for i in range(35)} | {vocab - 2: -np.inf}
    options = {"repetition_penalty": 1.3, "frequency_penalty": 0.1, "presence_penalty": 0.2}
    rows = [
        settings(vocab, eos=[9, 200], min_new_tokens=2, logit_bias=bias, **options)
        for bias in ({3: 0.1}, biases, None, None)
    ]
    arguments = (
        rng.normal(size=(4, 2, vocab)).astype(np.float32),
        branch_free(SamplingBatch.stack(rows)),
        TokenHistory(tokens, lengths, prompt_lengths),
        rng.choice([-1, 0, 5, vocab - 1], (4, 2, depth)),
    )
    expected, scatters = traced_anew(process_logits.__wrapped__, *arguments)
    monkeypatch.setattr(tally, "hardware", lambda: "tpu")
    found, still_scatters = traced_anew(process_logits.__wrapped__, *arguments)
    assert scatters and not still_scatters
    np.testing.assert_array_equal(found, expected)


def test_top_candidates_in_blocks_as_wide_as_the_lanes(monkeypatch):
    monkeypatch.setattr(selection, "hardware", lambda: "tpu")
    logits = np.random.default_rng(0).normal(size=(3, 9001)).round(1).astype(np.float32)
    logits[0], logits[1, :-1] = 0, -np.inf
    best = jax.jit(lambda x: selection.top_candidates.__wrapped__(x, 8))
    assert "f32[3,71,128]" in str(best.trace(logits).jaxpr)
    np.testing.assert_array_equal(best(logits)[1], np.argsort(-logits, kind="stable")[:, :8])


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.8, "seed": 1, "top_k": 9, "top_p": 0.9}, {"repetition_penalty": 9.0}],
)
def test_trees_from_a_reduced_vocabulary(options):
    rng = np.random.default_rng(0)
    ids = np.sort(rng.choice(3000, 1100, replace=False))
    logits = rng.normal(size=(1, 2, 1100)).round(1).astype(np.float32)
    context = context_of([[int(ids[logits[0, 0].argmax()])]], 6, 3000, **options)

    def draft(sampling):
        each = dataclasses.replace(context, sampling=sampling)
        return tree_from_depths(each, 6, TreeShape(), Prediction(logits, ids))

    static = branch_free(context.sampling)
    expected, found = (paths_of(jax.jit(draft)(x)) for x in (context.sampling, static))
    assert len(found) == 6 and found == pytest.approx(expected) and list(found) == list(expected)
    widened = "f32[1,2,3000]" in str(jax.jit(draft).trace(static).jaxpr)
    assert widened == ("repetition_penalty" in options)
