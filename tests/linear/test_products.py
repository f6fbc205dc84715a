"""Every form of weight against float64 NumPy. tests/cpu runs this file on other CPU types too."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from specjax.linear import (
    Norm,
    PackedWeight,
    gated_matmul,
    grouped_matmul,
    matmul,
    prepare_weight,
    rms_norm,
)
from specjax.linear.int8 import quantize_int8

FORMS = [("bfloat16", None), ("bfloat16", "int8"), ("float32", None), ("float32", "int8")]
each_form = pytest.mark.parametrize(("dtype", "quantize"), FORMS)
sizes = st.integers(1, 70) | st.sampled_from([32, 64, 96, 288, 544])


def normal(seed, dtype, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(jnp.dtype(dtype))


def weights(dtype, quantize, *shape):
    """The packed weight, the same for XLA, and its exact values."""
    array = (normal(1, float, *shape) / shape[-1] ** 0.5).astype(jnp.dtype(dtype))
    packed = prepare_weight(array, dtype=dtype, quantize=quantize)
    assert isinstance(packed, PackedWeight)
    if quantize is None:
        return packed, array, array.astype(float)
    plain = jax.jit(quantize_int8, static_argnums=1)(array, jnp.dtype(dtype))
    return packed, plain, np.asarray(plain.values, float) * np.asarray(plain.scales)[..., None]


def gate(both):
    first, second = np.split(both, 2, axis=-1)
    return first / (1 + np.exp(-first)) * second


def assert_close(found, expected):
    tolerance = 2e-5 if found.dtype == jnp.float32 else 2e-2
    np.testing.assert_allclose(np.asarray(found, float), expected, rtol=tolerance, atol=tolerance)


@each_form
@given(rows=st.integers(1, 40), out=sizes, width=sizes, padding=st.integers(0, 3))
@example(rows=300, out=96, width=544, padding=2)
def test_kernel_matches_on_any_shape(dtype, quantize, rows, out, width, padding):
    packed, _, exact = weights(dtype, quantize, out, width)
    x = np.pad(normal(2, dtype, rows, width), ((0, padding), (0, 0)))
    found = jax.jit(partial(matmul, out_dtype=jnp.float32))(x, packed)
    assert_close(found, x.astype(float) @ exact.T)


@pytest.mark.parametrize(("rows", "widened"), [(32, False), (128, False), (512, True)])
def test_decoding_and_prefill_chunks_never_widen_a_weight(rows, widened, monkeypatch):
    monkeypatch.setattr("specjax.linear.dense._emulates_bfloat16", lambda: True)
    x, weight = normal(0, "bfloat16", rows, 11), normal(1, "bfloat16", 5, 11)
    assert ("f32[5,11]" in str(jax.make_jaxpr(matmul)(x, weight))) == widened


@pytest.mark.parametrize("emulated", [False, True])
def test_many_bfloat16_rows_and_their_gradients(emulated, monkeypatch):
    monkeypatch.setattr("specjax.linear.dense._emulates_bfloat16", lambda: emulated)
    x, weight, d_out = (normal(n, "bfloat16", *s) for n, s in enumerate([(40, 9), (5, 9), (40, 5)]))

    @jax.jit
    def with_gradients(x, weight, d_out):
        out, pullback = jax.vjp(matmul, x, weight)
        return out, *pullback(d_out)

    found = with_gradients(x, weight, d_out)
    x, weight, d_out = (array.astype(float) for array in (x, weight, d_out))
    for result, expected in zip(found, [x @ weight.T, d_out @ weight, d_out.T @ x]):
        assert result.dtype == jnp.bfloat16
        assert_close(result, expected)


@each_form
@pytest.mark.parametrize(("out", "width"), [(64, 272), (10, 7)])
def test_norm_residual_and_gate_match_in_kernel_and_xla(dtype, quantize, out, width):
    *forms, exact = weights(dtype, quantize, out, width)
    x, residual = normal(2, dtype, 2, 7, width), normal(3, dtype, 2, 7, out)
    x[0, 3] = x[1, 4:] = 0
    norm = Norm(normal(4, dtype, width), 1e-3)

    @jax.jit
    def products(x, weight):
        return matmul(x, weight, norm=norm, residual=residual), gated_matmul(x, weight, norm=norm)

    plain = np.asarray(jax.jit(rms_norm)(x, norm), float) @ exact.T
    for weight in forms:
        added, gated = products(x, weight)
        assert added.dtype == gated.dtype == dtype
        assert_close(added, plain + residual.astype(float))
        assert_close(gated, gate(plain))


@each_form
@pytest.mark.parametrize(("out", "gated"), [(64, True), (64, False), (6, True)])
def test_groups_use_their_own_matrices(dtype, quantize, out, gated):
    *forms, exact = weights(dtype, quantize, 4, out, 48)
    x = normal(2, dtype, 170, 48)
    product = jax.jit(partial(grouped_matmul, gated=gated))
    for group_sizes in [0, 150, 1, 13], [170, 0, 0, 0], [0, 0, 0, 0]:
        matrices = exact[np.repeat(np.arange(4), group_sizes)]
        expected = np.zeros((len(x), out))
        expected[: len(matrices)] = np.einsum(
            "tk,tnk->tn", x[: len(matrices)].astype(float), matrices
        )
        for weight in forms:
            found = product(x, weight, np.array(group_sizes))
            assert_close(found, gate(expected) if gated else expected)


@each_form
def test_a_row_does_not_depend_on_its_neighbours(dtype, quantize):
    packed, *_ = weights(dtype, quantize, 64, 288)
    x, norm = normal(2, dtype, 150, 288), Norm(normal(3, dtype, 288), 1e-5)
    product = jax.jit(partial(matmul, norm=norm, out_dtype=jnp.float32))
    together = np.asarray(product(x, packed))
    for live in range(1, 28):
        few = np.where(np.arange(150)[:, None] < live, x[::-1], 0).astype(x.dtype)
        np.testing.assert_array_equal(
            np.asarray(product(few, packed))[:live], together[::-1][:live]
        )


@each_form
def test_non_finite_input_reaches_its_own_row_only(dtype, quantize):
    packed, *_ = weights(dtype, quantize, 64, 32)
    x = np.zeros((3, 32), jnp.dtype(dtype))
    x[0], x[2, 5] = 1, np.nan
    found = np.asarray(jax.jit(gated_matmul)(x, packed), float)
    assert np.isfinite(found[:2]).all()
    assert np.isnan(found[2]).all()


@each_form
def test_an_offset_norm_gelu_and_a_cap_match_in_kernel_and_xla(dtype, quantize):
    *forms, exact = weights(dtype, quantize, 64, 48)
    x, scale = normal(2, dtype, 5, 48), normal(4, dtype, 48)
    norm, wide = Norm(scale, 1e-3, offset=1.0), x.astype(float)
    unit = wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-3)
    plain = (unit * (1 + scale.astype(float))).astype(x.dtype).astype(float) @ exact.T
    first, second = np.split(plain, 2, axis=-1)
    gelu = first / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (first + 0.044715 * first**3)))
    for weight in forms:
        assert_close(gated_matmul(x, weight, norm=norm, activation="gelu"), gelu * second)
        assert_close(matmul(x, weight, norm=norm, cap=0.5), 0.5 * np.tanh(2 * plain))
