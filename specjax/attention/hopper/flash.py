"""Flash attention over whole sequences on Hopper."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from specjax.attention import backends
from specjax.attention.config import FlashAttentionConfig
from specjax.attention.hopper import parts
from specjax.attention.hopper.attend import Buffers, Edit
from specjax.attention.hopper.gradients import backward
from specjax.attention.hopper.parts import ROWS, Ref
from specjax.attention.hopper.sweep import Sweep, column_buffers, padded
from specjax.attention.pair_rules import Tables, prepare
from specjax.attention.pattern import Pattern, Schedule
from specjax.hardware import round_up

__all__ = ["backward", "choose_tiles", "forward"]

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
    legal = TILINGS[round_up(head_dim, parts.HEAD_MULTIPLE)]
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
    rules, schedule, tables = prepare(pattern, (block_m, block_n))
    q, k, v = padded(q, block_m), padded(k, block_n), padded(v, block_n)
    (batch, length, heads, dim), groups = q.shape, block_m // ROWS

    def body(schedule: Schedule, tables: Tables, q: Ref, k: Ref, v: Ref, *rest: Any) -> None:
        out, lse, buffers = rest
        b, head = lax.axis_index("batch"), lax.axis_index("head")
        tile = length // block_m - 1 - lax.axis_index("tile")  # If causal, the longest first.
        sweep = Sweep.of(schedule, tables, b, head, tile, block_n)

        def compute(group: Array) -> None:
            rows = pl.ds(tile * block_m + group * ROWS, ROWS)

            def edit(rule: Any) -> Edit:
                return lambda x, step, streamed: rule(x, sweep.loader(step, rows, streamed))

            phases: list[Any] = [(sweep.full, None)]
            if rules.visible:
                phases.append((sweep.live, edit(rules.masked)))
            dropout = edit(rules.dropped) if settings.dropout else None
            result, sums = buffers.attend(
                group, q.at[b, rows, head], phases, settings.scale, dropout
            )
            lse[b, head, rows] = sums
            parts.store(result, buffers.q.at[group], out.at[b, rows, head])

        def sources(step: Array) -> dict[str, Ref]:
            return sweep.sources(step, lax.div(head, jnp.int32(heads // k.shape[2])), k=k, v=v)

        parts.specialize(groups, compute, lambda: buffers.load(sweep.live, sources))

    out, lse = parts.launch(
        body,
        (
            jax.ShapeDtypeStruct(q.shape, q.dtype),
            jax.ShapeDtypeStruct((batch, heads, length), jnp.float32),
        ),
        [Buffers.of(groups, block_n, dim, dim, q.dtype, column_buffers(tables, block_n))],
        {"batch": batch, "head": heads, "tile": length // block_m},
        groups,
    )(schedule, tables, q, k, v)
    return out[:, : settings.q_len, :, :head_dim], lse[..., : settings.q_len]
