import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.attention import (
    and_masks,
    causal_mask,
    create_block_mask,
    document_mask,
    or_masks,
    sliding_window_mask,
    tree_mask,
)
from specjax.attention.mask_program import MaskProgram


def dense(mask_mod, q_len, kv_len, batch=None):
    return np.asarray(create_block_mask(mask_mod, batch, None, q_len, kv_len).to_dense())[:, 0]


def test_windows_count_the_querys_own_position():
    distance = np.subtract(*np.indices((9, 9)))
    assert (dense(sliding_window_mask(3), 9, 9) == (distance >= 0) & (distance < 3)).all()
    assert (dense(sliding_window_mask(3, causal=False), 9, 9) == (abs(distance) < 3)).all()


def test_documents_combine_with_other_masks():
    mask = or_masks(
        and_masks(causal_mask, document_mask([0, 0, 1, -1])), lambda b, h, q, kv: q == 0
    )
    assert dense(mask, 4, 4).tolist() == [[[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 0]]]


def test_tree_nodes_see_their_rows_prefix_and_their_own_path():
    parents, prefixes = np.random.default_rng(0).integers(-1, np.arange(30), (2, 30)), [5, 0]
    expected = np.zeros((2, 30, 40), bool)
    for row, node in np.ndindex(2, 30):
        parent, prefix = parents[row, node], prefixes[row]
        expected[row, node] = expected[row, parent] if parent >= 0 else np.arange(40) < prefix
        expected[row, node, prefix + node] = True
    assert (dense(tree_mask(parents, prefixes), 30, 40, batch=2) == expected).all()


def test_an_accelerator_surveys_many_strips_at_once(monkeypatch):
    monkeypatch.setattr("specjax.attention.block_mask.hardware", lambda: "gpu")
    mask = create_block_mask(causal_mask, None, None, 4 * 37, 4 * 37, block_size=4)
    assert (mask.blocks[0, 0] == np.tri(37) + np.tri(37, k=-1)).all()


@pytest.mark.parametrize("tiles", [(16, 16), (32, 64), (8, 24)])
def test_blocks_agree_with_the_dense_mask_at_any_tiling(tiles):
    mask = create_block_mask(sliding_window_mask(50), None, None, 100, 90, block_size=16)
    pairs, blocks = np.asarray(mask.to_dense())[0, 0], np.asarray(mask.blocks_of(*tiles))[0, 0]
    for (m, n), kind in np.ndenumerate(blocks):
        part = pairs[m * tiles[0] :, n * tiles[1] :][: tiles[0], : tiles[1]]
        # Only tiles that are whole blocks can be told exactly; the others may count as partial.
        assert kind == int(part.any()) + int(part.all()) or (kind == 1 and tiles[0] % 16)


def test_printing_shows_the_blocks():
    assert str(create_block_mask(causal_mask, None, None, 384, 384)).splitlines() == [
        "BlockMask(shape=(1, 1, 384, 384), block_size=128, sparsity=33%)",
        "░░· ·",
        "██░░·",
        "████░░",
    ]


def test_a_new_mask_of_the_same_shape_compiles_nothing():
    traces = []

    @jax.jit
    def count_pairs(mask):
        traces.append(mask)
        return mask.to_dense().sum()

    def count(ids, window):
        mask_mod = and_masks(document_mask(ids), sliding_window_mask(window))
        return count_pairs(create_block_mask(mask_mod, None, None, 4, 4))

    assert (count([0, 0, 0, 0], 4), count([0, 0, 0, 1], 2), len(traces)) == (10, 6, 1)
    assert count_pairs(create_block_mask(lambda b, h, q, kv: q == kv, None, None, 4, 4)) == 4


def test_arrays_behind_an_inner_jit_are_not_mistaken_for_each_other():
    for ids in (jnp.array([0, 0, 1]), jnp.array([0, 1, 1])):
        mask_mod = jax.jit(lambda b, h, q, kv, ids=ids: ids[q] == ids[kv])
        assert (dense(mask_mod, 3, 3) == (ids[:, None] == ids)).all()


def test_keys_past_the_document_ids_are_in_no_document():
    assert dense(document_mask([0, 1]), 2, 3).ravel().tolist() == [1, 0, 0, 0, 1, 0]


def test_building_a_mask_for_32k_tokens_holds_one_strip():
    def build(ids):
        return create_block_mask(and_masks(causal_mask, document_mask(ids)), 1, 8, 2**15, 2**15)

    compiled = jax.jit(build).lower(jax.ShapeDtypeStruct((2**15,), jnp.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30 / 32


def test_shipped_masks_reach_the_kernels_as_vectors():
    ids = jnp.zeros(8, jnp.int32)
    mask_mod = or_masks(causal_mask, sliding_window_mask(2), document_mask(ids), tree_mask(ids - 1))
    indices = [jnp.arange(size) for size in (1, 1, 8, 8)]
    tables = jax.eval_shape(lambda: MaskProgram.trace(mask_mod).split(*indices)[1])
    assert {table.size for table in tables.values()} == {8}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: create_block_mask(causal_mask, None, None, 0, 4), "Q_LEN is 0"),
        (lambda: sliding_window_mask(0), "window is 0"),
        (lambda: document_mask([0.5]), "document_ids is float32"),
        (lambda: tree_mask([1, -1]), "an earlier node"),
        (lambda: create_block_mask(tree_mask([-1, 0]), 1, 1, 3, 3), r"parents has shape \(1, 2\)"),
        (
            lambda: create_block_mask(
                and_masks(causal_mask, document_mask([[0, 0], [0, 1]])), 4, 1, 2, 2
            ),
            r"document_ids has shape \(2, 2\), but there are 4 rows",
        ),
        (lambda: create_block_mask(lambda b, h, q, kv: q and kv, 1, 1, 2, 2), "use & and"),
        (lambda: create_block_mask(lambda q, kv: q > kv, 1, 1, 2, 2), "cannot be traced"),
        (lambda: and_masks(), "one or more functions"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
