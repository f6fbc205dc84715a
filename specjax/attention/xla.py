"""Flash attention in plain XLA: loops over the live tiles, in memory linear in the length."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from specjax.attention.block_mask import EMPTY, FULL, classify
from specjax.attention.config import FlashAttentionConfig
from specjax.attention.dropout import dropout_factor
from specjax.attention.mask_program import HEAD, KEY, QUERY, tabulate
from specjax.attention.pattern import Pattern, Schedule, pad_axis
from specjax.attention.softmax import (
    NO_PEAK,
    across,
    contract,
    score_gradient,
    softmax_finish,
    softmax_step,
    softmax_weights,
)
from specjax.hardware import hardware


def choose_tiles(
    config: FlashAttentionConfig, q_len: int, kv_len: int, head_dim: int, dtype: jnp.dtype
) -> tuple[int, int]:
    """Any sizes work. Small tiles skip more; on an accelerator each must outlast a launch."""
    usual, long = (128, 512) if hardware() == "cpu" else (512, 1024)
    block_m, block_n = config.tiles_or((usual, usual), (long, long))
    return min(block_m, q_len), min(block_n, kv_len)


class _Strip(NamedTuple):
    """One tile of one batch row's queries. Scores are `[KV heads, group * block_m, block_n]`."""

    schedule: Schedule
    row: Array
    queries: Array
    seeds: Array | None


def forward(q: Array, k: Array, v: Array, pattern: Pattern) -> tuple[Array, Array]:
    """The output `[B, Q, H, D]` and the log-sums `[B, H, Q]`."""
    settings = pattern.settings

    def attend_row(strips: _Strip, q: Array, k: Array, v: Array) -> tuple[Array, Array]:
        def attend_strip(strip: _Strip, q: Array) -> tuple[Array, Array]:
            def step(tile: Array, carry: Any, masked: bool) -> Any:
                acc, peak, total = carry
                scores = _scores(pattern, strip, tile, q, k[tile], masked)
                weights, decay, peak, total = softmax_step(scores, peak, total, settings.scale)
                weights = _dropped(pattern, strip, tile, weights).astype(v.dtype)
                update = contract("hmn,hnd->hmd", weights, v[tile])
                return acc * across(decay, acc) + update, peak, total

            acc = jnp.zeros_like(q, jnp.float32)
            state = _visit(strip.schedule, step, (acc, acc[..., 0] + NO_PEAK, acc[..., 0]))
            return softmax_finish(*state)

        return lax.map(lambda args: attend_strip(*args), (strips, q))

    q_tiles = _to_tiles(q, settings.block_m, k.shape[2])
    kv_tiles = (_to_tiles(x, settings.block_n, k.shape[2]) for x in (k, v))
    out, lse = _over_rows(attend_row, pattern, k.shape[2], q_tiles, *kv_tiles)
    lse = _from_tiles(lse[..., None], (*q.shape[:3], 1))[..., 0].swapaxes(1, 2)
    return _from_tiles(out, q.shape).astype(q.dtype), lse


def backward(
    q: Array, k: Array, v: Array, d_out: Array, lse: Array, delta: Array, pattern: Pattern
) -> tuple[Array, Array, Array]:
    """The gradients of q, k and v, in one sweep that computes the scores again."""
    settings, kv_heads = pattern.settings, k.shape[2]

    def row_gradients(strips: _Strip, by_query: Any, k: Array, v: Array) -> Any:
        def strip_gradients(kv_gradients: Any, inputs: Any) -> Any:
            strip, (q, d_out, lse, delta) = inputs

            def step(tile: Array, carry: Any, masked: bool) -> Any:
                dq, dk, dv = carry
                scores = _scores(pattern, strip, tile, q, k[tile], masked)
                probs = softmax_weights(scores, lse, settings.scale)
                weights = _dropped(pattern, strip, tile, probs)
                d_weights = contract("hmd,hnd->hmn", d_out, v[tile])
                d_scores = score_gradient(probs, weights, d_weights, delta, settings.scale)
                d_scores, weights = d_scores.astype(q.dtype), weights.astype(q.dtype)
                return (
                    dq + contract("hmn,hnd->hmd", d_scores, k[tile]),
                    _add_at(dk, tile, contract("hmn,hmd->hnd", d_scores, q)),
                    _add_at(dv, tile, contract("hmn,hmd->hnd", weights, d_out)),
                )

            dq, *kv_gradients = _visit(
                strip.schedule, step, (jnp.zeros_like(q, jnp.float32), *kv_gradients)
            )
            return kv_gradients, dq

        zeros = [jnp.zeros_like(k, jnp.float32)] * 2
        (dk, dv), dq = lax.scan(strip_gradients, zeros, (strips, by_query))
        return dq, dk, dv

    statistics = (x.swapaxes(1, 2)[..., None] for x in (lse, delta))
    by_query = [_to_tiles(x, settings.block_m, kv_heads) for x in (q, d_out, *statistics)]
    kv_tiles = (_to_tiles(x, settings.block_n, kv_heads) for x in (k, v))
    gradients = _over_rows(row_gradients, pattern, kv_heads, by_query, *kv_tiles)
    dq, dk, dv = (_from_tiles(g, x.shape).astype(x.dtype) for g, x in zip(gradients, (q, k, v)))
    return dq, dk, dv


def _over_rows(function: Callable[..., Any], pattern: Pattern, kv_heads: int, *tiles: Any) -> Any:
    """Calls `function(strips, *tiles)` for each batch row. Heads share their row's schedule."""
    block_m, batch = pattern.settings.block_m, len(pattern.rows)
    blocks = pattern.blocks(block_m, pattern.settings.block_n)
    blocks = classify((blocks != EMPTY).any(HEAD), (blocks == FULL).all(HEAD))
    schedules = jax.tree.map(jnp.asarray, Schedule.of(blocks))
    queries = jnp.arange(blocks.shape[1] * block_m, dtype=jnp.int32).reshape(-1, block_m)
    seeds = pattern.seeds
    if seeds is not None:
        seeds = _to_tiles(seeds.swapaxes(1, 2)[..., None], block_m, kv_heads)

    def run(index: Array, row: Array, seeds: Array | None, *row_tiles: Any) -> Any:
        schedule = jax.tree.map(lambda x: x[index if len(blocks) > 1 else 0], schedules)
        return function(_Strip(schedule, jnp.full(len(queries), row), queries, seeds), *row_tiles)

    inputs: Any = (jnp.arange(batch), pattern.rows, seeds, *tiles)
    if len(blocks) == 1 and hardware() != "cpu":
        return jax.vmap(run)(*inputs)
    return lax.map(lambda row_inputs: run(*row_inputs), inputs)


def _visit(schedule: Schedule, step: Callable[[Array, Any, bool], Any], carry: Any) -> Any:
    """Runs `step` on the full tiles without a mask, then on the partial ones with it."""
    order, full, live = schedule
    if len(order) == 1:  # One loop less to compile.
        return lax.fori_loop(0, live, lambda i, c: step(order[i], c, True), carry)
    carry = lax.fori_loop(0, full, lambda i, c: step(order[i], c, False), carry)
    return lax.fori_loop(full, live, lambda i, c: step(order[i], c, True), carry)


def _keys_of(pattern: Pattern, tile: Array) -> Array:
    return tile * pattern.settings.block_n + jnp.arange(pattern.settings.block_n, dtype=jnp.int32)


def _scores(
    pattern: Pattern, strip: _Strip, tile: Array, q: Array, k: Array, masked: bool
) -> Array:
    scores = contract("hmd,hnd->hmn", q, k)
    if not masked:
        return scores
    indices = (strip.row[None], pattern.heads, strip.queries, _keys_of(pattern, tile))
    mask = tabulate(pattern.visible, indices, frozenset({HEAD, QUERY, KEY}))
    return jnp.where(mask.reshape(scores.shape), scores, -jnp.inf)


def _dropped(pattern: Pattern, strip: _Strip, tile: Array, weights: Array) -> Array:
    if strip.seeds is None:
        return weights
    keys = _keys_of(pattern, tile)[None, None]
    return weights * dropout_factor(strip.seeds, keys, pattern.settings.dropout)


def _add_at(tiles: Array, index: Array, update: Array) -> Array:
    return lax.dynamic_update_index_in_dim(tiles, tiles[index] + update, index, axis=0)


def _to_tiles(x: Array, block: int, kv_heads: int) -> Array:
    """`[B, S, H, D]` to `[B, tiles, KV heads, group * block, D]`."""
    if hardware() == "cpu" and x.dtype.itemsize == 2:
        x = x.astype(jnp.float32)  # Once, instead of in every product.
    tiles = pad_axis(x, 1, block).reshape(len(x), -1, block, *x.shape[2:]).swapaxes(2, 3)
    return tiles.reshape(*tiles.shape[:2], kv_heads, -1, x.shape[-1])


def _from_tiles(tiles: Array, shape: tuple[int, ...]) -> Array:
    batch, length, heads, dim = shape
    by_head = tiles.reshape(batch, tiles.shape[1], heads, -1, dim)
    return by_head.swapaxes(2, 3).reshape(batch, -1, heads, dim)[:, :length]
