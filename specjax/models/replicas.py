"""Data-parallel replicas, and the agreement between the hosts that drive them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from specjax.models.sharding import axes_size, data_axes, use_mesh


def spans_hosts(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


def agree(mesh: Mesh | None, value: Any) -> Any:
    """Process 0's number or list of numbers, for what depends on a clock, chance or memory."""
    if not spans_hosts(mesh):
        return value
    # Sent as words, since JAX would narrow 64-bit numbers.
    array = np.array([value])
    with use_mesh(None):
        words = multihost_utils.broadcast_one_to_all(array.view(np.uint32))
    return np.asarray(words).view(array.dtype)[0].tolist()


def replica_axes(mesh: Mesh | None) -> tuple[str, ...]:
    """The mesh axes over which rows are split. Each replica has its own rows and pages."""
    return () if mesh is None else tuple(a for a in data_axes(mesh) if mesh.shape[a] > 1)


def count_replicas(mesh: Mesh | None) -> int:
    return axes_size(mesh, replica_axes(mesh))


def across_replicas(program: Callable[..., Any], mesh: Mesh | None) -> Callable[..., Any]:
    """Runs `program(shared, *own)` on each replica. Its `own` and results gain a first axis."""
    axes = replica_axes(mesh)

    @partial(
        jax.shard_map,
        mesh=mesh,
        in_specs=(P(), P(axes)),
        out_specs=P(axes),
        axis_names=set(axes),
        check_vma=False,
    )
    def on_replica(shared: Any, own: Any) -> Any:
        own = jax.tree.map(lambda x: x[0], _restore_empty(own))
        results = program(_restore_empty(shared), *own)
        return _hide_empty(jax.tree.map(lambda x: x[None], results))

    def everywhere(shared: Any, *own: Any) -> Any:
        return _restore_empty(on_replica(*_hide_empty((shared, own))))

    return everywhere


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Empty:
    """Stands for an array without elements, on which XLA's partitioner crashes in a shard_map."""

    shape: tuple[int, ...]
    dtype: Any


def _hide_empty(tree: Any) -> Any:
    return jax.tree.map(lambda x: x if x.size else _Empty(x.shape, x.dtype), tree)


def _restore_empty(tree: Any) -> Any:
    def is_empty(node: Any) -> bool:
        return isinstance(node, _Empty)

    return jax.tree.map(
        lambda x: jnp.zeros(x.shape, x.dtype) if is_empty(x) else x, tree, is_leaf=is_empty
    )
