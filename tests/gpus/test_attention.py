"""The attention kernels under the H100 compiler."""

import jax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from specjax.attention import FlashAttentionConfig
from tests.attention.flash_cases import training_step
from tests.attention.paged_cases import cache_step
from tests.gpus.harness import compile_for_h100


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
