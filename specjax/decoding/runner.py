"""The device side of an engine: its state, and the calls of its programs."""

import time
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from specjax.decoding.programs import ADMIT, START, TIMED_PASS, Key, Programs
from specjax.decoding.sizes import StepShape
from specjax.decoding.step import Rows, is_paged
from specjax.drafters import Mixture
from specjax.models import Decoder
from specjax.sampling import SamplingBatch, SamplingNeeds
from specjax.sampling.table import SettingsTable

Arrival = tuple[int, Sequence[int], tuple[int, int, int, int]]
"""A seat, its tokens, and the fields of `Arrivals` from `prompt_lengths` to `own_pages`."""


class Weights(NamedTuple):
    """One version of the target. Flattened once, since walking the modules takes milliseconds."""

    version: int
    model: Decoder
    arrays: list[jax.Array]


class Runner:
    """Only the scheduler's thread calls programs. Lists have one entry for each replica."""

    def __init__(self, programs: Programs) -> None:
        self.programs, self._replicas = programs, programs.sizes.replicas
        self._settings = SettingsTable(self._replicas * (programs.sizes.rows + 1))
        self._uploaded: dict[SamplingNeeds, dict[str, jax.Array]] = {}
        self.state: list[jax.Array | None] = []

    def weights(self, version: int, model: Decoder, drafter: Mixture | None) -> Weights:
        devices = self.programs.placement.device_set
        arrays = [
            x if isinstance(x, jax.Array) and x.sharding.device_set == devices else self._upload(x)
            for x in jax.tree.leaves((model, drafter))
        ]
        return Weights(version, model, arrays)

    def release(self, *, keep_learned: bool) -> None:
        """Frees the pages and the rows' text. The next admission makes whatever is missing."""
        if not (keep_learned and self.state):
            self.state = []
            return
        state = jax.tree.unflatten(jax.tree.structure(self.programs.abstract_state()), self.state)
        kept = jax.tree.map(lambda x: None if is_paged(x) else x, state.drafter, is_leaf=is_paged)
        learned = set(map(id, jax.tree.leaves(kept)))
        self.state = [array if id(array) in learned else None for array in self.state]

    def set_settings(self, replica: int, seat: int, settings: SamplingBatch) -> None:
        for name in self._settings.set(replica * (self.programs.sizes.rows + 1) + seat, settings):
            for uploaded in self._uploaded.values():
                uploaded.pop(name, None)

    def admit(self, weights: Weights, arrivals: Sequence[Sequence[Arrival]]) -> None:
        if not self.state or self.state[0] is None:
            kept, (fresh, _) = self.state, self.programs.ready[START](weights.arrays, [], ())
            self.state = [new if old is None else old for old, new in zip(kept or fresh, fresh)]
        count, block = self.programs.blank_arrivals().tokens.shape
        entries = [
            [
                ((seat, start, len(tokens), *rest), tokens[start : start + block])
                for seat, tokens, rest in own
                for start in range(0, len(tokens), block)
            ]
            for own in arrivals
        ]
        for first in range(0, max(map(len, entries)), count):
            groups = [self.programs.blank_arrivals() for _ in entries]
            for group, own in zip(groups, entries):
                for index, (numbers, tokens) in enumerate(own[first : first + count]):
                    for column, number in zip(group, numbers):
                        column[index] = number
                    group.tokens[index, : len(tokens)] = tokens
            self._call(ADMIT, weights, self._join(groups))

    def launch(self, shape: StepShape, weights: Weights, rows: Sequence[Rows]) -> Any:
        """Starts a step, and returns its outputs without waiting for them."""
        uploaded = self._uploaded.setdefault(shape.needs, {})
        replicas = (self._replicas,) if self._replicas > 1 else ()
        for name, column in self._settings.columns(shape.needs).items():
            if name not in uploaded:
                uploaded[name] = self._upload(column.reshape(*replicas, -1, *column.shape[1:]))
        settings = self.programs.as_settings(uploaded, shape.needs)
        return self._call(shape, weights, settings, self._join(rows))

    def fetch(self, outputs: Any) -> list[Any]:
        outputs = jax.device_get(outputs)
        if self._replicas == 1:
            return [outputs]
        return [jax.tree.map(itemgetter(index), outputs) for index in range(self._replicas)]

    def time_pass(self, weights: Weights, tokens: int) -> float:
        program, started = self.programs.ready[TIMED_PASS], time.perf_counter()
        jax.block_until_ready(program(weights.arrays, [], (np.array([tokens], np.int32),)))
        return time.perf_counter() - started

    def _call(self, key: Key, weights: Weights, *inputs: Any) -> Any:
        self.state, outputs = self.programs.ready[key](weights.arrays, self.state, inputs)
        return outputs

    def _join(self, inputs: Sequence[Any]) -> Any:
        return jax.tree.map(lambda *x: np.stack(x), *inputs) if self._replicas > 1 else inputs[0]

    def _upload(self, array: Any) -> jax.Array:
        """Every host has the same values, which `jax.device_put` would stop to check."""
        array = np.array(array, jax.typeof(array).dtype)
        return jax.make_array_from_callback(array.shape, self.programs.placement, array.__getitem__)
