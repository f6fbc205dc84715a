"""Compiles programs for an H100 on a machine that has none, and reports what the compiler made.

It needs CUDA 13's `ptxas` on the PATH and JAX's CUDA plugin, either installed or in the folder
that `SPECJAX_CUDA_PLUGIN` names:

    pip install --no-deps --target FOLDER jax-cuda13-plugin==0.11.2 jax-cuda13-pjrt==0.11.2

The compiler runs in a worker process, so that the plugin stays out of the other tests and the
reports of `ptxas`, which bypass Python's output, can be read.
"""

import functools
import importlib.machinery
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path

import pytest

PLUGIN_PATH = [path for path in [os.environ.get("SPECJAX_CUDA_PLUGIN")] if path]


@dataclass(frozen=True)
class Report:
    ptxas: str
    hlo: str
    thunk_sequence: str
    aliased_bytes: int
    temporary_bytes: int

    @property
    def registers(self):
        """Registers per thread at launch, for each Pallas kernel."""
        return [int(count) for count in re.findall(r"Used (\d+) registers", self.ptxas)]

    @property
    def spilled_bytes(self):
        return sum(map(int, re.findall(r"(\d+) bytes spill", self.ptxas)))

    @property
    def slowdowns(self):
        """Warnings of `ptxas`, such as that it serialized the matrix products."""
        return re.findall(r".*(?:Performance Loss|warning).*", self.ptxas)

    @property
    def thunks(self):
        """How many steps of each kind the runtime executes. A Pallas kernel is a CustomCall."""
        return Counter(re.findall(r"\d+: k(\w+)", self.thunk_sequence))

    @property
    def host_reads(self):
        """The branches, and the loops whose count the compiler does not know."""
        control = re.findall(r"^.* (?:while|conditional)\(.*", self.hlo, re.MULTILINE)
        return sum("known_trip_count" not in line for line in control)

    @property
    def captures_control_flow(self):
        """Whether a loop or a branch is inside a CUDA graph, under which it is then indented."""
        captured = r"^( *)\d+: kCommandBuffer.*\n(?:\1 .*\n)*?\1 +\d+: k(?:While|Conditional)"
        return bool(re.search(captured, self.thunk_sequence, re.MULTILINE))


def compile_for_h100(build, *args, mesh_shape=None, options=None):
    """Compiles what `build(mesh, *args)` returns: `(function, arguments[, donated argnums])`, or
    a program that is already lowered.

    `build` is a function at the top level of a module. It runs under the mesh of described
    GPUs, so `hardware()` is "hopper" there. Its arguments are pytrees of `ShapeDtypeStruct`;
    those with no sharding are replicated.
    """
    if not importlib.machinery.PathFinder.find_spec("jax_cuda13_plugin", PLUGIN_PATH + sys.path):
        pytest.skip("jax-cuda13-plugin is neither installed nor in SPECJAX_CUDA_PLUGIN")
    if not shutil.which("ptxas"):
        pytest.skip("CUDA's ptxas is not on the PATH")
    try:
        return _worker().submit(_compile, build, args, mesh_shape or {"model": 1}, options).result()
    except BrokenProcessPool:
        _worker.cache_clear()
        raise


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_start)


def _start():
    sys.path += PLUGIN_PATH
    os.environ.update(JAX_PLATFORMS="cpu", MOSAIC_GPU_DUMP_PTXAS="1")
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # A hit would skip the compiler.


def _compile(build, args, mesh_shape, options):
    import jax  # Only now that `_start` has put the plugin in reach.
    import numpy as np
    from jax.experimental import topologies
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    shape = tuple(mesh_shape.values())
    description = Path(__file__).with_name("h100.txtpb").read_text()
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=description, topology=f"1x1x{np.prod(shape)}"
    )
    mesh = Mesh(np.reshape(topology.devices, shape), tuple(mesh_shape))

    def placed(leaf):
        spec = getattr(getattr(leaf, "sharding", None), "spec", PartitionSpec())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/ptxas", "w+") as log:
        os.dup2(log.fileno(), 1)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            if isinstance(lowered := build(mesh, *args), tuple):
                function, arguments, *donated = lowered
                jitted = jax.jit(function, donate_argnums=donated[0] if donated else ())
                lowered = jitted.lower(*jax.tree.map(placed, arguments))
        compiled = lowered.compile({**(options or {}), "xla_dump_to": folder})
        log.seek(0)
        memory = compiled.memory_analysis()
        return Report(
            ptxas=log.read(),
            hlo=compiled.as_text(),
            # The "_after_thunk_passes" file sorts last, and exists only if a pass did something.
            thunk_sequence=max(Path(folder).glob("*.thunk_sequence*.txt")).read_text(),
            aliased_bytes=memory.alias_size_in_bytes,
            temporary_bytes=memory.temp_size_in_bytes,
        )
