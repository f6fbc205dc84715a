"""The TPU kernels lower for real chips. Lowering does not check VMEM, so a budget does."""

import jax
import pytest

from specjax.attention import FlashAttentionConfig
from tests.attention.flash_cases import tracing_for, training_step
from tests.attention.paged_cases import cache_step

VMEM_BYTES = {"TPU v4": 16 * 2**20, "TPU v5 lite": 128 * 2**20}
PRESETS = (FlashAttentionConfig(dropout=0.1), FlashAttentionConfig.long_sequence())


def count_kernels(function, arguments):
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",))
    return lowered.as_text().count("@tpu_custom_call")


def declared_bytes(jaxpr):
    """For each kernel, the VMEM of its scratch and of two buffers for each of its blocks."""
    from specjax.attention.tpu.parts import vmem_bytes

    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "pallas_call":
            mapping = eqn.params["grid_mapping"]
            blocks = [block.transformed_block_aval for block in mapping.block_mappings]
            in_vmem = [x for x in 2 * blocks if x.memory_space is None]
            in_vmem += [x for x in mapping.scratch_avals if str(x.memory_space) == "vmem"]
            yield sum(vmem_bytes(x.shape, x.dtype) for x in in_vmem)
        elif inner := eqn.params.get("jaxpr"):
            yield from declared_bytes(inner)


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
        declared = max(declared_bytes(jax.jit(step).trace(*arguments).jaxpr))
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
    ],
)
def test_the_paged_kernel_lowers_and_leaves_room_for_its_scores(shape):
    with tracing_for("TPU v4"):
        step, arguments = cache_step(*shape)
        assert count_kernels(step, arguments) == 1
        [declared] = declared_bytes(jax.jit(step).trace(*arguments).jaxpr)
    assert 0 < declared < VMEM_BYTES["TPU v4"] - 3 * 2**20
