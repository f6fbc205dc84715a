"""The inner loop of every product: a few rows times one panel, with the sums in registers.

Each sum runs over the inputs in order, so a row's result does not depend on the rows beside it.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from llvmlite import ir
from numba.core import cgutils, types

from specjax.cpu import CHUNK, LANES, PANEL
from specjax.cpu.native import (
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

# As many rows as leave their sums, the weights and one input in registers.
TILE_ROWS, _TILE_VECTORS = (12, 2) if target_has("avx512f") else (6, 1)
_INPUTS_PER_WORD = {types.int32: 4, types.uint32: 2, types.float32: 1, types.uint16: 1}
# int8 weights count 2 ** 24 times: in a word's top byte they need no sign extension.
INT8_UNIT = 2.0**-24


def staged_dtype(dtype: Any) -> Any:
    """The type in which `multiply_rows` wants activations of `dtype`."""
    return dtype if HAS_BF16 else jnp.float32


def _unpack(builder: ir.IRBuilder, word: Any, panel: Any, index: Any) -> Iterator[Any]:
    """A vector of float32 weights for each input that the words at `panel[index]` hold."""
    if _INPUTS_PER_WORD[word] == 1:
        yield emit_load(builder, word, panel, index)
        return
    words = emit_read(builder, panel, index, INTS)
    if word == types.uint32:
        yield builder.bitcast(builder.shl(words, INTS(16)), FLOATS)
        yield builder.bitcast(builder.and_(words, INTS(-0x10000)), FLOATS)
        return
    for shift in 24, 16, 8, 0:
        top = builder.and_(builder.shl(words, INTS(shift)), INTS(-(1 << 24)))
        yield builder.sitofp(top, FLOATS)


def _unpack_pairs(builder: ir.IRBuilder, word: Any, panel: Any, index: Any) -> Iterator[Any]:
    """The same as pairs of bf16, in which int8 values are exact."""
    if word == types.uint32:
        yield emit_read(builder, panel, index, INTS)
        return
    halves = ir.VectorType(ir.IntType(16), 2 * LANES)
    upper_halves = [2 * lane + 1 + side * 2 * LANES for lane in range(LANES) for side in (0, 1)]
    floats = (builder.bitcast(value, halves) for value in _unpack(builder, word, panel, index))
    for low, high in zip(floats, floats):
        pairs = builder.shuffle_vector(low, high, ir.VectorType(I32, 2 * LANES)(upper_halves))
        yield builder.bitcast(pairs, INTS)


def _emit_dot(builder: ir.IRBuilder, x: Any, weights: Any, total: Any) -> Any:
    name = "llvm.x86.avx512bf16.dpbf16ps.512"
    return emit_call(builder, name, FLOATS, total, weights, emit_broadcast(builder, x))


def _emit_tile(builder: ir.IRBuilder, kinds: Any, values: Any, rows: int, columns: range) -> None:
    totals, x, panel, pitch, steps, ahead, stride = values
    paired, word = kinds[1].dtype == types.uint16, kinds[2].dtype
    unpack, multiply, scalar = (
        (_unpack_pairs, _emit_dot, I32) if paired else (_unpack, emit_fma, F32)
    )
    places = {(row, c): I64(row * PANEL + c) for row in range(rows) for c in columns}
    sums = {
        key: cgutils.alloca_once_value(builder, emit_read(builder, totals, place, FLOATS))
        for key, place in places.items()
    }
    with cgutils.for_range(builder, steps) as loop:
        upcoming = builder.add(ahead, builder.mul(loop.index, stride))
        for column in columns:
            emit_prefetch(builder, builder.add(upcoming, I64(column * word.bitwidth // 8)))
        words = builder.gep(panel, [builder.mul(loop.index, pitch)])
        inputs = builder.gep(x, [builder.mul(loop.index, I64(_INPUTS_PER_WORD[word]))])
        for part, weights in enumerate(
            zip(*(unpack(builder, word, words, I64(c)) for c in columns))
        ):
            for row in range(rows):
                value = emit_read(builder, inputs, I64(row * CHUNK + part * (1 + paired)), scalar)
                for column, weight in zip(columns, weights):
                    total = sums[row, column]
                    builder.store(multiply(builder, value, weight, builder.load(total)), total)
    for key, place in places.items():
        emit_write(builder, totals, place, builder.load(sums[key]))


@primitive(types.void)
def _multiply_tile(builder: ir.IRBuilder, kinds: Any, *values: Any) -> None:
    """Jumps to a loop made for the number of rows, which is the last argument."""
    done = builder.append_basic_block()
    switch = builder.switch(values[-1], done)
    width = _TILE_VECTORS * LANES
    for rows in range(1, TILE_ROWS + 1):
        block = builder.append_basic_block()
        switch.add_case(rows, block)
        builder.position_at_end(block)
        for first in range(0, PANEL, width):
            _emit_tile(builder, kinds, values[:-1], rows, range(first, first + width, LANES))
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
