"""One suite for every back end: outputs and gradients against dense float32 attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from specjax.attention import (
    FlashAttentionConfig,
    and_masks,
    causal_mask,
    document_mask,
    flash_attention,
    sliding_window_mask,
    tree_mask,
)
from specjax.attention.backends import KERNEL_DTYPES
from tests.attention.flash_cases import FlashCase
from tests.attention.paged_cases import draw_sinks

# The smallest tiles that every back end takes, so that short inputs span several.
Tiled = functools.partial(FlashAttentionConfig, 128, 128)
CAUSAL = FlashAttentionConfig.causal()


def test_causal_with_grouped_heads_and_fewer_queries_than_keys(implementation):
    case = FlashCase(150, 390, "bfloat16", head_dim=128, config=Tiled(is_causal=True))
    case.check(case.attention(implementation))


def test_packed_documents_with_dropout_and_padding_that_sees_nothing(implementation):
    ids = np.array([[0] * 20 + [1] * 100 + [-1] * 30, [0] * 150])
    mask = and_masks(causal_mask, document_mask(ids))
    case = FlashCase(150, 150, "bfloat16", 2, heads=1, config=Tiled(dropout=0.3), mask_mod=mask)
    for result in case.check(case.attention(implementation)):
        assert not np.asarray(result, np.float32)[0, 120:].any()


def test_widest_heads_and_a_mask_that_looks_up_each_heads_pairs(implementation):
    table = jnp.asarray(np.random.default_rng(0).random((2, 40, 70)) < 0.5)
    mask = lambda b, h, q, kv: table[h, q, kv]  # noqa: E731
    dtype = KERNEL_DTYPES.get(implementation, ["float32"])[-1]
    config = FlashAttentionConfig(scale=0.1)
    case = FlashCase(40, 70, dtype, head_dim=256, config=config, mask_mod=mask)
    case.check(case.attention(implementation))


def test_sinks_beside_queries_that_see_nothing(implementation):
    dtype = KERNEL_DTYPES.get(implementation, ["float32"])[0]
    config = FlashAttentionConfig.causal(0.2)
    case = FlashCase(50, 40, dtype, heads=3, config=config, sinks=draw_sinks(3, dtype))
    case.check(case.attention(implementation))


def test_xlas_path_for_accelerators(monkeypatch):
    monkeypatch.setattr("specjax.attention.xla.hardware", lambda: "gpu")
    case = FlashCase(140, 141, "float16", 2, config=Tiled(), mask_mod=sliding_window_mask(9))
    case.check(case.attention("xla"))


def test_empty_blocks_are_never_read(implementation):
    """NaN there would reach the output through a weight of zero."""
    case = FlashCase(
        64, 384, "bfloat16", heads=1, config=Tiled(), mask_mod=lambda b, h, q, kv: kv < 128
    )
    expected = case.with_gradients(case.dense)
    case.v = case.v.copy()  # The reference may still be reading the first.
    case.v[:, 128:] = np.nan
    for result, value in zip(case.with_gradients(case.attention(implementation)), expected):
        np.testing.assert_allclose(np.float32(result), np.float32(value), atol=2e-2)


@st.composite
def random_cases(draw, implementation):
    kv_heads, q_len, kv_len = (draw(st.integers(1, most)) for most in (2, 270, 270))
    parents = np.random.default_rng(q_len).integers(-1, np.arange(q_len))
    masks = [None, sliding_window_mask(70), sliding_window_mask(9, causal=False)]
    masks += [tree_mask(parents, max(kv_len - q_len, 0)), lambda b, h, q, kv: (q - kv) % 3 != h]
    tiles = {"xla": [(None, None), (48, 100)], "pallas_gpu": [(None, None), (64, 64)]}
    config = FlashAttentionConfig(
        *draw(st.sampled_from(tiles.get(implementation, [(None, None), (128, 256)]))),
        is_causal=draw(st.booleans()),
        dropout=draw(st.sampled_from([0.0, 0.2])),
    )
    return FlashCase(
        q_len,
        kv_len,
        draw(st.sampled_from(KERNEL_DTYPES.get(implementation, ("float32", "float16")))),
        heads=kv_heads * draw(st.integers(1, 3)),
        kv_heads=kv_heads,
        head_dim=draw(st.sampled_from([8, 64, 80, 128, 256])),
        config=config,
        mask_mod=draw(st.sampled_from(masks)),
    )


@pytest.mark.parametrize("examples", [2, pytest.param(15, marks=pytest.mark.slow)])
def test_random_shapes(implementation, examples):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(random_cases(implementation))
    def check(case):
        case.check(case.attention(implementation))

    check()


def test_vmap_over_inputs_and_masks(implementation):
    ids = np.array([[0] * 10 + [1] * 30, [0] * 25 + [1] * 15])
    case = FlashCase(40, 40, "bfloat16", batch=2, heads=1, mask_mod=document_mask(ids))

    def one_row(q, k, v, ids):
        options = {"mask": document_mask(ids), "implementation": implementation}
        return flash_attention(q[None], k[None], v[None], **options)[0]

    case.check(lambda q, k, v: jax.vmap(one_row)(q, k, v, ids))


def test_inside_a_callers_shard_map(implementation, mesh_axis):
    case = FlashCase(40, 40, "bfloat16", batch=2, heads=1, config=CAUSAL)
    case.sinks = np.full(1, 2, jnp.bfloat16)
    mesh = jax.make_mesh((mesh_axis,), ("data",), (AxisType.Auto,))
    specs = {"in_specs": (*[P("data")] * 3, P()), "out_specs": P("data")}
    case.check(jax.shard_map(case.attention(implementation), mesh=mesh, **specs))


def test_a_mesh_keeps_each_rows_and_heads_mask_sink_and_dropout(implementation, mesh_axis):
    mask = lambda b, h, q, kv: kv <= q + 5 * b + 11 * h  # noqa: E731
    config = FlashAttentionConfig(dropout=0.2)
    case = FlashCase(40, 40, "bfloat16", 2, kv_heads=2, config=config, mask_mod=mask)
    case.sinks = np.array([1, 4], jnp.bfloat16)
    mesh = jax.make_mesh((mesh_axis,) * 2, ("data", "model"), (AxisType.Auto,) * 2)
    with jax.set_mesh(mesh):
        out, *_ = case.check(case.attention(implementation, mesh=mesh))
    assert out.addressable_shards[0].data.shape == (2 // mesh_axis, 40, 2 // mesh_axis, 64)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("sinks", [None, np.float32([1, 4])], ids=["plain", "sinks"])
def test_the_mesh_is_found_from_the_inputs(axis_type, sinks):
    case = FlashCase(20, 20, batch=2, kv_heads=2, config=CAUSAL)
    mesh = jax.make_mesh((2, 2), ("fsdp", "tp"), (axis_type,) * 2)
    q, k, v = jax.device_put((case.q, case.k, case.v), NamedSharding(mesh, P("fsdp")))
    out = case.attention(None)(q, k, v, sinks)
    assert out.addressable_shards[0].data.shape == (1, 20, 1, 64)
    np.testing.assert_allclose(out, jax.jit(case.dense)(case.q, case.k, case.v, sinks), atol=1e-5)


def test_dropout_drops_its_share_independently_for_each_pair():
    q, v = jnp.zeros((2, 128, 2, 128)), jnp.broadcast_to(jnp.eye(128)[:, None], (2, 128, 2, 128))
    config = FlashAttentionConfig(dropout=0.25)
    weights, others = (
        np.asarray(flash_attention(q, q, v, config, dropout_key=jax.random.key(seed)))
        for seed in (0, 1)
    )
    np.testing.assert_allclose(np.unique(weights), [0, 1 / 128 / 0.75], rtol=1e-5)
    dropped = weights == 0
    assert dropped.mean() == pytest.approx(0.25, abs=0.01)
    for neighbour in (others == 0, *(np.roll(dropped, 1, axis) for axis in range(4))):
        assert (dropped & neighbour).mean() == pytest.approx(0.25**2, abs=0.005)


def test_gradients_at_16k_tokens_take_linear_memory():
    x = jax.ShapeDtypeStruct((1, 16384, 8, 128), jnp.float32)
    gradients = jax.grad(lambda *qkv: flash_attention(*qkv, CAUSAL).sum(), (0, 1, 2))
    memory = jax.jit(gradients).lower(x, x, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10 * x.size * 4
