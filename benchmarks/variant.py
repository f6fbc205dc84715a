"""Runs a benchmark with specjax changed, to time another GPU's path or to find a fault's cause.

python -m benchmarks.variant CHANGE[+CHANGE] MODULE [ARGUMENT ...]
"""

import runpy
import sys
from collections.abc import Callable
from pathlib import Path

import jax

# Nothing else of specjax may be imported yet, since its modules copy these names.
import specjax.hardware as hardware


def with_options(**changes: object) -> dict[str, Callable[..., dict]]:
    """Changes the step's compiler options. None leaves one to XLA."""
    before = hardware.compiler_options

    def options(*about: object) -> dict:
        return {k: v for k, v in (before(*about) | changes).items() if v is not None}

    return {"compiler_options": options}


CHANGES = {
    "no-mosaic": lambda: {"HAS_MOSAIC_GPU": False},
    # XLA's own choice of what a graph captures includes branches and moving slices.
    "default-graphs": lambda: with_options(
        xla_gpu_enable_command_buffer=None, xla_disable_hlo_passes="rematerialization"
    ),
    "branches": lambda: {"BRANCHING_HARDWARE": ("cpu", "hopper", "gpu")},
    "triton": lambda: with_options(xla_gpu_enable_triton_gemm=None),
    "no-pdl": lambda: with_options(xla_gpu_enable_pdl=False),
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
