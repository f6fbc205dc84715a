"""The engine's own decode program, compiled for devices that need not be present."""

import jax
import numpy as np

from specjax.attention import PAGE_SIZE
from specjax.decoding.budget import free_prices
from specjax.decoding.pages import PagePool
from specjax.decoding.programs import (
    across_replicas,
    count_replicas,
    jit_program,
    start_program,
    step_program,
)
from specjax.decoding.replica import Limits, Replica
from specjax.decoding.shapes import fixed_shape
from specjax.decoding.step import Controls
from specjax.drafters import StateSizes
from specjax.sampling import SamplingBatch


def abstract_step(model, drafter, *, rows=1, drafts=31, pages=1024, length=2048):
    """The loop of steps, its arguments and the donated one. `model` is abstract and has a mesh."""
    mesh, shape = model.mesh, fixed_shape(rows, drafts if drafter else 0)
    weights, structure = jax.tree.flatten((model, drafter))
    replica = Replica(PagePool(pages, PAGE_SIZE), Limits(length, drafts, 128, 1))
    inputs = (
        replica.rows([], SamplingBatch.stack([None] * rows), length),
        Controls(free_prices(shape), np.int32(1), np.True_),
    )
    if (replicas := count_replicas(mesh)) > 1:
        inputs = jax.tree.map(lambda x: np.stack([x] * replicas), inputs)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        start = start_program(StateSizes(rows, pages, PAGE_SIZE), None)
        started = jit_program(start, structure, None, mesh).lower(weights, None, ()).compile()
    step = across_replicas(step_program(shape, None, mesh), mesh)
    return step, (model, drafter, started.out_info[0], inputs), 2
