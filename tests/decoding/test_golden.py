import pytest
from safetensors.numpy import load_file

import specjax
from tests.models.cases import CASES, golden_model
from tests.support import TARGETS, needs_mosaic

OTHER = TARGETS / "qwen2"  # A bad drafter for all but itself.
DRAFTERS = {
    "plain": lambda target: None,
    "lookup": lambda target: "lookup",
    "other model": lambda target: OTHER,
    "own tree": lambda target: specjax.load_drafter(golden_model(target.name), depth=4, top_k=2),
    "own chain": lambda target: specjax.load_drafter(golden_model(target.name), top_k=1),
}
# Trees meet windows, experts, shared caches and recurrence; the other pairs are slow tests.
QUICK = {
    ("llama_sharded_bf16", "other model"),
    ("mistral", "own tree"),
    ("hunyuan_cla", "lookup"),
    ("qwen3_5", "own tree"),
    ("qwen3_5_moe", "own chain"),
    ("gemma4_moe", "own tree"),
    ("gpt_oss", "own tree"),
}


@pytest.mark.parametrize(
    ("case", "drafter"),
    [
        pytest.param(case, name, marks=() if (case, name) in QUICK else pytest.mark.slow)
        for case in CASES
        for name in DRAFTERS
    ],
)
def test_greedy_tokens(case, drafter):
    target = TARGETS / case
    expected = load_file(target / "expected.safetensors")
    engine = specjax.load(target, DRAFTERS[drafter](target), dtype="float32", draft_tokens=11)
    answers = engine.generate(expected["input_ids"], max_new_tokens=24, temperature=0)
    assert [answer.token_ids for answer in answers] == expected["greedy"].tolist()
    if drafter.startswith("own"):
        assert min(answer.stats.tokens_per_step for answer in answers) >= 2


@pytest.mark.parametrize(
    "attention", ["xla", pytest.param("pallas_gpu", marks=needs_mosaic), "pallas_tpu"]
)
def test_engine_runs_through_each_kernel(attention):
    """The first tokens of this prompt are far from ties, so bf16 gives float32's."""
    expected = load_file(TARGETS / "llama/expected.safetensors")
    engine = specjax.load(
        TARGETS / "llama", dtype="bfloat16", attention=attention, draft_tokens=7, max_length=64
    )
    [answer] = engine.generate([expected["input_ids"][1]], max_new_tokens=5)
    assert answer.token_ids == expected["greedy"][1, :5].tolist()
    assert answer.stats.steps < 4
    assert engine._scheduler.runner.programs.abstract_state().cache[0].implementation == attention


def test_speculation_is_exact_for_an_int8_target():
    model = specjax.load_model(TARGETS / "llama", dtype="bfloat16", quantize="int8")
    plain, drafted = (
        specjax.load(model, draft_tokens=drafts).generate([[5, 6, 7] * 3], max_new_tokens=60)[0]
        for drafts in (0, 6)
    )
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.steps < plain.stats.steps
