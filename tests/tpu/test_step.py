"""The engine's own step at published shapes, for TPUs that are absent."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, use_abstract_mesh

from benchmarks.gpu.shapes import SHAPES
from benchmarks.step_report import Step, lower
from specjax.decoding import programs
from tests.tpu.jaxprs import kernels, scattered_shapes

LENGTH, CACHE_BYTES = 131072, 8 << 30
SHALLOW = {"num_hidden_layers": 2, "max_position_embeddings": LENGTH}
LLAMA, EXPERTS = (SHAPES[name] | SHALLOW for name in ("Llama-3.1-8B", "Qwen3-30B-A3B"))
PENALTIES = {"temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.05, "logit_bias": {7: 1}}
STEPS = {
    "plain": Step(LLAMA),
    "lookup": Step(LLAMA, "lookup"),
    "prefill": Step(LLAMA, "lookup", "prefill", sampling=PENALTIES),
    "experts": Step(EXPERTS, None, "prefill"),
}
CHIPS = {"v5e": pltpu.ChipVersion.TPU_V5E, "v6e": pltpu.ChipVersion.TPU_V6E}
# What a kernel gets unless it asks for more, on the chips that give least.
DEFAULT_VMEM_LIMIT = 16 << 20

QUICK = [
    ("v5e", "plain", 1),
    ("v6e", "lookup", 1),
    ("v5e", "prefill", 256),
    ("v6e", "experts", 256),
]
CASES = [
    pytest.param(chip, name, rows, marks=() if (chip, name, rows) in QUICK else pytest.mark.slow)
    for chip in CHIPS
    for name in STEPS
    for rows in (1, 256, 1024)
]


def widest_step(name, rows, mesh=None):
    """With the widest page table, and the longest chunk of a prompt."""
    settings = {"batch_size": rows, "cache_bytes": CACHE_BYTES}
    return lower(mesh, replace(STEPS[name], rows=rows, context=LENGTH - 1000, settings=settings))


def trace_step(chip, name, rows):
    """Stops `Programs.lower` at the trace, since it lowers only for devices that it can open."""

    def jit(program, donate_argnums, **_):
        return SimpleNamespace(lower=jax.jit(program, donate_argnums=donate_argnums).trace)

    device = AbstractDevice(f"TPU {chip}", 1, "tpu")
    mesh = AbstractMesh((1,), ("x",), (AxisType.Auto,), abstract_device=device)
    with (
        use_abstract_mesh(mesh),
        mock.patch("jax.set_mesh", lambda _: use_abstract_mesh(mesh)),
        mock.patch.object(programs, "jax", mock.Mock(wraps=jax, jit=jit, tree=jax.tree)),
        mock.patch.object(programs.Programs, "build", programs.Programs.lower),
    ):
        traced = widest_step(name, rows)
        return traced.jaxpr, traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(("chip", "name", "rows"), CASES)
def test_the_step_lowers_fits_on_chip_and_scatters_nothing_large(chip, name, rows):
    jaxpr, text = trace_step(chip, name, rows)
    config, drafter = STEPS[name].config, STEPS[name].drafter
    assert {(rows, LENGTH // 64), (rows, LENGTH // 64 + 1)} & {x.shape[-2:] for x in jaxpr.in_avals}

    expected = {"write_cache", "paged_attention"}
    expected |= {"move_slots"} if drafter and (name, rows) != ("prefill", 1) else set()
    expected |= {"grouped_product"} if config is EXPERTS else set()
    found, info = kernels(jaxpr), pltpu.get_tpu_info_for_chip(CHIPS[chip], 1)
    assert {kernel.name for kernel in found} == expected
    assert all(f'kernel_name = "{kernel}"' in text for kernel in expected)
    for kernel in found:
        # The compiler needs room of its own in both, for intermediate values and spills.
        limit = kernel.vmem_limit or DEFAULT_VMEM_LIMIT
        assert 0 < kernel.vmem <= 0.75 * limit and limit <= info.vmem_capacity_bytes
        assert 0 < kernel.smem <= info.smem_capacity_bytes / 4

    scattered = scattered_shapes(jaxpr)
    assert (rows, LENGTH) in scattered  # The new tokens go into the history.
    pool = 64, config["num_key_value_heads"] * 128
    assert not [x for x in scattered if x[1:] == pool or x[1:][-1:] == (config["vocab_size"],)]


@pytest.mark.parametrize(
    ("family", "layers"),
    [("Qwen3.5-9B", 4), ("Gemma-4-31B", 6), pytest.param("gpt-oss-20b", 2, marks=pytest.mark.slow)],
)
def test_the_other_families_take_the_kernels(family, layers, monkeypatch):
    config = SHAPES[family] | SHALLOW | {"num_hidden_layers": layers}
    monkeypatch.setitem(STEPS, family, Step(config, "lookup", "prefill"))
    jaxpr, _ = trace_step("v6e", family, 4)
    found = kernels(jaxpr)
    assert {kernel.name for kernel in found} >= {"write_cache", "paged_attention", "move_slots"}
    experts = sum(kernel.name == "grouped_product" for kernel in found)
    assert (experts >= 2) == (family == "gpt-oss-20b")
    assert all(kernel.vmem <= 0.75 * (kernel.vmem_limit or DEFAULT_VMEM_LIMIT) for kernel in found)
    assert not [shape for shape in scattered_shapes(jaxpr) if len(shape) == 3 and shape[1] == 64]


@pytest.mark.parametrize(("chip", "name", "rows"), CASES)
def test_the_step_compiles_and_copies_no_pool(chip, name, rows):
    pytest.importorskip("libtpu", reason="the TPU compiler, libtpu, is not installed")
    devices = topologies.get_topology_desc(f"{chip}:2x2", "tpu").devices
    mesh = Mesh(np.array(devices[:1]), ("model",))
    memory = widest_step(name, rows, mesh).compile().memory_analysis()
    pool_bytes = min(
        CACHE_BYTES // 4, rows * LENGTH * STEPS[name].config["num_key_value_heads"] * 256
    )
    assert memory.alias_size_in_bytes >= 0.99 * 4 * pool_bytes
    if name == "plain":  # The others hold several arrays of logits, which are as large as a pool.
        assert memory.temp_size_in_bytes < pool_bytes
