"""The functions that an engine compiles, and how they are spread over a mesh."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from specjax.attention import PagedCache
from specjax.decoding.selection import select_drafts
from specjax.decoding.shapes import StepShape
from specjax.decoding.step import Outcome, State, draft_context, run_steps
from specjax.drafters import StateSizes
from specjax.hardware import compiler_options
from specjax.models import Decoder
from specjax.models.sharding import axes_size, data_axes

# (target, drafter, state, one replica's inputs) -> (state, that replica's outputs)
Program = Callable[[Decoder, Any, Any, Any], tuple[State, Any]]


def replica_axes(mesh: Mesh | None) -> tuple[str, ...]:
    """The mesh axes over which rows are split. Each replica has its own rows and pages."""
    return () if mesh is None else tuple(a for a in data_axes(mesh) if mesh.shape[a] > 1)


def count_replicas(mesh: Mesh | None) -> int:
    return axes_size(mesh, replica_axes(mesh))


def start_program(sizes: StateSizes, attention: str | None) -> Program:
    """Makes the empty state."""

    def start(target: Decoder, drafter: Any, *_: Any) -> tuple[State, Any]:
        cache = target.init_cache(sizes.num_pages, sizes.page_size, attention)
        return State(cache, drafter.init_state(sizes) if drafter else ()), ()

    return start


def across_replicas(program: Program, mesh: Mesh | None) -> Program:
    """Runs `program` on every replica. State, inputs and outputs gain a first axis for them."""
    axes = replica_axes(mesh)
    if not axes:
        return program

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
        results = program(*_restore_empty(shared), *own)
        return _hide_empty(jax.tree.map(lambda x: x[None], results))

    def everywhere(target: Decoder, drafter: Any, *own: Any) -> Any:
        return _restore_empty(on_replica(*_hide_empty(((target, drafter), own))))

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


def step_program(shape: StepShape, verifier: str | None, mesh: Mesh | None) -> Program:
    def steps(target: Decoder, drafter: Any, state: State, inputs: Any) -> tuple[State, Outcome]:
        rows, controls = inputs
        return run_steps(
            shape, verifier, target, drafter, state, rows, controls, replica_axes(mesh)
        )

    return steps


def propose_program(shape: StepShape) -> Program:
    """Stops after the first stage of a step."""

    def propose(target: Decoder, drafter: Any, state: State, inputs: Any) -> tuple[State, Any]:
        rows, controls = inputs
        context = draft_context(shape, target, rows, controls)
        proposed, after = drafter.get_spec_proposals(state.drafter, context, shape.drafts)
        selected, _ = select_drafts(proposed, context, controls.prices)
        # Greedy drafts are drawn from no distribution.
        return State(state.cache, after), replace(selected, proposal_probs=None)

    return propose


def seat_program(_: Decoder, drafter: Any, state: State, inputs: Any) -> tuple[State, Any]:
    """Clears seats, and copies one page in every cache, those of drafters included."""
    seats, (source, target) = inputs

    def is_cache(node: Any) -> bool:
        return isinstance(node, PagedCache)

    state = jax.tree.map(
        lambda node: node.copy_pages(source, target) if is_cache(node) else node,
        state,
        is_leaf=is_cache,
    )
    return State(state.cache, drafter.reset_rows(state.drafter, seats) if drafter else ()), ()


def jit_program(program: Program, structure: Any, state: State | None, mesh: Mesh | None) -> Any:
    """`program` as a function of flat weights, donated state that is placed as `state`, and inputs.

    `structure` is the tree structure of the pair of target and drafter.
    """

    def call(weights: list[jax.Array], state: State, inputs: Any) -> Any:
        target, drafter = structure.unflatten(weights)
        return across_replicas(program, mesh)(target, drafter, state, inputs)

    placement: dict[str, Any] = {}
    if mesh is not None:
        everywhere, as_now = NamedSharding(mesh, P()), jax.tree.map(lambda x: x.sharding, state)
        placement = {
            "in_shardings": (None, as_now, everywhere),
            "out_shardings": (as_now, everywhere),
        }
    return jax.jit(call, donate_argnums=1, compiler_options=compiler_options(), **placement)
