"""The device side of an engine: its state, and the calls of its programs."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from specjax.attention.layer_state import is_layer_state
from specjax.decoding.programs import ADMIT, START, TIMED_PASS, Key, Programs
from specjax.decoding.sizes import StepShape
from specjax.decoding.step import Rows
from specjax.drafters import Mixture
from specjax.models import Decoder
from specjax.models.replicas import spans_hosts
from specjax.sampling import SamplingBatch, SamplingNeeds

Arrival = tuple[int, int, Sequence[int], tuple[int, ...]]
"""A replica, a seat, its tokens, and the fields of `Arrivals` from `prompt_lengths` on."""


class Weights(NamedTuple):
    """One version of the target. Flattened once, since walking the modules takes milliseconds."""

    version: int
    model: Decoder
    arrays: list[jax.Array]


class Runner:
    """Only the scheduler's thread calls programs."""

    def __init__(self, programs: Programs) -> None:
        self.programs, self._settings = programs, programs.blank_settings()
        self._uploaded: dict[SamplingNeeds, dict[str, jax.Array]] = {}
        self.state: list[jax.Array | None] = []

    def has_cache(self) -> bool:
        return any(array is not None for array in self.state[:1])

    def weights(self, version: int, model: Decoder, drafter: Mixture | None) -> Weights:
        devices, everywhere = self.programs.placement.device_set, self.programs.placement
        arrays = [
            x
            if isinstance(x, jax.Array) and x.sharding.device_set == devices
            else _upload(x, everywhere)
            for x in jax.tree.leaves((model, drafter))
        ]
        return Weights(version, model, arrays)

    def release(self, *, keep_learned: bool) -> None:
        """Frees the pages and the rows' text. The next admission makes whatever is missing."""
        if not (keep_learned and self.state):
            self.state = []
            return
        state = jax.tree.unflatten(jax.tree.structure(self.programs.abstract_state()), self.state)
        kept = jax.tree.map(
            lambda x: None if is_layer_state(x) else x, state.drafter, is_leaf=is_layer_state
        )
        learned = set(map(id, jax.tree.leaves(kept)))
        self.state = [array if id(array) in learned else None for array in self.state]

    def set_settings(self, replica: int, seat: int, settings: SamplingBatch) -> None:
        for name in self._settings.set(replica * (self.programs.sizes.rows + 1) + seat, settings):
            for uploaded in self._uploaded.values():
                uploaded.pop(name, None)

    def admit(self, weights: Weights, arrivals: Sequence[Arrival]) -> None:
        if not self.has_cache():
            kept, (fresh, _) = self.state, self.programs.ready[START](weights.arrays, [], ())
            self.state = [new if old is None else old for old, new in zip(kept or fresh, fresh)]
        groups, entries = [self.programs.blank_arrivals()], Counter[int]()
        _, count, block = groups[0].tokens.shape
        for replica, seat, tokens, rest in arrivals:
            for start in range(0, len(tokens), block):
                start = min(start, self.programs.sizes.max_length - block)
                group, index = divmod(entries[replica], count)
                entries[replica] += 1
                if group == len(groups):
                    groups.append(self.programs.blank_arrivals())
                for column, number in zip(groups[group], (seat, start, len(tokens), *rest)):
                    column[replica, index] = number
                part = tokens[start : start + block]
                groups[group].tokens[replica, index, : len(part)] = part
        for new in groups:
            self._call(ADMIT, weights, self._send(new))

    def launch(self, shape: StepShape, weights: Weights, rows: Rows) -> Any:
        """Starts a step, and returns its outputs without waiting for them."""
        programs, uploaded = self.programs, self._uploaded.setdefault(shape.needs, {})
        for name, column in self._settings.columns(shape.needs).items():
            if name not in uploaded:
                uploaded[name] = _upload(programs.by_seat(column), programs.by_replica)
        settings = programs.as_settings(uploaded, shape.needs)
        return self._call(shape, weights, settings, self._send(rows))

    def fetch(self, outputs: Any) -> Any:
        return jax.device_get(outputs)

    def time_pass(self, weights: Weights, tokens: int) -> float:
        program, started = self.programs.ready[TIMED_PASS], time.perf_counter()
        jax.block_until_ready(program(weights.arrays, [], (np.array([[tokens]], np.int32),)))
        return time.perf_counter() - started

    def _call(self, key: Key, weights: Weights, *inputs: Any) -> Any:
        self.state, outputs = self.programs.ready[key](weights.arrays, self.state, inputs)
        return outputs

    def _send(self, inputs: Any) -> Any:
        """Each device gets its own replica's part. On one host, the call itself does that."""
        if not spans_hosts(self.programs.mesh):
            return inputs
        return jax.tree.map(lambda array: _upload(array, self.programs.by_replica), inputs)


def _upload(array: Any, sharding: Sharding) -> jax.Array:
    """Every host has the same values, which `jax.device_put` would stop to check."""
    array = np.array(array, jax.typeof(array).dtype)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
