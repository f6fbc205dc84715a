"""The device side of an engine: its weights, its state and its compiled programs."""

import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from specjax.decoding.pages import PagePool
from specjax.decoding.programs import (
    Program,
    count_replicas,
    jit_program,
    propose_program,
    seat_program,
    start_program,
    step_program,
)
from specjax.decoding.shapes import StepShape
from specjax.decoding.step import Controls, Outcome, Rows, State
from specjax.drafters import SpeculativeProposer, StateSizes
from specjax.models import Decoder
from specjax.models.sharding import use_mesh
from specjax.structures import SpeculativeProposals


def agree(mesh: Mesh | None, value: Any) -> Any:
    """Process 0's `value`, for whatever depends on a clock, on chance or on free memory."""
    if mesh is None or not mesh.is_multi_process:
        return value
    # Sent as words, since JAX would narrow 64-bit numbers.
    array = np.array([value])
    with use_mesh(None):
        words = multihost_utils.broadcast_one_to_all(array.view(np.uint32))
    return np.asarray(words).view(array.dtype).item()


class Runner:
    """Calls compiled programs on donated state. Inputs and outputs are NumPy, one per replica."""

    def __init__(
        self,
        target: Decoder,
        drafter: SpeculativeProposer | None,
        sizes: StateSizes,
        attention: str | None,
        verifier: str | None,
    ) -> None:
        self.drafter, self.sizes, self.mesh = drafter, sizes, target.mesh
        self.replicas = count_replicas(self.mesh)
        self.compile_seconds = 0.0
        self._attention, self._verifier = attention, verifier
        self._programs: dict[Hashable, jax.stages.Compiled] = {}
        self.set_target(target)
        self.release()

    def set_target(self, target: Decoder) -> None:
        self.target = target
        # Flattened once, since walking the modules would take milliseconds of every call.
        self._weights, self._structure = jax.tree.flatten((target, self.drafter))

    def release(self) -> None:
        """Drops the caches and all that the drafter has learned."""
        self._state: State | None = None
        self.forget_prefixes()

    def forget_prefixes(self) -> None:
        """Starts new ledgers of the pages. No request may hold any."""
        sizes = self.sizes
        self.pools = [PagePool(sizes.num_pages, sizes.page_size) for _ in range(self.replicas)]

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Counts all the time inside as compilation."""
        before, started = self.compile_seconds, time.perf_counter()
        yield
        self.compile_seconds = before + time.perf_counter() - started

    def clock(self) -> float:
        """Seconds that stand still during compilation."""
        return time.perf_counter() - self.compile_seconds

    def run(
        self, shape: StepShape, inputs: Sequence[tuple[Rows, Controls]]
    ) -> tuple[list[Outcome], float]:
        """Runs steps. Also returns the seconds that they took, the same on every host."""
        started = self.clock()
        outcomes = self._call(shape, step_program(shape, self._verifier, self.mesh), inputs)
        return outcomes, agree(self.mesh, self.clock() - started)

    def propose(
        self, shape: StepShape, inputs: Sequence[tuple[Rows, Controls]]
    ) -> list[SpeculativeProposals]:
        return self._call(("propose", shape), propose_program(shape), inputs)

    def seat(self, replica: int, seat: int, page_copy: tuple[int, int]) -> None:
        """Clears a seat for a new request, and copies the page in which its reused prefix ends."""
        inputs = [(np.zeros(self.sizes.rows, bool), np.zeros((2, 1), np.int32))] * self.replicas
        inputs[replica] = np.arange(self.sizes.rows) == seat, np.array(page_copy, np.int32)[:, None]
        self._call("seat", seat_program, inputs)

    def _call(self, name: Hashable, program: Program, inputs: Sequence[Any]) -> list[Any]:
        joined = jax.tree.map(lambda *x: np.stack(x), *inputs) if self.replicas > 1 else inputs[0]
        with use_mesh(self.mesh):
            if self._state is None:
                start = self._compiled("start", start_program(self.sizes, self._attention), ())
                self._state, _ = start(self._weights, None, ())
            compiled = self._compiled(name, program, joined)
            state, self._state = self._state, None  # An interrupted call leaves no stale buffers.
            self._state, outputs = compiled(self._weights, state, joined)
        outputs = jax.device_get(outputs)
        if self.replicas == 1:
            return [outputs]
        return [jax.tree.map(itemgetter(i), outputs) for i in range(self.replicas)]

    def _compiled(self, name: Hashable, program: Program, inputs: Any) -> jax.stages.Compiled:
        leaves, structure = jax.tree.flatten(inputs)
        key = name, structure, *(leaf.shape for leaf in leaves)
        if key not in self._programs:
            with self.compiling():
                jitted = jit_program(program, self._structure, self._state, self.mesh)
                lowered = jitted.lower(self._weights, self._state, inputs)
                self._programs[key] = lowered.compile()
        return self._programs[key]
