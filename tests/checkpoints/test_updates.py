"""Replacing a loaded model's weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from specjax.checkpoints import load_model, replace_weights
from tests.models.cases import (
    assert_same_weights,
    fuse_attention,
    golden_model,
    square_mesh,
    stack_experts,
    tensors_of,
    write_checkpoint,
)
from tests.support import TARGETS

CASE = "hunyuan_v1_moe"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
KEY = "model.layers.1.self_attn.k_proj.weight"
EXPERT = "model.layers.2.mlp.experts.3.up_proj.weight"


@pytest.fixture(params=["float32", "int8", "mesh"])
def options(request):
    int8 = {"quantize": "int8", "dtype": "bfloat16"}
    return {"float32": {}, "int8": int8, "mesh": {"mesh": square_mesh()}}[request.param]


def test_a_trainers_arrays_in_its_own_layout_and_sharding(options):
    model = load_model(TARGETS / CASE, random_weights=True, **options)
    trainer = jax.make_mesh((8,), ("fsdp",))
    tensors = fuse_attention(stack_experts(tensors_of(CASE)))
    with jax.set_mesh(trainer):
        arrays = {
            name: jax.device_put(t, NamedSharding(trainer, P(*[None] * (t.ndim - 1), "fsdp")))
            for name, t in tensors.items()
        }
        updated = replace_weights(model, iter(arrays.items()))
    for name, array in arrays.items():
        np.testing.assert_array_equal(array, tensors[name])
        array.delete()
    assert jax.tree.structure(updated) == jax.tree.structure(model)
    assert_same_weights(updated, load_model(TARGETS / CASE, **options))


def test_some_names_leave_the_rest_alone(tmp_path, options):
    tensors = tensors_of(CASE)
    changes = {name: -2 * tensors[name] for name in (KEY, EXPERT, "model.norm.weight")}
    model = load_model(TARGETS / CASE, **options)
    wanted = load_model(write_checkpoint(tmp_path, CASE, tensors | changes), **options)
    assert_same_weights(replace_weights(model, changes), wanted)
    assert_same_weights(model, load_model(TARGETS / CASE, **options))


def test_another_model_is_copied(options):
    model = load_model(TARGETS / CASE, random_weights=True, **options)
    source = load_model(TARGETS / CASE)
    updated = replace_weights(model, source)
    for leaf in jax.tree.leaves(source):
        leaf.delete()
    assert jax.tree.structure(updated) == jax.tree.structure(model)
    assert_same_weights(updated, load_model(TARGETS / CASE, **options))


def test_a_tied_table_under_either_name():
    model, table = golden_model(CASE), -tensors_of(CASE)[EMBEDDING]
    by_embedding = replace_weights(model, {EMBEDDING: table})
    np.testing.assert_array_equal(by_embedding.embed(jnp.arange(160)), table)
    assert_same_weights(replace_weights(model, {HEAD: table}), by_embedding)
    both = {HEAD: jnp.asarray(table), EMBEDDING: table}
    assert_same_weights(replace_weights(model, both), by_embedding)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"layers.0.weight": np.ones(3)}, "has layers.0.weight"),
        ({KEY: np.ones((3, 3))}, rf"{KEY}.*\(3, 3\).*\(32, 32\)"),
        ({KEY: np.ones((32, 32), int)}, "must be a float"),
        ({KEY: [1.0]}, "comes with a list"),
        ([(KEY, np.ones((32, 32)))] * 2, "given twice"),
        ({HEAD: np.ones((160, 32)), EMBEDDING: np.zeros((160, 32))}, "ties them"),
        ("weights.safetensors", "pairs of name and array"),
    ],
)
def test_refusals(weights, message):
    with pytest.raises(ValueError, match=message):
        replace_weights(golden_model(CASE), weights)


def test_a_model_of_another_config_is_refused():
    with pytest.raises(ValueError, match="another model_type: 'qwen3'"):
        replace_weights(golden_model(CASE), golden_model("qwen3"))
