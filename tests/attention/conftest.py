import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from specjax.attention.backends import native_kernel
from specjax.hardware import hardware


@pytest.fixture(params=["xla", "pallas_gpu", "pallas_tpu"])
def implementation(request, capsys):
    """Each back end in turn. The interpreters look for races, which they only print."""
    if hardware() != "cpu":
        if request.param not in ("xla", native_kernel()):
            pytest.skip("the interpreters need a CPU")
    elif request.param != "xla":
        request.getfixturevalue(f"{request.param}_interpreter")
    yield request.param
    assert "RACE DETECTED" not in capsys.readouterr().out


@pytest.fixture
def mesh_axis(implementation):
    """The size of a mesh's axes. On several devices the GPU interpreter can run out of threads."""
    return 1 if implementation == "pallas_gpu" or jax.device_count() < 4 else 2


@pytest.fixture
def pallas_tpu_interpreter():
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True)):
        yield
    pltpu.reset_tpu_interpret_mode_state()


@pytest.fixture
def pallas_gpu_interpreter():
    if jax.__version_info__ < (0, 11, 2):
        pytest.skip("the Hopper kernels need jax 0.11.2")
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        yield
    gpu_callbacks.reset_gpu_interpret_mode_state()
