"""Models on meshes of CPU devices."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from specjax.checkpoints import abstract_model, load_model
from specjax.models import named_tensors
from tests.models.cases import (
    CASES,
    assert_close,
    expected,
    square_mesh,
    tensors_of,
)
from tests.support import TARGETS

ODD_HEADS = ("qwen3_5_moe", "gemma3_text", "gemma4_moe", "gemma4_unified")
WHOLE = r"norm|router|(o|down)_proj\W+bias|sinks|scalar|shared_gate|input_(gate|proj)|\.projection"


def share(array):
    return array.addressable_shards[0].data.size / array.size


def tensors_in(model):
    return jax.jit(lambda model: named_tensors(model.blueprint(), model))(model)


@pytest.mark.parametrize("case", [case for case in CASES if case not in ODD_HEADS])
def test_each_device_holds_half_of_the_weights(case):
    model = load_model(TARGETS / case, mesh=square_mesh())
    for path, leaf in jax.tree.leaves_with_path(model):
        whole = re.search(WHOLE, jax.tree_util.keystr(path))
        assert share(leaf) == (1 if whole else 0.5), path
        assert len(leaf.sharding.device_set) == 4


@pytest.mark.parametrize("case", ["hunyuan_cla", "qwen3_5"])
def test_each_device_holds_half_of_the_cache(case):
    model = load_model(TARGETS / case, mesh=square_mesh())
    assert {share(leaf) for leaf in jax.tree.leaves(model.init_cache(4, 8))} == {0.5}


@pytest.mark.parametrize(
    ("case", "shape", "names"),
    [
        ("llama", (2, 2), ("fsdp", "tp")),
        ("hunyuan_cla", (2, 2), ("data", "model")),
        *((case, (2, 2), ("data", "model")) for case in ("qwen3_next", "gemma4_moe", "gpt_oss")),
        ("qwen3_moe", (4,), ("tensor",)),  # Only two KV heads.
        ("hunyuan_v1_moe", (3,), ("model",)),  # Divides only the shared expert.
        *(pytest.param(case, (2, 2), ("data", "model"), marks=pytest.mark.slow) for case in CASES),
    ],
)
def test_logits_on_a_mesh(case, shape, names):
    mesh = jax.make_mesh(shape, names, devices=jax.devices()[: np.prod(shape)])
    model, wanted = load_model(TARGETS / case, dtype="float32", mesh=mesh), expected(case)
    logits = model(wanted["input_ids"])
    assert_close(logits, wanted["logits"])
    assert share(logits) == (0.5 if len(shape) == 2 else 1)


def test_weights_come_back_by_name():
    found = tensors_in(load_model(TARGETS / "hunyuan_v1_moe", mesh=square_mesh()))
    np.testing.assert_equal(jax.device_get(found), tensors_of("hunyuan_v1_moe"))


@pytest.mark.parametrize("options", [{"random_weights": True}, {"quantize": "int8"}])
def test_the_mesh_does_not_change_the_weights(options):
    alone = tensors_in(load_model(TARGETS / "qwen2", **options))
    spread = tensors_in(load_model(TARGETS / "qwen2", mesh=square_mesh(), **options))
    for name, tensor in alone.items():
        np.testing.assert_allclose(spread[name], tensor, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("on_mesh", [False, True])
def test_an_abstract_model_describes_the_loaded_one(on_mesh, quantize):
    options = {
        "dtype": "bfloat16",
        "quantize": quantize,
        "mesh": square_mesh() if on_mesh else None,
    }
    real, abstract = (
        make(TARGETS / "qwen3_moe", **options) for make in (load_model, abstract_model)
    )
    for array, struct in zip(jax.tree.leaves(real), jax.tree.leaves(abstract), strict=True):
        assert (array.shape, array.dtype) == (struct.shape, struct.dtype)
        assert not on_mesh or array.sharding.is_equivalent_to(struct.sharding, array.ndim)


@pytest.mark.parametrize("on_mesh", [False, True])
def test_a_trainers_ambient_mesh_does_no_harm(on_mesh):
    mesh, wanted = square_mesh(), expected("qwen3_moe")
    with jax.set_mesh(mesh):
        model = load_model(TARGETS / "qwen3_moe", mesh=mesh if on_mesh else None)
        token_ids = jax.device_put(wanted["input_ids"], NamedSharding(mesh, P("data")))
        called = model(token_ids)
        traced = jax.jit(lambda model, ids: model(ids) + 0)(model, token_ids)
    assert all(len(x.sharding.device_set) == (4 if on_mesh else 1) for x in jax.tree.leaves(model))
    assert_close(called, wanted["logits"])
    assert_close(traced, wanted["logits"])


def test_a_mesh_must_be_a_mesh():
    with pytest.raises(ValueError, match=r"jax\.make_mesh"):
        load_model(TARGETS / "llama", mesh="data=2")
