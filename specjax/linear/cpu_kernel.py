"""The packed product in Numba. `packed.py` fills in the fields of its call."""

import math
from typing import Any

from numba.core import types

from specjax.cpu import CHUNK, LANES, PANEL
from specjax.cpu.launch import Kernel
from specjax.cpu.native import address, at, copy, fill_zeros, inline, prefetch, stack_array
from specjax.cpu.tiles import INT8_UNIT, ONE_PASS_ROWS, inputs_per_word, multiply_rows
from specjax.cpu.vectors import (
    gelu,
    is_zero,
    load,
    round_like,
    silu,
    store,
    store_exact,
    sum_of_squares,
    tanh,
)

# A task multiplies one block of rows with one panel. A block is its first row, size and group.
# Before them, `call.blocks` holds the number of such tasks and the number of live rows.
BLOCK_ROWS = 144
BLOCK_WORDS = 3
_PREFETCH_BYTES = 8192
_totals = stack_array(types.float32, 2 * BLOCK_ROWS * PANEL)


def plan_product(call: Any) -> int:
    """Cuts the live rows into blocks and stages them; the other rows' results are known."""
    live = _count_live_rows(call)
    row, blocks = 0, 0
    for group in range(call.groups):
        size = call.group_sizes[group] if address(call.group_sizes) else live
        stop = min(row + size, live)
        for remaining in range((stop - row + BLOCK_ROWS - 1) // BLOCK_ROWS, 0, -1):
            count = (stop - row) // remaining
            block = at(call.blocks, (blocks + 1) * BLOCK_WORDS)
            block[0], block[1], block[2] = row, count, group
            _stage(call, row, count)
            row, blocks = row + count, blocks + 1
    call.blocks[0], call.blocks[1] = blocks * (call.columns // PANEL), row
    return call.blocks[0] + (row < call.rows)


@inline
def _fill_dead_rows(call: Any, first: int) -> None:
    done, size = first * call.columns, (call.rows - first) * call.columns
    if not address(call.out):
        fill_zeros(at(call.float32_out, done), size)
    elif address(call.residual):
        copy(at(call.out, done), at(call.residual, done), size)
    else:
        fill_zeros(at(call.out, done), size)


@inline
def _count_live_rows(call: Any) -> int:
    for row in range(call.rows - 1, -1, -1):
        if not is_zero(at(call.x, row * call.width), call.width):
            return row + 1
    return 0


@inline
def _staged_block(call: Any, first: int) -> Any:
    """A block is staged as `[chunks, its rows, CHUNK]`."""
    return at(call.staged, first * ((call.width + CHUNK - 1) // CHUNK * CHUNK))


@inline
def _stage(call: Any, first: int, count: int) -> None:
    staged = _staged_block(call, first)
    for row in range(count):
        x = at(call.x, (first + row) * call.width)
        factor = _inverse_rms(x, call.width, call.eps) if address(call.norm) else 1.0
        for start in range(0, call.width, CHUNK):
            target = at(staged, start * count + row * CHUNK)
            for k in range(start, min(start + CHUNK, call.width), LANES):
                value = load(x, k)
                if address(call.norm):
                    unit = round_like(value * factor, x) if call.rounds_twice else value * factor
                    value = round_like(unit * (load(call.norm, k) + call.norm_offset), x)
                store_exact(target, k - start, value)


@inline
def _inverse_rms(x: Any, width: int, eps: float) -> float:
    return 1.0 / math.sqrt(sum_of_squares(x, width) / width + eps)


def multiply_block(call: Any, task: int) -> None:
    if task == call.blocks[0]:  # Last, so that the next kernel finds these rows in the cache.
        _fill_dead_rows(call, call.blocks[1])
        return
    panels = call.columns // PANEL
    block, panel = at(call.blocks, (task // panels + 1) * BLOCK_WORDS), task % panels
    first, count, sides = block[0], block[1], 1 + call.gated
    totals = _totals()
    for side in range(sides):
        index = (block[2] * sides + side) * panels + panel
        _multiply_panel(call, at(totals, side * count * PANEL), first, count, index)
    for row in range(count):
        for lane in range(0, PANEL, LANES):
            value = load(totals, row * PANEL + lane)
            if call.cap:
                value = tanh(value * (1 / call.cap)) * call.cap
            if call.gated:
                value = gelu(value) if call.gelu else silu(value)
                value *= load(totals, (count + row) * PANEL + lane)
            _finish(call, (first + row) * call.columns + panel * PANEL + lane, value)


@inline
def _multiply_panel(call: Any, totals: Any, first: int, count: int, panel: int) -> None:
    depth = inputs_per_word(call.panels)
    staged = _staged_block(call, first)
    # The first of several passes reads a whole chunk early, so prefetching runs a chunk further on.
    lead = _PREFETCH_BYTES + (4 * PANEL * CHUNK // depth if count > ONE_PASS_ROWS else 0)
    if address(call.scales):
        prefetch(address(at(call.scales, panel * PANEL)), 4 * PANEL)
    fill_zeros(totals, count * PANEL)
    for k in range(0, call.width, CHUNK):
        words = at(call.panels, (panel * call.width + k) // depth * PANEL)
        steps = min(CHUNK, call.width - k) // depth
        ahead = address(words) + lead
        multiply_rows(totals, at(staged, k * count), words, PANEL, steps, count, ahead)
    if address(call.scales):
        for index in range(0, count * PANEL, LANES):
            scales = load(call.scales, panel * PANEL + index % PANEL)
            store(totals, index, load(totals, index) * INT8_UNIT * scales)


@inline
def _finish(call: Any, index: int, value: Any) -> None:
    if not address(call.out):
        store(call.float32_out, index, value)
    elif address(call.residual):
        store(call.out, index, value + load(call.residual, index))
    else:
        store(call.out, index, value)


PRODUCT = Kernel(plan_product, multiply_block)
