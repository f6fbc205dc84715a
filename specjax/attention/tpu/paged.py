"""Attention over the paged cache on TPU."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from specjax.attention.kernel_cache import KernelCache, Plan, Work
from specjax.attention.query_tiles import tokens_per_row
from specjax.attention.ragged import RaggedBatch, is_visible
from specjax.attention.tpu import parts
from specjax.attention.tpu.parts import Ref
from specjax.hardware import round_up

_CORES = 2  # Of a v4 or v5p. Splitting a lone row in two costs the others little.
_ROW_MULTIPLE = 16
_MAX_TILE_ROWS = 256
_MAX_PAGES_PER_STEP = 8
_QUERY_BYTES = 2**19  # A tile's queries of all heads, in float32.
_STEP_BYTES = 2**20  # A step's keys of all heads.


@dataclass(frozen=True)
class TpuCache(KernelCache):
    """A program takes one split of one tile. It copies whole pages, the next step's meanwhile."""

    implementation = "pallas_tpu"
    head_multiple = parts.LANES

    def plan(self, batch: RaggedBatch, kv_heads: int, group: int) -> Plan:
        width = kv_heads * self.keys.shape[-1] // self.kv_heads
        most_rows = min(_QUERY_BYTES // (4 * width), _MAX_TILE_ROWS)
        tokens = max(min(tokens_per_row(batch), most_rows // group), 1)
        fitting = _STEP_BYTES // (self.page_size * width * self.dtype.itemsize)
        pages = max(min(fitting, _MAX_PAGES_PER_STEP, batch.page_table.shape[1]), 1)
        return Plan(
            tile_tokens=tokens,
            tile_rows=round_up(tokens * group, _ROW_MULTIPLE),
            pages_per_step=pages + pages % 2,  # Two pages of scores fill the lanes.
            splits=_CORES if len(batch.page_table) == 1 else 1,
        )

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
        tiles, kv_heads, rows, dim = q.shape
        pages, span = plan.pages_per_step, plan.pages_per_step * self.page_size

        def body(work: Work, table: Ref, rules: Ref, q: Ref, *rest: Any) -> None:
            pools, out, lse, buffers, arrived, state = rest
            program = pl.program_id(0) * plan.splits + pl.program_id(1)
            row, begin, full_begin, full_end, end = (ref[program] for ref in work)

            def copies(step: Array) -> list[Any]:
                first, stage = row * page_table.shape[1] + step * pages, lax.rem(step, 2)
                return [
                    pltpu.make_async_copy(
                        pool.at[table[first + index]],
                        buffer.at[stage, pl.ds(index * self.page_size, self.page_size)],
                        arrived.at[stage],
                    )
                    for pool, buffer in zip(pools, buffers)
                    for index in range(pages)
                ]

            def prefetch(step: Array) -> None:
                @pl.when(step < end)
                def _() -> None:
                    for copy in copies(step):
                        copy.start()

            def take_in(step: Array, masked: bool) -> None:
                if masked:
                    slots = lax.broadcasted_iota(jnp.int32, (rows, span), 1) + step * span
                    rule = (jnp.broadcast_to(rules[i], slots.shape) for i in range(len(rules)))
                    seen = is_visible(slots, *rule)
                for head in range(kv_heads):
                    k, v = (x[lax.rem(step, 2), :, pl.ds(head * dim, dim)] for x in buffers)
                    scores = parts.dot(q[head], k, transposed=True)
                    scores = jnp.where(seen, scores, -jnp.inf) if masked else scores
                    parts.update_softmax(state, scores, v, scale, at=head)

            prefetch(begin)
            parts.start_softmax(state)

            @pl.loop(begin, end)
            def _(step: Array) -> None:
                prefetch(step + 1)
                for copy in copies(step):
                    copy.wait()
                is_full = (step >= full_begin) & (step < full_end)
                lax.cond(is_full, lambda: take_in(step, False), lambda: take_in(step, True))

            parts.finish_softmax(state, out, lse)

        def by_tile(x: Array) -> pl.BlockSpec:
            return pl.BlockSpec((None, *x.shape[1:]), lambda tile, *_: (tile, 0, 0, 0))

        def by_split(width: int) -> pl.BlockSpec:
            shape = (None, None, kv_heads, rows, width)
            return pl.BlockSpec(shape, lambda tile, split, *_: (tile, split, 0, 0, 0))

        rules, leading = rules[..., None], (tiles, plan.splits, kv_heads, rows)
        out_dtype = q.dtype if plan.splits == 1 else jnp.float32
        out, lse = parts.launch(
            body,
            (
                parts.like(q, shape=(*leading, dim), dtype=out_dtype),
                parts.like(q, shape=(*leading, 1), dtype=jnp.float32),
            ),
            ("parallel", "parallel"),
            num_scalar_prefetch=2,
            grid=(tiles, plan.splits),
            in_specs=[by_tile(rules), by_tile(q), [pl.BlockSpec(memory_space=pl.ANY)] * 2],
            out_specs=(by_split(dim), by_split(1)),
            scratch_shapes=[
                [pltpu.VMEM((2, span, kv_heads * dim), q.dtype)] * 2,
                pltpu.SemaphoreType.DMA((2,)),
                parts.softmax_state(q.shape[1:]),
            ],
        )(jax.tree.map(jnp.ravel, work), page_table.ravel(), rules, q, [keys, values])
        return out, lse[..., 0]
