"""Flash attention over whole sequences on TPU, forward and backward.

In every kernel a tile of one side stays in VMEM while the live tiles of the other side stream
past it. The pipeline copies the next tile during the work on this one, and copies nothing for
the steps that are left over, whose index repeats.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from specjax.attention import backends
from specjax.attention.config import FlashAttentionConfig
from specjax.attention.pair_rules import Load, Tables, broadcast_index, prepare
from specjax.attention.pattern import Pattern, Schedule, pad_axis
from specjax.attention.tpu import parts
from specjax.attention.tpu.parts import LANES, Ref
from specjax.hardware import round_up

_SIZES = (128, 256, 512, 1024)
# Float32 tiles that the backward pass holds at once: scores, weights and their two gradients.
_SCORE_TILES = 4
# Log-sums, deltas, dropout seeds and a few values of a mask, each as wide as the lanes.
_VECTORS = 8


def vmem_budget(block_m: int, block_n: int, head_dim: int, dtype: jnp.dtype) -> int:
    """An upper bound on the VMEM of the three kernels. Inputs and outputs have two buffers."""
    longer = max(block_m, block_n)
    blocks = [block_m, block_m, block_n, block_n, longer, longer]  # Four in and up to two out.
    return (
        2 * sum(parts.vmem_bytes((rows, head_dim), dtype) for rows in blocks)
        + 2 * parts.vmem_bytes((longer, head_dim), jnp.float32)
        + 2 * _VECTORS * parts.vmem_bytes((longer, 1), jnp.float32)
        + _SCORE_TILES * parts.vmem_bytes((block_m, block_n), jnp.float32)
    )


def choose_tiles(
    config: FlashAttentionConfig, q_len: int, kv_len: int, head_dim: int, dtype: jnp.dtype
) -> tuple[int, int]:
    """The config's tiles, or a ValueError with those that fit."""

    def fits(block_m: int, block_n: int) -> bool:
        aligned = block_m % LANES == block_n % LANES == 0
        return aligned and vmem_budget(block_m, block_n, head_dim, dtype) <= parts.vmem_limit()

    largest = max(size for size in _SIZES if fits(size, size))
    block_m, block_n = config.tiles_or(usual=(min(largest, 512),) * 2, long=(largest, largest))
    if not fits(block_m, block_n):
        backends.refuse(
            "pallas_tpu",
            f"block sizes must be multiples of {LANES} that fit in {parts.vmem_limit() >> 20} MiB "
            f"of VMEM, as any up to ({largest}, {largest}) do here, and are {block_m, block_n}",
        )
    return min(block_m, round_up(q_len, LANES)), min(block_n, round_up(kv_len, LANES))


def forward(q: Array, k: Array, v: Array, pattern: Pattern) -> tuple[Array, Array]:
    """The output `[B, Q, H, D]` and the log-sums `[B, H, Q]`."""
    settings = pattern.settings
    sweep = _Sweep(pattern, q.shape[2] // k.shape[2])
    q, k, v = _by_head(q, settings.block_m), *(_by_head(x, settings.block_n) for x in (k, v))

    def step(refs: Any, state: Any, load: Load, masked: bool) -> None:
        q, k, v = (ref[...] for ref in refs)
        scores = parts.dot(q, k, transposed=True)
        scores = sweep.rules.masked(scores, load) if masked else scores
        parts.update_softmax(
            state, scores, v, settings.scale, lambda x: sweep.rules.dropped(x, load)
        )

    out, lse = sweep.run(
        inputs=[(q, sweep.staying), (k, sweep.streaming), (v, sweep.streaming)],
        outputs=[parts.like(q), parts.like(q, shape=(*q.shape[:3], 1), dtype=jnp.float32)],
        scratch=parts.softmax_state((settings.block_m, q.shape[-1])),
        stages=(parts.start_softmax, step, parts.finish_softmax),
    )
    return out.swapaxes(1, 2)[:, : settings.q_len], lse[:, :, : settings.q_len, 0]


def backward(
    q: Array, k: Array, v: Array, d_out: Array, lse: Array, delta: Array, pattern: Pattern
) -> tuple[Array, ...]:
    """The gradients of q, k and v."""
    settings = pattern.settings
    queries = [_by_head(x, settings.block_m) for x in (q, d_out)]
    keys = [_by_head(x, settings.block_n) for x in (k, v)]
    sharing = q.shape[2] // k.shape[2]
    gradients = (
        *_gradients(_Sweep(pattern, sharing, (lse, delta)), queries, keys),
        *_gradients(_Sweep(pattern, sharing, (lse, delta), transposed=True), keys, queries),
    )
    return tuple(g.swapaxes(1, 2)[:, : x.shape[1]] for g, x in zip(gradients, (q, k, v)))


def _gradients(sweep: "_Sweep", staying: Any, streaming: Any) -> list[Array]:
    """The gradient of q if q and d_out stay; those of k and v if they do."""

    def start(sums: list[Ref]) -> None:
        for ref in sums:
            ref[...] = jnp.zeros_like(ref)

    def step(refs: Any, sums: Any, load: Load, masked: bool) -> None:
        left, right, other_left, other_right = (ref[...] for ref in refs)
        scores = parts.dot(left, other_left, transposed=True)
        scores = sweep.rules.masked(scores, load) if masked else scores
        d_weights = parts.dot(right, other_right, transposed=True)
        factors = sweep.rules.gradients(scores, d_weights, load)
        for ref, factor, other in zip(sums, factors, (other_left, other_right)):
            ref[...] += parts.dot(factor, other)

    def finish(sums: list[Ref], *outs: Ref) -> None:
        for ref, out in zip(sums, outs):
            out[...] = ref[...].astype(out.dtype)

    outputs = [parts.like(x) for x in (staying if sweep.transposed else staying[:1])]
    return sweep.run(
        inputs=[(x, sweep.staying) for x in staying] + [(x, sweep.streaming) for x in streaming],
        outputs=outputs,
        scratch=[pltpu.VMEM((sweep.shape[0], x.shape[-1]), jnp.float32) for x in outputs],
        stages=(start, step, finish),
    )


class _Sweep:
    """A grid of (batch row, staying head, staying tile, query head of the group, step)."""

    def __init__(
        self, pattern: Pattern, sharing: int, statistics: Any = None, transposed: bool = False
    ) -> None:
        block_m, block_n = pattern.settings.block_m, pattern.settings.block_n
        self.shape = (block_n, block_m) if transposed else (block_m, block_n)
        self.sharing, self.transposed = sharing, transposed
        self.rules, self.schedule, self.tables = prepare(
            pattern, self.shape, statistics, transposed
        )

    def run(self, inputs: Any, outputs: Any, scratch: Any, stages: Any) -> list[Array]:
        """Runs the stages (start, step, finish) on inputs that come with their block specs."""
        start, step, finish = stages
        order, _, live = self.schedule
        steps = max(int(live.max()), 1) if isinstance(live, np.ndarray) else order.shape[-1]
        batch, heads = outputs[0].shape[:2]
        grid = (batch, heads, order.shape[2], self.sharing if self.transposed else 1, steps)

        def body(schedule: Schedule, refs: Any, tables: Tables, *rest: Any) -> None:
            *outs, state = rest
            place = [pl.program_id(axis) for axis in range(len(grid))]
            entry, _ = self._look_up(schedule, *place)
            full, live, index = schedule.full[entry], schedule.live[entry], place[4]

            def load(name: str) -> Array:
                return jnp.broadcast_to(tables[name][...], self.shape)

            pl.when((place[3] == 0) & (index == 0))(lambda: start(state))
            pl.when(index < full)(lambda: step(refs, state, load, False))
            if self.rules.visible:
                is_partial = (index >= full) & (index < live)
                pl.when(is_partial)(lambda: step(refs, state, load, True))
            pl.when((place[3] == grid[3] - 1) & (index == steps - 1))(lambda: finish(state, *outs))

        return parts.launch(
            body,
            outputs,
            ("parallel",) * 3 + ("arbitrary",) * 2,
            num_scalar_prefetch=1,
            grid=grid,
            in_specs=[[spec(x) for x, spec in inputs], jax.tree.map(self.table, self.tables)],
            out_specs=[self.staying(x) for x in outputs],
            scratch_shapes=[scratch],
        )(jax.tree.map(jnp.ravel, self.schedule), [x for x, _ in inputs], self.tables)

    def staying(self, x: Array) -> pl.BlockSpec:
        """The blocks of a `[B, H, S, D]` array of the side that stays."""
        return self._spec((self.shape[0], x.shape[3]), lambda b, h, tile, *_: (b, h, tile, 0))

    def streaming(self, x: Array) -> pl.BlockSpec:
        """The blocks of a `[B, H, S, D]` array of the side that streams."""

        def index(b: Array, h: Array, tile: Array, query_head: Array, other: Array) -> Any:
            return b, query_head if self.transposed else lax.div(h, self.sharing), other, 0

        return self._spec((self.shape[1], x.shape[3]), index)

    def table(self, x: Array) -> pl.BlockSpec:
        """The blocks of one of the `Tables`."""

        def index(b: Array, h: Array, tile: Array, query_head: Array, other: Array) -> Any:
            return broadcast_index(x.shape, b, query_head, tile, other)

        return self._spec(tuple(map(min, x.shape[2:], self.shape)), index)

    def _spec(self, shape: tuple[int, ...], index: Callable[..., Any]) -> pl.BlockSpec:
        def index_map(b: Array, h: Array, tile: Array, member: Array, *rest: Any) -> Any:
            step, schedule = rest
            _, other = self._look_up(schedule, b, h, tile, member, step)
            return index(b, h, tile, self._query_head(h, member), other)

        return pl.BlockSpec((None, None, *shape), index_map)

    def _query_head(self, h: Array, member: Array) -> Array:
        return h * self.sharing + member if self.transposed else h

    def _look_up(self, flat: Schedule, *place: Array) -> tuple[Array, Array]:
        """A grid step's entry in the flattened schedule, and its streaming tile."""
        b, h, tile, member, step = place
        _, heads, tiles, others = shape = self.schedule.order.shape
        b, h = broadcast_index(shape, b, self._query_head(h, member))
        entry = (b * heads + h) * tiles + tile
        last = jnp.maximum(flat.live[entry] - 1, 0)
        return entry, flat.order[entry * others + jnp.minimum(step, last)]


def _by_head(x: Array, block: int) -> Array:
    return pad_axis(x, 1, block).swapaxes(1, 2)
