"""Flash attention over whole sequences on Hopper, forward and backward."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from specjax.attention import backends
from specjax.attention.config import FlashAttentionConfig
from specjax.attention.hopper import parts
from specjax.attention.hopper.attend import Buffers, unchanged
from specjax.attention.hopper.parts import ROWS, Ref, Ring
from specjax.attention.pair_rules import Tables, Tile, broadcast_index, pad_statistics, prepare
from specjax.attention.pattern import Pattern, Schedule, pad_axis

# The tilings that fit in registers and shared memory, by padded head size. The last is the
# choice for long inputs.
TILINGS = {
    64: ((64, 64), (64, 128), (128, 64), (128, 128), (128, 192)),
    128: ((64, 64), (64, 128), (128, 64), (128, 128)),
    192: ((64, 64), (128, 64)),
    256: ((64, 64), (128, 64)),
}


def choose_tiles(
    config: FlashAttentionConfig, q_len: int, kv_len: int, head_dim: int, dtype: jnp.dtype
) -> tuple[int, int]:
    """The config's tiles, or a ValueError with those that fit."""
    legal = TILINGS[head_dim + -head_dim % parts.HEAD_MULTIPLE]
    tiles = config.tiles_or(usual=min(legal[-1], (128, 128)), long=legal[-1])
    if tiles not in legal:
        backends.refuse(
            "pallas_gpu",
            f"at head size {head_dim}, (block_size_m, block_size_n) must be one of {legal}, "
            f"and is {tiles}",
        )
    return tiles


def forward(q: Array, k: Array, v: Array, pattern: Pattern) -> tuple[Array, Array]:
    """The output `[B, Q, H, D]` and the log-sums `[B, H, Q]`."""
    settings, head_dim = pattern.settings, q.shape[-1]
    block_m, block_n = settings.block_m, settings.block_n
    rules, schedule, tables = prepare(pattern, block_m, block_n)
    q, k, v = _padded(q, block_m), _padded(k, block_n), _padded(v, block_n)
    (batch, length, heads, dim), groups = q.shape, block_m // ROWS

    def body(schedule: Schedule, tables: Tables, q: Ref, k: Ref, v: Ref, *rest: Any) -> None:
        out, lse, buffers = rest
        b, head = lax.axis_index("batch"), lax.axis_index("head")
        tile = length // block_m - 1 - lax.axis_index("tile")  # Causal: the longest first.
        order, full, live = _own(schedule, b, head, tile)

        def compute(group: Array) -> None:
            first = tile * block_m + group * ROWS
            own = (b, pl.ds(first, ROWS), head)

            def view(step: Array) -> Tile:
                return _tile(b, head, first, order[step] * block_n, block_n)

            def dropout(step: Array, weights: Array) -> Array:
                return rules.dropout(view(step), tables)(weights)

            phases = [(full, unchanged)]
            if rules.has_partial_tiles:
                phases.append((live, lambda step, s: rules.masked(s, view(step), tables)))
            result, sums = buffers.attend(group, q.at[own], phases, settings.scale, dropout)
            lse[b, head, pl.ds(first, ROWS)] = sums
            parts.store(result, buffers.q.at[group], out.at[own])

        def load() -> None:
            kv_head = lax.div(head, jnp.int32(heads // k.shape[2]))
            buffers.load(live, lambda i: [(b, pl.ds(order[i] * block_n, block_n), kv_head)], k, v)

        parts.specialize(groups, compute, load)

    out_type = (_like(q), jax.ShapeDtypeStruct((batch, heads, length), jnp.float32))
    grid = {"batch": batch, "head": heads, "tile": length // block_m}
    kernel = parts.launch(body, out_type, [Buffers.of(groups, block_n, dim, q.dtype)], grid, groups)
    out, lse = kernel(schedule, _flattened(tables), q, k, v)
    return out[:, : settings.q_len, :, :head_dim], lse[..., : settings.q_len]


def backward(
    q: Array, k: Array, v: Array, d_out: Array, lse: Array, delta: Array, pattern: Pattern
) -> tuple[Array, ...]:
    """The gradients of q, k and v. Each is summed in registers, so the result is repeatable."""
    # Beyond head size 128, the registers hold the sums of only one gradient.
    passes = ("q", "kv") if q.shape[-1] <= 128 else ("q", "k", "v")
    inputs = (q, k, v, d_out, lse, delta, pattern)
    gradients = [gradient for wanted in passes for gradient in _gradients(wanted, *inputs)]
    return tuple(g[:, : x.shape[1], :, : x.shape[3]] for g, x in zip(gradients, (q, k, v)))


def _gradients(
    wanted: str,
    q: Array,
    k: Array,
    v: Array,
    d_out: Array,
    lse: Array,
    delta: Array,
    pattern: Pattern,
) -> tuple[Array, ...]:
    """One backward kernel: a tile of one side stays, and the other side streams past it.

    For q's gradient, q and d_out stay. For k's and v's it is k and v, the scores are transposed,
    and the queries of every head of the group stream past.
    """
    settings, transposed, sharing = pattern.settings, wanted != "q", q.shape[2] // k.shape[2]
    block_rows = min(settings.block_n if transposed else settings.block_m, 2 * ROWS)
    block_rows, block_columns = block_rows if q.shape[-1] <= 128 else ROWS, ROWS
    rules, schedule, tables = prepare(pattern, block_rows, block_columns, transposed)
    staying, streaming = ((k, v), (q, d_out)) if transposed else ((q, d_out), (k, v))
    staying = tuple(_padded(x, block_rows) for x in staying)
    streaming = tuple(_padded(x, block_columns) for x in streaming)
    statistics = pad_statistics(lse, delta, block_columns if transposed else block_rows)
    (batch, length, heads, dim), groups = staying[0].shape, block_rows // ROWS

    def body(schedule: Schedule, tables: Tables, *refs: Any) -> None:
        staying, streaming, statistics, *outs, held, held_ready, rings = refs
        b, head, tile = (lax.axis_index(name) for name in ("batch", "head", "tile"))
        if not transposed:
            tile = length // block_rows - 1 - tile

        def over_query_heads(run: Any, carry: Any) -> Any:
            if not transposed:
                return run(head, carry)
            return lax.fori_loop(0, sharing, lambda i, c: run(head * sharing + i, c), carry)

        def compute(group: Array) -> None:
            first = tile * block_rows + group * ROWS
            own, (left, right) = (b, pl.ds(first, ROWS), head), (x.at[group] for x in held)
            parts.fetch(
                held_ready.at[group], (staying[0].at[own], left), (staying[1].at[own], right)
            )
            shape = (ROWS, block_columns)
            if not transposed:
                sums_of_rows = [parts.load_rows(x.at[b, head, own[1]]) for x in statistics]

            def run_step(step: Array, sums: Any, view: Tile, masked: bool) -> Any:
                other_left, other_right = rings[0].wait(step), rings[1].wait(step)
                pairs = [(left, other_left), (right, other_right)]
                scores, *d_probs = parts.products(pairs[:1] if wanted == "v" else pairs)
                if transposed:
                    lse, delta = (parts.spread(ring.wait(step), shape, 1) for ring in rings[2:])
                else:
                    lse, delta = (lax.broadcast_in_dim(x, shape, [0]) for x in sums_of_rows)
                if masked:
                    scores = rules.masked(scores, view, tables)
                d_scores, probs = rules.gradients(
                    scores, (d_probs or [scores])[0], lse, delta, view, tables
                )
                terms = [
                    (probs, other_right) if name == "v" else (d_scores, other_left)
                    for name in wanted
                ]
                sums = parts.accumulate(sums, [(a.astype(q.dtype), buffer) for a, buffer in terms])
                if transposed:
                    plgpu.commit_smem()  # Orders the loads of the statistics before their refill.
                for ring in rings:
                    ring.free(step)
                return sums

            def run_head(query_head: Array, carry: Any) -> Any:
                done, sums = carry
                order, full, live = _own(schedule, b, query_head, tile)

                def run(masked: bool) -> Any:
                    def step(i: Array, sums: Any) -> Any:
                        view = _tile(b, query_head, first, order[i] * block_columns, block_columns)
                        return run_step(done + i, sums, view, masked)

                    return step

                sums = lax.fori_loop(0, full, run(masked=False), sums)
                if rules.has_partial_tiles:
                    sums = lax.fori_loop(full, live, run(masked=True), sums)
                return done + live, sums

            zeros = [parts.full((ROWS, dim), 0) for _ in wanted]
            _, sums = over_query_heads(run_head, (jnp.int32(0), zeros))
            for value, buffer, out in zip(sums, (left, right), outs):
                parts.store(value, buffer, out.at[own])

        def load_head(query_head: Array, done: Array) -> Array:
            order, _, live = _own(schedule, b, query_head, tile)
            other_head = query_head if transposed else lax.div(head, jnp.int32(sharing))

            @pl.loop(0, live)
            def _(i: Array) -> None:
                span = pl.ds(order[i] * block_columns, block_columns)
                for ring, source in zip(rings, streaming):
                    ring.fill(done + i, source.at[b, span, other_head])
                for ring, source in zip(rings[2:], statistics):
                    ring.fill(done + i, source.at[b, query_head, span])

            return done + live

        def load() -> None:
            steps = over_query_heads(load_head, jnp.int32(0))
            for ring in rings:
                ring.drain(steps)

        parts.specialize(groups, compute, load)

    stages = 3 if dim <= 192 else 2
    rings = [Ring.of(parts.operand_buffer((stages, block_columns, dim), q.dtype), groups)] * 2
    if transposed:
        rings += [Ring.of(plgpu.SMEM((stages, block_columns), jnp.float32), groups)] * 2
    held = [parts.operand_buffer((groups, ROWS, dim), q.dtype)] * 2
    scratch = [held, plgpu.Barrier(num_arrivals=2, num_barriers=groups), rings]
    grid = {"batch": batch, "head": heads, "tile": length // block_rows}
    kernel = parts.launch(body, tuple(_like(staying[0]) for _ in wanted), scratch, grid, groups)
    return kernel(schedule, _flattened(tables), staying, streaming, statistics)


def _own(schedule: Schedule, b: Array, head: Array, tile: Array) -> tuple[Ref, Array, Array]:
    index = (*broadcast_index(schedule.order.shape, b, head), tile)
    return schedule.order.at[index], schedule.full[index], schedule.live[index]


def _flattened(tables: Tables) -> Tables:
    return tables


def _tile(b: Array, head: Array, first_row: Array, first_column: Array, width: int) -> Tile:
    shape = (ROWS, width)
    rows, columns = pl.ds(first_row, ROWS), pl.ds(first_column, width)

    def load(table: Ref) -> Array:
        own = table.at[broadcast_index(table.shape, b, head)]
        if own.shape[1] == 1:
            return parts.spread(own.at[rows, 0], shape, 0)
        if own.shape[0] == 1:
            return parts.spread(own.at[0, columns], shape, 1)
        return plgpu.load(own.at[rows, columns], layout=parts.TILE_LAYOUT, optimized=False)

    return Tile(
        lambda: parts.iota(shape, 0) + first_row, lambda: parts.iota(shape, 1) + first_column, load
    )


def _padded(x: Array, block: int) -> Array:
    return pad_axis(pad_axis(x, 1, block), 3, parts.HEAD_MULTIPLE)


def _like(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)
