"""Runs a benchmark with specjax changed, to time another GPU's path or to find a fault's cause.

python -m benchmarks.variant CHANGE[+CHANGE] MODULE [ARGUMENT ...]
"""

import runpy
import sys
from pathlib import Path

import jax

# Nothing else of specjax may be imported yet, since its modules copy these names.
import specjax.hardware as hardware

# XLA's own choice of what a graph captures, which includes branches and moving slices.
DEFAULT_GRAPHS = {"xla_gpu_graph_min_graph_size": 1, "xla_disable_hlo_passes": "rematerialization"}
CHANGES = {
    "no-mosaic": lambda: {"HAS_MOSAIC_GPU": False},
    "default-graphs": lambda: {"compiler_options": DEFAULT_GRAPHS.copy},
    "branches": lambda: {"BRANCHING_HARDWARE": ("cpu", "hopper", "gpu")},
    "no-pdl": lambda: {
        "compiler_options": (hardware.compiler_options() | {"xla_gpu_enable_pdl": False}).copy
    },
}


def apply(variant: str) -> None:
    for change in variant.split("+"):
        for name, value in CHANGES[change]().items():
            getattr(hardware, name)  # A name that is gone must not pass in silence.
            setattr(hardware, name, value)
    from specjax.runtime.disk_cache import home

    # The key of a program on disk cannot see the changes.
    folder = Path(jax.config.jax_compilation_cache_dir or home(), variant)
    jax.config.update("jax_compilation_cache_dir", str(folder))


if __name__ == "__main__":
    _, variant, *sys.argv = sys.argv
    apply(variant)
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
