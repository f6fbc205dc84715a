"""Small batches for the sampling tests, and one compiled step that they share."""

import dataclasses
import functools

import jax
import numpy as np

from specjax.sampling import SamplingBatch, SamplingParams, TokenHistory, score_logits, verify
from specjax.structures import SpecDecodeMetadata

P = np.array([0.5, 0.3, 0.2], np.float32)
Q = np.array([0.3, 0.1, 0.6], np.float32)
LENGTH = 16


def settings(vocab, *, prompt_length=1, eos=(), entropy=0, **options):
    params = SamplingParams(**options).resolve({}, vocab, eos)
    return SamplingBatch.for_request(
        params, prompt_length=prompt_length, max_length=LENGTH, entropy=entropy
    )


def branch_free(sampling):
    return dataclasses.replace(sampling, stages=sampling.needs().stages)


def padded(rows, width, fill=-1):
    return np.array([[*row, *[fill] * (width - len(row))] for row in rows], np.int32)


def history_of(prompts, outputs=None):
    rows = [p + o for p, o in zip(prompts, outputs or [[]] * len(prompts))]
    lengths = [np.array(list(map(len, part)), np.int32) for part in (rows, prompts)]
    # Stale tokens lie past the end, as they do in an engine.
    return TokenHistory(padded(rows, LENGTH, fill=1), *lengths)


def many(row, count):
    """Copies of a row of settings that differ in their keys, which are as alike as can be."""
    narrow = jax.tree.map(lambda array: array[:, :2] if array.ndim == 2 else array, row)
    rows = jax.tree.map(lambda array: np.repeat(array, count, axis=0), narrow)
    keys = np.stack([np.arange(count), np.zeros(count)], axis=1).astype(np.uint32)
    return dataclasses.replace(rows, key=keys)


def score(logits, proposals, sampling, history):
    """Scores from logits of shape [batch, drafts + 1, vocab]."""
    rows, slots, vocab = logits.shape
    counts = np.full(rows, slots - 1)
    metadata = SpecDecodeMetadata(
        *(None, counts, None, np.cumsum(counts + 1), None, None, None), max_spec_len=slots - 1
    )
    return score_logits(logits.reshape(-1, vocab), metadata, proposals, sampling, history)


@functools.partial(jax.jit, static_argnames="rule")
def step(logits, proposals, sampling, history, active=None, rule=None):
    active = np.ones(len(logits), bool) if active is None else active
    scores = score(logits, proposals, sampling, history)
    return verify(proposals, scores, sampling, history, active=active, rule=rule)


def assert_follows(tokens, probs):
    """A chi-square test, which a right sampler fails about once in a million times."""
    probs = np.ravel(probs).astype(float)
    counts = np.bincount(np.asarray(tokens), minlength=len(probs))
    assert not counts[probs == 0].any()
    expected = len(tokens) * probs[probs > 0]
    statistic, freedom = np.sum((counts[probs > 0] - expected) ** 2 / expected), len(expected) - 1
    assert statistic < freedom + 5 * np.sqrt(2 * freedom) + 17
