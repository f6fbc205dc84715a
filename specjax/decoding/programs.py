"""An engine's compiled programs: from disk if they are there, and otherwise on other threads."""

import threading
from collections.abc import Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from specjax.attention import RaggedBatch
from specjax.decoding.budget import TIMED_TOKENS
from specjax.decoding.sizes import EngineSettings, Sizes, StepShape
from specjax.decoding.step import Arrivals, Rows, State, admit, empty_state, step, with_live_blocks
from specjax.drafters import Mixture
from specjax.hardware import compiler_options
from specjax.models import Decoder
from specjax.models.replicas import across_replicas, replica_axes, spans_hosts
from specjax.runtime.compile_queue import CompileQueue
from specjax.runtime.disk_cache import fingerprint, open_folder
from specjax.sampling import SamplingBatch, SamplingNeeds
from specjax.sampling.table import SettingsTable

START, ADMIT, TIMED_PASS = "start", "admit", "timed pass"
Key = StepShape | str

_ARRIVAL_TOKENS = 2048


class Programs(CompileQueue):
    """Each is called with flat weights, flat state that it takes over, and one tuple of inputs.

    Inputs and outputs have a first axis of replicas. Only shapes are kept of `target` and
    `drafter`, so they may be abstract.
    """

    def __init__(
        self, target: Decoder, drafter: Mixture | None, sizes: Sizes, settings: EngineSettings
    ) -> None:
        super().__init__()
        self.mesh, self.sizes, self._settings = target.mesh, sizes, settings
        self.placement = self.by_replica = jax.tree.leaves(target)[0].sharding
        if self.mesh is not None:
            self.placement = NamedSharding(self.mesh, PartitionSpec())
            self.by_replica = NamedSharding(
                self.mesh, PartitionSpec(replica_axes(self.mesh) or None)
            )
        self._structure: Any = jax.tree.structure((target, drafter))
        self._weights = list(map(self._abstract, jax.tree.leaves((target, drafter))))
        self._target = jax.tree.unflatten(self._structure, self._weights)[0]
        self._start_lock = threading.Lock()
        self._start: jax.stages.Compiled | None = None
        # Hosts tune a program together, so none may skip its compilation.
        self._folder = None if spans_hosts(self.mesh) else open_folder()

    @property
    def steps(self) -> list[StepShape]:
        return [key for key in self.ready if isinstance(key, StepShape)]

    def lower(self, key: Key, name: str = "specjax") -> jax.stages.Lowered:
        state = [] if key in (START, TIMED_PASS) else self.build(START).out_info[0]
        with self._target.on_devices():
            inputs = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.by_replica),
                self._blank_inputs(key),
            )
            structure: Any = jax.tree.structure(self.abstract_state()) if state else None

            def on_replica(weights: Any, state: Any, inputs: Any) -> Any:
                return self._run(key, *self._structure.unflatten(weights), state, *inputs)

            def program(weights: Any, state: Any, inputs: Any) -> Any:
                state = structure and structure.unflatten(state)
                if self.sizes.replicas > 1:
                    state, outputs = across_replicas(on_replica, self.mesh)(weights, state, inputs)
                    return jax.tree.leaves(state), outputs
                state, outputs = on_replica(weights, state, jax.tree.map(itemgetter(0), inputs))
                return jax.tree.leaves(state), jax.tree.map(lambda x: x[None], outputs)

            program.__name__ = name
            free = None if self.mesh else self.placement
            jitted = jax.jit(
                program,
                out_shardings=([x.sharding for x in state] or free, self.placement),
                donate_argnums=1,
                compiler_options=compiler_options(self._weights),
            )
            return jitted.lower(self._weights, state, inputs)

    def abstract_state(self) -> State:
        """Of one replica."""
        with self._target.on_devices():
            return jax.eval_shape(
                lambda weights: self._run(START, *self._structure.unflatten(weights), None)[0],
                self._weights,
            )

    def as_settings(self, columns: Mapping[str, Any], needs: SamplingNeeds) -> SamplingBatch:
        stages = None if self.sizes.branches else needs.stages
        return SamplingBatch(**columns, top_width=needs.top, stages=stages)

    def blank_arrivals(self) -> Arrivals:
        # Each entry copies a page of every cache, needed or not, which a CPU would feel.
        entries = self.sizes.replicas, 1 if self.sizes.on_cpu else 8
        columns = np.zeros((len(Arrivals._fields) - 1, *entries), np.int32)
        columns[0] = self.sizes.rows
        block = min(_ARRIVAL_TOKENS, self.sizes.max_length)
        return Arrivals._make([*columns, np.zeros((*entries, block), np.int32)])

    def blank_rows(self, shape: StepShape) -> Rows:
        rows = self.sizes.replicas, shape.rows
        numbers, flags = np.zeros((2, *rows), np.int32), np.zeros((2, *rows), bool)
        table = np.zeros((*rows, self.sizes.pages_for(shape.width)), np.int32)
        prices = np.zeros((self.sizes.replicas, shape.total_drafts), np.float32)
        window_table = np.zeros_like(table) if self.sizes.window_pages else None
        slots = np.zeros((*rows, 2), np.int32) if self.sizes.state_slots else None
        return Rows._make([*numbers, *flags, table, prices, window_table, slots])

    def blank_settings(self) -> SettingsTable:
        return SettingsTable(self.sizes.replicas * (self.sizes.rows + 1))

    def by_seat(self, column: np.ndarray) -> np.ndarray:
        """A column of the settings as `[replicas, seats and one idle row, ...]`."""
        return column.reshape(self.sizes.replicas, -1, *column.shape[1:])

    def stored(self, name: str, value: Any = None) -> Any:
        """What is on disk about this target under a name, after saving any new `value`."""
        about = name, self._target, self._settings.attention, self.placement
        if self._folder is None or (key := fingerprint(*about)) is None:
            return None
        return self._folder.get(key) if value is None else self._folder.put(key, value)

    def _run(self, key: Key, target: Decoder, drafter: Any, state: Any, *inputs: Any) -> Any:
        attention, sizes = self._settings.attention, self.sizes
        if isinstance(key, StepShape):
            state = with_live_blocks(state, key.blocks or None)
            state, outputs = step(key, self._settings.verifier, target, drafter, state, *inputs)
            return with_live_blocks(state, None), outputs
        if key == START:
            return empty_state(target, drafter, sizes, attention), ()
        if key == ADMIT:
            return admit(drafter, state, *inputs), ()
        # A pass over so many tokens, on a cache of its own and unseen by any drafter.
        size, zero = max(TIMED_TOKENS), jnp.zeros(1, jnp.int32)
        batch = RaggedBatch.causal(inputs[0], zero, zero[None], size)
        normed, *_ = target.forward(batch.slots, batch, target.init_cache(1, size, attention))
        return (), target.logits(normed)[:, 0]

    def _blank_inputs(self, key: Key) -> tuple[Any, ...]:
        if isinstance(key, StepShape):
            columns = jax.tree.map(self.by_seat, self.blank_settings().columns(key.needs))
            return self.as_settings(columns, key.needs), self.blank_rows(key)
        return {ADMIT: (self.blank_arrivals(),), TIMED_PASS: (np.ones((1, 1), np.int32),)}.get(
            key, ()
        )

    def build(self, key: Key) -> jax.stages.Compiled:
        if key != START:
            return self._load_or_compile(key)
        with self._start_lock:  # The others take the placement of their state from this one.
            self._start = self._start or self._load_or_compile(key)
            return self._start

    def _load_or_compile(self, key: Key) -> jax.stages.Compiled:
        if self._folder is None:
            return self.lower(key).compile()
        options = self._settings.attention, self._settings.verifier
        about = self._structure, self._weights, self.sizes, options, key
        return self._folder.compiled(about, partial(self.lower, key), self.placement)

    def _abstract(self, array: Any) -> jax.ShapeDtypeStruct:
        """An array that is not on the model's devices will be copied to all of them."""
        own, aval = getattr(array, "sharding", None), jax.typeof(array)
        placed = own is not None and own.device_set == self.placement.device_set
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, sharding=own if placed else self.placement
        )
