"""The functions that an engine compiles, and how they are spread over a mesh."""

from collections.abc import Callable
from typing import Any

import jax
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

    def on_replica(target: Decoder, drafter: Any, *own: Any) -> Any:
        results = program(target, drafter, *jax.tree.map(lambda x: x[0], own))
        return jax.tree.map(lambda x: x[None], results)

    return jax.shard_map(
        on_replica,
        mesh=mesh,
        in_specs=(P(), P(), P(axes), P(axes)),
        out_specs=P(axes),
        axis_names=set(axes),
        check_vma=False,
    )


def step_program(shape: StepShape, verifier: str | None, mesh: Mesh | None) -> Program:
    def steps(target: Decoder, drafter: Any, state: State, inputs: Any) -> tuple[State, Outcome]:
        return run_steps(shape, verifier, target, drafter, state, *inputs, replica_axes(mesh))

    return steps


def propose_program(shape: StepShape) -> Program:
    """Stops after the first stage of a step."""

    def propose(target: Decoder, drafter: Any, state: State, inputs: Any) -> tuple[State, Any]:
        rows, controls = inputs
        context = draft_context(shape, target, rows, controls)
        proposed, after = drafter.get_spec_proposals(state.drafter, context, shape.drafts)
        return State(state.cache, after), select_drafts(proposed, context, controls.prices)[0]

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

    placement = {}
    if mesh is not None:
        everywhere, as_now = NamedSharding(mesh, P()), jax.tree.map(lambda x: x.sharding, state)
        placement = {
            "in_shardings": (None, as_now, everywhere),
            "out_shardings": (as_now, everywhere),
        }
    return jax.jit(call, donate_argnums=1, compiler_options=compiler_options(), **placement)
