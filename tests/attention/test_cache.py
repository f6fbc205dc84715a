"""The paged cache, on every back end but the CPU's own kernel, which has its own tests."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from specjax.attention import PagedCache, RaggedBatch
from specjax.attention.rotary import Angles, Projection, Rotation
from tests.attention.paged_cases import PagedCase, check_stale_entries, draw_sinks

CASES = {
    "trees, an empty row, a chunk and a plain step": {
        "rows": ((600, 1, 40), (0, 0, 0), (0, 70, 0), (63, 1, 0))
    },
    "one long row, split": {"rows": ((1100, 1, 5),), "head_dim": 128, "kv_heads": 1},
    "a window past whole pages": {"rows": ((900, 1, 9), (0, 30, 0)), "window": 200, "q_heads": 6},
    "a window inside the largest tree": {"rows": ((30, 0, 128),), "window": 3, "head_dim": 8},
    "sinks over splits, and a scale": {"rows": ((300, 1, 5),), "has_sinks": True, "scale": 0.4},
    "heads of 512": {
        "rows": ((200, 1, 9), (0, 11, 0)),
        "q_heads": 8,
        "kv_heads": 1,
        "head_dim": 512,
    },
}


@pytest.mark.parametrize("name", CASES)
def test_attention_matches_dense(implementation, name):
    case = PagedCase(**CASES[name], dtype="bfloat16")
    case.check(case.run(implementation))


def test_stale_entries_behind_a_window_change_nothing(implementation):
    check_stale_entries(implementation)


@pytest.mark.parametrize("sinks", [np.zeros(2), np.zeros(4, int), [0.0] * 4])
def test_sinks_need_a_float_for_each_query_head(sinks):
    case = PagedCase(((0, 1, 0),))
    with pytest.raises(ValueError, match=r"sinks is .* 4 floats"):
        jax.eval_shape(lambda q: case.cache("xla").attend(q, case.batch(), sinks=sinks), case.q)


@pytest.fixture
def static_loops(monkeypatch):
    monkeypatch.setattr("specjax.hardware.BRANCHING_HARDWARE", ())


def with_bound(case, blocks):
    return jax.jit(lambda q: case.attend(replace(case.cache("xla"), live_blocks=blocks), q))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("round_bytes", [1 << 19, 1 << 30], ids=["many rounds", "one round"])
def test_a_gpu_attends_within_a_bound_on_the_blocks(name, round_bytes, static_loops, monkeypatch):
    monkeypatch.setattr("specjax.attention.paged_xla._ROUND_BYTES", round_bytes)
    case = PagedCase(**CASES[name])
    case.check(with_bound(case, sum(-(-sum(row) // 256) for row in case.rows))(case.q))


def test_rows_past_the_bound_get_nan_and_a_nan_stays_in_its_row(static_loops):
    case = PagedCase(((300, 1, 0), (10, 1, 0), (40, 1, 0), (600, 1, 0)), padding=0)
    case.k[1, 3] = np.nan
    batch = replace(case.batch(), row_limit=1)
    out = jax.jit(lambda q: replace(case.cache("xla"), live_blocks=6).attend(q, batch))(case.q)
    assert np.isnan(out).all(axis=(1, 2)).tolist() == [False, True, False, True]
    np.testing.assert_allclose(out[::2], case.expected()[::2], atol=1e-5)


def test_a_gpus_work_follows_the_blocks_and_not_the_longest_row(static_loops):
    def flops(blocks, table_width):
        def attend(cache, q, lengths, table):
            return cache.attend(q, RaggedBatch.causal(lengths * 0 + 1, lengths, table, 16, 1))

        cache = PagedCache.create(8, 64, 2, 16, "float32", implementation="xla")
        inputs = (
            np.zeros((16, 4, 16), "float32"),
            np.zeros(16, int),
            np.zeros((16, table_width), int),
        )
        lowered = jax.jit(attend).lower(replace(cache, live_blocks=blocks), *inputs)
        return lowered.cost_analysis()["flops"]

    assert flops(32, 2048) == pytest.approx(flops(32, 32), rel=0.01)
    assert flops(128, 2048) == pytest.approx(4 * flops(32, 2048), rel=0.1)


def test_xla_attends_with_64_bit_types_enabled():
    case = PagedCase(((300, 1, 3), (2, 9, 0)))
    with jax.enable_x64():
        case.check(case.run("xla"))


def test_float32_with_small_pages():
    case = PagedCase(((300, 1, 12), (2, 9, 0)), page_size=4, window=270)
    case.check(case.run("xla"))


@pytest.mark.parametrize("poisoned", ["k", "v"])
def test_nan_reaches_just_the_tokens_that_see_it(implementation, poisoned):
    case = PagedCase(((5, 6, 0),), "bfloat16", padding=0)
    getattr(case, poisoned)[0, 8] = np.nan
    finite = np.isfinite(np.float32(case.run(implementation))).all(axis=(1, 2))
    assert finite.tolist() == [True] * 3 + [False] * 3


@pytest.mark.parametrize("kv_heads", [2, 1])
def test_heads_go_over_the_model_axis_inside_a_shard_map_over_data(
    implementation, mesh_axis, kv_heads
):
    case = PagedCase(((70, 1, 4),), "bfloat16", kv_heads=kv_heads, has_sinks=True)
    mesh = jax.make_mesh((mesh_axis,) * 2, ("data", "model"), (AxisType.Auto,) * 2)

    @jax.shard_map(
        mesh=mesh, in_specs=P("data"), out_specs=P("data"), axis_names={"data"}, check_vma=False
    )
    def replica(q):
        return case.attend(case.cache(implementation, mesh), q)

    for out in np.split(jax.jit(replica)(np.concatenate([case.q] * mesh_axis)), mesh_axis):
        case.check(out)


@pytest.mark.parametrize("after_rope", [False, True])
def test_partial_rope_and_an_offset_norm_over_the_whole_head(after_rope):
    rng = np.random.default_rng(0)
    x, turns, scale = (np.float32(rng.normal(size=shape)) for shape in ((5, 2, 16), (5, 3), 16))

    def rope(x):
        turned = (x[..., :3] + 1j * x[..., 3:6]) * np.exp(1j * turns[:, None])
        return np.concatenate([turned.real, turned.imag, x[..., 6:]], axis=-1)

    def norm(x):
        return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6) * (1 + scale)

    rotation = Rotation(Angles(np.cos(turns), np.sin(turns)), scale, 1e-6, after_rope, 1.0)
    expected = norm(rope(x)) if after_rope else rope(norm(x))
    np.testing.assert_allclose(rotation(jnp.asarray(x)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("heads", "head_dim", "half", "norm", "offset", "has_sinks"),
    [
        ((6, 3), 64, 32, None, None, True),
        ((4, 1), 128, 64, "before", None, False),
        ((2, 1), 192, 96, "after", None, False),
        ((2, 1), 256, 32, "before", 1.0, True),
        ((2, 1), 64, 8, "after", 1.0, True),  # Too small a piece for Hopper's fused kernel.
    ],
)
def test_a_layer_in_one_call_matches_its_parts(
    implementation, heads, head_dim, half, norm, offset, has_sinks
):
    case = PagedCase(((130, 1, 2), (0, 0, 0), (63, 2, 0)), "bfloat16", *heads, head_dim, padding=1)
    rng = np.random.default_rng(1)
    joined = rng.normal(size=(case.size, 1, heads[0] + 2 * heads[1], head_dim)).astype(jnp.bfloat16)
    joined[4, 0, -1, 7] = np.inf  # In a value, which only this token sees.
    turns = rng.uniform(0, 6, (case.size, half)).astype(np.float32)
    factors = rng.uniform(0.5, 1.5, (2, head_dim))
    scales = (factors - (offset or 0)).astype(jnp.bfloat16) if norm else (None, None)
    options = (0.03, draw_sinks(heads[0], "bfloat16")) if has_sinks else ()
    angles = Angles(np.cos(turns), np.sin(turns))
    qkv = Projection(
        joined, *(Rotation(angles, x, 1e-6, norm == "after", offset) for x in scales), heads[1]
    )

    def run(implementation, qkv):
        out, cache = case.cache(implementation).write_and_attend(case.batch(), qkv, *options)
        pools = [pool.view(cache.dtype) for pool in (cache.keys, cache.values)]
        return out, *(x.reshape(*x.shape[:2], heads[1], -1)[..., :head_dim] for x in pools)

    found, expected = (
        jax.jit(run, static_argnums=0)(name, qkv) for name in (implementation, "xla")
    )
    for ours, theirs in zip(found, expected):
        np.testing.assert_allclose(np.float32(ours), np.float32(theirs), atol=3e-2)
    assert np.isfinite(np.float32(found[0])).all(axis=(1, 2)).tolist() == [1, 1, 1, 1, 0, 1]


@pytest.mark.parametrize("head_dim", [64, 256])
def test_all_layers_move_at_once(implementation, head_dim):
    table = jnp.array([[2, 0], [1, 3]])
    sources, targets = (
        jnp.array([[62, 64, 65, 67], [5, 6, 7, 8]]),
        jnp.array([[62, 63, 64, 65], [5, 6, 7, 8]]),
    )
    batch = RaggedBatch.causal(jnp.array([70, 10]), jnp.array([0, 0]), table, 80)

    @jax.jit
    def run(entries):
        empty = PagedCache.create(4, 64, 1, head_dim, "bfloat16", implementation=implementation)
        caches = [empty.write(batch, *pair) for pair in entries]
        moved = empty.move_all(caches, table, sources, targets)
        pools = [[pool.view(jnp.bfloat16) for pool in (c.keys, c.values)] for c in moved]
        return jnp.array(pools)[:, :, table[batch.rows, batch.slots // 64], batch.slots % 64]

    entries = np.random.default_rng(0).normal(size=(2, 2, 80, 1, head_dim)).astype(jnp.bfloat16)
    expected = entries[..., 0, :].copy()
    expected[:, :, [63, 64, 65]] = expected[:, :, [64, 65, 67]]
    np.testing.assert_array_equal(run(entries)[..., :head_dim], expected)


def test_pools_are_split_by_head():
    mesh = jax.make_mesh((2,), ("tp",), (AxisType.Auto,))
    cache = jax.jit(lambda: PagedCache.create(3, 4, 2, 8, "float32", mesh=mesh))()
    assert cache.keys.addressable_shards[0].data.size == 3 * 4 * 8


def test_moves_and_copies_carry_slots_and_padding_writes_nothing():
    table = jnp.array([[2, 0], [1, 3]])

    @jax.jit
    def run(values):
        cache = PagedCache.create(5, 4, 1, 1, "bfloat16", implementation="xla")
        batch = RaggedBatch.causal(jnp.array([7, 0]), jnp.array([0, 0]), table, 9)
        cache = cache.write(batch, values, values)
        cache = cache.move(
            table, jnp.array([[3, 4, 6, 0], [0] * 4]), jnp.array([[2, 3, 4, 0], [0] * 4])
        )
        return cache.copy_pages(jnp.array([2, 0]), jnp.array([4, 0]))

    cache = run(jnp.arange(1.0, 10.0).reshape(9, 1, 1))
    expected = [[7, 6, 7, 0], [0] * 4, [1, 2, 4, 5], [0] * 4, [1, 2, 4, 5]]
    for pool in (cache.keys, cache.values):
        assert np.asarray(pool).view(jnp.bfloat16)[..., 0].tolist() == expected


def test_a_step_on_a_cpu_mesh_copies_no_pool():
    def step(cache, x, table):
        batch = RaggedBatch.causal(jnp.array([4]), jnp.array([9]), table, 4)
        cache = cache.write(batch, x, x).move(table, jnp.array([[11]]), jnp.array([[10]]))
        return cache, cache.attend(x, batch)

    cache = jax.eval_shape(
        lambda: PagedCache.create(512, 64, 2, 64, "bfloat16", implementation="xla")
    )
    inputs = np.zeros((4, 2, 64), jnp.bfloat16), np.zeros((1, 512), np.int32)
    memory = jax.jit(step, donate_argnums=0).lower(cache, *inputs).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.alias_size_in_bytes / 16
