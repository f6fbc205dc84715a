"""Attention over the paged cache on Hopper."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from specjax.attention.hopper import fusions, parts
from specjax.attention.hopper.attend import Buffers
from specjax.attention.hopper.parts import ROWS, Ref
from specjax.attention.kernel_cache import KernelCache, Plan, Work
from specjax.attention.query_tiles import tile_queries, tokens_per_row
from specjax.attention.ragged import RaggedBatch, is_visible
from specjax.attention.rotary import Projection
from specjax.attention.sharding import per_device
from specjax.hardware import HOPPER_MULTIPROCESSORS, round_up

_MAX_SPLITS = 16
_MOST_FUSED_TOKENS = 1024  # A block for each token and head suits decoding, and not long prefills.


@dataclass(frozen=True)
class HopperCache(KernelCache):
    """One block of threads takes one split of one tile for one KV head, a page at a time."""

    implementation = "pallas_gpu"
    head_multiple = parts.HEAD_MULTIPLE

    def write_and_attend(self, batch: RaggedBatch, qkv: Projection) -> tuple[Array, Self]:
        """Three launches: RoPE with the writes, attention, and the merge of its splits."""
        if self.head_dim % self.head_multiple or len(batch.rows) > _MOST_FUSED_TOKENS:
            return super().write_and_attend(batch, qkv)

        def on_own_heads(qkv: Projection, batch: RaggedBatch, *pools: Array) -> tuple[Array, ...]:
            group = qkv.joined.shape[2] // qkv.kv_heads - 2
            plan = self.plan(batch, qkv.kv_heads, group)
            tiles = tile_queries(batch, plan.tile_tokens)
            pages, offsets = self._address(batch.page_table, batch.rows, batch.slots)
            homes = jnp.divmod(tiles.homes * batch.valid, plan.tile_tokens)
            places = jnp.column_stack([jnp.where(batch.valid, pages, -1), offsets, *homes])
            shape = len(tiles.rows), qkv.kv_heads, plan.tile_rows, self.head_dim
            q, *written = fusions.store_projection(qkv, places, shape, *pools)
            scale = self.head_dim**-0.5
            partial = self._attend_tiles(plan, tiles, group, batch, scale, q, *written)
            return fusions.merge_splits(*partial, places, group, q.dtype), *written

        by_head, pools = P(None, self._heads), [self._pool_spec] * 2
        specs = replace(jax.tree.map(lambda _: P(), qkv), joined=by_head), P(), *pools
        run = per_device(on_own_heads, self.mesh, specs, (by_head, *pools))
        out, *written = run(qkv, batch, *self._pools)
        return out, self._with_pools(*written)

    @classmethod
    def move_all(
        cls, caches: Sequence[Self], page_table: Array, sources: Array, targets: Array
    ) -> tuple[Self, ...]:
        """One launch for all layers."""
        first, rows = caches[0], jnp.arange(len(page_table))[:, None]
        source, target = (first._address(page_table, rows, slots) for slots in (sources, targets))
        moves = jnp.stack([*source, *target], axis=-1)
        return cls._update(caches, fusions.move_slots, (moves,), (P(),))

    def plan(self, batch: RaggedBatch, kv_heads: int, group: int) -> Plan:
        rows = ROWS if tokens_per_row(batch) * group <= ROWS else 2 * ROWS
        if group > rows:
            raise ValueError(
                f"'pallas_gpu' takes up to {rows} query heads per KV head, and found {group}."
            )
        tokens = min(rows // group, batch.longest_row)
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
