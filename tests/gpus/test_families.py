"""Recurrent layers, Gemma's heads of 512 and attention sinks, under the compiler for each GPU."""

import re

import pytest

from benchmarks.gpu.shapes import SHAPES
from benchmarks.step_report import Step
from tests.gpus.harness import check_step, compile_step, slow

QWEN, GEMMA = SHAPES["Qwen3.5-9B"], SHAPES["Gemma-4-31B"]
STATE_BYTES = 4 * 32 * 128 * 128  # Of one of that Qwen's layers.
ASSISTANT = {
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": GEMMA["hidden_size"],
    "use_ordered_embeddings": True,
    "text_config": GEMMA | {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 4},
}


@pytest.mark.parametrize("gpu", ["h100", slow("a100")])
def test_a_tree_over_recurrent_layers_holds_no_state_for_its_nodes(gpu):
    small, large = (
        compile_step(Step(QWEN, "lookup", settings={"draft_tokens": count}), gpu)
        for count in (15, 63)
    )
    check_step(large, gpu, temporary_mib=200)
    assert not re.search(r"\[\d+,(3,8192|16,2,128,128)\]\S* copy\(", small.hlo + large.hlo)
    logits = 3 * 4 * QWEN["vocab_size"]
    # One state for each node would be three times this, in the three recurrent layers.
    assert (large.temporary_bytes - small.temporary_bytes) / 48 < logits + STATE_BYTES
    assert ("f32[1,16,2,63,63]" in large.hlo or "f32[16,2,63,63]" in large.hlo) == (gpu != "h100")


@pytest.mark.parametrize(
    ("gpu", "gpus", "step", "temporary_mib"),
    [
        ("h100", 2, Step(SHAPES["Qwen3.5-35B-A3B"], "mtp", rows=4), 150),
        ("h100", 1, Step(GEMMA, ASSISTANT), 300),
        ("h100", 1, Step(SHAPES["gpt-oss-20b"], None, rows=4), 100),
        slow("h100", 1, Step(QWEN, "lookup", "prefill", rows=64, context=2000), 1500),
        slow("h100", 1, Step(QWEN, SHAPES["Qwen3.5-0.8B"] | {"num_hidden_layers": 4}), 300),
        slow("t4", 1, Step(QWEN, rows=16), 200),
        slow("h100", 4, Step(GEMMA, "eagle3"), 200),
        slow("h100", 1, Step(SHAPES["Gemma-4-26B-A4B"], "lookup"), 150),
        slow("l4", 1, Step(SHAPES["Gemma-4-E2B"], "lookup"), 100),
        slow("a100", 4, Step(SHAPES["gpt-oss-20b"]), 100),
    ],
)
def test_steps(gpu, gpus, step, temporary_mib):
    report = compile_step(step, gpu, model=gpus)
    check_step(report, gpu, temporary_mib)
    assert bool(report.registers) == (gpu == "h100")
