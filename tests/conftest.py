import gc
import os
import re
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 8)
# The models are tiny, so compilation is nearly all of the suite's time.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=10,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# `--gpu` runs these files, less the tests that need other devices or a CPU's compiler.
FOR_A_GPU = re.compile(
    r"tests/(sampling/|recurrent/|attention/test_(flash|cache)|decoding/test_(batching|exactness|golden|inter|layer)"
    r"|drafters/test_(draft_model|lookup)|learned/test_(engine|golden)"
    r"|models/test_(golden|grouped)|training/test_(objectives|optimizer))"
)
NOT_FOR_ONE = re.compile(
    "no branches|settings_compile|mesh|split_by_head|pallas_tpu|on_a_cpu|is_sorted|16k_tokens"
    "|interpreter"
)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on one GPU, not on eight CPU devices")


def pytest_configure(config):
    on_gpu = config.getoption("--gpu")
    # Set in the environment too, for the commands that tests start.
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if on_gpu else "cpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
    jax.config.update("jax_disable_most_optimizations", not on_gpu)


def pytest_ignore_collect(collection_path, config):
    """The examples need IPython, which a GPU's environment may lack."""
    return (config.getoption("--gpu") and collection_path.name == "test_examples.py") or None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu"):
        items[:] = [
            i for i in items if FOR_A_GPU.match(i.nodeid) and not NOT_FOR_ONE.search(i.name)
        ]


@pytest.fixture(scope="session", autouse=True)
def no_programs_on_disk():
    """Their key cannot see what a test patches. JAX's cache, keyed by the traced code, serves."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("specjax.decoding.programs.open_folder", lambda: None)
        yield


@pytest.fixture(scope="module", autouse=True)
def few_live_programs():
    """A file's programs take thousands of memory maps, and Linux allows a process 65,530."""
    yield
    jax.clear_caches()
    gc.collect()
