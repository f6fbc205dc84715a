"""The training-time test, which skips rows and works in chunks, against its plain definition."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from specjax.drafters.learned import Documents, DrafterConfig
from specjax.training.config import LossSettings
from specjax.training.losses import Comparison
from specjax.training.networks import new_network
from specjax.training.objectives import Batch, create_objective
from specjax.training.packing import pack
from specjax.training.store import Document
from specjax.training.teacher import TargetStates, Teacher
from tests.learned.cases import golden_target

# Two sequences of documents, with gaps, documents shorter than a chain, and padding.
LOSS_MASKS = [["0001111001011", "1", "01", "0011111"], ["0000000000111", "111"]]
LENGTH = 25


def random_inputs(objective, width):
    rng = np.random.default_rng(0)
    sequences = [
        pack(
            [Document(rng.integers(95, size=len(m)), np.array([*m]) == "1") for m in masks], LENGTH
        )
        for masks in LOSS_MASKS
    ]
    rows = [(packed, objective.choose_slots(packed, rng)) for packed in sequences]
    packed, slots = jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
    *tapped, last = np.float32(rng.normal(size=(len(objective.drafter.taps) + 1, 2, LENGTH, width)))
    return Batch(packed, slots, slots.mask.sum(axis=(0, 1))), TargetStates(np.stack(tapped), last)


def plain_loss(settings, network, teacher, batch, states):
    packed, total = batch.packed, 0
    docs = Documents(*packed[:3], states.tapped)
    for step, hidden in enumerate(network.unroll(teacher.model, docs, settings.ttt_steps)):
        rows, read = slice(-step - 1), slice(step + 1, None)
        same_document = packed.document_ids[:, rows] == packed.document_ids[:, read]
        counted = packed.loss_mask[:, read] & same_document
        logits = network.logits(teacher.head, hidden[:, rows])
        losses = Comparison(logits, teacher.logits(states.last[:, read])).loss(settings.terms)
        total += settings.ttt_step_decay**step * jnp.mean(losses, where=counted)
    return total


@pytest.mark.parametrize(
    ("kind", "options", "steps", "chunk"),
    [
        ("eagle3", {"num_layers": 2, "sliding_window": 4}, 2, 5),
        ("multi_layer_eagle", {"num_layers": 1}, 2, 5),
        pytest.param("eagle3", {}, 1, 64, marks=pytest.mark.slow),
        pytest.param("eagle3", {}, 4, 3, marks=pytest.mark.slow),
    ],
)
def test_the_loss_and_its_gradient_are_those_of_all_rows_at_once(kind, options, steps, chunk):
    target, settings = golden_target(), LossSettings(ttt_steps=steps)
    drafter = DrafterConfig.for_target(target.config, kind, **options)
    objective = create_objective(settings, drafter)
    objective = dataclasses.replace(objective, chunk_logits=700, chunk_chains=chunk)
    graph, weights, rest = nnx.split(new_network(drafter, target, 0, None), nnx.Param, ...)
    inputs = Teacher.of(target, None), *random_inputs(objective, target.config.hidden_size)

    def with_gradient(loss):
        def of_weights(weights, *inputs):
            return loss(nnx.merge(graph, weights, rest), *inputs)

        return jax.tree.leaves(jax.jit(jax.value_and_grad(of_weights))(weights, *inputs))

    found = with_gradient(lambda *arguments: objective.loss(*arguments)[0])
    for ours, plain in zip(
        found, with_gradient(lambda *arguments: plain_loss(settings, *arguments))
    ):
        assert plain.any()
        np.testing.assert_allclose(ours, plain, atol=1e-4 * np.abs(plain).max())
