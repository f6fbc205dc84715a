"""Gated DeltaNet in Numba. `cpu_state.py` fills in each call. A task is one key head of one row.

A panel of a matrix fits in the L1 cache, where the recurrence reads a prompt six times as fast as
XLA's chunked form. A tree is walked path by path on one scratch panel, and known updates are only
replayed. So a tree node gets the very bits that plain decoding would give it.
"""

import math
from typing import Any

from numba.core import types

from specjax.attention.ragged import MAX_TREE_SLOTS, TREE_WORDS, WORD_BITS
from specjax.cpu import CHUNK, LANES, PANEL
from specjax.cpu.launch import Kernel
from specjax.cpu.native import address, at, fill_zeros, inline, prefetch, stack_array, viewed_as
from specjax.cpu.vectors import broadcast, fma, lane_sum, load, silu, store, sum_of_squares
from specjax.recurrent.mixing import LENGTH_EPS

_scratch_panel = stack_array(types.float32, CHUNK * PANEL)
_conv_weights = stack_array(types.float32, 4 * CHUNK)
_flag_per_node = stack_array(types.uint8, MAX_TREE_SLOTS)


def plan_mixing(call: Any) -> int:
    live, width = call.row_starts[call.rows], call.heads * call.group * call.value_dim
    fill_zeros(at(call.mixed, live * width), (call.tokens - live) * width)
    return each_head(call)


def mix_head(call: Any, task: int) -> None:
    row, head = divmod(task, call.heads)
    first, stop = call.row_starts[row], call.row_starts[row + 1]
    if first == stop:
        return
    _prepare_keys(call, head, first, stop)
    for value_head in range(head * call.group, (head + 1) * call.group):
        channel = 2 * call.heads * call.key_dim + value_head * call.value_dim
        values = at(call.updates, _value_index(call, 0, value_head))
        _convolve(call, channel, call.value_dim, first, stop, values, _value_index(call, 1, 0))
        for column in range(0, call.value_dim, PANEL):
            state = _read_trunk(call, row, value_head, column)
            _read_tree(call, state, first + call.trunks[row], stop, value_head, column)
        for token in range(first, stop):
            _gate(call, _value_index(call, token, value_head))


@inline
def each_head(call: Any) -> int:
    return call.rows * call.heads


def accept_head(call: Any, task: int) -> None:
    row, head = divmod(task, call.heads)
    for value_head in range(head * call.group, (head + 1) * call.group):
        for column in range(0, call.value_dim, PANEL):
            state = _panel(call, call.targets[row], value_head, column)
            for index in range(row * call.depth, row * call.depth + call.counts[row]):
                _update(call, state, state, call.accepted[index], value_head, column)


@inline
def _panel(call: Any, slot: int, value_head: int, column: int) -> Any:
    matrix = min(max(slot, 0), call.slots - 1) * call.heads * call.group + value_head
    return at(call.matrices, (matrix * call.value_dim + column) * call.key_dim)


@inline
def _value_index(call: Any, token: int, value_head: int) -> int:
    return (token * call.heads * call.group + value_head) * call.value_dim


@inline
def _convolve(
    call: Any, channel: int, width: int, first: int, stop: int, out: Any, pitch: int
) -> None:
    weights = viewed_as(_conv_weights(), call.conv)
    for offset in range(width):
        for tap in range(call.conv_taps):
            weights[tap * width + offset] = call.conv[(channel + offset) * call.conv_taps + tap]
    channels = call.heads * (2 * call.key_dim + call.group * call.value_dim)
    for token in range(first, stop):
        for offset in range(0, width, LANES):
            total = broadcast(0.0)
            for tap in range(call.conv_taps):
                source = call.taps[token * call.conv_taps + tap] * channels + channel + offset
                total = fma(
                    load(call.conv_inputs, source), load(weights, tap * width + offset), total
                )
            store(out, token * pitch + offset, silu(total))


@inline
def _prepare_keys(call: Any, head: int, first: int, stop: int) -> None:
    """Queries and keys of unit length, and the product of each token's own two."""
    dim, pitch = call.key_dim, call.heads * call.key_dim
    _convolve(call, head * dim, dim, first, stop, at(call.q, head * dim), pitch)
    _convolve(call, pitch + head * dim, dim, first, stop, at(call.k, head * dim), pitch)
    for token in range(first, stop):
        q, k = at(call.q, token * pitch + head * dim), at(call.k, token * pitch + head * dim)
        q_factor = 1 / math.sqrt((sum_of_squares(q, dim) + LENGTH_EPS) * dim)
        k_factor = 1 / math.sqrt(sum_of_squares(k, dim) + LENGTH_EPS)
        products = broadcast(0.0)
        for offset in range(0, dim, LANES):
            store(q, offset, load(q, offset) * q_factor)
            store(k, offset, load(k, offset) * k_factor)
            products = fma(load(q, offset), load(k, offset), products)
        call.overlaps[token * call.heads + head] = lane_sum(products)


@inline
def _read_trunk(call: Any, row: int, value_head: int, column: int) -> Any:
    """Returns the panel that holds the state after the trunk."""
    state = _panel(call, call.sources[row], value_head, column)
    target = _panel(call, call.targets[row], value_head, column)
    if call.sources[row] < 0:
        state = target
        fill_zeros(state, call.key_dim * PANEL)
    for token in range(call.row_starts[row], call.row_starts[row] + call.trunks[row]):
        _recall(call, state, token, value_head, column)
        _update(call, state, target, token, value_head, column)
        state = target
    return state


@inline
def _read_tree(call: Any, root: Any, first: int, stop: int, value_head: int, column: int) -> None:
    scratch, done = _scratch_panel(), _flag_per_node()
    fill_zeros(done, MAX_TREE_SLOTS)
    for leaf in range(stop - first - 1, -1, -1):
        state, bits = root, at(call.tree_bits, (first + leaf) * TREE_WORDS)
        for node in range(0 if done[leaf] else leaf + 1):
            if bits[node // WORD_BITS] >> node % WORD_BITS & 1:
                if not done[node]:
                    _recall(call, state, first + node, value_head, column)
                    done[node] = 1
                if node < leaf:
                    _update(call, state, scratch, first + node, value_head, column)
                    state = scratch


@inline
def _recall(call: Any, state: Any, token: int, value_head: int, column: int) -> None:
    """Turns the token's value into its update, and finds its output, from the state before it."""
    head = token * call.heads + value_head // call.group
    q, k = at(call.q, head * call.key_dim), at(call.k, head * call.key_dim)
    k_low = k_high = q_low = q_high = broadcast(0.0)
    next_panel = address(at(state, call.key_dim * PANEL))
    for channel in range(call.key_dim):
        prefetch(next_panel + channel * PANEL * 4, PANEL * 4)
        low, high = load(state, channel * PANEL), load(state, channel * PANEL + LANES)
        k_low, k_high = fma(k[channel], low, k_low), fma(k[channel], high, k_high)
        q_low, q_high = fma(q[channel], low, q_low), fma(q[channel], high, q_high)
    gates, index = (
        token * call.heads * call.group + value_head,
        _value_index(call, token, value_head),
    )
    for offset, expected, recalled in (column, k_low, q_low), (column + LANES, k_high, q_high):
        update = (load(call.updates, index + offset) - expected * call.decay[gates]) * call.beta[
            gates
        ]
        store(call.updates, index + offset, update)
        store(
            call.outputs,
            index + offset,
            fma(call.overlaps[head], update, recalled * call.decay[gates]),
        )


@inline
def _update(call: Any, state: Any, target: Any, token: int, value_head: int, column: int) -> None:
    k = at(call.k, (token * call.heads + value_head // call.group) * call.key_dim)
    decay = call.decay[token * call.heads * call.group + value_head]
    updates = at(call.updates, _value_index(call, token, value_head) + column)
    low, high = load(updates, 0), load(updates, LANES)
    for channel in range(call.key_dim):
        index, key = channel * PANEL, k[channel]
        store(target, index, fma(key, low, load(state, index) * decay))
        store(target, index + LANES, fma(key, high, load(state, index + LANES) * decay))


@inline
def _gate(call: Any, index: int) -> None:
    outputs, dim = at(call.outputs, index), call.value_dim
    factor = 1 / math.sqrt(sum_of_squares(outputs, dim) / dim + call.eps)
    for offset in range(0, dim, LANES):
        normed = load(outputs, offset) * factor * load(call.norm_scale, offset)
        store(call.mixed, index + offset, normed * silu(load(call.gate, index + offset)))


MIX = Kernel(plan_mixing, mix_head)
ACCEPT = Kernel(each_head, accept_head)
