"""The packed product in Numba. `packed.py` describes the fields of its call."""

import math
from typing import Any

from numba.core import types

from specjax.cpu import CHUNK, LANES, PANEL
from specjax.cpu.launch import Kernel
from specjax.cpu.native import address, at, inline, stack_array
from specjax.cpu.tiles import TILE_ROWS, inputs_per_word, multiply_rows
from specjax.cpu.vectors import all_within, broadcast, fma, lane_sum, load, round_like, silu, store

# A task multiplies one block of rows with one panel. A block is its first row, size and group.
BLOCK_ROWS = 144
BLOCK_WORDS = 3
_PREFETCH_BYTES = 4096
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
            block = at(call.blocks, blocks * BLOCK_WORDS)
            block[0], block[1], block[2] = row, count, group
            _stage(call, row, count)
            row, blocks = row + count, blocks + 1
    for index in range(row * call.columns, call.rows * call.columns, LANES):
        _finish(call, index, broadcast(0.0))
    return blocks * (call.columns // PANEL)


@inline
def _count_live_rows(call: Any) -> int:
    for index in range(call.rows * call.width - LANES, -1, -LANES):
        if not all_within(load(call.x, index), 0.0, 0.0):
            return index // call.width + 1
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
        for k in range(0, call.width, LANES):
            value = load(x, k)
            if address(call.norm):
                value = round_like(round_like(value * factor, x) * load(call.norm, k), x)
            store(staged, (k // CHUNK * count + row) * CHUNK + k % CHUNK, value)


@inline
def _inverse_rms(x: Any, width: int, eps: float) -> float:
    squares = broadcast(0.0)
    for k in range(0, width, LANES):
        value = load(x, k)
        squares = fma(value, value, squares)
    return 1.0 / math.sqrt(lane_sum(squares) / width + eps)


def multiply_block(call: Any, task: int) -> None:
    panels = call.columns // PANEL
    block, panel = at(call.blocks, task // panels * BLOCK_WORDS), task % panels
    first, count, sides = block[0], block[1], 1 + call.gated
    totals = _totals()
    for side in range(sides):
        index = (block[2] * sides + side) * panels + panel
        _multiply_panel(call, at(totals, side * count * PANEL), first, count, index)
    for row in range(count):
        for lane in range(0, PANEL, LANES):
            value = load(totals, row * PANEL + lane)
            if call.gated:
                value = silu(value) * load(totals, (count + row) * PANEL + lane)
            _finish(call, (first + row) * call.columns + panel * PANEL + lane, value)


@inline
def _multiply_panel(call: Any, totals: Any, first: int, count: int, panel: int) -> None:
    depth = inputs_per_word(call.panels)
    staged = _staged_block(call, first)
    # The first of several tiles reads a whole chunk early, so prefetching runs a chunk further on.
    lead = _PREFETCH_BYTES + (4 * PANEL * CHUNK // depth if count > TILE_ROWS else 0)
    for index in range(0, count * PANEL, LANES):
        store(totals, index, 0.0)
    for k in range(0, call.width, CHUNK):
        words = at(call.panels, (panel * call.width + k) // depth * PANEL)
        steps = min(CHUNK, call.width - k) // depth
        multiply_rows(totals, at(staged, k * count), words, steps, count, address(words) + lead)
    if address(call.scales):
        for index in range(0, count * PANEL, LANES):
            scales = load(call.scales, panel * PANEL + index % PANEL)
            store(totals, index, load(totals, index) * scales)


@inline
def _finish(call: Any, index: int, value: Any) -> None:
    if address(call.residual):
        value += load(call.residual, index)
    if address(call.out):
        store(call.out, index, value)
    else:
        store(call.float32_out, index, value)


PRODUCT = Kernel(plan_product, multiply_block)
