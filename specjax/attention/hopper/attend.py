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

# Changes a tile of scores or weights, given its step and the buffers that came with its keys.
Edit = Callable[[Array, Array, dict[str, Ref]], Array]


class Buffers(NamedTuple):
    """The forward loop's shared memory."""

    q: Ref
    q_ready: Ref
    keys: Ring
    values: Ring
    turn: Ref

    @staticmethod
    def of(
        groups: int,
        block_n: int,
        dim: int,
        value_dim: int,
        dtype: jnp.dtype,
        extras: dict[str, Any],
    ) -> "Buffers":
        """The scratch types. `extras` are further buffers that are filled along with the keys."""
        q = parts.operand_buffer((groups, ROWS, dim), dtype)
        k, v = (parts.operand_buffer((block_n, width), dtype) for width in (dim, value_dim))
        stages = parts.count_stages([q], [k, v, *extras.values()])
        return Buffers(
            q=q,
            q_ready=plgpu.Barrier(num_barriers=groups),
            keys=Ring.of({"k": k, **extras}, stages, groups),
            values=Ring.of({"v": v}, stages, groups),
            turn=plgpu.Barrier(num_arrivals=groups),
        )

    def load(self, steps: Array, sources: Callable[[Array], dict[str, Ref]]) -> None:
        """The loading warpgroup's job. `sources(step)` has "k", "v" and the extras."""

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            refs = sources(step)
            self.keys.fill(step, refs)
            self.values.fill(step, refs)

        self.keys.drain(steps)
        self.values.drain(steps)

    def attend(
        self,
        group: Array,
        q: Ref,
        phases: Sequence[tuple[Array, Edit | None]],
        scale: float,
        dropout: Edit | None = None,
    ) -> tuple[Array, Array]:
        """A computing warpgroup's job: the output and log-sums of its 64 queries.

        Each phase is the step that it ends before, and the mask of its steps. Two warpgroups
        take turns, so that one has the tensor cores while the other does its softmax.
        """
        paired = self.q.shape[0] > 1

        def take_turns() -> None:
            if paired:
                plgpu.barrier_arrive(self.turn)
                plgpu.barrier_wait(self.turn)

        def run_step(step: Array, carry: Any, mask: Edit | None) -> Any:
            acc, peak, total = carry
            streamed = self.keys.wait(step)
            k = streamed["k"]
            if self.keys.stages == 1:  # Then their buffer, too, stays through the loop.
                k = parts.held_rows(self.keys.buffers["k"], jnp.int32(0), step)
            operands = (parts.held_rows(self.q, group, step), k)
            [scores] = parts.products([operands], meanwhile=take_turns)
            needs_extras = len(streamed) > 1 and bool(mask or dropout)
            if not needs_extras:
                self.keys.free(step)
            scores = mask(scores, step, streamed) if mask else scores
            weights, decay, peak, total = softmax_step(scores, peak, total, scale)
            weights = dropout(weights, step, streamed) if dropout else weights
            if needs_extras:
                self.keys.free(step, after_loads=True)
            weights, acc = weights.astype(q.dtype), acc * across(decay, acc)
            # Keeps the compiler from moving the softmax into the other warpgroup's turn.
            acc, peak, total, weights = lax.optimization_barrier((acc, peak, total, weights))
            values = self.values.wait(step)["v"]
            take_turns()
            [acc] = parts.accumulate([acc], [(weights, values)])
            self.values.free(step)
            return acc, peak, total

        parts.fetch(self.q_ready.at[group], (q, self.q.at[group]))
        acc = parts.full((ROWS, self.values.buffers["v"].shape[-1]), 0)
        carry = acc, parts.full((ROWS,), NO_PEAK), parts.full((ROWS,), 0)
        pl.when(group == 1)(take_turns)
        begin = jnp.int32(0)
        for end, mask in phases:
            carry = lax.fori_loop(begin, end, lambda i, c, mask=mask: run_step(i, c, mask), carry)
            begin = end
        pl.when(group == 0)(take_turns)
        return softmax_finish(*carry)
