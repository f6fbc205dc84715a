"""Kernels that change pools of `[pages, page_size, width]` in place.

A DMA moves whole tiles, and a slot is only one row of a tile. So the kernels read the *strip* of
slots that share its tiles, change that in VMEM, and write it back. A slot's *address* is
`page * page_size + offset`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from specjax.attention.pattern import pad_axis
from specjax.attention.ragged import RaggedBatch, locate, starts_of
from specjax.attention.tpu import parts
from specjax.attention.tpu.parts import IN_HBM, SMEM_BLOCK, Ref

# What one program of `write` has in flight for each pool, to hide the latency of small copies.
_MOST_STRIPS, _MOST_BYTES = 32, 2**20


class _Strips(NamedTuple):
    """The rows from `begin` to `end` of the strip at `address` take the tokens from `token` on."""

    address: Array
    begin: Array
    end: Array
    token: Array


def write(
    pools: Sequence[Array], batch: RaggedBatch, entries: Sequence[Float[Array, "T width"]]
) -> list[Array]:
    """Stores each pool's entries at their slots. No two rows may write to one page."""
    _, page_size, width = pools[0].shape
    height, dtype = parts.sublanes(pools[0].dtype), pools[0].dtype
    strips, live = _cut_into_strips(batch, page_size, height)
    fitting = max(_MOST_BYTES // parts.vmem_bytes((height, width), dtype), 1)
    group = min(fitting, _MOST_STRIPS, len(strips.token))
    # A group's tokens are consecutive, and each strip takes its own from two aligned blocks.
    window = (pl.cdiv((group - 1) * min(height, batch.longest_row), height) + 2) * height

    def body(
        strips: _Strips, live: Ref, entries: Any, _old: Any, pools: Any, *scratch: Any
    ) -> None:
        windows, buffers, done = scratch
        first = pl.program_id(0) * group
        count = jnp.minimum(live[0] - first, group)
        first_token = _align(strips.token[first], height)

        def copy_strips(inward: bool, act: Callable[[Any], None]) -> None:
            @pl.loop(0, count)
            def _(index: Array) -> None:
                for pool, buffer in zip(pools, buffers):
                    ends = _strip(pool, strips.address[first + index]), buffer.at[index]
                    act(pltpu.make_async_copy(*(ends if inward else ends[::-1]), done))

        arriving = [
            pltpu.make_async_copy(source.at[pl.ds(first_token, window)], target, done)
            for source, target in zip(entries, windows)
        ]
        for act in (parts.start, parts.wait):
            for copy in arriving:
                act(copy)
            copy_strips(True, act)

        @pl.loop(0, count)
        def _(index: Array) -> None:
            begin, end, token = (ref[first + index] for ref in strips[1:])
            blocks = pl.ds(_align(token - first_token, height), 2 * height)
            for tokens, buffer in zip(windows, buffers):
                _splice(buffer.at[index], begin, end, tokens[blocks, :], lax.rem(token, height))

        for act in (parts.start, parts.wait):
            copy_strips(False, act)

    return _launch_in_place(
        body,
        "write_cache",
        [strips, live[None]],
        [[pad_axis(jnp.pad(x, ((0, window), (0, 0))), 0, height) for x in entries]],
        pools,
        grid=(jnp.maximum(-(-live // group), 1),),
        in_specs=[[IN_HBM] * len(pools)],
        scratch_shapes=[
            [pltpu.VMEM((window, width), dtype)] * len(pools),
            [pltpu.VMEM((group, height, width), dtype)] * len(pools),
        ],
    )


def move(
    pools: Sequence[Array], sources: Int[Array, " n"], targets: Int[Array, " n"]
) -> list[Array]:
    """Copies from address to address in every pool, one entry after another."""
    height, width, dtype = parts.sublanes(pools[0].dtype), pools[0].shape[2], pools[0].dtype
    fitting = parts.vmem_limit() // 2 // parts.vmem_bytes((2, height, width), dtype)
    if len(pools) > fitting:
        return move(pools[:fitting], sources, targets) + move(pools[fitting:], sources, targets)
    count = len(sources)

    def body(sources: Ref, targets: Ref, _old: Any, pools: Any, buffer: Ref, done: Ref) -> None:
        def move_slot(source: Array, target: Array) -> None:
            parts.run_copies(
                pltpu.make_async_copy(_strip(pool, address), buffer.at[index, side], done)
                for index, pool in enumerate(pools)
                for side, address in enumerate((source, target))
            )
            row, source_row = lax.rem(target, height), lax.rem(source, height)

            @pl.loop(0, len(pools))
            def _(index: Array) -> None:
                _splice(buffer.at[index, 1], row, row + 1, buffer[index, 0], source_row)

            parts.run_copies(
                pltpu.make_async_copy(buffer.at[index, 1], _strip(pool, target), done)
                for index, pool in enumerate(pools)
            )

        @pl.loop(0, jnp.minimum(count - pl.program_id(0) * SMEM_BLOCK, SMEM_BLOCK))
        def _(entry: Array) -> None:
            source, target = sources[entry], targets[entry]
            pl.when(source != target)(lambda: move_slot(source, target))

    return _launch_in_place(
        body,
        "move_slots",
        [],
        [pad_axis(x, 0, SMEM_BLOCK) for x in (sources, targets)],
        pools,
        grid=(pl.cdiv(count, SMEM_BLOCK),),
        in_specs=[pl.BlockSpec((SMEM_BLOCK,), lambda i: (i,), memory_space=pltpu.SMEM)] * 2,
        scratch_shapes=[pltpu.VMEM((len(pools), 2, height, width), dtype)],
    )


def copy_pages(
    pools: Sequence[Array], sources: Int[Array, " n"], targets: Int[Array, " n"]
) -> list[Array]:
    """Copies whole pages, all of which are read before any is written."""

    def body(sources: Ref, targets: Ref, copied: Any, _old: Any, pools: Any, done: Ref) -> None:
        entry = pl.program_id(0)

        @pl.when(sources[entry] != targets[entry])
        def _() -> None:
            parts.run_copies(
                pltpu.make_async_copy(pages.at[entry], pool.at[targets[entry]], done)
                for pages, pool in zip(copied, pools)
            )

    return _launch_in_place(
        body,
        "copy_pages",
        [sources, targets],
        [[pool[sources] for pool in pools]],
        pools,
        grid=(len(sources),),
        in_specs=[[IN_HBM] * len(pools)],
        scratch_shapes=[],
    )


def addresses(page_table: Int[Array, "B P"], rows: Array, slots: Array, page_size: int) -> Array:
    """Where these slots of these rows are."""
    return page_table[rows, slots // page_size] * page_size + slots % page_size


def _cut_into_strips(batch: RaggedBatch, page_size: int, height: int) -> tuple[_Strips, Array]:
    """As many strips as any batch of this shape can touch, and how many of them are live."""
    tokens = len(batch.slots)
    rows = min(len(batch.page_table), tokens)
    most = min(tokens, (tokens + 2 * rows * (height - 1)) // height)
    starts, counts = batch.row_starts[:-1], jnp.diff(batch.row_starts)
    first_slots = batch.slots[starts]
    skipped = first_slots % height
    first_strips = starts_of(jnp.where(counts > 0, -(-(skipped + counts) // height), 0))
    row, index = locate(first_strips, most)
    # Which of its row's tokens would go to the top of each strip.
    top = index * height - skipped[row]
    strips = _Strips(
        address=addresses(batch.page_table, row, first_slots[row] + top, page_size),
        begin=jnp.maximum(-top, 0),
        end=jnp.minimum(counts[row] - top, height),
        token=starts[row] + jnp.maximum(top, 0),
    )
    return strips, first_strips[-1]


def _align(index: Array, multiple: int) -> Array:
    return pl.multiple_of(index - lax.rem(index, multiple), multiple)


def _strip(pool: Ref, address: Array) -> Ref:
    page_size, height = pool.shape[1], parts.sublanes(pool.dtype)
    top = _align(lax.rem(address, page_size), height)
    return pool.at[lax.div(address, page_size), pl.ds(top, height)]


def _splice(strip: Ref, begin: Array, end: Array, source: Array, first: Array) -> None:
    """Sets the strip's rows from `begin` to `end` to those of `source` from `first` on."""
    shift = lax.rem(begin - first + len(source), len(source))
    # In 32 bits, where a row is a whole sublane.
    rolled = pltpu.roll(source.astype(jnp.float32), shift, 0)[: strip.shape[0]]
    rows = lax.broadcasted_iota(jnp.int32, strip.shape, 0)
    spliced = jnp.where((rows >= begin) & (rows < end), rolled, strip[...].astype(jnp.float32))
    strip[...] = spliced.astype(strip.dtype)


def _launch_in_place(
    body: Callable[..., None],
    name: str,
    scalars: list[Any],
    inputs: list[Any],
    pools: Sequence[Array],
    *,
    grid: tuple[Any],
    in_specs: list[Any],
    scratch_shapes: list[Any],
) -> list[Array]:
    """After its inputs, `body` gets the old pools, the new ones, its scratch and a semaphore."""
    before, in_hbm = len(jax.tree.leaves((scalars, inputs))), [IN_HBM] * len(pools)
    [updated] = parts.launch(
        body,
        [[parts.like(pool) for pool in pools]],
        ("arbitrary",),
        name=name,
        aliases={before + index: index for index in range(len(pools))},
        num_scalar_prefetch=len(scalars),
        grid=grid,
        in_specs=[*in_specs, in_hbm],
        out_specs=[in_hbm],
        scratch_shapes=[*scratch_shapes, pltpu.SemaphoreType.DMA],
    )(*scalars, *inputs, list(pools))
    return updated
