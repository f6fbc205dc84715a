"""Cache attention in Numba. `cpu_cache.py` describes the pools and the fields of each call.

A query's result does not depend on the queries beside it, nor on where masked slots lie between
the visible ones: sums run in slot order, the running peak is a whole power of two so that rescaling
is exact, and the denominator is summed in float64. So a tree node gets the very bits that plain
decoding would give it.
"""

from typing import Any

import numpy as np
from numba.core import types

from specjax.attention.ragged import TREE_WORDS, WORD_BITS
from specjax.cpu import CHUNK, LANES, PANEL
from specjax.cpu.launch import Kernel
from specjax.cpu.native import address, at, bit_length, helper, inline, stack_array, viewed_as
from specjax.cpu.tiles import TILE_ROWS, inputs_per_word, multiply_rows
from specjax.cpu.vectors import (
    add_to_doubles,
    all_within,
    broadcast,
    exp2,
    fma,
    lane_max,
    load,
    maximum,
    nearest_integer,
    store,
    where,
)

# A task is one KV head with a block of its queries. A block is its row, first query and size.
BLOCK_QUERIES = 48
BLOCK_WORDS = 3
_FEW_TASKS = 16
_SPAN = 2 * PANEL  # Slots in one step of the softmax.
_LARGEST = float(np.finfo(np.float32).max)
_NO_PEAK = -1e30

_float_rows = stack_array(types.float32, BLOCK_QUERIES * CHUNK)
_float_spans = stack_array(types.float32, BLOCK_QUERIES * _SPAN)
_float_per_query = stack_array(types.float32, BLOCK_QUERIES)
_double_lanes = stack_array(types.float64, BLOCK_QUERIES * LANES)
_int_per_query = stack_array(types.int64, BLOCK_QUERIES)


@inline
def _tile(call: Any, row: int, slot: int, head: int) -> int:
    """Which tile of the pools holds a head of a row's slot. Indices are clipped, as in XLA."""
    entry = min(max(slot // call.page_size, 0), call.table_width - 1)
    page = call.page_table[row * call.table_width + entry]
    return min(max(page, 0), call.pages - 1) * call.kv_heads + head


@inline
def _key_at(call: Any, tile: int, offset: int) -> Any:
    """A key's first word; the others follow at a stride of `PANEL`."""
    words = call.dim // inputs_per_word(call.keys)
    first = tile * call.tile_slots + offset // PANEL * PANEL
    return at(call.keys, first * words + offset % PANEL)


@inline
def _value_at(call: Any, tile: int, offset: int, column: int) -> Any:
    """`PANEL` elements of a value, from a column that is a multiple of `PANEL`."""
    return at(call.values, (tile * call.dim + column) * call.tile_slots + offset * PANEL)


@inline
def _put_value(call: Any, tile: int, offset: int, source: Any, panel_stride: int) -> None:
    for column in range(0, call.dim, PANEL):
        target, part = _value_at(call, tile, offset, column), column // PANEL * panel_stride
        for lane in range(0, PANEL, LANES):
            store(target, lane, load(source, part + lane))


@inline
def _put_key(call: Any, tile: int, offset: int, source: Any, stride: int) -> None:
    target = _key_at(call, tile, offset)
    for word in range(call.dim // inputs_per_word(call.keys)):
        target[word * PANEL] = source[word * stride]


def each_head(call: Any) -> int:
    return call.kv_heads


def write_head(call: Any, head: int) -> None:
    for token in range(min(call.row_starts[call.batch_size], call.tokens)):
        slot, source = call.slots[token], (token * call.kv_heads + head) * call.dim
        tile, offset = _tile(call, call.rows[token], slot, head), slot % call.page_size
        _put_key(call, tile, offset, viewed_as(at(call.k, source), call.keys), 1)
        _put_value(call, tile, offset, at(call.v, source), PANEL)


def move_head(call: Any, head: int) -> None:
    """Sources lie at or after their targets and both rise, so none is overwritten before use."""
    for index in range(call.batch_size * call.moves):
        row, source, target = index // call.moves, call.sources[index], call.targets[index]
        if source != target:
            old = _tile(call, row, source, head), source % call.page_size
            tile, offset = _tile(call, row, target, head), target % call.page_size
            _put_key(call, tile, offset, _key_at(call, old[0], old[1]), PANEL)
            value = _value_at(call, old[0], old[1], 0)
            _put_value(call, tile, offset, value, PANEL * call.tile_slots)


def plan_attention(call: Any) -> int:
    """Cuts each row's queries into blocks. Query i is token `i // group`, head `i % group`."""
    live = min(call.row_starts[call.batch_size], call.tokens)
    # Large blocks read the cache less often, and small ones keep more cores busy.
    few = call.kv_heads * (live * call.group // BLOCK_QUERIES + 1) < _FEW_TASKS
    limit, blocks = TILE_ROWS if few else BLOCK_QUERIES, 0
    for row in range(call.batch_size):
        first = call.row_starts[row] * call.group
        stop = min(call.row_starts[row + 1], live) * call.group
        for remaining in range((stop - first + limit - 1) // limit, 0, -1):
            block = at(call.blocks, (blocks + 1) * BLOCK_WORDS)
            block[0], block[1], block[2] = row, first, (stop - first) // remaining
            first, blocks = first + block[2], blocks + 1
    call.blocks[0] = blocks
    width = call.kv_heads * call.group * call.dim
    for index in range(live * width, call.tokens * width, LANES):
        store(call.out, index, 0.0)
    return blocks * call.kv_heads


def attend_block(call: Any, task: int) -> None:
    head, block = task // call.blocks[0], at(call.blocks, (task % call.blocks[0] + 1) * BLOCK_WORDS)
    # A masked slot may hold NaN, which survives a weight of 0. That is rare, so it is found late.
    for skip_masked in False, True:
        if _attend(call, head, block[0], block[1], block[2], skip_masked):
            return


@inline
def _attend(call: Any, head: int, row: int, first: int, count: int, skip_masked: bool) -> bool:
    """Tells whether the results are finite."""
    queries, tokens = viewed_as(_float_rows(), call.staged), _int_per_query()
    scores, weights, masks = _float_spans(), _float_rows(), _int_per_query()
    peaks, totals, sums = _float_per_query(), _double_lanes(), _float_rows()
    slot, stop = call.table_width * call.page_size, 0
    for query in range(count):
        token = tokens[query] = (first + query) // call.group
        source = at(call.q, _query_offset(call, first + query, head))
        for column in range(0, call.dim, LANES):
            store(queries, query * CHUNK + column, load(source, column))
        peaks[query] = _NO_PEAK
        slot = min(slot, call.visible_from[token], call.visible_until[token])
        stop = max(stop, call.visible_until[token] + _tree_extent(call, token))
    for index in range(count * LANES):
        totals[index] = 0.0
    for index in range(0, count * call.dim, LANES):
        store(sums, index, 0.0)

    slot = start = max(slot - slot % call.page_size % PANEL, 0)
    while slot < stop:
        offset = slot % call.page_size
        size = min(_SPAN, call.page_size - offset, stop - slot)
        tile = _tile(call, row, slot, head)
        # What is read next: this head's next span, or the next head's first.
        next_slot, next_head = (slot + size, head) if slot + size < stop else (start, head + 1)
        upcoming = _tile(call, row, next_slot, next_head), next_slot % call.page_size
        _score(call, scores, queries, count, (tile, offset), upcoming, size)
        for query in range(count):
            masks[query] = _visible_bits(call, tokens[query], slot, size)
            _weigh(call, query, count, masks[query], scores, weights, peaks, totals, sums)
        for column in range(0, call.dim, PANEL):
            target, values = at(sums, column * count), _value_at(call, tile, offset, column)
            ahead = address(_value_at(call, upcoming[0], upcoming[1], column))
            if skip_masked:
                _add_visible_values(target, weights, values, masks, count, size)
            else:
                multiply_rows(target, weights, values, size, count, ahead)
        slot += size
    return _finish(call, head, first, count, totals, sums)


@inline
def _tree_extent(call: Any, token: int) -> int:
    """One more than the token's highest tree bit."""
    for word in range(TREE_WORDS - 1, -1, -1):
        nodes = call.tree_bits[token * TREE_WORDS + word] & 0xFFFFFFFF
        if nodes:
            return word * WORD_BITS + bit_length(nodes)
    return 0


@inline
def _query_offset(call: Any, query: int, head: int) -> int:
    token, member = query // call.group, query % call.group
    return ((token * call.kv_heads + head) * call.group + member) * call.dim


@inline
def _score(
    call: Any, scores: Any, queries: Any, count: int, place: Any, upcoming: Any, size: int
) -> None:
    """Fills `scores[panels, count, PANEL]`."""
    steps = call.dim // inputs_per_word(call.keys)
    for index in range(0, count * _SPAN, LANES):
        store(scores, index, 0.0)
    for slot in range(0, size, PANEL):
        keys = _key_at(call, place[0], place[1] + slot)
        ahead = address(_key_at(call, upcoming[0], upcoming[1] + slot))
        multiply_rows(at(scores, slot * count), queries, keys, steps, count, ahead)


@inline
def _bits_below(count: int) -> int:
    return -1 if count >= _SPAN else (1 << max(count, 0)) - 1


@inline
def _visible_bits(call: Any, token: int, slot: int, size: int) -> int:
    """Bit i tells whether the token sees `slot + i`."""
    until = call.visible_until[token] - slot
    bits = _bits_below(until) & ~_bits_below(call.visible_from[token] - slot)
    if until < size:
        for word in range(TREE_WORDS):
            nodes = call.tree_bits[token * TREE_WORDS + word] & 0xFFFFFFFF
            shift = until + word * WORD_BITS
            if -WORD_BITS < shift < _SPAN:
                bits |= nodes << shift if shift >= 0 else nodes >> -shift
    return bits & _bits_below(size)


@inline
def _weigh(
    call: Any,
    query: int,
    count: int,
    mask: int,
    scores: Any,
    weights: Any,
    peaks: Any,
    totals: Any,
    sums: Any,
) -> None:
    """One step of a query's online softmax, in base 2."""
    weights, totals = at(weights, query * CHUNK), at(totals, query * LANES)
    highest = broadcast(_NO_PEAK)
    for lane in range(0, _SPAN, LANES):
        score = load(scores, (lane // PANEL * count + query) * PANEL + lane % PANEL) * call.scale
        score = where(mask >> lane, score, -np.inf)
        store(weights, lane, score)
        highest = maximum(score, highest)
    if not all_within(highest, _NO_PEAK, peaks[query] + 1):
        peak = lane_max(nearest_integer(highest))
        decay = lane_max(exp2(broadcast(peaks[query]), peak))
        peaks[query] = peak
        for lane in range(LANES):
            totals[lane] *= decay
        for column in range(0, call.dim, LANES):
            index = _sum_offset(query, count, column)
            store(sums, index, load(sums, index) * decay)
    for lane in range(0, _SPAN, LANES):
        weight = exp2(load(weights, lane), peaks[query])
        store(weights, lane, weight)
        add_to_doubles(totals, 0, weight)


@inline
def _sum_offset(query: int, count: int, column: int) -> int:
    """The weighted sums are `[panels, count, PANEL]`."""
    return (column // PANEL * count + query) * PANEL + column % PANEL


@helper
def _add_visible_values(
    sums: Any, weights: Any, values: Any, masks: Any, count: int, size: int
) -> None:
    for query in range(count):
        for slot in range(size):
            if masks[query] >> slot & 1:
                for lane in range(0, PANEL, LANES):
                    index, value = query * PANEL + lane, load(values, slot * PANEL + lane)
                    store(sums, index, fma(weights[query * CHUNK + slot], value, load(sums, index)))


@inline
def _finish(call: Any, head: int, first: int, count: int, totals: Any, sums: Any) -> bool:
    finite = True
    for query in range(count):
        total = 0.0
        for lane in range(LANES):
            total += totals[query * LANES + lane]
        inverse = 1 / total if total else 0.0
        out = at(call.out, _query_offset(call, first + query, head))
        for column in range(0, call.dim, LANES):
            result = load(sums, _sum_offset(query, count, column)) * inverse
            finite &= all_within(result, -_LARGEST, _LARGEST)
            store(out, column, result)
    return finite


def no_tasks(call: Any) -> int:
    return 0


def no_work(call: Any, task: int) -> None:
    pass


WRITE = Kernel(each_head, write_head)
MOVE = Kernel(each_head, move_head)
ATTEND = Kernel(plan_attention, attend_block)
ALLOCATE = Kernel(no_tasks, no_work)
