"""Compiles programs for NVIDIA GPUs that the machine lacks, and reports what the compiler made.

It needs CUDA 13's `ptxas` on the PATH, and JAX's CUDA plugin: installed, or in `.venv/cuda-plugin`,
or in the folder that `SPECJAX_CUDA_PLUGIN` names. An absent GPU does no autotuning, so a real one
may choose other products.

The compiler runs in a worker process, so that the plugin stays out of the caller and the reports
of `ptxas`, which bypass Python's output, can be read.
"""

import functools
import importlib.machinery
import math
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

PLUGIN_PATH = os.environ.get("SPECJAX_CUDA_PLUGIN") or os.path.join(sys.prefix, "cuda-plugin")


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    """The most of one block."""
    memory_bytes: int
    bytes_per_second: int
    l2_bytes: int


GPUS = {
    "t4": Gpu("Tesla T4", (7, 5), 40, 65_536, 16 * 10**9, 320 * 10**9, 4 << 20),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 108, 166_912, 80 * 10**9, 2039 * 10**9, 40 << 20),
    "l4": Gpu("NVIDIA L4", (8, 9), 58, 101_376, 24 * 10**9, 300 * 10**9, 48 << 20),
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 232_448, 80 * 10**9, 3350 * 10**9, 50 << 20),
    "b200": Gpu("NVIDIA B200", (10, 0), 148, 232_448, 180 * 10**9, 8000 * 10**9, 126 << 20),
}

_COLLECTIVES = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
# These steps of the runtime hold others, or wait for them, and launch nothing themselves.
_NO_LAUNCH = re.compile("CommandBuffer|Sequential|While|Conditional|Async|.*Done")


class Collective(NamedTuple):
    kind: str
    elements: int
    bytes: int


@dataclass(frozen=True)
class Report:
    ptxas: str
    hlo: str
    thunk_sequence: str
    aliased_bytes: int
    temporary_bytes: int
    split_sizes: frozenset[int]
    """The elements of each argument that is spread over several GPUs: weights and caches."""

    @property
    def registers(self) -> list[int]:
        """Registers per thread at launch, for each Pallas kernel."""
        return [int(count) for count in re.findall(r"Used (\d+) registers", self.ptxas)]

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill", self.ptxas)))

    @property
    def slowdowns(self) -> list[str]:
        """Warnings of `ptxas`, such as that it serialized the matrix products."""
        return re.findall(r".*(?:Performance Loss|warning).*", self.ptxas)

    @property
    def thunks(self) -> Counter[str]:
        """How many steps of each kind the runtime has. A Pallas kernel is a CustomCall."""
        return Counter(re.findall(r"\d+: k(\w+)", self.thunk_sequence))

    @property
    def launches(self) -> int:
        """Kernels, copies and collectives. Those in a loop count once."""
        return sum(n for kind, n in self.thunks.items() if not _NO_LAUNCH.match(kind))

    @property
    def host_reads(self) -> int:
        """The branches, and the loops whose count the compiler does not know."""
        control = re.findall(r"^.* (?:while|conditional)\(.*", self.hlo, re.MULTILINE)
        return sum("known_trip_count" not in line for line in control)

    @property
    def captures_control_flow(self) -> bool:
        """Whether a loop or a branch is inside a CUDA graph, under which it is then indented."""
        captured = r"^( *)\d+: kCommandBuffer.*\n(?:\1 .*\n)*?\1 +\d+: k(?:While|Conditional)"
        return bool(re.search(captured, self.thunk_sequence, re.MULTILINE))

    @property
    def collectives(self) -> list[Collective]:
        """One entry for each result."""
        found = []
        for types, kind, start in re.findall(rf"= (.*?) ({_COLLECTIVES})(-start)?\(", self.hlo):
            arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types)
            # A gather that has only started lists its operands before its results.
            first = len(arrays) // 2 if start and kind == "all-gather" else 0
            for bits, shape in arrays[first:]:
                size = math.prod(map(int, re.findall(r"\d+", shape)))
                found.append(Collective(kind, size, size * int(bits or 8) // 8))
        return found

    @property
    def gathered_weight_bytes(self) -> int:
        """Of the gathers whose result has the size of a whole split argument."""
        gathers = (moved for moved in self.collectives if moved.kind == "all-gather")
        return sum(moved.bytes for moved in gathers if moved.elements in self.split_sizes)


def missing_tool() -> str | None:
    """What this machine lacks in order to compile, if anything."""
    if not importlib.machinery.PathFinder.find_spec("jax_cuda13_plugin", [*sys.path, PLUGIN_PATH]):
        return (
            "JAX's CUDA plugin is missing; run: pip install --no-deps --target "
            f"{PLUGIN_PATH} jax-cuda13-plugin==0.11.2 jax-cuda13-pjrt==0.11.2"
        )
    return None if shutil.which("ptxas") else "CUDA 13's ptxas is not on the PATH"


def compile_for(
    gpu: str,
    build: Callable[..., Any],
    *args: Any,
    mesh_shape: Mapping[str, int] | None = None,
    options: Mapping[str, Any] | None = None,
) -> Report:
    """Compiles what `build(mesh, *args)` returns: a lowered program, or
    `(function, arguments[, donated argnums])`.

    `build` is a function at the top level of a module, and runs under the mesh of absent GPUs.
    `arguments` are pytrees of `ShapeDtypeStruct`; those with no sharding are replicated.
    """
    job = GPUS[gpu], build, args, mesh_shape or {"model": 1}, options or {}
    try:
        return _worker().submit(_compile, *job).result()
    except BrokenProcessPool:
        _worker.cache_clear()
        raise


@functools.cache
def _worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_start)


def _start() -> None:
    sys.path.append(PLUGIN_PATH)
    os.environ.update(JAX_PLATFORMS="cpu", MOSAIC_GPU_DUMP_PTXAS="1")
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # A hit would skip the compiler.


def _describe(gpu: Gpu) -> str:
    """The text of XLA's GpuTargetConfigProto."""
    major, minor = gpu.capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    threads = {(7, 5): 1024, (8, 9): 1536}.get(gpu.capability, 2048)
    return f"""
        platform_name: "CUDA"
        device_description_str: "{gpu.name}"
        dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
          driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
          core_count: {gpu.multiprocessors} fpus_per_core: 128 clock_rate_ghz: 1.98
          device_memory_size: {gpu.memory_bytes} memory_bandwidth: {gpu.bytes_per_second}
          l2_cache_size: {gpu.l2_bytes}
          shared_memory_per_core: {gpu.shared_bytes + 1024 * (major > 7)}
          shared_memory_per_block_optin: {gpu.shared_bytes} shared_memory_per_block: 49152
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {threads}
          thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}"""


def _compile(
    gpu: Gpu,
    build: Callable[..., Any],
    args: tuple[Any, ...],
    mesh_shape: Mapping[str, int],
    options: Mapping[str, Any],
) -> Report:
    import jax
    import numpy as np
    from jax.experimental import topologies
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    shape = tuple(mesh_shape.values())
    topology = topologies.get_topology_desc(
        gpu.name, "cuda", target_config=_describe(gpu), topology=f"1x1x{math.prod(shape)}"
    )
    mesh = Mesh(np.reshape(topology.devices, shape), tuple(mesh_shape))

    def placed(leaf: Any) -> jax.ShapeDtypeStruct:
        spec = getattr(getattr(leaf, "sharding", None), "spec", PartitionSpec())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/ptxas", "w+") as log:
        os.dup2(log.fileno(), 1)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            if isinstance(lowered := build(mesh, *args), tuple):
                function, arguments, *donated = lowered
                jitted = jax.jit(function, donate_argnums=donated[0] if donated else ())
                lowered = jitted.lower(*jax.tree.map(placed, arguments))
        compiled = lowered.compile({**options, "xla_dump_to": folder})
        log.seek(0)
        memory = compiled.memory_analysis()
        avals, structure = jax.tree.flatten(compiled.in_avals)
        inputs = zip(avals, structure.flatten_up_to(compiled.input_shardings))
        split = (x for x, sharding in inputs if sharding and not sharding.is_fully_replicated)
        return Report(
            ptxas=log.read(),
            hlo=compiled.as_text(),
            # The "_after_thunk_passes" file sorts last, and exists only if a pass did something.
            thunk_sequence=max(Path(folder).glob("*.thunk_sequence*.txt")).read_text(),
            aliased_bytes=memory.alias_size_in_bytes,
            temporary_bytes=memory.temp_size_in_bytes,
            split_sizes=frozenset(x.size for x in split if _holds_weights(x)),
        )


def _holds_weights(argument: Any) -> bool:
    """Text, settings and scales are split too, and may match some logits in size by chance."""
    is_matrix = argument.ndim > 1 and argument.size >= 1 << 12
    return is_matrix and argument.dtype.name not in ("int32", "uint32", "bool")
