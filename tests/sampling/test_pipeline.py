import jax
import numpy as np
import pytest

from specjax.sampling import (
    SamplingBatch,
    SamplingParams,
    argmax,
    process_logits,
    selection,
    token_logprobs,
    top_candidates,
)
from tests.sampling.cases import branch_free, history_of, padded, settings

PROMPT, OUTPUT, PATHS, EOS = [3, 4, 4], [5, 5, 3], [[], [6], [6, 5]], 9
OPTIONS = [
    {},
    {"temperature": 0.5},
    {"top_k": 1},
    {"top_k": 20, "top_p": 0.8},
    {"top_k": 200, "top_p": 0.9, "temperature": 3.0},
    {"top_p": 0.95, "temperature": 2.0},
    {"top_p": 1e-9},
    {"min_p": 0.2, "top_p": 0.6},
    {"min_p": 1},
    {"min_new_tokens": 4},
    {"repetition_penalty": 1.7},
    {"presence_penalty": 0.4, "frequency_penalty": -0.3},
    {"logit_bias": {5: 9, 0: -np.inf}, "repetition_penalty": 2, "top_k": 3, "temperature": 0.7},
]


def reference(logits, params, output):
    """The pipeline in float64, by sorting."""
    z = logits.astype(float)
    for token, bias in (params.logit_bias or {}).items():
        z[token] += bias
    if len(output) < params.min_new_tokens:
        z[EOS] = -np.inf
    for token in {*PROMPT, *output}:
        z[token] *= params.repetition_penalty ** (1 if z[token] < 0 else -1)
    for token in set(output):
        z[token] -= params.frequency_penalty * output.count(token) + params.presence_penalty
    z /= params.temperature or 1
    if params.top_k:
        z[z < np.sort(z)[-params.top_k]] = -np.inf
    probs = np.exp(z - z.max())
    ascending = np.argsort(z)[:-1]
    z[ascending[np.cumsum(probs[ascending]) / probs.sum() <= 1 - params.top_p]] = -np.inf
    z[probs < params.min_p] = -np.inf
    return z


@pytest.mark.parametrize("form", [lambda sampling: sampling, branch_free], ids=["CPU", "GPU"])
@pytest.mark.parametrize("vocab", [300, 17_001])
def test_every_row_and_slot_matches_a_reference_that_sorts(vocab, form):
    logits = 3 * np.random.default_rng(0).normal(size=(len(OPTIONS), 3, vocab)).astype(np.float32)
    rows = [settings(vocab, prompt_length=3, eos=[EOS], **options) for options in OPTIONS]
    history = history_of([PROMPT] * len(rows), [OUTPUT] * len(rows))
    paths = np.stack([padded(PATHS, 2)] * len(rows))
    found = process_logits(logits, form(SamplingBatch.stack(rows)), history, paths)
    for row, options in enumerate(OPTIONS):
        params = SamplingParams(**options).resolve({}, vocab)
        for slot, path in enumerate(PATHS):
            expected = reference(logits[row, slot], params, OUTPUT + path)
            np.testing.assert_allclose(found[row, slot], expected, atol=1e-5, err_msg=str(options))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_request_alone_gets_every_stage_that_it_needs(options):
    logits = np.random.default_rng(1).normal(size=(1, 1, 2000)).astype(np.float32)
    sampling = branch_free(settings(2000, prompt_length=3, eos=[EOS], **options))
    found = process_logits(logits, sampling, history_of([PROMPT], [OUTPUT]))
    params = SamplingParams(**options).resolve({}, 2000, [EOS])
    np.testing.assert_allclose(found[0, 0], reference(logits[0, 0], params, OUTPUT), atol=1e-5)


@pytest.mark.parametrize("options", [{"top_k": 100}, {"top_p": 0.99}], ids=str)
def test_without_the_search_a_wide_filter_keeps_the_best_tokens(options):
    logits = np.random.default_rng(1).normal(size=(1, 1, 2000)).astype(np.float32)
    sampling = branch_free(settings(2000, **options)).without("search")
    np.testing.assert_array_equal(process_logits(logits, sampling, history_of([[1]])), logits)


def test_penalties_count_every_token_of_a_step():
    sampling = settings(10, frequency_penalty=0.5)
    found = process_logits(np.zeros((1, 1, 10)), sampling, history_of([[7]], [[7, 7, 7, 9]]))
    assert found[0, 0].tolist() == [0, 0, 0, 0, 0, 0, 0, -1.5, 0, -0.5]


@pytest.mark.parametrize("options", [{"top_k": 2}, {"top_p": 0.5}])
def test_ties_at_a_filters_edge_stay(options):
    logits = np.array([[[1.0, 0, 1, 1, 0, 0, 0, 0, 0, 1]]])
    found = process_logits(logits, settings(10, **options), history_of([[7]]))
    assert np.flatnonzero(np.isfinite(found)).tolist() == [0, 2, 3, 9]


@pytest.mark.parametrize(("vocab", "k"), [(5, 5), (4099, 1), (4099, 16)])
def test_top_candidates_are_exact_and_ties_go_to_the_lower_id(vocab, k):
    logits = np.random.default_rng(0).normal(size=(2, 2, vocab)).round(1).astype(np.float32)
    logits[0, 0] = 0
    logits[0, 1, :-1] = -np.inf
    values, ids = top_candidates(logits, k)
    np.testing.assert_array_equal(ids, np.argsort(-logits, kind="stable")[..., :k])
    np.testing.assert_array_equal(values, -np.sort(-logits)[..., :k])
    np.testing.assert_array_equal(jax.jit(argmax)(logits), logits.argmax(-1))


def test_no_vocabulary_is_sorted_when_a_caller_slices_the_candidates():
    best = jax.jit(lambda logits: top_candidates(logits, 4)[0][:, :1])
    program = best.lower(np.zeros((2, 1000), np.float32)).compile().as_text()
    assert " sort(" not in program


@pytest.mark.parametrize("digit_bits", [1, 4])
def test_search_finds_the_exact_logit(digit_bits):
    logits = np.tile(np.array([1e30, 2.5, 0, -1e-3, -7, -np.inf], np.float32), (7, 1))
    search = jax.jit(selection.search_floor, static_argnums=3)
    found = search(logits, np.ones_like(logits), np.arange(1.0, 8), digit_bits)
    # XLA reads a subnormal number as 0.
    np.testing.assert_allclose(found, [*logits[0], -np.inf], rtol=0, atol=1.2e-38)


def test_token_logprobs():
    probs = np.array([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]])
    found = jax.jit(token_logprobs)(np.log(probs) + 5, np.array([1, 2]))
    np.testing.assert_allclose(found, np.log([0.3, 0.8]), atol=1e-6)
