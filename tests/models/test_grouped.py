"""The products behind experts, on each device's kernel, against NumPy."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.linear import grouped_tiles, to_dense
from specjax.linear.int8 import quantize_int8

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs jax 0.11.2")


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


def test_gradient_reaches_the_rows():
    (x, weight, sizes), _ = problem([2, 3], 6, 4, 8, np.float32, False)
    grad = jax.jit(jax.grad(lambda x: grouped_tiles.tiled_product(x, weight, sizes).sum()))(x)
    np.testing.assert_allclose(grad[:5], weight.sum(axis=1)[[0, 0, 1, 1, 1]], atol=1e-5)
    assert not grad[5].any()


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

    operands, expected = problem([18, 0, 3, 0], 24, 128, 128, jnp.bfloat16, int8)
    with pltpu.force_tpu_interpret_mode():
        found = jax.jit(partial(grouped_tiles.run_tiles, grouped_tpu.product, 16))(*operands)
    np.testing.assert_allclose(found, expected, atol=2e-2)

    monkeypatch.setattr(grouped_tiles, "hardware", lambda: "tpu")
    for rows, outputs, inputs in ((8, 1536, 2048), (4096, 4096, 3072)):
        weight = jax.ShapeDtypeStruct((32, outputs, inputs), jnp.bfloat16)
        weight = (
            jax.eval_shape(partial(quantize_int8, dtype=weight.dtype), weight) if int8 else weight
        )
        x = jax.ShapeDtypeStruct((rows, inputs), jnp.bfloat16)
        traced = jax.jit(grouped_tiles.tiled_product).trace(x, weight, np.zeros(32, np.int32))
        assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()
