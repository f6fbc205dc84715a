import pytest
from jax.experimental.pallas import tpu as pltpu


@pytest.fixture
def interpreter(capsys):
    """Two cores, on which a DMA lands only once it is waited for. Races are only printed."""
    params = pltpu.InterpretParams(
        detect_races=True, dma_execution_mode="on_wait", num_cores_or_threads=2
    )
    with pltpu.force_tpu_interpret_mode(params):
        yield
    pltpu.reset_tpu_interpret_mode_state()
    printed = capsys.readouterr().out
    assert "RACE DETECTED" not in printed and "non-zero count" not in printed
