"""Packed weights under JAX's transformations, and conversions between forms."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from specjax.linear import (
    Int8Weight,
    Norm,
    PackedWeight,
    gated_matmul,
    grouped_matmul,
    matmul,
    prepare_weight,
    take_rows,
    to_dense,
)
from tests.linear.test_products import assert_close, each_form, normal, weights


@each_form
def test_rows_and_matrix_come_back_unchanged(dtype, quantize):
    packed, plain, _ = weights(dtype, quantize, 70, 21)
    ids = np.array([[69, 0], [33, 500]])
    read = jax.jit(lambda weight: (to_dense(weight), take_rows(weight, ids)))
    (matrix, rows), (expected, _) = read(packed), read(plain)
    assert (packed.shape, packed.dtype) == (matrix.shape, matrix.dtype) == ((70, 21), dtype)
    np.testing.assert_array_equal(matrix, expected)
    np.testing.assert_array_equal(rows, np.asarray(expected)[ids.clip(max=69)])


@each_form
def test_packing_is_the_same_when_traced(dtype, quantize):
    array = normal(0, dtype, 3, 40, 21)
    prepare = partial(prepare_weight, dtype=dtype, quantize=quantize)
    jax.tree.map(np.testing.assert_array_equal, prepare(array), jax.jit(prepare)(array))


def test_a_packed_weight_does_not_share_the_callers_memory():
    array = np.ones((32, 16), np.float32)
    packed = prepare_weight(array, dtype="float32")
    array[:] = 2
    assert (np.asarray(to_dense(packed)) == 1).all()


def test_int8_is_within_half_a_step_and_keeps_zero_rows():
    array = normal(0, "float32", 5, 40)
    array[2] = 0
    restored = to_dense(prepare_weight(array, dtype="float32", quantize="int8"))
    half_steps = np.abs(array).max(axis=1, keepdims=True) / 254
    assert (np.abs(restored - array) <= half_steps * 1.001).all()


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_gradients_match_xla(quantize):
    packed, plain, _ = weights("float32", quantize, 64, 32)

    def loss(x, scale, weight):
        gated = gated_matmul(x, weight, norm=Norm(scale, 1e-5))
        return (matmul(gated, weight, residual=jnp.tile(x, 2)) ** 2).mean()

    gradients = jax.jit(jax.grad(loss, argnums=(0, 1)))
    x, scale = normal(2, "float32", 5, 32), normal(3, "float32", 32)
    for found, expected in zip(gradients(x, scale, packed), gradients(x, scale, plain)):
        assert_close(found, expected)


def test_vmap_over_inputs_is_one_kernel_call():
    packed, _, exact = weights("float32", None, 32, 16)
    x, residual = normal(2, "float32", 3, 5, 16), normal(3, "float32", 3, 32)
    mapped = jax.jit(jax.vmap(lambda x: matmul(x, packed, residual=residual), in_axes=1))
    assert_close(mapped(x), x.swapaxes(0, 1) @ exact.T + residual)
    program = mapped.lower(x).as_text()
    assert program.count("custom_call") == 1
    assert "while" not in program


def test_vmap_over_weights_and_groups():
    packed, _, exact = weights("float32", None, 2, 32, 16)
    x, sizes = normal(2, "float32", 4, 16), np.array([[4, 0], [0, 4]])
    by_group = jax.jit(jax.vmap(lambda sizes: grouped_matmul(x, packed, sizes)))(sizes)
    assert_close(by_group, x @ exact.swapaxes(1, 2))
    prepare = jax.vmap(partial(prepare_weight, dtype="float32"))
    stacked = jax.jit(prepare)(exact.astype(np.float32))
    assert_close(jax.jit(jax.vmap(partial(matmul, x)))(stacked), x @ exact.swapaxes(1, 2))


def test_other_activation_types_and_no_rows_go_to_xla():
    packed, _, exact = weights("bfloat16", None, 32, 16)
    x = normal(2, "float32", 3, 16)
    assert_close(jax.jit(matmul)(x, packed), x @ exact.T)
    assert jax.jit(matmul)(jnp.zeros((0, 16), jnp.bfloat16), packed).shape == (0, 32)


def test_only_one_cpu_device_gets_packed_weights():
    array = normal(0, "float32", 32, 16)

    def on(devices, **options):
        sharding = NamedSharding(Mesh(devices, "model"), P("model", None))
        return prepare_weight(array, dtype="float32", sharding=sharding, **options)

    lone = on(jax.devices()[3:4])
    assert isinstance(lone, PackedWeight)
    assert lone.panels.devices() == {jax.devices()[3]}
    assert isinstance(on(jax.devices()[:2]), jax.Array)
    split = on(jax.devices()[:2], quantize="int8")
    assert isinstance(split, Int8Weight)
    assert split.scales.addressable_shards[0].data.shape == (16,)
    assert isinstance(prepare_weight(array, dtype="float16"), jax.Array)


def test_bad_arguments_are_refused():
    packed, *_ = weights("float32", None, 32, 16)
    with pytest.raises(ValueError, match=r"shape \(32, 16\).*needs \('outputs', 48\)"):
        matmul(jnp.ones((2, 48)), packed)
    with pytest.raises(ValueError, match="'int4'; use None or 'int8'"):
        prepare_weight(np.ones((2, 2)), dtype="float32", quantize="int4")
