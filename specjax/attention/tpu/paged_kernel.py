"""The kernel of attention over the paged cache on TPU.

A program takes one split of one tile. Programs are dealt to the cores in turn, and each core runs
its own in order. During a step it copies the pages of the next, even if that is the next program's.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Int

from specjax.attention.kernel_cache import Plan, Work
from specjax.attention.pattern import pad_axis
from specjax.attention.ragged import TREE_WORDS, WORD_BITS, is_visible
from specjax.attention.tpu import parts
from specjax.attention.tpu.parts import IN_HBM, SMEM_BLOCK, Ref
from specjax.hardware import round_up


def attend(
    plan: Plan,
    scale: float,
    work: Work,
    page_table: Array,
    rules: Array,
    q: Array,
    keys: Array,
    values: Array,
) -> tuple[Array, Array]:
    """`KernelCache.run_kernel`."""
    (tiles, kv_heads, rows, dim), page_size = q.shape, keys.shape[1]
    pages, span = plan.pages_per_step, plan.pages_per_step * page_size
    cores, programs = parts.cores(), tiles * plan.splits
    padded = round_up(programs, cores)
    # A core's last program looks ahead to an empty one.
    work = jax.tree.map(lambda x: jnp.pad(x.ravel(), (0, padded + cores - programs)), work)
    turns = jnp.where(work.begin < work.end, jnp.arange(len(work.row)) // cores, 0).max() + 1
    page_table, reach = pad_axis(page_table, 1, SMEM_BLOCK), _pages_reached(rules, page_size)

    def tile_of(program: Array) -> Array:
        return jnp.minimum(lax.div(program, plan.splits), tiles - 1)

    def body(work: Work, reach: Ref, tables: Any, rules: Ref, q: Ref, *rest: Any) -> None:
        pools, out, lse, buffers, arrived, first_stage, state = rest
        program = pl.program_id(1) * cores + pl.program_id(0)
        begin, end = work.begin[program], work.end[program]

        def copy_step(act: Callable[[Any], None], ahead: int, step: Array, stage: Array) -> None:
            """For the live pages of a step of this program, or of the one `ahead` of it."""
            owner = program + ahead * cores
            live = jnp.minimum(reach[tile_of(owner)] - step * pages, pages)

            @pl.loop(0, jnp.where(step < work.end[owner], live, 0))
            def _(index: Array) -> None:
                page = tables[ahead][step * pages + index]
                slots = pl.ds(pl.multiple_of(index * page_size, page_size), page_size)
                for pool, buffer in zip(pools, buffers):
                    target = buffer.at[stage, slots]
                    act(pltpu.make_async_copy(pool.at[page], target, arrived.at[stage]))

        def start_next_program(stage: Array) -> None:
            copy_step(parts.start, 1, work.begin[program + cores], stage)

        def take_in(step: Array, stage: Array, masked: bool) -> None:
            if masked:
                slots = lax.broadcasted_iota(jnp.int32, (rows, span), 1) + step * span
                rule = (jnp.broadcast_to(rules[i], slots.shape) for i in range(len(rules)))
                seen = is_visible(slots, *rule)
            for head in range(kv_heads):
                k, v = (x[stage, :, pl.ds(head * dim, dim)] for x in buffers)
                scores = parts.dot(q[head], k, transposed=True)
                scores = jnp.where(seen, scores, -jnp.inf) if masked else scores
                parts.update_softmax(state, scores, v, scale, at=head)

        @pl.when(pl.program_id(1) == 0)
        def _() -> None:
            # Where no page is copied, values are multiplied by 0 and so must be finite.
            buffers[1][...] = jnp.zeros_like(buffers[1])
            first_stage[0] = jnp.int32(0)
            copy_step(parts.start, 0, begin, jnp.int32(0))

        parity = first_stage[0]
        pl.when(begin == end)(lambda: start_next_program(parity))
        parts.start_softmax(state)

        @pl.loop(begin, end)
        def _(step: Array) -> None:
            stage = lax.rem(parity + step - begin, 2)
            copy_step(parts.start, 0, step + 1, 1 - stage)
            pl.when(step + 1 == end)(lambda: start_next_program(1 - stage))
            copy_step(parts.wait, 0, step, stage)
            is_full = (step >= work.full_begin[program]) & (step < work.full_end[program])
            lax.cond(
                is_full, lambda: take_in(step, stage, False), lambda: take_in(step, stage, True)
            )

        first_stage[0] = lax.rem(parity + end - begin, 2)
        parts.finish_softmax(state, out, lse)

    def table_row(ahead: int) -> pl.BlockSpec:
        def index(core: Array, turn: Array, work: Work, _: Ref) -> tuple[Array]:
            return (work.row[(turn + ahead) * cores + core],)

        return pl.BlockSpec(page_table.shape[1:], index, memory_space=pltpu.SMEM)

    def blocks(shape: tuple[int, ...], of: Callable[[Array], Array] = lambda x: x) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, *shape), lambda core, turn, *_: (of(turn * cores + core), 0, 0, 0)
        )

    shapes = [(kv_heads, rows, width) for width in (dim, 1)]
    dtypes = q.dtype if plan.splits == 1 else jnp.float32, jnp.float32
    results = parts.launch(
        body,
        [
            parts.like(q, shape=(padded, *shape), dtype=dtype)
            for shape, dtype in zip(shapes, dtypes)
        ],
        ("parallel", "arbitrary"),
        name="paged_attention",
        num_scalar_prefetch=2,
        grid=(cores, turns),
        in_specs=[
            [table_row(0), table_row(1)],
            blocks((*rules.shape[1:], 1), tile_of),
            blocks(q.shape[1:], tile_of),
            [IN_HBM] * 2,
        ],
        out_specs=[blocks(shape) for shape in shapes],
        scratch_shapes=[
            [pltpu.VMEM((2, span, kv_heads * dim), q.dtype)] * 2,
            pltpu.SemaphoreType.DMA((2,)),
            pltpu.SMEM((1,), jnp.int32),
            parts.softmax_state(q.shape[1:]),
        ],
    )(work, reach, [page_table.ravel()] * 2, rules[..., None], q, [keys, values])
    out, lse = (x[:programs].reshape(tiles, plan.splits, *x.shape[1:]) for x in results)
    return out, lse[..., 0]


def _pages_reached(rules: Int[Array, "N 6 rows"], page_size: int) -> Int[Array, " N"]:
    """How many of its row's pages hold all that each tile sees."""
    words = rules[:, 2:]
    word_ends = WORD_BITS * jnp.arange(1, TREE_WORDS + 1)[:, None]
    tree_spans = jnp.where(words != 0, word_ends - lax.clz(words), 0).max(axis=1)
    return -(-(rules[:, 1] + tree_spans).max(axis=1) // page_size)
