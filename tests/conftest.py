import os
from pathlib import Path

import jax
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 8)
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


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on one GPU, not on eight CPU devices")


def pytest_configure(config):
    on_gpu = config.getoption("--gpu")
    # Set in the environment too, for the commands that tests start.
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if on_gpu else "cpu"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
    # The models are tiny, so compilation is nearly all of the suite's time.
    jax.config.update("jax_disable_most_optimizations", not on_gpu)
