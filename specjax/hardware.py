"""Which kind of device a computation is being traced for, and what its kernels share."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from specjax.runtime import cgroups
from specjax.runtime.fork import refuse_forked_child

Hardware = Literal["cpu", "hopper", "gpu", "tpu"]

AnyArray: TypeAlias = Any
"""An array that crosses between host and device: NumPy's on one side, JAX's on the other."""

# For programs whose products are all large. Trying Triton's beside cuBLAS's only takes minutes.
LARGE_PRODUCTS = {"xla_gpu_enable_triton_gemm": False}

# Elsewhere, a loop or branch that depends on data makes the device wait for the host.
BRANCHING_HARDWARE = ("cpu",)

HOPPER_MULTIPROCESSORS = 132
HAS_MOSAIC_GPU = jax.__version_info__ >= (0, 11, 2)


def default_device() -> jax.Device:
    """This host's first device, unless `jax.default_device` names another or a platform."""
    refuse_forked_child()
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def device_kind(mesh: Mesh | AbstractMesh | None = None) -> str:
    """The name of a mesh's devices: this mesh or the ambient one, or else the default device."""
    abstract = jax.sharding.get_abstract_mesh() if mesh is None else mesh.abstract_mesh
    return (abstract.abstract_device or default_device()).device_kind


def predates_ampere(mesh: Mesh | None = None) -> bool:
    """Such NVIDIA GPUs have no bfloat16, and XLA has no product there that reads int8 weights."""
    kind, device = device_kind(mesh), default_device()
    if device.device_kind != kind:  # It is only described.
        return "T4" in kind.split()
    capability = str(getattr(device, "compute_capability", ""))
    return capability[:1].isdigit() and float(capability) < 8


def hardware(mesh: Mesh | AbstractMesh | None = None) -> Hardware:
    kind = device_kind(mesh).lower()
    if kind == "cpu":
        return "cpu"
    if "tpu" in kind:
        return "tpu"
    return "hopper" if any(name in kind for name in ("h100", "h200", "h800", "h20")) else "gpu"


def is_gpu() -> bool:
    return hardware() in ("hopper", "gpu")


def token_multiple() -> int:
    """XLA would pad each of cuBLAS's operands to this many rows, in a launch of its own."""
    return 8 if is_gpu() else 1


def usable_cores() -> int:
    """Those that the process may run on, or fewer if a quota pays for fewer."""
    seen = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([seen, *cgroups.core_limits()])


def branches_are_free() -> bool:
    return hardware() in BRANCHING_HARDWARE


def repeat(wanted: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any, count: int) -> Any:
    """Runs `body` while it is `wanted` where branches are free, and otherwise `count` times."""
    if branches_are_free():
        return jax.lax.while_loop(wanted, body, carry)
    return body(carry) if count == 1 else jax.lax.fori_loop(0, count, lambda _, x: body(x), carry)


def compiler_options(weights: Sequence[jax.ShapeDtypeStruct] = ()) -> dict[str, Any]:
    """XLA options for the outermost `jax.jit` of a decoding step with these weights."""
    if is_gpu():
        quantized = any(weight.dtype == np.int8 for weight in weights)
        shards = (x.sharding.shard_shape(x.shape) for x in weights if x.ndim > 1)
        # To align a matrix, such as the head of an odd vocabulary, XLA copies it at every step.
        is_unaligned = any(size % token_multiple() for shape in shards for size in shape[-2:])
        return {
            # Triton's products take a second launch to sum their splits, but only they read int8.
            "xla_gpu_enable_triton_gemm": quantized,
            # Only straight runs of kernels become CUDA graphs. With jax 0.11.2 on an H100, captured
            # loops gave wrong tokens, and captured branches beside moving slices failed at random.
            "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL",
            "xla_gpu_graph_min_graph_size": 1,
            # The first counts a donated cache twice, and repeats products to save that memory.
            # The others make the moving slices, for which a running graph has to be updated.
            "xla_disable_hlo_passes": "rematerialization,dynamic-slice-annotator,"
            "dynamic-slice-fusion-rewriter-v2,dynamic-slice-copy-fusion-async-wrapper"
            + ",cublas-pad-for-gemms"
            * is_unaligned,
        }
    if hardware() == "cpu":
        # What XLA runs between the kernels is too small to be worth waking its threads for.
        return {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    return {}


def storage_dtype(dtype: np.dtype) -> np.dtype:
    """XLA:CPU would convert a whole array of 16-bit floats in order to update one slot."""
    return np.dtype(np.uint16) if hardware() == "cpu" and dtype.itemsize == 2 else dtype


def precision_for(dtype: DTypeLike) -> jax.lax.Precision | None:
    """Keeps accelerators from rounding float32 operands to fewer bits."""
    return jax.lax.Precision.HIGHEST if np.dtype(dtype) == np.float32 else None


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
