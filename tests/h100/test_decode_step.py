"""The engine's decode step at published shapes, under the H100 compiler."""

import json
import math
import re
from unittest import mock

import jax
import pytest

from specjax.attention import PAGE_SIZE
from specjax.checkpoints import abstract_model
from specjax.drafters import DrafterOptions, as_proposer
from specjax.hardware import compiler_options
from tests.decoding.offline import abstract_step
from tests.h100.harness import compile_for_h100
from tests.support import shared_file

ROWS, DRAFTS = 4, 7
# Much of the device, as in use, since the compiler behaves otherwise when memory seems short.
CACHE_BYTES = 32 << 30

with mock.patch("specjax.hardware.hardware", return_value="hopper"):
    GPU_OPTIONS = compiler_options()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def published(name, layers):
    """A published config, cut to so many layers unless that is None."""
    config = json.loads(shared_file(f"configs/{name}.json").read_text())
    return config | {"num_hidden_layers": layers or config["num_hidden_layers"]}


def decode_step(mesh, config, drafter, quantize=None):
    model = abstract_model(config, mesh=mesh, quantize=quantize)
    proposer = as_proposer(drafter).bind(model, DrafterOptions()) if drafter else None
    pages = pool_bytes(config) * mesh.size // (PAGE_SIZE * config["num_key_value_heads"] * 128 * 2)
    return abstract_step(model, proposer, rows=ROWS, drafts=DRAFTS, pages=pages)


def pool_bytes(config):
    """One device's share of one layer's keys."""
    return CACHE_BYTES // (2 * config["num_hidden_layers"])


def collectives(hlo):
    """The kind and the number of elements of each result of a collective."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return [
        (kind, math.prod(map(int, re.findall(r"\d+", shape))))
        for results, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", hlo)
        for shape in re.findall(r"\w\[([\d,]*)\]", results)
    ]


def check_in_place(report):
    assert report.registers and report.spilled_bytes == 0 and not report.slowdowns
    assert report.aliased_bytes >= 0.99 * CACHE_BYTES
    assert report.temporary_bytes < 100 << 20
    assert ".remat" not in report.hlo and not report.captures_control_flow


def branches_in_a_map(mesh):
    """What a prefill does with its prompts' logits."""

    def run(blocks):
        return jax.lax.map(lambda x: jax.lax.cond(x.sum() > 0, lambda: x @ x, lambda: x), blocks)

    return run, (jax.ShapeDtypeStruct((4, 128, 128), "float32"),)


def test_graphs_hold_no_branch_and_no_moving_slice():
    by_default = compile_for_h100(branches_in_a_map)
    assert by_default.captures_control_flow and by_default.thunks["DynamicSliceFusion"]
    report = compile_for_h100(branches_in_a_map, options=GPU_OPTIONS)
    assert not report.captures_control_flow and not report.thunks["DynamicSliceFusion"]


@pytest.mark.parametrize("layers", [2, slow(None)])
def test_llama_on_one_h100(layers):
    config = published("Llama-3.1-8B-Instruct", layers)
    report = compile_for_h100(decode_step, config, "lookup", options=GPU_OPTIONS)
    check_in_place(report)


@pytest.mark.parametrize(
    ("name", "quantize", "layers"),
    [
        ("Qwen3-30B-A3B", None, 2),
        slow("Qwen3-30B-A3B", "int8", 2),
        slow("Qwen3-30B-A3B", None, None),
        slow("Hunyuan-A13B-Instruct", None, None),
    ],
)
def test_experts_on_four_h100s(name, quantize, layers):
    config = published(name, layers)
    report = compile_for_h100(
        decode_step, config, None, quantize, mesh_shape={"model": 4}, options=GPU_OPTIONS
    )
    check_in_place(report)
    # Only the logits are gathered, and only the residual stream is summed, with a shared expert's.
    moved = collectives(report.hlo)
    assert all(size <= ROWS * config["vocab_size"] for kind, size in moved if kind == "all-gather")
    assert all(
        size <= 2 * ROWS * config["hidden_size"] for kind, size in moved if kind != "all-gather"
    )


@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "Hunyuan-A13B-Instruct"])
def test_each_of_four_devices_holds_a_quarter(name):
    mesh = jax.make_mesh((4,), ("model",), devices=jax.devices()[:4])
    weights = jax.tree.leaves(abstract_model(published(name, None), mesh=mesh))
    held = sum(math.prod(weight.sharding.shard_shape(weight.shape)) for weight in weights)
    assert held / sum(weight.size for weight in weights) < 0.256
