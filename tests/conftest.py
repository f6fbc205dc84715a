import jax
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 8)
# The models are tiny, so compilation is nearly all of the suite's time.
jax.config.update("jax_disable_most_optimizations", True)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=10,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
