"""The backward pass on Hopper.

In each kernel a tile of one side stays while the other side streams past it. For q's gradient,
q and d_out stay. For k's and v's it is k and v: the scores are then transposed, and the queries
of every head of the group stream past. Each sum stays in registers, so results are repeatable.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from specjax.attention.hopper import parts
from specjax.attention.hopper.parts import ROWS, Ref, Ring
from specjax.attention.hopper.sweep import Sweep, column_buffers, padded
from specjax.attention.pair_rules import Load, PairRules, Tables, prepare
from specjax.attention.pattern import Pattern, Schedule

# Beyond this head size the registers hold one gradient, and shared memory one warpgroup's rows.
_WIDE_HEAD = 128


def backward(
    q: Array, k: Array, v: Array, d_out: Array, lse: Array, delta: Array, pattern: Pattern
) -> tuple[Array, ...]:
    """The gradients of q, k and v."""
    gradients: list[Array] = []
    for wanted in ("q", "kv") if q.shape[-1] <= _WIDE_HEAD else ("q", "k", "v"):
        shape = _tile_shape(wanted, pattern, q.shape[-1])
        rules, schedule, tables = prepare(pattern, shape, (lse, delta), transposed=wanted != "q")
        sides = ((q, d_out), (k, v)) if wanted == "q" else ((k, v), (q, d_out))
        kernel = _Kernel(wanted, rules, *shape, sharing=q.shape[2] // k.shape[2])
        gradients += kernel(schedule, tables, *sides)
    return tuple(g[:, : x.shape[1], :, : x.shape[3]] for g, x in zip(gradients, (q, k, v)))


def _tile_shape(wanted: str, pattern: Pattern, head_dim: int) -> tuple[int, int]:
    """The config's tile, cut down where two tiles and the sums would not fit in registers."""
    tiles = (pattern.settings.block_m, pattern.settings.block_n)
    rows, columns = tiles if wanted == "q" else tiles[::-1]
    plain = pattern.mask is None and pattern.seeds is None
    roomy = plain and len(wanted) * head_dim <= _WIDE_HEAD
    return (
        min(rows, 2 * ROWS if head_dim <= _WIDE_HEAD else ROWS),
        min(columns, 2 * ROWS if roomy else ROWS),
    )


@dataclass(frozen=True)
class _Kernel:
    """On each side, "left" is what makes the scores (q, k) and "right" the rest (d_out, v)."""

    wanted: str
    rules: PairRules
    rows: int
    columns: int
    sharing: int

    def __call__(self, schedule: Schedule, tables: Tables, staying: Any, streaming: Any) -> Any:
        staying = [padded(x, self.rows) for x in staying]
        streaming = [padded(x, self.columns) for x in streaming]
        (batch, length, heads, dim), dtype = staying[0].shape, staying[0].dtype
        groups = self.rows // ROWS
        held = [parts.operand_buffer((groups, ROWS, dim), dtype)] * 2
        block = parts.operand_buffer((self.columns, dim), dtype)
        streamed = {"left": block, "right": block, **column_buffers(tables, self.columns)}
        ring = Ring.of(streamed, parts.count_stages(held, list(streamed.values())), groups)
        return parts.launch(
            self._body,
            tuple(jax.ShapeDtypeStruct(staying[0].shape, dtype) for _ in self.wanted),
            [held, plgpu.Barrier(num_arrivals=2, num_barriers=groups), ring],
            {"batch": batch, "head": heads, "tile": length // self.rows},
            groups,
        )(schedule, tables, staying, streaming)

    def _body(self, schedule: Schedule, tables: Tables, *refs: Any) -> None:
        staying, (left, right), *outs, held, held_ready, ring = refs
        b, head, tile = (lax.axis_index(name) for name in ("batch", "head", "tile"))
        if self.wanted == "q":
            tile = schedule.order.shape[2] - 1 - tile  # If causal, the longest first.

        def over_sweeps(run: Callable[..., Any], carry: Any) -> tuple[Array, Any]:
            """Calls `run(sweep, streaming head, steps so far, carry)` for each query head."""

            def one(query_head: Array, other_head: Array, done: Array, carry: Any) -> Any:
                sweep = Sweep.of(schedule, tables, b, query_head, tile, self.columns)
                return done + sweep.live, run(sweep, other_head, done, carry)

            if self.wanted == "q":
                return one(head, lax.div(head, jnp.int32(self.sharing)), jnp.int32(0), carry)
            heads = (head * self.sharing, (head + 1) * self.sharing)
            return lax.fori_loop(*heads, lambda h, c: one(h, h, *c), (jnp.int32(0), carry))

        def load_sweep(sweep: Sweep, other_head: Array, done: Array, carry: None) -> None:
            @pl.loop(0, sweep.live)
            def _(step: Array) -> None:
                ring.fill(done + step, sweep.sources(step, other_head, left=left, right=right))

        def compute(group: Array) -> None:
            rows, own = pl.ds(tile * self.rows + group * ROWS, ROWS), [x.at[group] for x in held]
            parts.fetch(held_ready.at[group], *zip((x.at[b, rows, head] for x in staying), own))

            def add_sweep(sweep: Sweep, _: Array, done: Array, sums: Any) -> Any:
                def add(step: Array, sums: Any, masked: bool) -> Any:
                    streamed = ring.wait(done + step)
                    own = [parts.held_rows(x, group, step) for x in held]
                    sums = self._add(
                        sums, own, streamed, sweep.loader(step, rows, streamed), masked
                    )
                    ring.free(done + step, after_loads=len(streamed) > 2)
                    return sums

                sums = lax.fori_loop(0, sweep.full, functools.partial(add, masked=False), sums)
                if not self.rules.visible:
                    return sums
                return lax.fori_loop(
                    sweep.full, sweep.live, functools.partial(add, masked=True), sums
                )

            _, sums = over_sweeps(add_sweep, [parts.full(own[0].shape, 0) for _ in outs])
            for value, buffer, out in zip(sums, own, outs):
                parts.store(value, buffer, out.at[b, rows, head])

        parts.specialize(
            self.rows // ROWS, compute, lambda: ring.drain(over_sweeps(load_sweep, None)[0])
        )

    def _add(self, sums: Any, own: Any, other: dict[str, Ref], load: Load, masked: bool) -> Any:
        """Adds one tile's share to the gradients."""
        operands = [(own[0], other["left"]), (own[1], other["right"])]
        scores, *d_weights = parts.products(operands[:1] if self.wanted == "v" else operands)
        scores = self.rules.masked(scores, load) if masked else scores
        if self.wanted == "v":
            weights = self.rules.dropped(self.rules.probabilities(scores, load), load)
            terms = [(weights, other["right"])]
        else:
            factors = self.rules.gradients(scores, d_weights[0], load)
            terms = list(zip(factors, (other["left"], other["right"])))[: len(sums)]
        return parts.accumulate(sums, [(a.astype(b.dtype), b) for a, b in terms])
