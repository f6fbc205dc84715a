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
from specjax.attention.softmax import check_sinks
from specjax.hardware import HOPPER_MULTIPROCESSORS, round_up

_MAX_SPLITS = 16
_MOST_VALUE_CHANNELS = 256  # Their sums take 128 of a thread's registers.
_MOST_FUSED_TOKENS = 1024  # A block for each token and head suits decoding, and not long prefills.


@dataclass(frozen=True)
class HopperCache(KernelCache):
    """One block of threads takes one split of one tile for one KV head, a page at a time.

    Values too wide for its registers are cut into slices. Each slice has a block of its own, which
    computes the same scores.
    """

    implementation = "pallas_gpu"
    head_multiple = parts.HEAD_MULTIPLE

    def write_and_attend(
        self,
        batch: RaggedBatch,
        qkv: Projection,
        scale: float | None = None,
        sinks: Array | None = None,
    ) -> tuple[Array, Self]:
        """Three launches: RoPE with the writes, attention, and the merge of its splits."""
        is_padded = self.head_dim % self.head_multiple
        if is_padded or not fusions.can_store(qkv) or len(batch.rows) > _MOST_FUSED_TOKENS:
            return super().write_and_attend(batch, qkv, scale, sinks)
        check_sinks(sinks, qkv.query_heads)

        def on_own_heads(
            qkv: Projection, batch: RaggedBatch, sinks: Array | None, *pools: Array
        ) -> tuple[Array, ...]:
            group = qkv.joined.shape[2] // qkv.kv_heads - 2
            plan = self.plan(batch, qkv.kv_heads, group)
            tiles = tile_queries(batch, plan.tile_tokens)
            pages, offsets = self._address(batch.page_table, batch.rows, batch.slots)
            homes = jnp.divmod(tiles.homes * batch.valid, plan.tile_tokens)
            places = jnp.column_stack([jnp.where(batch.valid, pages, -1), offsets, *homes])
            shape = len(tiles.rows), qkv.kv_heads, plan.tile_rows, self.head_dim
            q, *written = fusions.store_projection(qkv, places, shape, *pools)
            partial = self._attend_tiles(plan, tiles, group, batch, self._scale(scale), q, *written)
            return fusions.merge_splits(*partial, sinks, places, group, q.dtype), *written

        by_head, pools = P(None, self._heads), [self._pool_spec] * 2
        specs = (
            replace(jax.tree.map(lambda _: P(), qkv), joined=by_head),
            P(),
            P(self._heads),
            *pools,
        )
        run = per_device(on_own_heads, self.mesh, specs, (by_head, *pools))
        out, *written = run(qkv, batch, sinks, *self._pools)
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
        slices = self._value_slices
        # Beside the pages of a sliced head, shared memory holds the queries of one warpgroup.
        rows = ROWS if slices > 1 or tokens_per_row(batch) * group <= ROWS else 2 * ROWS
        if group > rows:
            raise ValueError(
                f"'pallas_gpu' takes up to {rows} query heads per KV head, and found {group}."
            )
        tokens = min(rows // group, batch.longest_row)
        blocks = len(batch.page_table) * -(-tokens_per_row(batch) // tokens) * kv_heads * slices
        most = min(max(batch.page_table.shape[1] // 2, 1), _MAX_SPLITS)
        return Plan(tokens, rows, pages_per_step=1, splits=_count_splits(blocks, most))

    @property
    def _value_slices(self) -> int:
        """The fewest that are equal, fit in registers, and are whole swizzles."""
        dim = round_up(self.head_dim, self.head_multiple)
        widths = range(_MOST_VALUE_CHANNELS, 0, -self.head_multiple)
        return next(dim // width for width in widths if dim % width == 0)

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
        slices = self._value_slices
        width = dim // slices

        def body(work: Work, table: Ref, rules: Ref, q: Ref, k: Ref, v: Ref, *rest: Any) -> None:
            out, lse, buffers = rest
            tile, split, head = (lax.axis_index(name) for name in ("tile", "split", "head"))
            own_slice = lax.axis_index("slice") if slices > 1 else 0
            channels = pl.ds(own_slice * width, width)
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
                out[tile, split, head, rows, channels] = result.astype(out.dtype)

                @pl.when(own_slice == 0)
                def _() -> None:
                    lse[tile, split, head, rows] = sums

            def sources(step: Array) -> dict[str, Ref]:
                page = table[row, begin + step]
                return {"k": k.at[page, :, head], "v": v.at[page, :, head, channels]}

            @pl.when(begin < end)
            def _() -> None:
                parts.specialize(groups, compute, lambda: buffers.load(end - begin, sources))

        shape = (tiles, plan.splits, *q.shape[1:])
        out_type = (
            jax.ShapeDtypeStruct(shape, q.dtype if plan.splits == 1 else jnp.float32),
            jax.ShapeDtypeStruct(shape[:-1], jnp.float32),
        )
        scratch = [Buffers.of(groups, page_size, dim, width, q.dtype, {})]
        grid = {"tile": tiles, "split": plan.splits, "head": kv_heads}
        if slices > 1:  # Last, so that a head's blocks run together and share its keys in L2.
            grid["slice"] = slices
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
