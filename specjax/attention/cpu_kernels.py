"""Cache attention in Numba. `cpu_cache.py` describes the pools and fills in each call.

A query's result does not depend on the queries beside it, nor on where masked slots lie between
the visible ones: sums run in slot order, the running peak is a whole power of two so that rescaling
is exact, and the denominator is summed in float64. So a tree node gets the very bits that plain
decoding would give it.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.core import types

from specjax.attention.backends import MAX_PAGED_HEAD_DIM
from specjax.attention.ragged import TREE_WORDS, WORD_BITS
from specjax.cpu import CHUNK, LANES, PANEL
from specjax.cpu.launch import Kernel
from specjax.cpu.native import (
    address,
    at,
    bit_length,
    copy,
    fill_zeros,
    helper,
    inline,
    item_size,
    prefetch,
    stack_array,
    viewed_as,
)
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
    store_exact,
    where,
)

# A task is one KV head with a block of its queries. A block is its row, first query and size.
# Before them, `call.blocks` holds their number.
BLOCK_QUERIES = 48
BLOCK_WORDS = 3
_FEW_TASKS, _FEW_QUERIES = 16, 6
_SPAN = 2 * PANEL  # Slots in one step of the softmax.
_LARGEST = float(np.finfo(np.float32).max)
_NO_PEAK = -1e30
_HEADROOM = 24  # Scores may pass the peak by so much before the sums are rescaled.


class _Softmax(NamedTuple):
    """The running state of a block's queries, in base 2."""

    peaks: Any  # [count]
    totals: Any  # [count, LANES] in float64
    sums: Any  # [panels, count, PANEL]
    queries: int


_float_rows = stack_array(types.float32, BLOCK_QUERIES * CHUNK)
_float_heads = stack_array(types.float32, BLOCK_QUERIES * MAX_PAGED_HEAD_DIM)
_float_spans = stack_array(types.float32, BLOCK_QUERIES * _SPAN)
_float_per_query = stack_array(types.float32, BLOCK_QUERIES)
_double_lanes = stack_array(types.float64, BLOCK_QUERIES * LANES)
_int_per_query = stack_array(types.int64, BLOCK_QUERIES)


@inline
def _place(call: Any, row: int, slot: int, head: int) -> Any:
    """Where a head's key and value begin for a row's slot. Indices are clipped, as in XLA."""
    entry, offset = divmod(max(slot, 0), call.page_size)
    page = call.page_table[row * call.table_width + min(entry, call.table_width - 1)]
    tile = min(max(page, 0), call.pages - 1) * call.kv_heads + head
    key = at(call.keys, tile * call.key_words * call.page_size + offset)
    return key, at(call.values, (tile * call.page_size + offset) * call.dim)


@inline
def _put(call: Any, place: Any, key: Any, key_pitch: int, value: Any) -> None:
    for word in range(call.key_words):
        place[0][word * call.page_size] = key[word * key_pitch]
    copy(place[1], value, call.dim)


def each_head(call: Any) -> int:
    return call.kv_heads


def write_head(call: Any, head: int) -> None:
    for token in range(min(call.row_starts[call.batch_size], call.tokens)):
        source = (token * call.kv_heads + head) * call.dim
        place = _place(call, call.rows[token], call.slots[token], head)
        _put(call, place, viewed_as(at(call.k, source), call.keys), 1, at(call.v, source))


def move_head(call: Any, head: int) -> None:
    """Sources lie at or after their targets and both rise, so none is overwritten before use."""
    for index in range(call.batch_size * call.moves):
        row, source, target = index // call.moves, call.sources[index], call.targets[index]
        if source != target:
            key, value = _place(call, row, source, head)
            _put(call, _place(call, row, target, head), key, call.page_size, value)


def plan_attention(call: Any) -> int:
    """Cuts each row's queries into blocks. Query i is token `i // group`, head `i % group`."""
    live = min(call.row_starts[call.batch_size], call.tokens)
    # Large blocks read the cache less often, and small ones keep more cores busy.
    few = call.kv_heads * (live * call.group // BLOCK_QUERIES + 1) < _FEW_TASKS
    limit, blocks = TILE_ROWS if few else BLOCK_QUERIES, 0
    for row in range(call.batch_size):
        first = call.row_starts[row] * call.group
        stop = min(call.row_starts[row + 1], live) * call.group
        parts = (stop - first + limit - 1) // limit
        if few and stop - first >= _FEW_QUERIES:
            parts += parts % 2
        for remaining in range(parts, 0, -1):
            block = at(call.blocks, (blocks + 1) * BLOCK_WORDS)
            block[0], block[1], block[2] = row, first, (stop - first) // remaining
            first, blocks = first + block[2], blocks + 1
    call.blocks[0] = blocks
    width = call.kv_heads * call.group * call.query_dim
    fill_zeros(at(call.out, live * width), (call.tokens - live) * width)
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
    queries, tokens = viewed_as(_float_heads(), call.staged), _int_per_query()
    scores, weights, masks = _float_spans(), _float_rows(), _int_per_query()
    softmax = _Softmax(_float_per_query(), _double_lanes(), _float_heads(), count)
    start, stop = _stage(call, head, first, count, queries, tokens)
    _start(call, softmax, head, first)
    slot, place = start, _place(call, row, start, head)
    for location in address(place[0]), address(place[1]):
        prefetch(location, min(call.page_size, _SPAN) * call.dim * item_size(call.values))
    while slot < stop:
        size = min(_SPAN, call.page_size - slot % call.page_size, stop - slot)
        # After its last span, a thread most likely goes on to the next head.
        next_slot, next_head = (slot + size, head) if slot + size < stop else (start, head + 1)
        upcoming = _place(call, row, next_slot, next_head)
        _score(call, scores, queries, count, place[0], size, address(upcoming[0]))
        for query in range(count):
            masks[query] = _visible_bits(call, tokens[query], slot, size)
            _weigh(call, softmax, query, masks[query], scores, at(weights, query * CHUNK))
        if skip_masked:
            _add_visible_values(call, softmax, weights, place[1], size, masks)
        else:
            _add_values(call, softmax, weights, place[1], size, address(upcoming[1]))
        slot, place = slot + size, upcoming
    return _finish(call, softmax, head, first)


@inline
def _stage(call: Any, head: int, first: int, count: int, queries: Any, tokens: Any) -> Any:
    """Gathers `queries[chunks, count, CHUNK]` and their tokens. Returns the range of slots seen."""
    capacity = call.table_width * call.page_size
    start, stop = capacity, 0
    for query in range(count):
        token = tokens[query] = (first + query) // call.group
        source = at(call.q, _query_offset(call, first + query, head))
        for column in range(0, call.dim, LANES):
            index = (column // CHUNK * count + query) * CHUNK + column % CHUNK
            store_exact(queries, index, load(source, column))
        start = min(start, call.visible_from[token], call.visible_until[token])
        stop = max(stop, call.visible_until[token] + _tree_extent(call, token))
    return max(start - start % call.page_size % PANEL, 0), min(stop, capacity)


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
    return ((token * call.kv_heads + head) * call.group + member) * call.query_dim


@inline
def _score(
    call: Any, scores: Any, queries: Any, count: int, keys: Any, size: int, ahead: int
) -> None:
    """Fills `scores[panels, count, PANEL]`."""
    fill_zeros(scores, count * _SPAN)
    per_word = inputs_per_word(keys)
    for word in range(0, call.key_words, CHUNK // per_word):
        steps = min(CHUNK // per_word, call.key_words - word)
        chunk = at(queries, word * per_word * count)
        for slot in range(0, size, PANEL):
            target, panel = at(scores, slot * count), at(keys, word * call.page_size + slot)
            upcoming = ahead + (word * call.page_size + slot * steps) * 4
            multiply_rows(target, chunk, panel, call.page_size, steps, count, upcoming)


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
def _in_panels(query: int, count: int, column: int) -> int:
    """An index into `[panels, count, PANEL]`."""
    return (column // PANEL * count + query) * PANEL + column % PANEL


@inline
def _start(call: Any, softmax: _Softmax, head: int, first: int) -> None:
    """Each query begins with its head's sink. One of `_NO_PEAK` decays to 0 at the first score."""
    fill_zeros(softmax.totals, softmax.queries * LANES)
    for query in range(softmax.queries):
        sink = broadcast(call.sinks[head * call.group + (first + query) % call.group])
        peak = softmax.peaks[query] = lane_max(nearest_integer(sink))
        softmax.totals[query * LANES] = lane_max(exp2(sink, peak))
    fill_zeros(softmax.sums, softmax.queries * ((call.dim + PANEL - 1) // PANEL * PANEL))


@inline
def _weigh(call: Any, softmax: _Softmax, query: int, mask: int, scores: Any, weights: Any) -> None:
    """Turns a query's scores for one span into weights."""
    peaks, totals = softmax.peaks, at(softmax.totals, query * LANES)
    highest = broadcast(_NO_PEAK)
    for lane in range(0, _SPAN, LANES):
        score = load(scores, _in_panels(query, softmax.queries, lane)) * call.scale
        score = where(mask >> lane, score, -_LARGEST)
        store(weights, lane, score)
        highest = maximum(score, highest)
    if not all_within(highest, _NO_PEAK, peaks[query] + _HEADROOM):
        peak = lane_max(nearest_integer(highest))
        decay = lane_max(exp2(broadcast(peaks[query]), peak))
        peaks[query] = peak
        for lane in range(LANES):
            totals[lane] *= decay
        for column in range(0, call.dim, LANES):
            index = _in_panels(query, softmax.queries, column)
            store(softmax.sums, index, load(softmax.sums, index) * decay)
    for lane in range(0, _SPAN, LANES):
        weight = exp2(load(weights, lane), peaks[query])
        store(weights, lane, weight)
        add_to_doubles(totals, 0, weight)


@inline
def _add_values(
    call: Any, softmax: _Softmax, weights: Any, values: Any, size: int, ahead: int
) -> None:
    for column in range(0, call.dim, PANEL):
        sums = at(softmax.sums, column * softmax.queries)
        upcoming = ahead + column * size * item_size(values)
        multiply_rows(sums, weights, at(values, column), call.dim, size, softmax.queries, upcoming)


@helper
def _add_visible_values(
    call: Any, softmax: _Softmax, weights: Any, values: Any, size: int, masks: Any
) -> None:
    for query in range(softmax.queries):
        for slot in range(size):
            for column in range(0, call.dim if masks[query] >> slot & 1 else 0, LANES):
                sums = at(softmax.sums, _in_panels(query, softmax.queries, column))
                value = load(values, slot * call.dim + column)
                store(sums, 0, fma(weights[query * CHUNK + slot], value, load(sums, 0)))


@inline
def _finish(call: Any, softmax: _Softmax, head: int, first: int) -> bool:
    finite = True
    for query in range(softmax.queries):
        total = 0.0
        for lane in range(LANES):
            total += softmax.totals[query * LANES + lane]
        inverse = 1 / total if total else 0.0
        out = at(call.out, _query_offset(call, first + query, head))
        for column in range(0, call.dim, LANES):
            result = load(softmax.sums, _in_panels(query, softmax.queries, column)) * inverse
            result = where(_bits_below(call.dim - column), result, 0.0)
            finite &= all_within(result, -_LARGEST, _LARGEST)
            store(out, column, result)
    return finite


def _no_tasks(call: Any) -> int:
    return 0


def _no_work(call: Any, task: int) -> None:
    pass


WRITE = Kernel(each_head, write_head)
MOVE = Kernel(each_head, move_head)
ATTEND = Kernel(plan_attention, attend_block)
ALLOCATE = Kernel(_no_tasks, _no_work)
