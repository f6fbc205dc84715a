"""Which kernels and tiles a TPU gets."""

import jax
import jax.numpy as jnp
import pytest

from specjax.attention import PagedCache
from specjax.linear import grouped_tpu
from tests.attention.flash_cases import tracing_for
from tests.attention.paged_cases import cache_step
from tests.tpu.jaxprs import kernels


@pytest.mark.parametrize(
    ("chip", "objection"),
    [("TPU v3", "v4 or later, and found a v3"), ("TPU v99", "knows"), ("TPU v4", None)],
)
def test_old_and_unknown_chips_take_xla(chip, objection):
    def create(implementation):
        return jax.eval_shape(
            lambda: PagedCache.create(4, 64, 2, 128, "bfloat16", implementation=implementation)
        )

    with tracing_for(chip):
        assert create(None).implementation == ("xla" if objection else "pallas_tpu")
        assert grouped_tpu.takes(jnp.dtype("bfloat16"), 256, 256) == (not objection)
        if objection:
            with pytest.raises(ValueError, match=objection):
                create("pallas_tpu")


@pytest.mark.parametrize(
    ("rows", "tokens", "tile_tokens"),
    [(1, 2048, [64]), (4, 2048, [64, 8]), (256, 2048, [64, 8]), (4, 128, [32]), (64, 64, [4])],
)
def test_prompts_get_large_tiles_and_the_rows_beside_them_small_ones(rows, tokens, tile_tokens):
    with tracing_for("TPU v5e"):
        step, arguments = cache_step(rows, tokens)
        found = kernels(jax.jit(step).trace(*arguments).jaxpr)
    queries = [kernel.blocks[3] for kernel in found if kernel.name == "paged_attention"]
    assert queries == [(8, 4 * size, 128) for size in tile_tokens]
