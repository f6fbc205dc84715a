"""The forward loop, over whole sequences and over the paged cache alike."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from specjax.attention.hopper import parts
from specjax.attention.hopper.parts import ROWS, Ref, Ring
from specjax.attention.softmax import NO_PEAK, across, softmax_finish, softmax_step

# Takes a step and its tile of scores or weights.
Edit = Callable[[Array, Array], Array]
_MAX_STAGES = 4


def unchanged(step: Array, tile: Array) -> Array:
    """The `Edit` that does nothing."""
    return tile


class Buffers(NamedTuple):
    """The forward loop's shared memory."""

    q: Ref
    q_ready: Ref
    keys: Ring
    values: Ring
    turn: Ref

    @staticmethod
    def of(groups: int, block_n: int, dim: int, dtype: jnp.dtype, pieces: int = 1) -> "Buffers":
        """The scratch types, with as many stages as fit."""
        stages = min(
            (parts.SHARED_BYTES // (2 * dim) - groups * ROWS) // (2 * block_n), _MAX_STAGES
        )
        ring = Ring.of(parts.operand_buffer((stages, block_n, dim), dtype), groups, pieces)
        q = parts.operand_buffer((groups, ROWS, dim), dtype)
        turn = plgpu.Barrier(num_arrivals=groups)
        return Buffers(q, plgpu.Barrier(num_barriers=groups), ring, ring, turn)

    def load(self, steps: Array, pieces: Callable[[Array], Sequence[Any]], k: Ref, v: Ref) -> None:
        """The loading warpgroup's job. `pieces(step)` index the step's keys in `k`."""

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            indices = pieces(step)
            self.keys.fill(step, *(k.at[index] for index in indices))
            self.values.fill(step, *(v.at[index] for index in indices))

        self.keys.drain(steps)
        self.values.drain(steps)

    def attend(
        self,
        group: Array,
        q: Ref,
        phases: Sequence[tuple[Array, Edit]],
        scale: float,
        dropout: Edit = unchanged,
    ) -> tuple[Array, Array]:
        """A computing warpgroup's job: the output and log-sums of its 64 queries.

        Each phase is the step that it ends before, and the mask of its steps. Two warpgroups
        take turns, so that one has the tensor cores while the other does its softmax.
        """
        paired, own_q = self.q.shape[0] > 1, self.q.at[group]

        def take_turns() -> None:
            if paired:
                plgpu.barrier_arrive(self.turn)
                plgpu.barrier_wait(self.turn)

        def run_step(step: Array, carry: Any, mask: Edit) -> Any:
            acc, peak, total = carry
            [scores] = parts.products([(own_q, self.keys.wait(step))], meanwhile=take_turns)
            self.keys.free(step)
            weights, decay, peak, total = softmax_step(mask(step, scores), peak, total, scale)
            weights, acc = dropout(step, weights).astype(q.dtype), acc * across(decay, acc)
            # Keeps the compiler from moving the softmax into the other warpgroup's turn.
            acc, peak, total, weights = lax.optimization_barrier((acc, peak, total, weights))
            values = self.values.wait(step)
            take_turns()
            [acc] = parts.accumulate([acc], [(weights, values)])
            self.values.free(step)
            return acc, peak, total

        parts.fetch(self.q_ready.at[group], (q, own_q))
        carry = parts.full(q.shape, 0), parts.full((ROWS,), NO_PEAK), parts.full((ROWS,), 0)
        pl.when(group == 1)(take_turns)
        begin = jnp.int32(0)
        for end, mask in phases:
            carry = lax.fori_loop(begin, end, lambda i, c, mask=mask: run_step(i, c, mask), carry)
            begin = end
        pl.when(group == 0)(take_turns)
        return softmax_finish(*carry)
