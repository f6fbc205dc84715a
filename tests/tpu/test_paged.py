"""The paged cache's TPU kernels in the interpreter, where a TPU differs from other devices."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from specjax.attention import PagedCache, RaggedBatch
from specjax.attention.tpu import parts, updates
from tests.attention.paged_cases import PagedCase

pytestmark = pytest.mark.usefixtures("interpreter")

TABLE = np.array([[5, 0, 7], [2, 9, 1], [8, 3, 6], [4, 10, 11]], np.int32)
KINDS = pytest.mark.parametrize(
    ("dtype", "kv_heads", "devices"), [("bfloat16", 3, 1), ("float32", 2, 2)]
)


def mesh_of(devices):
    return jax.make_mesh((devices,), ("model",), (AxisType.Auto,)) if devices > 1 else None


def normal(seed, shape, dtype):
    return np.random.default_rng(seed).normal(size=shape).astype(jnp.dtype(dtype))


def assert_updates_as_xla_does(update, dtype, kv_heads, devices, layers=1):
    """`update` takes and returns a list of caches, whose pools are full of random numbers."""

    def run(implementation):
        cache = PagedCache.create(
            12, 64, kv_heads, 128, dtype, implementation=implementation, mesh=mesh_of(devices)
        )
        pools = normal(0, (layers, 2, *cache.keys.shape), dtype).view(cache.keys.dtype)
        caches = [replace(cache, keys=keys, values=values) for keys, values in pools]
        updated = np.array(jax.tree.leaves(jax.jit(update)(caches)))
        assert (updated != pools.reshape(updated.shape)).any()
        return np.float32(updated.view(jnp.dtype(dtype)))

    np.testing.assert_array_equal(run("pallas_tpu"), run("xla"))


@KINDS
@pytest.mark.parametrize(
    ("counts", "first_slots", "limit"),
    [((75, 0, 1, 18), (59, 3, 191, 15), None), ((2, 2, 1, 2), (63, 15, 0, 40), 2)],
    ids=["chunks", "short rows"],
)
def test_writes_cross_pages_and_leave_their_neighbours(
    dtype, kv_heads, devices, counts, first_slots, limit, monkeypatch
):
    monkeypatch.setattr(updates, "_MOST_STRIPS", 4)
    batch = RaggedBatch.causal(
        np.array(counts), np.array(first_slots), TABLE, sum(counts) + 3, limit
    )
    k, v = normal(1, (2, len(batch.slots), kv_heads, 128), dtype)
    k[1, 0, 5], v[3, 1, 7], k[-1] = np.nan, np.inf, np.nan
    assert_updates_as_xla_does(lambda c: [c[0].write(batch, k, v)], dtype, kv_heads, devices)


def test_a_batch_of_padding_writes_nothing():
    cache = PagedCache.create(12, 64, 1, 128, "float32", implementation="pallas_tpu")
    batch, x = RaggedBatch.causal(np.zeros(4, int), np.arange(4), TABLE, 8), np.ones((8, 1, 128))
    assert not np.any(jax.tree.leaves(jax.jit(lambda: cache.write(batch, x, x))()))


@KINDS
def test_moves_in_all_layers(dtype, kv_heads, devices, monkeypatch):
    # Too little VMEM for all six pools, and too little SMEM for all entries.
    monkeypatch.setattr(parts, "vmem_limit", lambda: 4 * 128 * 128 * kv_heads // devices)
    monkeypatch.setattr(updates, "SMEM_BLOCK", 8)
    targets = np.array([[62], [14], [0], [100]]) + np.arange(3)
    sources = np.array([[63, 64, 130], [14, 16, 33], [0, 1, 2], [100, 101, 103]])

    def move(caches):
        return caches[0].move_all(caches, jnp.asarray(TABLE), sources, targets)

    assert_updates_as_xla_does(move, dtype, kv_heads, devices, layers=3)


@KINDS
def test_pages_are_read_before_any_is_written(dtype, kv_heads, devices):
    sources, targets = np.array([2, 0, 0, 4]), np.array([0, 4, 0, 9])
    assert_updates_as_xla_does(
        lambda c: [c[0].copy_pages(sources, targets)], dtype, kv_heads, devices
    )


@pytest.mark.parametrize(
    ("dtype", "kv_heads", "head_dim", "devices", "stored"),
    [("float32", 3, 64, 1, 128), ("bfloat16", 4, 48, 2, 64)],
    ids=["odd heads", "paired heads on a mesh"],
)
def test_prompts_beside_decoding_rows(dtype, kv_heads, head_dim, devices, stored, monkeypatch):
    monkeypatch.setattr(parts, "cores", lambda: devices)
    rows = (60, 1, 0), (3, 70, 0), (0, 0, 0), (40, 1, 30), (0, 32, 0), (5, 1, 0)
    case = PagedCase(rows, dtype, 2 * kv_heads, kv_heads, head_dim, has_sinks=True)
    cache = jax.jit(lambda: case.cache("pallas_tpu", mesh_of(devices)))()
    assert cache.keys.shape[-1] == kv_heads * stored
    case.check(jax.jit(case.attend)(cache, case.q))


def test_a_program_with_no_step_still_fetches_for_the_next(monkeypatch):
    # Tiles of one, two and three steps, each split in two.
    monkeypatch.setattr("specjax.attention.tpu.paged._MAX_PAGES_PER_STEP", 2)
    case = PagedCase(((0, 300, 0),), q_heads=2, kv_heads=1)
    case.check(case.run("pallas_tpu"))
