"""The compiled programs of training, and the state that they update."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PyTree

from specjax.drafters.learned import DraftNetwork
from specjax.hardware import LARGE_PRODUCTS
from specjax.models import Decoder
from specjax.models.replicas import count_replicas
from specjax.models.sharding import data_axes
from specjax.training.metrics import Metrics
from specjax.training.objectives import Batch, Objective
from specjax.training.packing import Corpus, Pack
from specjax.training.teacher import StateCache, TargetStates, Teacher


class TrainState(NamedTuple):
    weights: nnx.State
    optimizer: optax.OptState


class Frozen(NamedTuple):
    """All that a pass reads and no update changes."""

    teacher: Teacher
    graph: nnx.GraphDef
    buffers: nnx.State


def _loss(
    objective: Objective, weights: nnx.State, frozen: Frozen, batch: Batch, states: TargetStates
) -> tuple[Float[Array, ""], Metrics]:
    network = nnx.merge(frozen.graph, weights, frozen.buffers)
    loss, metrics = objective.loss(network, frozen.teacher, batch, states)
    # A pass's loss is its share of the update's, and so is its count.
    share = batch.slots.mask.sum() / jnp.maximum(batch.totals.sum(), 1)
    return loss, {"loss": jnp.stack([loss, share])} | metrics


class Programs:
    """`accumulate` and `update` make a step. They keep each array in the sharding it came in.

    In steps of a `single_pass`, each gradient just overwrites the one before.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: optax.GradientTransformation,
        weights: nnx.State,
        single_pass: bool,
    ) -> None:
        placement = jax.tree.map(lambda leaf: leaf.sharding, weights)
        first = jax.tree.leaves(placement)[0]
        replicated = (
            first.update(spec=PartitionSpec()) if isinstance(first, NamedSharding) else first
        )
        moments = optax.tree_map_params(
            optimizer,
            lambda leaf, sharding: leaf if isinstance(leaf, optax.MaskedNode) else sharding,
            jax.eval_shape(optimizer.init, weights),
            placement,
            transform_non_params=lambda _: replicated,
            is_leaf=lambda leaf: isinstance(leaf, optax.MaskedNode),
        )
        state_placement = TrainState(placement, moments)

        jit = functools.partial(jax.jit, compiler_options=LARGE_PRODUCTS)

        @jit(donate_argnums=0, out_shardings=(state_placement, placement))
        def start(weights: nnx.State) -> tuple[TrainState, nnx.State]:
            return TrainState(weights, optimizer.init(weights)), optax.tree.zeros_like(weights)

        @jit(donate_argnums=0, keep_unused=True, out_shardings=(placement, replicated))
        def accumulate(gradient: nnx.State, *inputs: Any) -> tuple[nnx.State, Metrics]:
            part, metrics = jax.grad(_loss, argnums=1, has_aux=True)(objective, *inputs)
            return part if single_pass else optax.tree.add(gradient, part), metrics

        @jit(donate_argnums=(0, 1), out_shardings=(state_placement, placement, replicated))
        def update(state: TrainState, gradient: nnx.State) -> tuple[TrainState, nnx.State, Array]:
            change, moments = optimizer.update(gradient, state.optimizer, state.weights)
            state = TrainState(optax.apply_updates(state.weights, change), moments)
            cleared = gradient if single_pass else optax.tree.zeros_like(gradient)
            return state, cleared, optax.tree.norm(gradient)

        @jit(out_shardings=replicated)
        def evaluate(*inputs: Any) -> Metrics:
            return _loss(objective, *inputs)[1]

        self.replicated = replicated
        self.start, self.accumulate, self.update = start, accumulate, update
        self.evaluate = evaluate


class Trainer:
    """A drafter in training. A step is `accumulate` over its sequences, then `update`."""

    def __init__(
        self,
        network: DraftNetwork,
        target: Decoder,
        corpus: Corpus,
        objective: Objective,
        optimizer: optax.GradientTransformation,
        batch_size: int,
        reuse_bytes: int,
    ) -> None:
        graph, weights, buffers = nnx.split(network, nnx.Param, ...)  # type: ignore[misc]
        self._frozen = Frozen(Teacher.of(target, network.draft_token_ids), graph, buffers)
        self._corpus, self._objective = corpus, objective
        self._states = StateCache(target, network.config.taps, reuse_bytes)
        self.batch_size, self._replicas = batch_size, count_replicas(target.mesh)
        self._programs = Programs(objective, optimizer, weights, batch_size == self._replicas)
        self.state, self._gradient = self._programs.start(weights)

    @property
    def network(self) -> DraftNetwork:
        return nnx.merge(self._frozen.graph, self.state.weights, self._frozen.buffers)

    def accumulate(self, packs: Sequence[Pack], rng: np.random.Generator) -> Metrics:
        """Finds the gradient of the mean loss over a step's `batch_size` packs."""
        results = []
        for batch, states in self._passes(packs, rng):
            self._gradient, metrics = self._programs.accumulate(
                self._gradient, self.state.weights, self._frozen, batch, states
            )
            results.append(metrics)
        return _pooled(results)

    def update(self) -> float:
        """Applies the gradient, and returns its norm before clipping."""
        self.state, self._gradient, norm = self._programs.update(self.state, self._gradient)
        return float(norm)

    def evaluate(self, packs: Sequence[Pack], rng: np.random.Generator) -> Metrics:
        evaluate = functools.partial(self._programs.evaluate, self.state.weights, self._frozen)
        return _pooled([evaluate(*inputs) for inputs in self._passes(packs, rng)])

    def _passes(
        self, packs: Sequence[Pack], rng: np.random.Generator
    ) -> Iterator[tuple[Batch, TargetStates]]:
        """The packs, one to each data replica at a time. Empty ones fill up the last pass."""
        replicas = self._replicas
        packs = [*packs, *[()] * (-len(packs) % replicas)]
        sequences = [self._corpus.read(members) for members in packs]
        slots = [self._objective.choose_slots(sequence, rng) for sequence in sequences]
        totals = np.sum([chosen.mask.sum(axis=0) for chosen in slots], axis=0, dtype=np.float32)
        for start in range(0, len(packs), replicas):
            rows = slice(start, start + replicas)
            batch = Batch(self._stacked(sequences[rows]), self._stacked(slots[rows]), totals)
            yield batch, self._states.states(packs[rows], batch.packed)

    def _stacked(self, rows: Sequence[PyTree]) -> PyTree:
        mesh = self._frozen.teacher.model.mesh
        # Always a stated place: arrays that come with one and without would compile apart.
        sharding = self._programs.replicated
        if mesh:
            sharding = NamedSharding(mesh, PartitionSpec(data_axes(mesh)))
        return jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *rows), sharding)


def _pooled(results: Sequence[Metrics]) -> Metrics:
    return jax.tree.map(lambda *pairs: np.sum(pairs, axis=0), *jax.device_get(results))
