"""A kernel that has never run on a kind of device is compared with XLA first."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import trials
from specjax.attention import PagedCache, backends, flash_attention
from specjax.linear import grouped_tiles, grouped_xla
from specjax.runtime import disk_cache
from tests.support import needs_mosaic

pytestmark = needs_mosaic


@pytest.fixture(autouse=True)
def new_device(monkeypatch, tmp_path):
    """The interpreters stand for a device that no kernel has run on."""
    monkeypatch.setattr(trials, "PROVEN", {})
    monkeypatch.setattr(trials, "_verdicts", {})
    monkeypatch.setattr(disk_cache, "open_folder", lambda: disk_cache.Folder(tmp_path))
    monkeypatch.setattr("specjax.attention.cache._cpu_objection", lambda *_: "it is no CPU")


def create(monkeypatch, native, **options):
    monkeypatch.setattr(backends, "native_kernel", lambda: native)
    return jax.eval_shape(lambda: PagedCache.create(2, 64, 1, 64, "bfloat16", **options))


@pytest.mark.parametrize("native", ["pallas_gpu", "pallas_tpu"])
def test_a_sound_cache_passes_in_silence(native, monkeypatch, caplog):
    assert create(monkeypatch, native).implementation == native
    assert list(trials._verdicts.values()) == [""] and not caplog.text


def test_xla_takes_over_from_a_wrong_rollback_and_the_verdict_is_kept(monkeypatch, caplog):
    from specjax.attention.hopper import fusions

    with monkeypatch.context() as patch:
        patch.setattr(fusions, "move_slots", lambda pools, moves: pools)
        assert create(monkeypatch, "pallas_gpu").implementation == "xla"
    assert create(monkeypatch, "pallas_gpu").implementation == "xla"
    assert caplog.text.count("XLA replaces the paged attention kernel, since its result diff") == 1

    trials._verdicts.clear()  # As in the next process, where a new trial would pass.
    with pytest.raises(
        ValueError, match=r"'pallas_gpu' cannot take this input: its result differs"
    ):
        create(monkeypatch, None, implementation="pallas_gpu")
    assert caplog.text.count("XLA replaces") == 2


@pytest.mark.parametrize("broken", [False, True])
def test_flash_attention_is_right_whether_or_not_its_kernel_compiles(broken, monkeypatch, caplog):
    from specjax.attention.tpu import flash

    def refuse(*_):
        raise NotImplementedError("no such layout\nand a long listing")

    monkeypatch.setattr(backends, "native_kernel", lambda: "pallas_tpu")
    if broken:
        monkeypatch.setattr(flash, "backward", refuse)
    q = trials.draw(0, jnp.bfloat16, 1, 16, 2, 32 + 32 * broken)
    found, expected = (flash_attention(q, q, q, implementation=name) for name in (None, "xla"))
    np.testing.assert_allclose(np.float32(found), np.float32(expected), atol=3e-2)
    assert ("(NotImplementedError: no such layout)." in caplog.text) == broken
    assert len(trials._verdicts) == 1 and bool(caplog.text) == broken


@pytest.mark.parametrize("fault", [0.0, 0.5, np.nan])
def test_experts_are_right_whatever_their_kernel_does(fault, monkeypatch, caplog):
    def kernel(tiles, weight):
        return grouped_xla.loop_product(tiles, weight).at[1, 0, 0].add(fault)

    monkeypatch.setattr(grouped_tiles, "_native_kernel", lambda *_: (kernel, 4))
    x, weight = trials.draw(2, np.float32, 9, 8), trials.draw(3, np.float32, 2, 4, 8)
    found = jax.jit(lambda x: grouped_tiles.tiled_product(x, weight, np.array([9, 0])))(x)
    np.testing.assert_allclose(found, x @ weight[0].T, atol=1e-5)
    assert ("XLA replaces the grouped product kernel" in caplog.text) == (fault != 0)


def test_an_error_that_may_pass_is_not_kept(monkeypatch, tmp_path):
    def trial(by_kernel):
        if by_kernel:
            raise RuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return np.ones(3)

    monkeypatch.setattr(disk_cache, "_saving_stopped", threading.Event())
    assert "out of memory" in trials.failure(trials.GROUPED, (), trial)
    disk_cache.open_folder().put("a program", "compiled without the kernel")
    assert not list(tmp_path.iterdir())
