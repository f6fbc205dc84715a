import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.structures import (
    MultiLayerEagleMetadata,
    SpecDecodeMetadata,
    SpeculativeProposals,
    SpeculativeScores,
)
from tests.support import shared_file

#   root -> 10 -> 12 -> 14
#        -> 11 -> 13
TREE = SpeculativeProposals(
    np.array([[10, 11, 12, 13, 14, -1]]),
    parents=np.array([[0, 0, 1, 2, 3, 0]]),
    values=np.array([[0.5, 0.4, 0.3, 0.2, 0.1, 0]], np.float32),
)
PROBS = np.full((2, 3, 4), 0.25, np.float32)
EXAMPLES = {
    "chain": lambda: SpeculativeProposals(np.ones((2, 3), int), PROBS, np.array([3, 1]), False),
    "tree": lambda: TREE,
    "scores": lambda: SpeculativeScores(PROBS, np.log(PROBS), np.ones((2, 3), int)),
    "metadata": lambda: SpecDecodeMetadata.from_drafts([[1, 2], [], [3]]),
    "eagle": lambda: MultiLayerEagleMetadata.make_dummy(3, 8),
    "empty eagle": MultiLayerEagleMetadata,
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_passes_through_jit_vmap_and_scan(name):
    value = EXAMPLES[name]()

    @jax.jit
    def round_trip(value):
        carried, stacked = jax.lax.scan(lambda carry, _: (carry, carry), value, length=2)
        return carried, jax.vmap(lambda item: item, axis_size=2)(stacked)

    carried, stacked = round_trip(value)
    jax.tree.map(np.testing.assert_allclose, carried, value)
    jax.tree.map(lambda both, one: np.testing.assert_allclose(both[1], one), stacked, value)
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(value, dataclasses.fields(value)[0].name, None)


def test_reprs_show_shapes_in_place_of_distributions():
    proposals = SpeculativeProposals(np.array([[7, -1]]), np.zeros((1, 2, 9)))
    assert repr(proposals) == (
        "SpeculativeProposals(proposal_token_ids=[[ 7 -1]], proposal_probs=(1, 2, 9), "
        "proposal_lens=[1])"
    )
    assert "proposal_probs=None" in repr(TREE)
    assert repr(EXAMPLES["scores"]()) == "SpeculativeScores(probs=(2, 3, 4), token_ids=(2, 3))"


def test_tree_depths_and_ancestors():
    depths, ancestors = jax.jit(lambda tree: (tree.depths(), tree.ancestors()))(TREE)
    assert depths[0, :5].tolist() == [1, 1, 2, 2, 3]
    assert np.flatnonzero(ancestors[0, 4]).tolist() == [0, 2, 4]


@pytest.mark.parametrize("size", [2, 6, 10, 128])
def test_a_chain_is_the_tree_whose_parents_count_up(size):
    chain = SpeculativeProposals(np.ones((1, size), int), None, np.array([size]))
    tree = dataclasses.replace(chain, parents=np.arange(size)[None])
    for proposals in (chain, tree):
        np.testing.assert_array_equal(jax.jit(type(tree).ancestors)(proposals)[0], np.tri(size))


def test_select_compacts_and_renumbers():
    select = jax.jit(SpeculativeProposals.select, static_argnums=2)
    kept, old = select(TREE, np.array([[0, 1, 0, 1, 0, 1]], bool), 3)
    assert kept.proposal_token_ids.tolist() == [[11, 13, -1]]
    assert kept.parents.tolist() == [[0, 1, 0]]
    assert kept.proposal_lens.tolist() == [2]
    assert old.tolist() == [[1, 3, 0]]
    np.testing.assert_allclose(kept.values, [[0.4, 0.2, 0]])

    cut, _ = select(EXAMPLES["chain"](), np.ones((2, 3), bool), 2)
    assert cut.proposal_lens.tolist() == [2, 1]
    assert cut.proposal_probs.sum(-1).tolist() == [[1, 1], [1, 0]]


def test_metadata_matches_vllm():
    vectors = json.loads(shared_file("golden/vllm_vectors.json").read_text())
    for case in vectors["metadata"]["cases"]:
        ends = case["cu_num_scheduled_tokens"]
        found = SpecDecodeMetadata.from_counts(ends, case["num_draft_tokens"], np.arange(ends[-1]))
        for name, expected in case["expected"].items():
            np.testing.assert_array_equal(getattr(found, name), expected)
        assert found.draft_token_ids.tolist() == case["draft_token_ids_for_arange_input"]
        assert {leaf.dtype for leaf in jax.tree.leaves(found)} == {jnp.dtype("int32")}


def test_traced_metadata_is_padded_and_gives_an_empty_row_a_slot():
    build = jax.jit(SpecDecodeMetadata.from_counts, static_argnames=("max_spec_len", "num_logits"))
    ends, counts = np.array([0, 5, 9]), np.array([0, 2, 0])
    metadata = build(ends, counts, np.arange(9) * 10, max_spec_len=4, num_logits=7)
    assert metadata.logits_indices.tolist() == [0, 2, 3, 4, 8, 0, 0]
    assert metadata.draft_token_ids.tolist() == [30, 40, -1, -1]
    assert metadata.root_logits_indices().tolist() == [0, 1, 4]


def test_metadata_from_vllms_fields_alone():
    real = EXAMPLES["metadata"]()
    fields = vars(real) | {"num_draft_tokens": [2, 0, 1]}
    del fields["max_spec_len"]
    jax.tree.map(np.testing.assert_array_equal, SpecDecodeMetadata(**fields), real)


def test_dummies():
    device = jax.devices()[-1]
    dummy = SpecDecodeMetadata.make_dummy([[1, 2], [], [3]], device)
    assert dummy.draft_token_ids.tolist() == [1, 2, 3]
    assert dummy.cu_num_sampled_tokens.tolist() == [3, 4, 6]
    assert dummy.logits_indices.tolist() == [0] * 6
    assert dummy.target_logits_indices.tolist() == dummy.bonus_logits_indices.tolist() == [0] * 3
    assert dummy.max_spec_len == 2

    eagle = MultiLayerEagleMetadata.make_dummy(3, 8, device)
    assert [leaf.shape for leaf in jax.tree.leaves(eagle)] == [(1,), (1, 3), (1, 3, 8)] + [
        (1, 3)
    ] * 2
    assert {leaf.device for leaf in jax.tree.leaves((dummy, eagle))} == {device}


def test_drafts_must_be_one_list_for_each_request():
    with pytest.raises(ValueError, match="a list of ids for each request"):
        SpecDecodeMetadata.from_drafts([1, 2])
