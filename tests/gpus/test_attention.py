"""The attention kernels under the H100 compiler."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from specjax.attention import FlashAttentionConfig, flash
from specjax.attention.cache_trial import exercise
from specjax.linear import grouped_tiles
from tests.attention.flash_cases import training_step
from tests.attention.paged_cases import cache_step, layer_step
from tests.gpus.harness import compile_for_h100, slow

BFLOAT16 = jnp.dtype("bfloat16")


def training(mesh, *args):
    return training_step(*args)


def decoding(mesh, *args):
    step, (cache, *rest) = cache_step(*args, mesh=mesh)
    by_head = NamedSharding(mesh, P(None, None, "model"))
    return step, (jax.tree.map(lambda x: x.update(sharding=by_head), cache), *rest), 0


def check_kernels(report, count):
    assert len(report.registers) == count
    assert (report.spilled_bytes, report.slowdowns) == (0, [])


@pytest.mark.parametrize(
    ("head_dim", "config", "masked", "dtype"),
    [
        (64, FlashAttentionConfig.long_sequence(), False, "float16"),
        (128, FlashAttentionConfig(dropout=0.1), True, "bfloat16"),
        (256, FlashAttentionConfig.causal(), False, "bfloat16"),
    ],
)
def test_training_compiles_without_spills(head_dim, config, masked, dtype):
    report = compile_for_h100(training, head_dim, config, masked, dtype)
    check_kernels(report, 3 if head_dim <= 128 else 4)


@pytest.mark.slow
@pytest.mark.parametrize("head_dim", [64, 128, 192, 256])
@pytest.mark.parametrize("masked", [True, False], ids=["mask and dropout", "causal"])
def test_every_tiling_compiles_without_spills(head_dim, masked):
    for tiles in pytest.importorskip("specjax.attention.hopper.flash").TILINGS[head_dim]:
        config = FlashAttentionConfig(*tiles, is_causal=True, dropout=0.1 * masked)
        report = compile_for_h100(training, head_dim, config, masked)
        check_kernels(report, 3 if head_dim <= 128 else 4)


@pytest.mark.parametrize(
    ("rows", "tokens", "head_dim", "gpus"), [(1, 16, 128, 1), (4, 512, 256, 1), (32, 32, 64, 4)]
)
def test_the_cache_is_read_in_place_without_spills(rows, tokens, head_dim, gpus):
    report = compile_for_h100(decoding, rows, tokens, head_dim, mesh_shape={"model": gpus})
    check_kernels(report, 1)
    assert report.temporary_bytes < report.aliased_bytes / 16
    assert "all-gather" not in report.hlo


def layer(mesh, *args):
    return *layer_step(*args), 0


@pytest.mark.parametrize(
    "sizes",
    [(1, 16, 32, 4, 512, 256), (8, 64, 16, 4, 256, 32), slow((8, 64, 64, 8, 64, 32))],
    ids=str,
)
def test_sinks_partial_rope_and_heads_of_512_take_three_kernels_without_spills(sizes):
    report = compile_for_h100(layer, *sizes)
    check_kernels(report, 3)
    assert report.temporary_bytes < report.aliased_bytes / 16


def first_use(mesh, kernel, *setup):
    from specjax.attention.hopper.paged import HopperCache
    from specjax.linear import grouped_hopper

    native = grouped_hopper.product, grouped_hopper.TILE
    trials = {
        "cache": lambda: exercise(HopperCache, 64, *setup),
        "flash": lambda: flash._trial("pallas_gpu", *setup, True),
        "experts": lambda: grouped_tiles._trial(native, setup, True),
    }
    return lambda x: (x, trials[kernel]()), (jax.ShapeDtypeStruct((), "int32"),)


@pytest.mark.parametrize(
    "setup",
    [
        ("cache", 3, 64, BFLOAT16),
        slow(("cache", 8, 128, jnp.dtype("float16"))),
        slow(("cache", 1, 64, BFLOAT16)),
        slow(("cache", 1, 192, BFLOAT16)),
        slow(("cache", 2, 256, BFLOAT16)),
        slow(("cache", 1, 320, BFLOAT16)),
        slow(("cache", 1, 512, BFLOAT16)),
        slow(("cache", 2, 96, BFLOAT16)),
        slow(("flash", 128, BFLOAT16)),
        ("experts", BFLOAT16, True, 1536, 2048),
    ],
    ids=str,
)
def test_the_first_comparison_with_xla_compiles(setup):
    """If it did not, it would turn a sound kernel off."""
    assert compile_for_h100(first_use, *setup).registers
