"""Launching kernels: the parallel loop, threads, devices and the caches of compiled code."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.cpu import threads
from specjax.cpu.launch import Kernel, Updated, _runtime, launch
from specjax.cpu.native import at, atomic_add
from specjax.linear import matmul, prepare_weight
from tests.support import ROOT


def count_tasks(call):
    return call.tasks[0]


def count_run(call, task):
    atomic_add(at(call.runs, task), 1)


@pytest.fixture(params=[2, 8])
def cores(request):
    """The tests' 8 devices give XLA's pool 8 threads on any machine."""
    state = _runtime()._state
    state[threads._CORES] = request.param
    yield
    state[threads._CORES] = threads.usable_cores()


@pytest.mark.parametrize("tasks", [0, 1, 2, 7, 1000])
def test_every_task_runs_once_in_every_call(tasks, cores):
    def once(_, runs):
        kernel = Kernel(count_tasks, count_run)
        return launch(kernel, tasks=np.array([tasks], np.int32), runs=Updated(runs))["runs"]

    with jax.enable_x64():
        runs = jax.lax.fori_loop(0, 500, once, jnp.zeros(1001, jnp.int64))
    np.testing.assert_array_equal(runs, 500 * (np.arange(1001) < tasks))


def test_threads_on_several_devices_get_their_own_results(cores):
    array = np.linalg.qr(np.random.default_rng(0).normal(size=(256, 256)))[0]
    weight = prepare_weight(array, dtype="float32")

    @jax.jit
    def repeat(x, weight):
        return jax.lax.fori_loop(0, 300, lambda _, x: matmul(x, weight), x)

    def run(index):
        x = np.full((3, 256), index + 1, np.float32)
        return np.asarray(repeat(*jax.device_put((x, weight), jax.devices()[index % 2])))

    alone = [run(index) for index in range(6)]
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_array_equal(list(pool.map(run, range(6))), alone)


SCRIPT = """
import sys, jax, numpy as np
from specjax.linear import matmul, prepare_weight
assert "numba" not in sys.modules
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for dtype in sys.argv[2:]:
    weight = prepare_weight(np.full((64, 32), 2), dtype=dtype)
    assert (np.asarray(jax.jit(matmul)(np.ones((3, 32), dtype), weight)) == 64).all()
"""


def test_cached_programs_find_their_kernels_in_another_process(tmp_path):
    def run(*dtypes):
        subprocess.run([sys.executable, "-c", SCRIPT, tmp_path, *dtypes], check=True, cwd=ROOT)
        return set(os.listdir(tmp_path))

    programs = run("float32", "bfloat16")
    assert programs
    assert run("bfloat16", "float32") == programs


def test_a_kernel_that_was_never_loaded_is_an_error():
    jax.jit(matmul)(
        np.ones((1, 16), np.float32), prepare_weight(np.ones((32, 16)), dtype="float32")
    )
    call = jax.ffi.ffi_call("specjax_cpu_kernel", jax.ShapeDtypeStruct((1,), jnp.float32))
    with pytest.raises(jax.errors.JaxRuntimeError, match="has not loaded"):
        call(call=np.array([123, 0, 0], np.int64)).block_until_ready()
