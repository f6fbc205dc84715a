"""A step of the Qwen3-8B recipe under the H100 compiler."""

import json
import math

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from specjax.checkpoints import abstract_model
from specjax.drafters.learned import DrafterConfig
from specjax.hardware import LARGE_PRODUCTS
from specjax.training import read_config
from specjax.training.networks import new_network
from specjax.training.objectives import Batch, create_objective
from specjax.training.optimizer import create_optimizer
from specjax.training.packing import pack
from specjax.training.teacher import Teacher, target_states
from specjax.training.trainer import Frozen, Programs, TrainState
from tests.gpus.harness import compile_for_h100
from tests.support import ROOT, shared_file

USABLE_BYTES = 0.75 * 80e9  # What JAX takes of the card by default.


def training_step(mesh, target_config, changes):
    """The target's pass, the gradient and the update, as one program."""
    recipe = read_config(ROOT / "configs/qwen3-8b-gpu.yaml")
    assert recipe.sequence_length == 8192
    target = abstract_model(target_config, mesh=mesh)
    options = recipe.drafter.options | changes
    drafter = DrafterConfig.for_target(target.config, recipe.drafter.kind, **options)
    ids = np.arange(drafter.draft_vocab_size)
    network = jax.eval_shape(lambda target: new_network(drafter, target, 0, ids), target)
    everywhere = NamedSharding(mesh, PartitionSpec())
    network = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=everywhere), network
    )
    graph, weights, buffers = nnx.split(network, nnx.Param, ...)
    objective = create_objective(recipe.loss, drafter)
    optimizer = create_optimizer(recipe.optimizer, lambda _: 1e-3, target.dtype)
    programs = Programs(objective, optimizer, weights, single_pass=False)
    packed = pack([], recipe.sequence_length)
    slots = objective.choose_slots(packed, np.random.default_rng(0))
    totals = slots.mask.sum(axis=0, dtype=np.float32)
    batch = Batch(*jax.tree.map(lambda leaf: leaf[None], (packed, slots)), totals)

    # Only the outermost function may have compiler options.
    run_target, accumulate, update = (
        program.__wrapped__ for program in (target_states, programs.accumulate, programs.update)
    )

    def step(state, gradient, frozen, batch):
        states = run_target(frozen.teacher.model, batch.packed, drafter.taps)
        gradient, metrics = accumulate(gradient, state.weights, frozen, batch, states)
        return update(state, gradient), metrics

    state = TrainState(weights, jax.eval_shape(optimizer.init, weights))
    frozen = Frozen(jax.eval_shape(Teacher.of, target, ids), graph, buffers)
    return step, (state, weights, frozen, batch), (0, 1)


def compile_step(target_changes, drafter_changes):
    config = json.loads(shared_file("configs/Qwen3-8B.json").read_text()) | target_changes
    report = compile_for_h100(
        training_step, config, drafter_changes, mesh_shape={"data": 1}, options=LARGE_PRODUCTS
    )
    assert report.thunks["CustomCall"] and not report.spilled_bytes
    return report, jax.tree.leaves(abstract_model(config))


def test_a_shallow_step_compiles_and_updates_in_place():
    report, _ = compile_step({"num_hidden_layers": 1}, {"num_layers": 1, "taps": [0, 1]})
    layer_weights = 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)
    assert report.aliased_bytes > 3 * 4 * layer_weights
    assert report.temporary_bytes < 4 * 2**30


@pytest.mark.slow
def test_the_whole_step_fits_one_card():
    report, target = compile_step({}, {})
    heads = 2 * 32_000 * 4096 * 2
    target_bytes = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in target) + heads
    print(f"{target_bytes=:,} {report.aliased_bytes=:,} {report.temporary_bytes=:,}")
    assert target_bytes + report.aliased_bytes + report.temporary_bytes < USABLE_BYTES
