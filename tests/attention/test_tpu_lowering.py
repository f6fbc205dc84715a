"""The TPU kernels lower for real chips. Lowering does not check VMEM, so a budget does."""

import jax
import pytest

from specjax.attention import FlashAttentionConfig
from tests.attention.flash_cases import tracing_for, training_step
from tests.attention.paged_cases import cache_step, layer_step
from tests.tpu.jaxprs import kernels

VMEM_BYTES = {"TPU v4": 16 * 2**20, "TPU v5 lite": 128 * 2**20}
PRESETS = (FlashAttentionConfig(dropout=0.1), FlashAttentionConfig.long_sequence())


def count_kernels(function, arguments):
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",))
    return lowered.as_text().count("@tpu_custom_call")


def declared_bytes(function, arguments):
    return max(kernel.vmem for kernel in kernels(jax.jit(function).trace(*arguments).jaxpr))


@pytest.mark.parametrize("chip", VMEM_BYTES)
@pytest.mark.parametrize(
    ("head_dim", "dtype"), [(64, "bfloat16"), (128, "bfloat16"), (256, "float32")]
)
@pytest.mark.parametrize("config", PRESETS)
def test_shipped_tilings_lower_within_vmem(chip, head_dim, dtype, config):
    from specjax.attention.tpu.flash import choose_tiles, vmem_budget

    with tracing_for(chip):
        step, arguments = training_step(head_dim, config, masked=not config.is_causal, dtype=dtype)
        assert count_kernels(step, arguments) == 3
        tiles = choose_tiles(config, 4096, 4096, head_dim, dtype)
        declared = declared_bytes(step, arguments)
    assert declared < vmem_budget(*tiles, head_dim, dtype) < VMEM_BYTES[chip]


@pytest.mark.parametrize(
    "shape",
    [
        (1, 16),
        (64, 64),
        (2, 1024),
        (2, 1024, 64, 32),
        (2, 1024, 256, 16, "float32"),
        (1, 512, 128, 1),
        (1, 512, 512, 1),
        (2, 1024, 512, 4),
    ],
)
def test_the_paged_kernels_lower_and_leave_room_for_scores(shape):
    with tracing_for("TPU v4"):
        step, arguments = cache_step(*shape)
        assert count_kernels(step, arguments) == (3 if shape[:2] == (2, 1024) else 2)
        declared = declared_bytes(step, arguments)
    assert 0 < declared < VMEM_BYTES["TPU v4"] - 3 * 2**20


def test_a_layer_with_sinks_lowers():
    with tracing_for("TPU v4"):
        assert count_kernels(*layer_step(8, 64, 64, 8, 64, 32)) == 2
