"""The products behind experts, on each device's kernel, against NumPy."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.linear import dense, grouped_tiles, routed_mlp, to_dense
from specjax.linear.int8 import quantize_int8
from tests.support import needs_mosaic


def problem(sizes, rows, outputs, inputs, dtype, int8):
    """Operands and their product. Unused groups hold NaN, so reading one would show."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, inputs)).astype(dtype)
    weight = (rng.standard_normal((len(sizes), outputs, inputs)) / inputs**0.5).astype(dtype)
    weight[np.equal(sizes, 0)] = np.nan
    if int8:
        weight = jax.jit(quantize_int8, static_argnums=1)(weight, np.dtype(dtype))
    matrices = np.float32(to_dense(weight))[np.repeat(np.arange(len(sizes)), sizes)]
    expected = np.zeros((rows, outputs), np.float32)
    expected[: sum(sizes)] = np.einsum("rk,rnk->rn", np.float32(x[: sum(sizes)]), matrices)
    return (x, weight, np.int32(sizes)), expected


@pytest.mark.parametrize("int8", [False, True])
def test_loop_over_live_tiles(int8):
    product = jax.jit(grouped_tiles.tiled_product)
    for sizes in ([0, 0, 0, 0], [20, 0, 0, 0], [1, 1, 1, 17], [0, 9, 0, 3], [9, 9, 1, 1]):
        operands, expected = problem(sizes, 20, 6, 10, np.float32, int8)
        np.testing.assert_allclose(product(*operands), expected, atol=1e-5)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(
    ("rows", "largest", "loads"),
    [
        (4, None, [[0, 0, 0, 0], [0, 3, 0, 0], [1, 1, 1, 1]]),
        (24, 8, [[8, 0, 8, 8], [0, 0, 0, 1], [5, 6, 7, 2]]),
        (400, None, [[400] + [0] * 15, [0] * 13 + [129, 65, 193], [25] * 16, [0] * 16]),
    ],
    ids=["by row", "in place", "with copies"],
)
def test_a_gpu_needs_no_loop(rows, largest, loads, int8, monkeypatch):
    monkeypatch.setattr("specjax.hardware.BRANCHING_HARDWARE", ())
    product = jax.jit(partial(grouped_tiles.tiled_product, largest_group=largest))
    for sizes in loads:
        operands, expected = problem(sizes, rows, 6, 10, np.float32, int8)
        np.testing.assert_allclose(product(*operands), expected, atol=1e-5)
    assert "while" not in product.lower(*operands).as_text()


@pytest.mark.parametrize("grouped", [False, True])
def test_before_ampere_int8_weights_meet_int8_digits(grouped, monkeypatch):
    monkeypatch.setattr("specjax.hardware.BRANCHING_HARDWARE", ())
    monkeypatch.setattr(dense, "predates_ampere", lambda: True)
    (x, weight, sizes), _ = problem([9, 3], 12, 8, 64, np.float16, True)
    x[:, 0], x[5] = 3000, 0  # An outlier must not drown the other channels.
    weight = replace(weight, values=weight.values.at[..., 0].set(0))
    matrices = (weight.values * weight.scales[..., None])[np.repeat([0, grouped], sizes) * 1]
    first = jax.tree.map(lambda array: array[0], weight)
    product = jax.jit(
        lambda x: (
            grouped_tiles.tiled_product(x, weight, sizes) if grouped else dense.product(x, first)
        )
    )
    np.testing.assert_allclose(product(x), np.einsum("rk,rnk->rn", x, matrices), atol=1e-3)
    gradient = jax.grad(lambda x: product(x).sum())(x)
    np.testing.assert_allclose(gradient, matrices.sum(axis=1), atol=1e-2)
    assert (
        "xi8>) -> tensor<"
        in product.lower(x).as_text().partition("dot_general")[2].partition("\n")[0]
    )


@pytest.mark.parametrize("int8", [False, True])
def test_few_routes_need_no_sort_on_a_gpu(int8, monkeypatch):
    (x, gate_up, _), _ = problem([1] * 16, 16, 12, 8, np.float32, int8)
    (_, down, _), _ = problem([1] * 16, 16, 8, 6, np.float32, int8)
    operands = x[:2], np.array([[9, 2], [2, -1]]), gate_up, down
    expected = jax.jit(lambda *x: routed_mlp(*x))(*operands)
    monkeypatch.setattr("specjax.hardware.BRANCHING_HARDWARE", ())
    found = jax.jit(routed_mlp)(*operands)
    np.testing.assert_allclose(found.reshape(4, -1)[:3], expected.reshape(4, -1)[:3], atol=1e-5)
    assert "stablehlo.sort" not in jax.jit(routed_mlp).lower(*operands).as_text()


def test_gradient_reaches_the_rows():
    (x, weight, sizes), _ = problem([2, 3], 6, 4, 8, np.float32, False)
    grad = jax.jit(jax.grad(lambda x: grouped_tiles.tiled_product(x, weight, sizes).sum()))(x)
    np.testing.assert_allclose(grad[:5], weight.sum(axis=1)[[0, 0, 1, 1, 1]], atol=1e-5)
    assert not grad[5].any()


@pytest.mark.parametrize("int8", [False, True])
def test_this_devices_kernel_at_an_experts_size(int8, caplog):
    operands, expected = problem([70, 0, 3, 1], 80, 1536, 2048, jnp.bfloat16, int8)
    np.testing.assert_allclose(jax.jit(grouped_tiles.tiled_product)(*operands), expected, atol=2e-2)
    assert "XLA replaces" not in caplog.text


@needs_mosaic
@pytest.mark.parametrize("int8", [False, True])
def test_hopper_kernel_in_the_interpreter(int8, monkeypatch):
    from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import get_races
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from specjax.linear import grouped_hopper

    sizes, outputs, inputs = ([0, 2, 0], 128, 128) if int8 else ([66, 0, 3], 64, 320)
    operands, expected = problem(sizes, sum(sizes) + 1, outputs, inputs, jnp.bfloat16, int8)
    racing = partial(plgpu.InterpretGPUParams, detect_races=True)
    monkeypatch.setattr(plgpu, "InterpretGPUParams", racing)
    product = partial(grouped_tiles.run_tiles, grouped_hopper.product, grouped_hopper.TILE)
    found = jax.jit(product)(*operands)
    np.testing.assert_allclose(found, expected, atol=2e-2)
    assert not get_races().races_found


@pytest.mark.parametrize("int8", [False, True])
def test_tpu_kernel_in_the_interpreter_and_lowered(int8, monkeypatch):
    from jax.experimental.pallas import tpu as pltpu

    from specjax.linear import grouped_tpu

    operands, expected = problem([18, 0, 3, 0], 24, 192, 128, jnp.bfloat16, int8)
    with pltpu.force_tpu_interpret_mode():
        found = jax.jit(partial(grouped_tiles.run_tiles, grouped_tpu.product, 16))(*operands)
    np.testing.assert_allclose(found, expected, atol=2e-2)

    monkeypatch.setattr(grouped_tiles, "hardware", lambda: "tpu")
    for rows, outputs, inputs in ((8, 1536, 2048), (4096, 4096, 3072), (64, 2880, 2880)):
        weight = jax.ShapeDtypeStruct((32, outputs, inputs), jnp.bfloat16)
        weight = (
            jax.eval_shape(partial(quantize_int8, dtype=weight.dtype), weight) if int8 else weight
        )
        x = jax.ShapeDtypeStruct((rows, inputs), jnp.bfloat16)
        traced = jax.jit(grouped_tiles.tiled_product).trace(x, weight, np.zeros(32, np.int32))
        assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()
