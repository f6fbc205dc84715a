"""The golden checkpoints, and altered copies of them."""

import json
from functools import cache

import jax
import numpy as np
from safetensors.numpy import load_file, save_file

from specjax.checkpoints import Checkpoint, load_model
from tests.support import TARGETS

CASES = sorted(path.parent.name for path in TARGETS.glob("*/config.json"))


@cache
def golden_model(case):
    return load_model(TARGETS / case, dtype="float32")


@cache
def expected(case):
    return load_file(TARGETS / case / "expected.safetensors")


def config_of(case, **changes):
    """The case's config with changes; `...` removes a key."""
    config = Checkpoint(TARGETS / case).config | changes
    return {key: value for key, value in config.items() if value is not ...}


def tensors_of(case):
    return {name: np.array(tensor) for name, tensor in Checkpoint(TARGETS / case).tensors.items()}


def write_checkpoint(folder, case, tensors=None, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config_of(case, **changes)))
    save_file(tensors_of(case) if tensors is None else tensors, folder / "model.safetensors")
    return folder


def square_mesh():
    return jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=2e-4, rtol=0)


def assert_same_weights(found, wanted):
    """The models hold the same numbers in the same forms, whatever they were loaded from."""
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert one.dtype == other.dtype
        assert one.sharding.is_equivalent_to(other.sharding, one.ndim)
        np.testing.assert_array_equal(one, other)


def stack_experts(tensors):
    """The layout that transformers 5 saves with `save_original_format=False`."""
    tensors = dict(tensors)
    suffix = ".0.down_proj.weight"
    for prefix in [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]:
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}.{expert}.{part}_proj.weight") for expert in range(4)])
            for part in ("gate", "up", "down")
        )
        tensors[f"{prefix}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        tensors[f"{prefix}.down_proj"] = down
    return tensors


def fuse_mlps(tensors):
    tensors = dict(tensors)
    for name in [name for name in tensors if ".gate_proj." in name]:
        up_first = [tensors.pop(name.replace("gate_proj", "up_proj")), tensors.pop(name)]
        tensors[name.replace("gate_proj", "gate_and_up_proj")] = np.concatenate(up_first)
    return tensors


def fuse_attention(tensors):
    """Two KV heads, each with its query heads, then K, then V."""
    tensors = dict(tensors)
    for name in [name for name in tensors if ".k_proj." in name]:
        parts = [np.split(tensors.pop(name.replace("k_proj", f"{p}_proj")), 2) for p in "qkv"]
        by_kv_head = [part[head] for head in range(2) for part in parts]
        tensors[name.replace("k_proj", "qkv_proj")] = np.concatenate(by_kv_head)
    return tensors
