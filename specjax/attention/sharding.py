"""Splits attention's heads and rows over a mesh."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

MODEL_AXIS_NAMES = ("model", "tp", "tensor")


def _in_context(mesh: Mesh) -> Mesh | AbstractMesh:
    """Inside a `shard_map`, the mesh as seen from there."""
    ambient = jax.sharding.get_abstract_mesh()
    return ambient if ambient.manual_axes else mesh


def _free_axes(mesh: Mesh | None) -> list[str]:
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return [] if mesh is None else [name for name in mesh.axis_names if name not in manual]


def _if_dividing(mesh: Mesh | None, axes: list[str], size: int) -> tuple[str, ...] | None:
    if mesh is None or not axes or size % math.prod(mesh.shape[name] for name in axes):
        return None
    return tuple(axes)


def head_axes(mesh: Mesh | None, kv_heads: int) -> tuple[str, ...] | None:
    """The mesh axes that heads are split over; None if they are replicated."""
    return _if_dividing(mesh, [a for a in _free_axes(mesh) if a in MODEL_AXIS_NAMES], kv_heads)


def heads_per_device(mesh: Mesh | None, kv_heads: int) -> int:
    axes = head_axes(mesh, kv_heads) or ()
    return kv_heads // math.prod(mesh.shape[axis] for axis in axes) if mesh else kv_heads


def row_axes(mesh: Mesh | None, rows: int) -> tuple[str, ...] | None:
    """The mesh axes that a batch's rows are split over; None if they are replicated."""
    return _if_dividing(mesh, [a for a in _free_axes(mesh) if a not in MODEL_AXIS_NAMES], rows)


def constrain(array: jax.Array, mesh: Mesh | None, spec: P) -> jax.Array:
    """`with_sharding_constraint`, also without a mesh or inside a `shard_map`."""
    if mesh is None or not _free_axes(mesh):
        return array
    return jax.lax.with_sharding_constraint(array, NamedSharding(_in_context(mesh), spec))


def per_device(
    function: Callable[..., Any], mesh: Mesh | None, in_specs: Any, out_specs: Any
) -> Callable[..., Any]:
    """Runs `function` on each device's own shards, since XLA cannot partition a kernel."""
    if mesh is None or not _free_axes(mesh):
        return function
    context = _in_context(mesh)
    mapped = jax.shard_map(
        function,
        mesh=context,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=set(_free_axes(mesh)),
        check_vma=False,
    )
    if not context.explicit_axes:
        return mapped
    # On Explicit axes, shard_map moves no input by itself.
    shardings = jax.tree.map(lambda spec: NamedSharding(context, spec), in_specs)
    return lambda *args: mapped(*jax.sharding.reshard(args, shardings))


def mesh_of(*arrays: jax.Array) -> Any:
    """The mesh of several devices that the arrays are on, if any. They may be traced."""
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((mesh for mesh in meshes if mesh.size > 1), None)


def vary_like(arrays: Any, others: Any) -> Any:
    """Inside a `shard_map` that checks it, types `arrays` as varying wherever `others` do."""

    def varying(array: jax.Array) -> frozenset[str]:
        return jax.typeof(array).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(others)))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes - varying(x)), to="varying"), arrays)
