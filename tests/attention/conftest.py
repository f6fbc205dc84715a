import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu


@pytest.fixture(params=["xla", "pallas_gpu", "pallas_tpu"])
def implementation(request, capsys):
    """Each back end in turn. The interpreters look for races, which they only print."""
    if request.param != "xla":
        request.getfixturevalue(f"{request.param}_interpreter")
    yield request.param
    assert "RACE DETECTED" not in capsys.readouterr().out


@pytest.fixture
def pallas_tpu_interpreter():
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True)):
        yield
    pltpu.reset_tpu_interpret_mode_state()


@pytest.fixture
def pallas_gpu_interpreter(monkeypatch):
    if jax.__version_info__ < (0, 11, 2):
        pytest.skip("the Hopper kernels need jax 0.11.2")
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, shared_memory

    # On a mesh, one device's start of a block resets the clocks of all, and one device's end
    # checks that none has a barrier left. Both give false alarms, so they are for one device only.
    memory = shared_memory.GPUSharedMemory
    for name in ("reset_per_cluster_state", "assert_no_barriers_allocated"):

        def on_one_device(self, method=getattr(memory, name)):  # noqa: B008
            if self.num_devices == 1 or not hasattr(self, "next_regs_id"):
                method(self)

        monkeypatch.setattr(memory, name, on_one_device)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        yield
    gpu_callbacks.reset_gpu_interpret_mode_state()
