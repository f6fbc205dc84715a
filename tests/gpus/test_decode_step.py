"""The engine's own programs at published shapes, under the compiler for each GPU."""

import json
import math
import re
import sys
from dataclasses import replace
from unittest import mock

import jax
import pytest

from benchmarks import step_report
from benchmarks.gpu.shapes import SHAPES
from benchmarks.step_report import Step
from specjax.checkpoints import abstract_model
from specjax.drafters.learned import DrafterConfig
from specjax.hardware import compiler_options
from specjax.models import ModelConfig
from tests.gpus.harness import (
    check_step,
    compile_for_h100,
    compile_step,
    need_compiler,
    published,
    slow,
)

LLAMA, EXPERTS = SHAPES["Llama-3.1-8B"], SHAPES["Qwen3-30B-A3B"]
DRAFT_MODEL = LLAMA | {"num_hidden_layers": 2, "hidden_size": 2048, "head_dim": 64}
CHAT = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
EVERY_STAGE = CHAT | {"top_k": None, "logprobs": 5, "prompt_logprobs": True}


def branches_in_a_map(mesh):
    def run(blocks):
        return jax.lax.map(lambda x: jax.lax.cond(x.sum() > 0, lambda: x @ x, lambda: x), blocks)

    return run, (jax.ShapeDtypeStruct((4, 128, 128), "float32"),)


def test_graphs_hold_no_branch_and_no_moving_slice():
    by_default = compile_for_h100(branches_in_a_map)
    assert by_default.captures_control_flow and by_default.thunks["DynamicSliceFusion"]
    with mock.patch("specjax.hardware.hardware", return_value="hopper"):
        options = compiler_options()
    report = compile_for_h100(branches_in_a_map, options=options)
    assert report.host_reads == 1
    assert not report.captures_control_flow and not report.thunks["DynamicSliceFusion"]


def one_row_of_a_split_table(mesh):
    split = jax.NamedSharding(mesh, jax.P("model"))
    table = jax.ShapeDtypeStruct((4096, 64), "bfloat16", sharding=split)
    return jax.lax.dynamic_index_in_dim, (table, jax.ShapeDtypeStruct((), "int32"))


def test_the_report_sees_a_gathered_weight():
    report = compile_for_h100(one_row_of_a_split_table, mesh_shape={"model": 4})
    assert report.gathered_weight_bytes == 4096 * 64 * 2


def test_the_command_counts_ten_launches_a_layer(tmp_path, monkeypatch, capsys):
    need_compiler()
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": 4}))
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "--drafter", "none", "--json"])
    step_report.main()
    figures = json.loads(capsys.readouterr().out)
    assert 0 < figures.pop("temporary_bytes") < 32 << 20
    assert figures == {"host_reads": 0, "launches_per_layer": 10, "gathered_weight_bytes": 0}


def test_a_tree_step_rolls_back_in_one_kernel_and_finds_ancestors_once():
    report = compile_step(Step(LLAMA, "lookup", sampling=CHAT))
    check_step(report)
    assert len(re.findall(r"custom-call\(.*mosaic_gpu.*/commit/", report.hlo)) == 1
    assert not re.search(r"bf16\[\d+,64,1024\]\S* scatter\(", report.hlo)
    # Five squarings reach across 31 drafts.
    assert len(re.findall(r"= \(f32\[(?:1,)?3[12],3[12]\].*custom-call\(", report.hlo)) == 5


@pytest.mark.parametrize(
    ("gpu", "step", "temporary_mib"),
    [
        ("h100", Step(LLAMA, "lookup", "prefill", rows=4, sampling=EVERY_STAGE), 400),
        ("t4", Step(LLAMA | {"vocab_size": 128167}, context=4096), 40),
        ("t4", Step(EXPERTS, rows=4, quantize="int8"), 100),
        ("a100", Step(EXPERTS, None, "prefill", rows=16), 2000),
        ("b200", Step(LLAMA, rows=256, context=2000), 1000),
        slow("h100", Step(LLAMA, "lookup", "first"), 600),
        slow("h100", Step(LLAMA, dtype="float32"), 100),
        slow("h100", Step(EXPERTS, dtype="float32"), 100),
        slow("h100", Step(LLAMA, quantize="int8"), 100),
        slow("h100", Step(LLAMA, DRAFT_MODEL, "prefill", rows=4, sampling=CHAT), 600),
        slow(
            "h100",
            Step(LLAMA, DRAFT_MODEL, sampling=EVERY_STAGE, settings={"verifier": "block"}),
            400,
        ),
        slow("t4", Step(LLAMA | {"vocab_size": 128167}, quantize="int8"), 40),
        slow("h100", Step(LLAMA | {"vocab_size": 128167}), 40),
        slow("a100", Step(LLAMA | {"vocab_size": 128167}, quantize="int8"), 40),
        slow("l4", Step(EXPERTS, "lookup"), 200),
        slow("a100", Step(LLAMA, "lookup", "first", context=100_000), 1500),
    ],
)
def test_one_gpu(gpu, step, temporary_mib):
    """A widened or padded weight would show among the temporaries: the head alone has 1,000 MiB."""
    report = compile_step(step, gpu)
    check_step(report, gpu, temporary_mib)
    assert bool(report.registers) == (gpu == "h100" and step.dtype != "float32")
    assert ("bf16[" in report.hlo) == (gpu != "t4" and step.dtype != "float32")
    if step.drafter is None and step.program == "decode" and step.rows == 1:
        assert report.thunks["CommandBuffer"] == 1


def native_mtp():
    """One module like the target's layers, with experts."""
    config = DrafterConfig.for_target(ModelConfig.from_dict(EXPERTS), "multi_layer_eagle")
    return replace(config, decoder_fields=EXPERTS | {"num_hidden_layers": 1}, depth=2)


@pytest.mark.parametrize(
    ("gpu", "step"),
    [
        ("h100", Step(EXPERTS, rows=4, settings={"batch_size": 1024})),
        ("a100", Step(LLAMA)),
        ("h100", Step(LLAMA, "eagle3", sampling=CHAT)),
        ("h100", Step(EXPERTS, native_mtp(), tree={"top_k": 1})),
        ("h100", Step(LLAMA, "dspark")),
        slow("h100", Step(EXPERTS, rows=4, quantize="int8", settings={"batch_size": 1024})),
        slow("h100", Step(LLAMA, "eagle3", "prefill", rows=4)),
        slow("l4", Step(EXPERTS, native_mtp())),
        slow("h100", Step(LLAMA, DRAFT_MODEL, tree={"top_k": 1})),
        slow("h100", Step(LLAMA, "dflash")),
        slow("h100", Step(LLAMA, "dflash2")),
    ],
)
def test_four_gpus_move_only_activations(gpu, step):
    report = compile_step(step, gpu, model=4)
    check_step(report, gpu, temporary_mib=400)
    rows = 2048 + 64 if step.program == "prefill" else 128 if step.drafter else 8
    logits = min(rows, 128) * step.config["vocab_size"]
    stream = 2 * rows * step.config["hidden_size"]  # With a shared expert's.
    assert report.collectives
    assert all(
        x.elements <= (logits if x.kind == "all-gather" else stream) for x in report.collectives
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "drafter", "gpus"),
    [
        ("Llama-3.1-8B-Instruct", "lookup", 1),
        ("Qwen3-8B", "SpecForge-Qwen3-8B-eagle3", 1),
        ("Qwen3-8B", "SpecForge-Qwen3-8B-dflash", 1),
        ("Qwen3-30B-A3B", None, 4),
        ("Hunyuan-A13B-Instruct", None, 4),
    ],
)
def test_published_models_at_full_depth(name, drafter, gpus):
    drafter = published(drafter) if drafter not in (None, "lookup") else drafter
    step = Step(published(name), drafter, rows=4, sampling=CHAT)
    check_step(compile_step(step, layers=None, model=gpus), temporary_mib=400)


@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "Hunyuan-A13B-Instruct"])
def test_each_of_four_devices_holds_a_quarter(name):
    mesh = jax.make_mesh((4,), ("model",), devices=jax.devices()[:4])
    weights = jax.tree.leaves(abstract_model(published(name), mesh=mesh))
    held = sum(math.prod(weight.sharding.shard_shape(weight.shape)) for weight in weights)
    assert held / sum(weight.size for weight in weights) < 0.256
