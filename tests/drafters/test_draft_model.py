import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax.decoding.programs import Programs
from specjax.drafters import DrafterOptions, StateSizes, load_drafter
from tests.decoding.bigram import SIZE, write_model
from tests.drafters.cases import (
    LLAMA,
    SETTINGS,
    VOCAB,
    context_of,
    engine,
    generate_exactly,
    prompt,
    target,
    write_variant,
)

DRAFTS = 6


@pytest.fixture(scope="module")
def twin():
    """A drafter that is always right but does not know it, in a tree that it has calibrated."""
    tree = load_drafter(specjax.load_model(LLAMA), depth=DRAFTS)
    twin = engine(tree, draft_tokens=DRAFTS, batch_size=3)
    for settings in SETTINGS.values():
        generate_exactly(twin, [prompt(5, seed) for seed in range(3)], **settings)
    return twin


def assert_all_accepted(completions):
    for completion in completions:
        assert set(completion.stats.accepted_lengths[:-1]) == {DRAFTS + 1}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_tree_learns_that_its_first_choice_is_right(twin, name):
    assert_all_accepted(
        generate_exactly(twin, [prompt(1), prompt(64), prompt(141)], **SETTINGS[name])
    )


def test_shared_and_cached_prefixes_serve_the_drafter(twin):
    text = prompt(150, seed=7)
    first = generate_exactly(twin, [text], n=3, **SETTINGS["seeded"])
    follow_ups = [text + first[0].token_ids + [5], [*text[:100], 9, 9], text[:129]]
    assert_all_accepted(first + generate_exactly(twin, follow_ups))


def test_it_catches_up_on_what_it_skipped_while_speculation_was_off(twin, monkeypatch):
    steps = Programs.steps.fget

    def plain_steps(programs):
        return [shape for shape in steps(programs) if not shape.members]

    # Pages that the drafter has read for other texts are reused.
    generate_exactly(twin, [prompt(200, seed) for seed in range(10, 16)], 8)
    texts = [prompt(140, seed) for seed in range(20, 23)]
    with monkeypatch.context() as patch:
        patch.setattr(Programs, "steps", property(plain_steps))
        patch.setattr(twin._scheduler.budget, "_line_ups", [])
        undrafted = generate_exactly(twin, texts, 20)
    assert {length for c in undrafted for length in c.stats.accepted_lengths} == {1}
    assert_all_accepted(
        generate_exactly(twin, [c.prompt_token_ids + c.token_ids for c in undrafted])
    )


def test_on_an_accelerator_a_row_that_lags_far_holds_up_no_other(monkeypatch):
    monkeypatch.setattr("specjax.hardware.BRANCHING_HARDWARE", ())
    drafter = load_drafter(target(), depth=2).bind(target(), DrafterOptions())
    state = drafter.init_state(StateSizes(2, 2, 64))
    context = replace(
        context_of([prompt(30), prompt(3)], 2), target=target(), page_table=jnp.arange(2)[:, None]
    )

    @jax.jit
    def propose(state, context):
        proposals, state = drafter.get_spec_proposals(state, context, 2)
        alone = replace(context, max_drafts=jnp.array([2, 0]))
        return proposals.proposal_lens, drafter.lags(state, alone), state

    # A CPU's pass takes 16 tokens.
    for expected in ([0, 2], [0, 2], [2, 2]):
        lens, lags, state = propose(state, context)
        assert (lens.tolist(), lags) == (expected, not expected[0])


def test_the_targets_own_folder_drafts_a_chain_that_is_always_accepted():
    own = engine(LLAMA, draft_tokens=DRAFTS)
    for settings in SETTINGS.values():
        assert_all_accepted(generate_exactly(own, [prompt(9)], **settings))
    unseeded = {"temperature": 1.0, "top_k": 20, "repetition_penalty": 1.5, "ignore_eos": True}
    assert_all_accepted(own.generate([prompt(9)], max_new_tokens=60, **unseeded))


def test_a_smaller_vocabulary_and_a_shorter_context(tmp_path):
    folder = write_variant(tmp_path, VOCAB - 8, max_position_embeddings=32)
    short = engine(load_drafter(folder, depth=3, top_k=1), draft_tokens=8)
    for settings in SETTINGS.values():
        prompts = [[VOCAB - 1, 4, 5], prompt(30), prompt(60)]
        *_, beyond = generate_exactly(short, prompts, 20, **settings)
        assert set(beyond.stats.accepted_lengths) == {1}
    proposals = short.propose([[4, 5], prompt(31), prompt(32), prompt(33)])
    assert proposals.proposal_lens.tolist() == [3, 2, 1, 0]
    assert proposals.proposal_token_ids.max() < VOCAB - 8
    assert proposals.proposal_probs is None


def test_ids_that_the_target_lacks_are_never_proposed(tmp_path):
    padded = engine(load_drafter(write_variant(tmp_path, VOCAB + 32), depth=DRAFTS, top_k=1))
    for settings in SETTINGS.values():
        assert_all_accepted(generate_exactly(padded, [prompt(9)], **settings))


@pytest.mark.parametrize(("dtype", "quantize"), [("bfloat16", "int8"), ("float32", None)])
def test_it_is_int8_on_a_cpu_unless_the_engine_is_float32(tmp_path, dtype, quantize):
    model = specjax.load_model(LLAMA, dtype=dtype)
    bound = load_drafter(write_variant(tmp_path)).bind(model, DrafterOptions())
    assert (bound.model.dtype, bound.model.placement.quantize) == (jnp.dtype(dtype), quantize)
    assert not jax.tree.leaves(load_drafter(LLAMA).bind(model, DrafterOptions()))


def test_another_tokenizer_is_refused(tmp_path):
    ours, theirs = (write_model(tmp_path / name, np.zeros((SIZE, SIZE))) for name in "ab")
    tokenizer = json.loads((theirs / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"A": ord("B"), "B": ord("A")}
    (theirs / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ValueError, match=r"different tokenizers.*id 65 is 'B' in one and 'A'"):
        specjax.load(ours, theirs)


def test_a_vocabulary_of_another_size_altogether_is_refused(tmp_path):
    with pytest.raises(ValueError, match="vocabularies of 64 and 160 tokens"):
        specjax.load(target(), write_variant(tmp_path, 64))
