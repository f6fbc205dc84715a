"""Whatever shares a call or came before it, a request gets the result of its run alone."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import specjax
from specjax import SamplingParams
from specjax.decoding.precompiler import Precompiler
from specjax.decoding.runner import Runner
from tests.decoding.cases import (
    PAGE_BYTES,
    TEXT,
    assert_all_pages_free,
    assert_same,
    load_adaptive,
    runs_alone,
)
from tests.support import TARGETS


@pytest.fixture(scope="module")
def model():
    return specjax.load_model(TARGETS / "llama")


@pytest.fixture(scope="module")
def alone(model):
    return runs_alone(model, max_length=320)


@pytest.fixture(scope="module")
def tight(model):
    """Four seats, but pages for little more than one long request."""
    return specjax.load(
        model, max_length=320, batch_size=4, cache_bytes=7 * PAGE_BYTES, draft_tokens=5
    )


@pytest.fixture(scope="module")
def adaptive(model):
    engine = load_adaptive(model, [model, "lookup"], max_length=320, batch_size=4)
    engine.generate([[1], [2]], max_new_tokens=4)
    engine.reset()
    return engine


@pytest.fixture
def prompt_tokens_read(monkeypatch):
    counts, launch = [], Runner.launch

    def counting(self, shape, weights, rows):
        counts.append(int(rows.reads[~rows.decoding].sum()))
        return launch(self, shape, weights, rows)

    monkeypatch.setattr(Runner, "launch", counting)
    return counts


prompts = st.builds(
    lambda shared, own: TEXT[:shared] + own,
    st.sampled_from([0, 5, 63, 64, 65, 128, 200]),
    st.lists(st.integers(0, 159), min_size=1, max_size=40),
)
settings = st.builds(
    SamplingParams,
    max_new_tokens=st.sampled_from([1, 7, 40, 79]),
    temperature=st.sampled_from([0, 0.7, 1.3]),
    top_p=st.sampled_from([None, 0.8]),
    top_k=st.sampled_from([None, 5]),
    repetition_penalty=st.sampled_from([None, 1.3]),
    seed=st.integers(0, 99),
    n=st.integers(1, 3),
    stop_token_ids=st.sampled_from([(), (63,)]),
    logprobs=st.sampled_from([None, 3]),
    prompt_logprobs=st.booleans(),
)


@pytest.mark.parametrize("name", ["tight", "adaptive"])
@given(mix=st.lists(st.tuples(prompts, settings), min_size=3, max_size=8))
def test_any_mix_gives_each_request_its_run_alone(request, alone, name, mix):
    engine = request.getfixturevalue(name)
    answers = engine.generate([prompt for prompt, _ in mix], params=[params for _, params in mix])
    assert_same(answers, [answer for prompt, params in mix for answer in alone(prompt, params)])
    assert_all_pages_free(engine)


def test_requests_that_outgrow_the_cache_wait_and_none_fails(tight, alone, prompt_tokens_read):
    params = SamplingParams(max_new_tokens=200, temperature=1, seed=3, ignore_eos=True, logprobs=1)
    prompts = [[1], [2], [3], [4]]
    answers = tight.generate(prompts, params=[params] * 4)
    assert sum(prompt_tokens_read) > 4, "no request was evicted"
    assert_same(answers, [alone(prompt, params)[0] for prompt in prompts])
    assert all(sum(answer.stats.accepted_lengths) == 199 for answer in answers)


def test_chunked_prompt_logprobs_equal_one_pass(model, tight):
    prompts = [TEXT[i : i + length] for i, length in enumerate((1, 127, 128, 129, 257))]
    answers = tight.generate(prompts, max_new_tokens=1, prompt_logprobs=True)
    padded = np.array([prompt + [0] * (257 - len(prompt)) for prompt in prompts])
    logprobs = np.asarray(jax.nn.log_softmax(model(padded)))
    for row, (prompt, answer) in enumerate(zip(prompts, answers)):
        expected = logprobs[row, np.arange(len(prompt) - 1), prompt[1:]]
        assert answer.prompt_logprobs == pytest.approx([None, *expected], abs=2e-4)


def test_prompt_logprobs_of_a_cached_context_are_not_computed_again(
    alone, tight, prompt_tokens_read, caplog
):
    params = specjax.SamplingParams(max_new_tokens=6, prompt_logprobs=True)
    context = TEXT[900:1050]
    prompts = [context + ending for ending in ([91, 1, 2], [92, 3, 4, 5], [92, 3, 4, 5])]
    expected = [answer for prompt in prompts for answer in alone(prompt, params)]
    reads = []
    for prompt, wanted in zip(prompts, expected):
        tight.generate([context], max_new_tokens=1)  # Caches it without scores, and loses none.
        prompt_tokens_read.clear()
        assert_same(tight.generate([prompt], params=params), [wanted])
        reads.append(sum(prompt_tokens_read))
    assert reads == [153, 5, 1]
    assert "malformed" not in caplog.text


def test_samples_share_a_prefill_and_a_next_turn_reuses_the_cache(adaptive, prompt_tokens_read):
    adaptive.reset()
    answers = adaptive.generate([TEXT[:100]], n=4, max_new_tokens=20, seed=0, ignore_eos=True)
    assert sum(prompt_tokens_read) == 100 + 3
    prompt_tokens_read.clear()
    turn = TEXT[:100] + answers[2].token_ids + [7] * 10
    adaptive.generate([turn], n=2, max_new_tokens=2)
    assert sum(prompt_tokens_read) == 12 + 1


def test_all_pages_return_after_many_requests(tight):
    answers = tight.generate([TEXT[i : i + 30] for i in range(100)], max_new_tokens=8)
    assert [answer.prompt_token_ids for answer in answers] == [TEXT[i : i + 30] for i in range(100)]
    assert_all_pages_free(tight)


def test_long_lists_of_biases_stops_and_alternatives_join_other_rows(tight, alone):
    long_lists = SamplingParams(max_new_tokens=9, logprobs=30, stop_token_ids=range(64, 140))
    params = [SamplingParams(max_new_tokens=60, logit_bias={3: 4}), long_lists]
    futures = [tight.submit(TEXT[:9], params=each) for each in params]
    for future, each in zip(futures, params):
        assert_same(future.result(), alone(TEXT[:9], each))


@pytest.fixture
def compilations(adaptive, alone, tight):
    for engine in (adaptive, alone.engine, tight):
        engine.reset()  # It may still be compiling in the background.
    events = []

    def listen(event, seconds, **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_other_lengths_and_settings_compile_nothing(tight, compilations, monkeypatch):
    tight.generate([TEXT[:9], TEXT[:3]], max_new_tokens=9)
    monkeypatch.setattr(Precompiler, "expect", lambda *_: None)  # Fewer rows have their own.
    tight.reset()
    compilations.clear()
    options = {"top_p": 0.9, "top_k": 7, "min_p": 0.1, "logit_bias": {3: 1}, "logprobs": 5}
    tight.generate([TEXT[:200], TEXT[9:50], [1]], frequency_penalty=0.3, **options)
    tight.generate([TEXT[:30]], n=4, prompt_logprobs=True, max_new_tokens=50, min_new_tokens=3)
    assert not compilations


def test_new_weights_compile_nothing_and_drop_cached_prefixes(
    model, tight, compilations, monkeypatch
):
    monkeypatch.setattr(Precompiler, "expect", lambda *_: None)
    tight.reset()
    call = {"prompts": [TEXT[:150], TEXT[:9]], "max_new_tokens": 12, "logprobs": 0}
    before = tight.generate(**call)
    values = np.random.default_rng(1).normal(size=(16, 32)).astype(np.float32)
    try:
        tight.update_weights([("model.layers.0.self_attn.v_proj.weight", values)])
        compilations.clear()
        after = tight.generate(**call)
        tight.release_cache()
        assert tight._scheduler.runner.state[0] is None
        assert_same(after, tight.generate(**call))
        assert not compilations
        assert after[0].token_ids != before[0].token_ids
    finally:
        tight.update_weights(model)
    assert_same(tight.generate(**call), before)
