"""Which back end runs on which device, and what each Pallas back end can take."""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from specjax.hardware import HAS_MOSAIC_GPU, Hardware, default_device, hardware

KERNEL_DTYPES = {"pallas_gpu": ("bfloat16", "float16"), "pallas_tpu": ("bfloat16", "float32")}
KERNEL_HARDWARE: dict[str, Hardware] = {"pallas_gpu": "hopper", "pallas_tpu": "tpu"}
MAX_FLASH_HEAD_DIM = 256
MAX_PAGED_HEAD_DIM = 512


def check_name(implementation: str | None, known: tuple[str, ...]) -> None:
    """Raises ValueError unless `implementation` is None or one of `known`."""
    if implementation is not None and implementation not in known:
        raise ValueError(
            f"The attention implementation is {implementation!r}; use None or one of {known}."
        )


def kernel_objection(implementation: str, dtype: jnp.dtype) -> str | None:
    """Why a Pallas back end cannot take this type on this device, or None if it can."""
    dtypes, needed = KERNEL_DTYPES[implementation], KERNEL_HARDWARE[implementation]
    if hardware() not in (needed, "cpu"):
        return f"it needs a {needed} device, or a CPU for the interpreter, and found a {hardware()}"
    if implementation == "pallas_gpu" and not HAS_MOSAIC_GPU:
        return f"it needs jax 0.11.2 or later, and found {jax.__version__}"
    if implementation == "pallas_tpu" and (objection := tpu_objection()):
        return objection
    if dtype.name not in dtypes:
        return f"it takes {' or '.join(dtypes)}, and found {dtype.name}"
    return None


def size_objection(head_dim: int, most: int) -> str | None:
    return f"it takes head sizes up to {most}, and found {head_dim}" if head_dim > most else None


def tpu_objection() -> str | None:
    """Why this TPU can run none of the Pallas kernels, or None."""
    if hardware() != "tpu":
        return None
    from jax.experimental.pallas import tpu as pltpu

    try:
        chip = pltpu.get_tpu_info()
    except ValueError:
        return f"it needs a TPU that jax {jax.__version__} knows the memory of"
    # Older ones have 16 KiB of scalar memory, and Pallas has no bfloat16 product for them.
    if chip.generation < 4:
        return f"it needs a TPU v4 or later, and found a {chip.chip_version}"
    return None


def choose(
    forced: str | None, preferred: Iterable[str | None], objection: Callable[[str], str | None]
) -> str:
    """The forced back end, or the first to which there is no objection, or else XLA."""
    if forced is None:
        return next((name for name in preferred if name and not objection(name)), "xla")
    refuse(forced, objection(forced))
    return forced


def refuse(implementation: str, objection: str | None) -> None:
    """Raises ValueError if there is an objection to a forced back end."""
    if objection:
        raise ValueError(
            f"The attention implementation {implementation!r} cannot take this input: {objection}. "
            "'xla' takes any input."
        )


def native_kernel() -> str | None:
    """The Pallas back end that this device runs, if any."""
    return next((name for name, kind in KERNEL_HARDWARE.items() if kind == hardware()), None)


def is_single_device(mesh: Mesh | None) -> bool:
    """Whether there is nothing to split over."""
    return mesh is None or mesh.size == 1


def has_cudnn_attention() -> bool:
    """Whether the GPUs are NVIDIA's, from Ampere on."""
    capability = str(getattr(default_device(), "compute_capability", ""))
    return hardware() == "hopper" or (capability[:1].isdigit() and float(capability) >= 8)
