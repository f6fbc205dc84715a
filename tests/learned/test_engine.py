"""Learned drafters in the engine: upstream's drafts, and plain decoding's output."""

from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest

import specjax
from specjax.drafters.learned import DrafterConfig, load_learned, random_network
from tests.learned.cases import (
    BLOCK_CASES,
    EAGLE3_CASES,
    ZLAB_CASES,
    copy_case,
    golden,
    golden_target,
    network_and_target,
    slow,
)
from tests.support import DRAFTERS, TARGETS

TEXT = golden("eagle3_norms").expected["input_ids"].tolist()
PROMPTS = [TEXT[:7], TEXT[1:9], TEXT[2:11], TEXT[3:20]]
SAMPLING = [
    specjax.SamplingParams(max_new_tokens=20, ignore_eos=True, prompt_logprobs=True, **settings)
    for settings in (
        {"temperature": 0},
        {"seed": 1, "temperature": 1},
        {"seed": 2, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.2},
        {"temperature": 0, "frequency_penalty": 0.5},
    )
]


@cache
def plain_answers(target):
    return specjax.load(target, None).generate(PROMPTS, params=SAMPLING)


def assert_unchanged(engine, target=None):
    """Returns how many drafts were accepted."""
    answers = engine.generate(PROMPTS, params=SAMPLING)
    for answer, expected in zip(answers, plain_answers(target or engine.model), strict=True):
        assert answer.token_ids == expected.token_ids
        assert answer.prompt_logprobs == pytest.approx(expected.prompt_logprobs, abs=2e-4)
    return sum(length - 1 for answer in answers for length in answer.stats.accepted_lengths)


def chain_engine(case, depth):
    drafter = specjax.load_drafter(case.folder, depth=depth, top_k=1)
    return specjax.load(case.target, drafter, draft_tokens=depth)


def two_by_two():
    return jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])


@pytest.mark.parametrize(
    ("name", "on_mesh"),
    [
        *((name, False) for name in ZLAB_CASES),
        pytest.param(ZLAB_CASES[0], True, marks=pytest.mark.slow, id="on a mesh"),
    ],
)
def test_rounds_are_those_of_z_lab(name, on_mesh):
    case = golden(name)
    if on_mesh:
        case = replace(case, target=specjax.load_model(case.target.info.folder, mesh=two_by_two()))
    expected, engine = case.expected, chain_engine(case, 3)
    prompt, output = expected["input_ids"].tolist(), expected["output_ids"].tolist()
    [answer] = engine.generate([prompt], max_new_tokens=len(output) - len(prompt), temperature=0)
    assert prompt + answer.token_ids == output
    assert answer.stats.accepted_lengths == expected["accepted_lengths"].tolist()

    whole = expected["block_lengths"] == 4
    proposals = engine.propose([output[: anchor + 1] for anchor in expected["anchors"][whole]])
    np.testing.assert_array_equal(proposals.proposal_token_ids, expected["block_tokens"][whole, 1:])


def best_tokens(case):
    best, ids = case.expected["logits"].argmax(-1), case.network.draft_token_ids
    return best if ids is None else np.asarray(ids)[best]


@pytest.mark.parametrize("name", [EAGLE3_CASES[0], *slow(*EAGLE3_CASES[1:])])
def test_eagle3_proposes_the_best_tokens_of_upstream(name):
    case = golden(name)
    text = case.expected["input_ids"][: case.expected["document_lengths"][0]].tolist()
    rows = range(len(text) - 4)
    # The longest prompt comes first, so that all others start on its cached prefix.
    proposals = chain_engine(case, 3).propose([text[: row + 2] for row in reversed(rows)])
    best = best_tokens(case)
    for row, drafts in zip(rows, np.asarray(proposals.proposal_token_ids)[::-1]):
        # Upstream's later steps read the true tokens, so they count while the drafts are true.
        count = 1 + np.cumprod(drafts[:2] == text[row + 2 : row + 4]).sum()
        np.testing.assert_array_equal(drafts[:count], best[:count, row])


@pytest.mark.slow
@pytest.mark.parametrize("name", BLOCK_CASES)
def test_block_drafters_propose_the_best_tokens_of_upstream(name):
    case = golden(name)
    expected = case.expected
    first = expected["anchor_valid"] & (expected["anchors"] < expected["document_lengths"][0] - 4)
    prompts = [
        expected["input_ids"][: anchor + 1].tolist() for anchor in expected["anchors"][first]
    ]
    proposals = chain_engine(case, 3).propose(prompts)
    drafts, config = np.asarray(proposals.proposal_token_ids), case.network.config
    best = best_tokens(case)[first, config.first_draft_slot :]
    if config.kind == "dflash2":
        # Upstream's scores of its candidates, among which it puts the label last.
        ids, scores = (expected[f"candidate_{part}"][first, 1] for part in ("ids", "scores"))
        best = ids[np.arange(len(ids)), scores.argmax(-1)][:, None]
        drafts, best = (x[best[:, 0] != ids[:, -1]] for x in (drafts, best))
        assert len(best)
    # Upstream's heads read the true tokens, so only their first slot sees what decoding sees.
    count = 3 if config.kind == "dflash" else 1
    np.testing.assert_array_equal(drafts[:, :count], best[:, :count])


@pytest.mark.parametrize(
    "name",
    ["three_modules", "dflash2_speculators", *slow("dflash_speculators", "dspark_speculators")],
)
def test_trees_leave_greedy_and_seeded_output_unchanged(name):
    network, target = network_and_target(name)
    assert assert_unchanged(specjax.load(target, load_learned(network), draft_tokens=10)) > 0


def test_eagle3_in_chunks_of_eight_leaves_output_and_prompt_logprobs_unchanged():
    case = golden("eagle3_norms")
    engine = specjax.load(case.target, case.folder, draft_tokens=10)
    engine._scheduler.budget.chunk = 8
    assert assert_unchanged(engine) > 0


@pytest.mark.parametrize("name", ["eagle3_norms", *slow("dflash_zlab")])
def test_a_drafter_goes_on_past_its_own_context(name, tmp_path):
    def shorten(config, tensors):
        config.get("transformer_layer_config", config)["max_position_embeddings"] = 12

    case = replace(golden(name), folder=copy_case(name, tmp_path, shorten))
    proposals = chain_engine(case, 3).propose([TEXT[:length] for length in (9, 12, 20)])
    assert proposals.proposal_lens.tolist() == [3, 3, 3]


@pytest.mark.parametrize("name", slow("eagle3_norms", "dflash_zlab"))
def test_under_dynamic_rope_a_drafter_stops_there_and_the_request_goes_on(name, tmp_path):
    def shorten(config, tensors):
        layers = config.get("transformer_layer_config", config)
        layers["max_position_embeddings"] = 12
        layers["rope_parameters"] |= {"rope_type": "dynamic", "factor": 2.0}

    case = replace(golden(name), folder=copy_case(name, tmp_path, shorten))
    engine = chain_engine(case, 3)
    [answer] = engine.generate(PROMPTS[:1], params=SAMPLING[:1])
    assert answer.token_ids == plain_answers(case.target)[0].token_ids
    assert set(answer.stats.accepted_lengths[4:]) == {1}
    proposals = engine.propose([TEXT[:length] for length in (9, 10, 11, 12, 20)])
    assert proposals.proposal_lens.tolist() == [3, 2, 1, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eagle3_norms", "dspark_speculators", "dflash2_speculators"])
def test_a_mesh_accepts_the_same_drafts(name):
    case = golden(name)
    drafter = specjax.load_drafter(case.folder, depth=3, top_k=1)
    engine = specjax.load(DRAFTERS / "targets/qwen3", drafter, draft_tokens=3, mesh=two_by_two())
    assert assert_unchanged(engine, case.target) == assert_unchanged(chain_engine(case, 3)) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("hunyuan_cla", "multi_layer_eagle", {}),
        ("hunyuan_v1_moe", "eagle3", {"quantize": "int8"}),
        ("hunyuan_v1_dense", "dflash2", {}),
        pytest.param("qwen3_moe", "multi_layer_eagle", {"mesh": (2,)}, id="on a mesh"),
        ("qwen2", "dspark", {"quantize": "int8"}),
        ("mistral", "dflash", {}),
    ],
)
def test_with_other_families_and_beside_lookup(family, kind, options):
    if "mesh" in options:
        options = {"mesh": jax.make_mesh(options["mesh"], ("model",), devices=jax.devices()[:2])}
    target = specjax.load_model(TARGETS / family, **options)
    network = random_network(DrafterConfig.for_target(target.config, kind, num_layers=2), target)
    assert_unchanged(specjax.load(target, [load_learned(network), "lookup"], draft_tokens=8))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eagle3_norms", "dspark_speculators", "dflash2_speculators"])
def test_unseeded_sampling_keeps_the_distribution_in_bfloat16(name, monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda bits: 0)
    target = specjax.load_model(DRAFTERS / "targets/qwen3", dtype="bfloat16")
    engine = specjax.load(target, golden(name).folder, draft_tokens=3, verifier="block")
    # The prefill gives the first token, so the second is the first that is drafted.
    samples = 1500
    answers = engine.generate([TEXT[:7]], n=samples, temperature=1, max_new_tokens=4)
    logits = golden_target()(np.array([[*TEXT[:7], first] for first in range(96)]))
    probs = np.asarray(jax.nn.softmax(logits))
    expected = probs[0, 6] @ probs[:, 7]
    observed = np.bincount([answer.token_ids[1] for answer in answers], minlength=96) / samples
    assert np.all(np.abs(observed - expected) < 4.5 * np.sqrt(expected / samples) + 2 / samples)
