"""Attention over the paged cache on Hopper."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from specjax.attention.hopper import parts
from specjax.attention.hopper.attend import Buffers
from specjax.attention.hopper.parts import ROWS, Ref
from specjax.attention.kernel_cache import KernelCache, Plan, Work
from specjax.attention.query_tiles import tokens_per_row
from specjax.attention.ragged import RaggedBatch, is_visible
from specjax.hardware import HOPPER_MULTIPROCESSORS, round_up

_MAX_SPLITS = 16


@dataclass(frozen=True)
class HopperCache(KernelCache):
    """One block of threads takes one split of one tile for one KV head, a page at a time."""

    implementation = "pallas_gpu"
    head_multiple = parts.HEAD_MULTIPLE

    def plan(self, batch: RaggedBatch, kv_heads: int, group: int) -> Plan:
        rows = ROWS if tokens_per_row(batch) * group <= ROWS else 2 * ROWS
        if group > rows:
            raise ValueError(
                f"'pallas_gpu' takes up to {rows} query heads per KV head, and found {group}."
            )
        tokens = min(rows // group, len(batch.rows))
        blocks = len(batch.page_table) * -(-tokens_per_row(batch) // tokens) * kv_heads
        most = min(max(batch.page_table.shape[1] // 2, 1), _MAX_SPLITS)
        return Plan(tokens, rows, pages_per_step=1, splits=_count_splits(blocks, most))

    def run_kernel(
        self,
        plan: Plan,
        scale: float,
        work: Work,
        page_table: Array,
        rules: Array,
        q: Array,
        keys: Array,
        values: Array,
    ) -> tuple[Array, Array]:
        tiles, kv_heads, _, dim = q.shape
        groups, page_size = plan.tile_rows // ROWS, self.page_size

        def body(work: Work, table: Ref, rules: Ref, q: Ref, k: Ref, v: Ref, *rest: Any) -> None:
            out, lse, buffers = rest
            tile, split, head = (lax.axis_index(name) for name in ("tile", "split", "head"))
            row, begin, full_begin, full_end, end = (ref[tile, split] for ref in work)

            def compute(group: Array) -> None:
                rows = pl.ds(group * ROWS, ROWS)

                def mask(scores: Array, step: Array, _: Any) -> Array:
                    slots = plgpu.broadcasted_iota(
                        jnp.int32, scores.shape, 1, layout=parts.TILE_LAYOUT
                    )
                    words = (rules.at[tile, word, rows] for word in range(rules.shape[1]))
                    rule = (parts.spread(word, scores.shape, 0) for word in words)
                    seen = is_visible(slots + (begin + step) * page_size, *rule)
                    return jnp.where(seen, scores, -jnp.inf)

                phases = (full_begin - begin, mask), (full_end - begin, None), (end - begin, mask)
                result, sums = buffers.attend(group, q.at[tile, head, rows], phases, scale)
                out[tile, split, head, rows] = result.astype(out.dtype)
                lse[tile, split, head, rows] = sums

            def sources(step: Array) -> dict[str, Ref]:
                page = table[row, begin + step]
                return {"k": k.at[page, :, head], "v": v.at[page, :, head]}

            @pl.when(begin < end)
            def _() -> None:
                parts.specialize(groups, compute, lambda: buffers.load(end - begin, sources))

        shape = (tiles, plan.splits, *q.shape[1:])
        out_type = (
            jax.ShapeDtypeStruct(shape, q.dtype if plan.splits == 1 else jnp.float32),
            jax.ShapeDtypeStruct(shape[:-1], jnp.float32),
        )
        scratch = [Buffers.of(groups, page_size, dim, q.dtype, {})]
        grid = {"tile": tiles, "split": plan.splits, "head": kv_heads}
        pools = (pool.reshape(*pool.shape[:2], kv_heads, dim) for pool in (keys, values))
        return parts.launch(body, out_type, scratch, grid, groups)(
            work, page_table, rules, q, *pools
        )


def _count_splits(blocks: int, most: int) -> int:
    """The fewest splits whose waves of blocks leave the multiprocessors nearly as busy as any."""

    def occupancy(splits: int) -> float:
        return blocks * splits / round_up(blocks * splits, HOPPER_MULTIPROCESSORS)

    choices = range(1, most + 1)
    return next(n for n in choices if occupancy(n) >= 0.85 * max(map(occupancy, choices)))
