"""The engine's decode step at published shapes, under the H100 compiler."""

import json
import math
import re
from unittest import mock

import jax
import pytest

from specjax.checkpoints import abstract_model
from specjax.hardware import compiler_options
from tests.decoding.offline import lower_step
from tests.h100.harness import compile_for_h100
from tests.support import shared_file

ROWS = 4
CHAT = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
EVERY_STAGE = CHAT | {"top_k": None, "logprobs": 5, "prompt_logprobs": True}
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


def engine_step(mesh, config, drafter, options):
    model = abstract_model(config, mesh=mesh, quantize=options.pop("quantize", None))
    if isinstance(drafter, dict):
        drafter = abstract_model(drafter, mesh=mesh)
    return lower_step(model, drafter, cache_bytes=CACHE_BYTES * mesh.size, **options)


def collectives(hlo):
    """The kind and the number of elements of each result of a collective."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return [
        (kind, math.prod(map(int, re.findall(r"\d+", shape))))
        for results, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", hlo)
        for shape in re.findall(r"\w\[([\d,]*)\]", results)
    ]


def check_step(report, temporary_mib=100):
    """It never waits for the host, and updates its caches in place."""
    assert report.host_reads == 0
    assert report.registers and report.spilled_bytes == 0 and not report.slowdowns
    assert report.aliased_bytes >= 0.99 * CACHE_BYTES
    assert report.temporary_bytes < temporary_mib << 20
    assert ".remat" not in report.hlo and not report.captures_control_flow


def branches_in_a_map(mesh):
    def run(blocks):
        return jax.lax.map(lambda x: jax.lax.cond(x.sum() > 0, lambda: x @ x, lambda: x), blocks)

    return run, (jax.ShapeDtypeStruct((4, 128, 128), "float32"),)


def test_graphs_hold_no_branch_and_no_moving_slice():
    by_default = compile_for_h100(branches_in_a_map)
    assert by_default.captures_control_flow and by_default.thunks["DynamicSliceFusion"]
    report = compile_for_h100(branches_in_a_map, options=GPU_OPTIONS)
    assert report.host_reads == 1
    assert not report.captures_control_flow and not report.thunks["DynamicSliceFusion"]


@pytest.mark.parametrize(
    ("drafter", "layers", "options"),
    [
        ("lookup", 2, {"sampling": CHAT}),
        ("lookup", 2, {"sampling": EVERY_STAGE, "kind": "prefill", "rows": ROWS}),
        slow("lookup", 2, {"kind": "first"}),
        slow("lookup", None, {"rows": ROWS}),
        slow("Llama-3.2-1B", 2, {"sampling": CHAT, "kind": "prefill", "rows": ROWS}),
        slow("Llama-3.2-1B", 2, {"sampling": EVERY_STAGE, "verifier": "block"}),
    ],
)
def test_llama_on_one_h100(drafter, layers, options):
    drafter = drafter if drafter == "lookup" else published(drafter, layers)
    config = published("Llama-3.1-8B-Instruct", layers)
    check_step(compile_for_h100(engine_step, config, drafter, options), temporary_mib=400)


def test_a_plain_step_is_one_cuda_graph():
    config = published("Llama-3.1-8B-Instruct", 2)
    report = compile_for_h100(engine_step, config, None, {"sampling": CHAT})
    check_step(report)
    assert report.thunks["CommandBuffer"] == 1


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
    options = {"quantize": quantize, "rows": ROWS, "batch_size": 1024}
    report = compile_for_h100(engine_step, config, None, options, mesh_shape={"model": 4})
    check_step(report)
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
