"""Windows and recurrent states in the engine: reuse, eviction and memory."""

import json
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import specjax
from specjax.decoding.cache_plan import CacheCosts, Demand
from specjax.decoding.seating import Seating
from specjax.decoding.sizes import EngineSettings, size_engine
from tests.decoding.cases import TEXT, assert_all_pages_free
from tests.models.cases import config_of, golden_model, square_mesh
from tests.support import TARGETS

CASES = ["qwen3_5", "gemma4"]
LONG = {"max_length": 1100, "batch_size": 3, "draft_tokens": 5}


@cache
def engine_of(case):
    return specjax.load(golden_model(case), **LONG)


@pytest.fixture
def reused(monkeypatch):
    """How many tokens each admitted request found cached."""
    lengths, admit = [], Seating.admit

    def recorded(self, request, replica):
        arrival = admit(self, request, replica)
        lengths.extend([request.prefilled] if arrival else [])
        return arrival

    monkeypatch.setattr(Seating, "admit", recorded)
    return lengths


def assert_exact(model, answers):
    """Against one pass over each whole text, which uses no cache."""
    for answer in answers:
        text, start = answer.prompt_token_ids + answer.token_ids, len(answer.prompt_token_ids)
        logits = np.asarray(model([text + [0] * (1100 - len(text))]))[0, start - 1 : len(text) - 1]
        logprobs = logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
        wanted = logprobs[np.arange(len(logits)), answer.token_ids]
        np.testing.assert_allclose(answer.logprobs, wanted, atol=2e-3)


def generate(engine, prompts, tokens=12, **sampling):
    answers = engine.generate(
        prompts, max_new_tokens=tokens, logprobs=0, ignore_eos=True, **sampling
    )
    assert_exact(engine.model, answers)
    assert_all_pages_free(engine)
    return answers


@pytest.mark.parametrize("case", CASES)
def test_samples_share_their_prompt(case, reused):
    engine_of(case).reset()
    answers = generate(engine_of(case), [TEXT[:500]], n=3, temperature=1, seed=1)
    assert len({tuple(answer.token_ids) for answer in answers}) == 3
    assert reused[0] == 0 and min(reused[1:]) >= 492


@pytest.mark.parametrize("case", CASES)
def test_the_next_turn_goes_on_from_the_last(case, reused):
    engine = engine_of(case)
    engine.reset()
    [first] = generate(engine, [TEXT[:300]], 400)
    generate(engine, [TEXT[:300] + first.token_ids + TEXT[900:930]])
    assert reused[1] >= 697
    # A template that drops the reasoning leaves the last turn just before its prompt's end.
    generate(engine, [TEXT[:296] + TEXT[1000:1050]])
    assert reused[2] >= 292


@pytest.mark.parametrize("case", CASES)
def test_a_shared_beginning_is_kept_once_it_has_been_seen_twice(case, reused):
    engine_of(case).reset()
    for start in (600, 1200, 1800):
        generate(engine_of(case), [TEXT[:200] + TEXT[start : start + 600]])
    assert reused[2] >= 198


@pytest.mark.parametrize("case", CASES)
def test_a_cancelled_request_leaves_no_wrong_state(case):
    engine = engine_of(case)
    engine.reset()
    [whole] = generate(engine, [TEXT[:40]], 60)
    engine.reset()
    running = engine.completions(
        [TEXT[:40]] * 2,
        params=[
            specjax.SamplingParams(max_new_tokens=count, ignore_eos=True) for count in (20, 900)
        ],
    )
    next(running)
    running.close()
    generate(engine, [TEXT[:40] + whole.token_ids[:count] + [7] * 9 for count in range(18, 40, 2)])


@pytest.mark.parametrize("case", CASES)
def test_requests_that_are_evicted_go_on_unchanged(case, reused):
    model = golden_model(case)
    options = {"batch_size": 3, "cache_bytes": {"qwen3_5": 400_000, "gemma4": 900_000}[case]}
    engine = specjax.load(model, None, max_length=460, **options)
    generate(engine, [TEXT[start : start + 50] for start in (0, 50, 100, 150)], 400)
    assert engine._sizes.rows > 1 and len(reused) > 4


def test_a_window_holds_few_pages_of_a_long_text():
    engine = engine_of("gemma4")
    engine.reset()
    generate(engine, [TEXT[:900]], 150)
    [windows], [pool] = engine._scheduler.seating.windows, engine._scheduler.seating.pools
    assert windows.num_pages <= 11 and pool.num_pages == 3 * 18


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_each_replica_has_its_own_states(case):
    model = specjax.load_model(TARGETS / case, mesh=square_mesh())
    engine = specjax.load(model, **LONG)
    generate(engine, [TEXT[:300], TEXT[:170], TEXT[400:450]], 140, n=2, temperature=1, seed=0)


def test_a_model_with_only_windows_takes_any_length_in_a_small_cache():
    engine = specjax.load(golden_model("mistral"), None, max_length=1100, cache_bytes=300_000)
    generate(engine, [TEXT[:1000], TEXT[50:700]], 80)


@pytest.mark.parametrize("rows", [1, 64])
def test_gemmas_cache_at_32k_tokens_is_what_its_windows_need(tmp_path, rows):
    sizes = {"sliding_window": 1024, "head_dim": 64, "global_head_dim": 128}
    layers = {"num_hidden_layers": 12, "layer_types": None, "num_kv_shared_layers": 0}
    config = config_of("gemma4")
    config["text_config"] = config["text_config"] | sizes | layers
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = specjax.load_model(tmp_path, dtype="bfloat16", random_weights=True)
    needed = 2 * 2 * 2 * (10 * 1024 * 64 + 2 * 32768 * 128)
    tight = EngineSettings(32768, rows, int(1.05 * needed))
    assert size_engine(model, None, tight).max_length == 32768
    assert size_engine(model, None, EngineSettings(32768, 1)).cache_bytes < 1.05 * needed


def test_recurrent_states_limit_the_rows_and_count_as_cache():
    model, budget = golden_model("qwen3_5"), 2**20
    sizes = size_engine(model, None, EngineSettings(cache_bytes=budget))
    slot = 3 * 4 * (6 * 16 * 32 + 3 * (2 * 32 + 192))
    assert 1 < sizes.rows < sizes.state_slots <= budget // 2 // slot
    assert 0.9 * budget < sizes.cache_bytes <= budget
    with pytest.raises(ValueError, match=f"One request needs {2 * slot + 64 * 2 * 2 * 16 * 4:,}"):
        size_engine(model, None, EngineSettings(cache_bytes=slot))


@settings(max_examples=300)
@given(st.data())
def test_any_budget_that_holds_one_request_is_divided_so_that_it_runs(data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    page, window_page, slot = draw(
        (50, 0, 0), (50, 7, 0), (3, 40, 0), (0, 9, 0), (900, 0, 7), (2, 0, 999)
    )
    costs, row_pages = (
        CacheCosts(page, window_page, slot, draw(0, 300), frozenset()),
        draw(1, 9, 512),
    )
    demand = Demand(draw(1, 7, 256), row_pages, draw(3, 19), draw(2, 32), draw(1, row_pages))
    budget = int(costs.least(demand) * draw(1, 1.1, 1.6, 3, 40, 9000))
    plan = costs.plan(budget, demand)
    assert costs.total(plan) <= budget and plan.num_pages >= demand.least_pages
    assert plan.rows >= 1 and plan.chunk_pages >= 2 and (plan.state_slots > plan.rows) == bool(slot)
    assert plan.window_pages == 0 or plan.window_pages >= demand.row_window_pages + plan.chunk_pages
