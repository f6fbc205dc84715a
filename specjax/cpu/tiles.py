"""The inner loop of every product: a few rows times one panel, with the sums in registers.

One multiplication takes a *part* of each word: one input, or two on a CPU with bf16 dot products.
Every part has its own sums, so that few rows do not wait on the latency of one. Sums run over the
steps in order and are added in order, so a row's result does not depend on the rows beside it.
"""

import math
from itertools import product
from typing import Any, NamedTuple

import jax.numpy as jnp
from llvmlite import ir
from numba.core import cgutils, types

from specjax.cpu import CHUNK, LANES, PANEL
from specjax.cpu.native import (
    CACHE_LINE,
    I32,
    I64,
    at,
    emit_call,
    emit_prefetch,
    helper,
    item_size,
    primitive,
    target_has,
)
from specjax.cpu.vectors import (
    F32,
    FLOATS,
    HAS_BF16,
    INTS,
    emit_broadcast,
    emit_fma,
    emit_load,
    emit_read,
    emit_write,
)

# The vectors that fit in registers, for sums and weights, beside an input and some constants.
_REGISTERS, TILE_ROWS = (28, 12) if target_has("avx512f") else (7, 6)
ONE_PASS_ROWS = _REGISTERS // 4 - 1  # More rows may need several passes over a panel.
# int8 weights count 2 ** 24 times: in a word's top byte they need no sign extension.
INT8_UNIT = 2.0**-24
_INPUTS_PER_WORD = {types.int32: 4, types.uint32: 2, types.float32: 1, types.uint16: 1}


def staged_dtype(dtype: Any) -> Any:
    """The type in which `multiply_rows` wants activations of `dtype`."""
    return dtype if HAS_BF16 else jnp.float32


def _read_floats(builder: ir.IRBuilder, word: Any, words: Any, part: int) -> Any:
    """One weight of each word, as float32."""
    if _INPUTS_PER_WORD[word] == 1:
        return emit_load(builder, word, words, I64(0))
    bits = 32 // _INPUTS_PER_WORD[word]
    top = builder.shl(emit_read(builder, words, I64(0), INTS), INTS(32 - bits * (part + 1)))
    top = builder.and_(top, INTS(-(1 << 32 - bits)))
    return builder.sitofp(top, FLOATS) if word == types.int32 else builder.bitcast(top, FLOATS)


def _read_pairs(builder: ir.IRBuilder, word: Any, words: Any, part: int) -> Any:
    """Two weights of each word as bf16, in which int8 values are exact."""
    if word == types.uint32:
        return emit_read(builder, words, I64(0), INTS)
    halves = ir.VectorType(ir.IntType(16), 2 * LANES)
    low, high = (
        builder.bitcast(_read_floats(builder, word, words, 2 * part + side), halves)
        for side in (0, 1)
    )
    upper_halves = [2 * lane + 1 + side * 2 * LANES for lane in range(LANES) for side in (0, 1)]
    pairs = builder.shuffle_vector(low, high, ir.VectorType(I32, 2 * LANES)(upper_halves))
    return builder.bitcast(pairs, INTS)


def _emit_dot(builder: ir.IRBuilder, x: Any, weights: Any, total: Any) -> Any:
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return emit_call(builder, name, FLOATS, total, weights, emit_broadcast(builder, x))


class _Tile(NamedTuple):
    """The arguments of `_multiply_tile`, as LLVM values."""

    totals: Any
    x: Any
    panel: Any
    pitch: Any
    steps: Any
    ahead: Any
    ahead_per_step: Any
    rows: Any


def _emit_tile(builder: ir.IRBuilder, kinds: _Tile, tile: _Tile, rows: int) -> None:
    """Goes over the panel as few times as the registers allow."""
    parts = _INPUTS_PER_WORD[kinds.panel.dtype] // _part_size(kinds)
    strands = list(product(range(parts), range(0, PANEL, LANES)))
    together = min(len(strands), 2 ** int(math.log2(_REGISTERS / (rows + 1))))
    passes = len(strands) // together
    for index in range(passes):
        chosen, sums = strands[index * together :][:together], {}
        for row, (part, column) in product(range(rows), chosen):
            old = emit_read(builder, tile.totals, I64(row * PANEL + column), FLOATS)
            sums[part, row, column] = cgutils.alloca_once_value(builder, FLOATS(0) if part else old)
        with cgutils.for_range(builder, tile.steps) as loop:
            done = builder.add(builder.mul(I64(index), tile.steps), loop.index)
            offset = builder.udiv(builder.mul(done, tile.ahead_per_step), I64(passes))
            for line in range(0, PANEL * kinds.panel.dtype.bitwidth // 8 // passes, CACHE_LINE):
                emit_prefetch(builder, builder.add(builder.add(tile.ahead, offset), I64(line)))
            _emit_step(builder, kinds, tile, loop.index, sums)
        for (part, row, column), total in sums.items():
            place, result = I64(row * PANEL + column), builder.load(total)
            if part:
                result = builder.fadd(emit_read(builder, tile.totals, place, FLOATS), result)
            emit_write(builder, tile.totals, place, result)


def _emit_step(builder: ir.IRBuilder, kinds: _Tile, tile: _Tile, step: Any, sums: Any) -> None:
    word, size = kinds.panel.dtype, _part_size(kinds)
    read, multiply = (_read_pairs, _emit_dot) if size == 2 else (_read_floats, emit_fma)
    words = builder.gep(tile.panel, [builder.mul(step, tile.pitch)])
    inputs = builder.gep(tile.x, [builder.mul(step, I64(_INPUTS_PER_WORD[word]))])
    scalar = I32 if size == 2 else F32
    weights = {
        (part, column): read(builder, word, builder.gep(words, [I64(column)]), part)
        for part, row, column in sums
        if row == 0
    }
    for (part, row, column), total in sorted(sums.items()):
        value = emit_read(builder, inputs, I64(row * CHUNK + part * size), scalar)
        builder.store(multiply(builder, value, weights[part, column], builder.load(total)), total)


def _part_size(kinds: _Tile) -> int:
    return 2 if kinds.x.dtype == types.uint16 else 1


@primitive(types.void)
def _multiply_tile(builder: ir.IRBuilder, kinds: Any, *values: Any) -> None:
    """Jumps to a loop made for the number of rows."""
    tile, done = _Tile(*values), builder.append_basic_block()
    switch = builder.switch(tile.rows, done)
    for rows in range(1, TILE_ROWS + 1):
        block = builder.append_basic_block()
        switch.add_case(rows, block)
        builder.position_at_end(block)
        _emit_tile(builder, _Tile(*kinds), tile, rows)
        builder.branch(done)
    builder.position_at_end(done)


@primitive(types.int64)
def inputs_per_word(_builder: ir.IRBuilder, kinds: Any, _panel: Any) -> Any:
    return I64(_INPUTS_PER_WORD[kinds[0].dtype])


@helper
def multiply_rows(
    totals: Any, x: Any, panel: Any, pitch: int, steps: int, rows: int, ahead: int
) -> None:
    """`totals[rows, PANEL] += x[rows, CHUNK] @ panel[steps, PANEL]`, whose steps are `pitch` apart.

    Meanwhile it prefetches, at an even pace, as many bytes as it reads from address `ahead` on.
    """
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    stride = (PANEL * item_size(panel) + tiles - 1) // tiles
    for remaining in range(tiles, 0, -1):
        count = rows // remaining  # Even tiles: few rows would wait on the latency of their sums.
        _multiply_tile(totals, x, panel, pitch, steps, ahead, stride, count)
        totals, x = at(totals, count * PANEL), at(x, count * CHUNK)
        rows -= count
        ahead += steps * stride
