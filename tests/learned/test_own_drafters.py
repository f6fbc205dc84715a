"""Qwen's MTP modules and Gemma 4's assistants, against their reference arithmetic."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from specjax.drafters import DraftModel, LookupDrafter, trees
from specjax.drafters.learned.eagle3_proposer import Eagle3Proposer
from tests.models.cases import (
    expected,
    golden_model,
    square_mesh,
    tensors_of,
    write_checkpoint,
)
from tests.support import OWN_DRAFTERS, TARGETS

slow = pytest.mark.slow
CASES = [
    "qwen3_5_moe_mtp",
    "gemma4_assistant",
    "gemma4_moe_assistant",
    pytest.param("qwen3_5_mtp", marks=slow),
    pytest.param("qwen3_next_mtp", marks=slow),
]


def target_and_drafter(case):
    target, _, kind = case.rpartition("_")
    return target, "mtp" if kind == "mtp" else OWN_DRAFTERS / case


@pytest.mark.parametrize("case", CASES)
def test_a_chain_has_the_references_logits(case, monkeypatch):
    (target, name), seen, children = target_and_drafter(case), [], trees._children

    def recorded(context, shape, growth, prediction, *rest):
        logits = trees._in_target_vocabulary(prediction, 160)[0, 0]
        jax.debug.callback(lambda on, x: on and seen.append(x), context.max_drafts[0] > 0, logits)
        return children(context, shape, growth, prediction, *rest)

    monkeypatch.setattr(trees, "_children", recorded)
    wanted = load_file(OWN_DRAFTERS / case / "expected.safetensors")
    drafter = specjax.load_drafter(name, depth=4, top_k=1)
    engine = specjax.load(golden_model(target), drafter, draft_tokens=4, max_length=64)
    proposals = engine.propose(wanted["input_ids"].tolist())
    assert proposals.proposal_token_ids.tolist() == wanted["draft_ids"].tolist()
    np.testing.assert_allclose(seen, wanted["draft_logits"].reshape(8, 160), atol=3e-4)


@pytest.mark.parametrize("on_mesh", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("case", ["qwen3_5_mtp", "gemma4_assistant"])
def test_trees_leave_the_output_unchanged(case, on_mesh):
    target, name = target_and_drafter(case)
    options = {"dtype": "float32", "mesh": square_mesh() if on_mesh else None, "batch_size": 2}
    engine = specjax.load(TARGETS / target, [name, "lookup"], draft_tokens=40, **options)
    answers = engine.generate(expected(target)["input_ids"], max_new_tokens=24, temperature=0)
    assert [answer.token_ids for answer in answers] == expected(target)["greedy"].tolist()
    assert any(flag for answer in answers for flag in answer.from_draft)


def test_an_assistant_drafts_the_same_once_the_window_has_freed_pages():
    drafter = specjax.load_drafter(OWN_DRAFTERS / "gemma4_assistant", depth=4, top_k=1)
    prompts = np.random.default_rng(0).integers(160, size=(3, 200)).tolist()
    # Only the longer limit is worth a pool for the windows.
    short, long = (specjax.load(golden_model("gemma4"), drafter, max_length=n) for n in (220, 999))
    assert (short._sizes.window_pages, long._sizes.window_pages > 0) == (0, True)
    found, wanted = (engine.propose(prompts).proposal_token_ids for engine in (long, short))
    assert found.tolist() == wanted.tolist()


def kinds_of(*arguments, **options):
    return [type(member) for member in specjax.load(*arguments, **options)._drafter.members]


def test_the_default_drafter_is_the_checkpoints_module_if_it_has_one(tmp_path):
    both = [Eagle3Proposer, LookupDrafter]
    assert kinds_of(TARGETS / "qwen3_5") == kinds_of(golden_model("qwen3_5")) == both
    assert kinds_of(TARGETS / "qwen3_5", random_weights=True) == both
    assert kinds_of(TARGETS / "qwen3_5", TARGETS / "qwen3_5") == [Eagle3Proposer]
    assert kinds_of(TARGETS / "qwen3_5_moe", TARGETS / "qwen3_5") == [DraftModel]
    # transformers saves a fine-tune without the module, and leaves its key in the config.
    tensors = {name: x for name, x in tensors_of("qwen3_5").items() if not name.startswith("mtp.")}
    folder = write_checkpoint(tmp_path, "qwen3_5", tensors)
    assert kinds_of(folder) == [LookupDrafter]
    with pytest.raises(ValueError, match="has no MTP modules"):
        specjax.load(folder, "mtp")


def test_modules_that_cannot_be_loaded_stop_only_those_who_ask_for_them(tmp_path, caplog):
    tensors = {name: x for name, x in tensors_of("qwen3_5").items() if name != "mtp.fc.weight"}
    model = specjax.load_model(write_checkpoint(tmp_path, "qwen3_5", tensors))
    with pytest.raises(ValueError, match="lacks fc"):
        specjax.load(model, "mtp")
    assert kinds_of(model) == [LookupDrafter]
    (tmp_path / "model.safetensors").unlink()
    assert kinds_of(model) == [LookupDrafter]
    assert caplog.text.count("Lookup drafts alone") == 2


@pytest.mark.parametrize(
    ("target", "message"), [("gemma3", "reads a Gemma 4's cache"), ("gemma4_moe", "num_kv_heads")]
)
def test_an_assistant_for_another_target_is_refused(target, message):
    with pytest.raises(ValueError, match=f"cannot draft for .*{message}"):
        specjax.load(golden_model(target), OWN_DRAFTERS / "gemma4_assistant")
