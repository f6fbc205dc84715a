"""How weights and rows are spread over a mesh of devices."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec, SingleDeviceSharding

from specjax.attention.sharding import MODEL_AXIS_NAMES, constrain, head_axes, row_axes
from specjax.hardware import default_device, hardware

Axes = tuple[str, ...]

# Which mesh axes split each logical axis: `head_axes` are those named model, tp or tensor, and
# `row_axes` all others. An axis that is not listed, or that they don't divide, is replicated.
RULES: dict[str | None, Callable[[Any, int], Axes | None]] = {
    "rows": row_axes,
    "heads": head_axes,
    "mlp": head_axes,
    "experts": head_axes,
    "vocab": head_axes,
}


def split_axes(mesh: Any, logical_axis: str | None, size: int) -> Axes | None:
    """The mesh axes that split a logical axis of `size` units, or None if it is replicated."""
    return RULES[logical_axis](mesh, size) if logical_axis in RULES else None


def model_axes(mesh: Mesh | None) -> Axes:
    """The axes that split heads, MLP columns, experts and the vocabulary."""
    return tuple(name for name in (mesh.axis_names if mesh else ()) if name in MODEL_AXIS_NAMES)


def data_axes(mesh: Mesh | None) -> Axes:
    """The axes that split rows."""
    return tuple(name for name in (mesh.axis_names if mesh else ()) if name not in MODEL_AXIS_NAMES)


def axes_size(mesh: Mesh | None, axes: Axes | None) -> int:
    return math.prod(mesh.shape[name] for name in axes) if mesh and axes else 1


def shard_rows(x: jax.Array, mesh: Mesh | None) -> jax.Array:
    """Spreads the first axis over the data axes, and keeps the rest whole on every device."""
    return constrain(x, mesh, PartitionSpec(split_axes(mesh, "rows", len(x))))


def create_mesh(sizes: Mapping[str, int] | None) -> Mesh | None:
    """A mesh from axis sizes. Without any, several hosts share the rows and one host has none."""
    available = jax.devices(default_device().platform)
    devices = len(available)
    if jax.process_count() == 1:
        first = available.index(default_device())
        available = available[first:] + available[:first]
    if not sizes:
        return create_mesh({"data": -1}) if jax.process_count() > 1 else None
    known = math.prod(size for size in sizes.values() if size > 0)
    shape = [devices // known if size == -1 else size for size in sizes.values()]
    if min(shape) < 1 or math.prod(shape) > devices:
        raise ValueError(
            f"mesh is {dict(sizes)}, and there are {devices} devices; give positive sizes whose "
            "product is at most that, and -1 for at most one axis that takes the rest"
        )
    if jax.process_count() > 1 and math.prod(shape) < devices:
        raise ValueError(f"mesh is {dict(sizes)}; across hosts it must use all {devices} devices")
    if hardware() == "tpu":
        return jax.make_mesh(tuple(shape), tuple(sizes), devices=available)
    # `make_mesh` refuses GPUs of several machines.
    return Mesh(np.reshape(available[: math.prod(shape)], shape), tuple(sizes))


def local_devices(mesh: Mesh | None) -> list[jax.Device]:
    return [default_device()] if mesh is None else mesh.local_devices


def auto_mesh(mesh: Mesh | None) -> Mesh | None:
    """The same devices and axes, with XLA placing the communication."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh is {mesh!r}; pass a jax.sharding.Mesh, as jax.make_mesh gives")
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def use_mesh(mesh: Mesh | None) -> AbstractContextManager[Any]:
    """Makes `mesh`, or no mesh at all, the ambient one, whatever the caller has set."""
    try:
        return jax.set_mesh(mesh)
    except ValueError:  # Inside a trace, where the devices are already settled.
        if mesh is None or jax.sharding.get_abstract_mesh().manual_axes:
            return nullcontext()
        return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


@contextmanager
def use_devices(mesh: Mesh | None, weights: Any) -> Iterator[None]:
    """Computes on `mesh` or, without one, on the device that holds `weights`."""
    leaf = next(iter(jax.tree.leaves(weights)), None)
    held = None if mesh or isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    device = next(iter(held.device_set)) if isinstance(held, SingleDeviceSharding) else None
    with use_mesh(mesh), jax.default_device(device or jax.config.jax_default_device):
        yield


def call_on_mesh(mesh: Mesh | None, function: Callable[..., Any], *args: Any, out: Any) -> Any:
    """Calls `function` with Auto axes, also from a caller's `jit` over Explicit ones.

    The first argument holds the weights. `out(the caller's mesh)` partitions the results there.
    """
    ambient = jax.sharding.get_abstract_mesh()
    if ambient.explicit_axes and any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(args)):
        return jax.sharding.auto_axes(function, out_sharding=out(ambient))(*args)
    with use_devices(mesh, args[0]):
        return function(*args)
