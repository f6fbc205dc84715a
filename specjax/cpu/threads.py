"""The handler that XLA calls for every kernel, and its parallel loop on XLA's own threads.

A second thread pool would compete with XLA's for the cores. So helpers are tasks in XLA's pool,
and since waking one takes longer than a small kernel runs, each lingers for the next kernel. The
caller never waits for a helper that has not begun, so a busy machine cannot stall it.
"""

import ctypes
import time
from typing import Any

from llvmlite import binding, ir
from numba.core import types

from specjax.cpu import ffi
from specjax.cpu.native import (
    I64,
    WORDS,
    address,
    at,
    atomic_add,
    atomic_load,
    atomic_replace,
    atomic_swap,
    call_address,
    compile_function,
    emit_call,
    helper,
    primitive,
    stack_array,
    target_has,
    words_at,
)
from specjax.hardware import usable_cores

MAX_THREADS = 256
MAX_KERNELS = 256
MAX_FIELDS = 32
_LINGER_NANOSECONDS = 200_000
_PATIENCE_NANOSECONDS = 1_000_000

# Word offsets into the state that all threads share. Contended words have their own cache lines.
_LINE = 16
_CORES, _HELP, _MESSAGE = range(3)
_BUSY, _HELPERS, _FINISHED = _LINE, 2 * _LINE, 3 * _LINE
_FREE_SEATS, _SEATS, _WORK, _CALL, _TASKS = range(4 * _LINE, 4 * _LINE + 5)
_CLAIMS = 5 * _LINE
_KERNELS = _CLAIMS + MAX_THREADS * _LINE  # Three words each: id, plan, work.
_STATE_WORDS = _KERNELS + 3 * MAX_KERNELS
_STATE_SYMBOL = "specjax_cpu_state"
_FROM_BACK = 1 << 32  # A seat's claims from the front count in the low half of its word.
_UNKNOWN_KERNEL = ctypes.create_string_buffer(
    b"This program calls a specjax CPU kernel that this process has not loaded; trace it here."
)

_fields = stack_array(types.int64, MAX_FIELDS)
_arguments = stack_array(types.int64, 5)


@primitive(WORDS)
def _state(builder: ir.IRBuilder, _: Any) -> Any:
    """Found by name when the code is loaded, since cached code cannot hold an address."""
    known = builder.module.globals.get(_STATE_SYMBOL)
    return known or ir.GlobalVariable(builder.module, I64, _STATE_SYMBOL)


@primitive(types.void)
def _yield_core(builder: ir.IRBuilder, _: Any) -> None:
    emit_call(builder, "sched_yield", ir.IntType(32))


@primitive(types.void)
def _pause(builder: ir.IRBuilder, _: Any) -> None:
    if target_has("sse2"):
        emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.int64)
def _nanoseconds(builder: ir.IRBuilder, _: Any) -> Any:
    with builder.goto_entry_block():
        now = builder.alloca(I64, 2)
    emit_call(builder, "clock_gettime", ir.IntType(32), ir.IntType(32)(time.CLOCK_MONOTONIC), now)
    seconds, rest = (builder.load(builder.gep(now, [I64(index)])) for index in (0, 1))
    return builder.add(builder.mul(seconds, I64(10**9)), rest)


@helper
def _work_from(state: Any, seat: int) -> None:
    """Runs the seat's tasks in order, which suits prefetching, then others' from their far end."""
    seats, tasks, work, call = state[_SEATS], state[_TASKS], state[_WORK], state[_CALL]
    for turn in range(seats):
        owner = (seat + turn) % seats
        first, stop = tasks * owner // seats, tasks * (owner + 1) // seats
        claims = at(state, _CLAIMS + owner * _LINE)
        while True:
            claimed = atomic_add(claims, _FROM_BACK if turn else 1)
            front, back = first + claimed % _FROM_BACK, stop - claimed // _FROM_BACK
            if front >= back:
                break
            call_address(work, call, back - 1 if turn else front)


def _help(_: int) -> None:
    state = _state()
    deadline = _nanoseconds() + _LINGER_NANOSECONDS
    while True:
        seat = atomic_load(at(state, _FREE_SEATS))
        if seat and atomic_replace(at(state, _FREE_SEATS), seat, seat - 1):
            _work_from(state, seat)
            atomic_add(at(state, _FINISHED), 1)
            deadline = _nanoseconds() + _LINGER_NANOSECONDS
        elif _nanoseconds() < deadline:
            _yield_core()  # With fewer cores than helpers, spinning would starve those at work.
        else:
            atomic_add(at(state, _HELPERS), -1)
            return


@helper
def _ask_pool(frame: Any, function: int, argument: int) -> int:
    """Calls a thread pool function of XLA's; nonzero is an error."""
    arguments = _arguments()
    arguments[0], arguments[1], arguments[2] = 5 * 8, 0, frame[ffi.FRAME_CONTEXT]
    arguments[3], arguments[4] = argument, 0
    return call_address(words_at(frame[ffi.FRAME_API])[function], arguments)


@helper
def _run_tasks(frame: Any, work: int, call: int, tasks: int) -> None:
    state, pool_size = _state(), _arguments()
    pool_size[0] = 1
    _ask_pool(frame, ffi.API_NUM_THREADS, address(pool_size))
    seats = min(pool_size[0], state[_CORES], tasks)
    if seats < 2 or atomic_swap(at(state, _BUSY), 1):  # Another thread's kernel has the helpers.
        for task in range(tasks):
            call_address(work, call, task)
        return
    for seat in range(seats):
        state[_CLAIMS + seat * _LINE] = 0
    state[_FINISHED] = 0
    state[_SEATS], state[_WORK], state[_CALL], state[_TASKS] = seats, work, call, tasks
    atomic_swap(at(state, _FREE_SEATS), seats - 1)
    for _ in range(seats - 1 - atomic_load(at(state, _HELPERS))):
        atomic_add(at(state, _HELPERS), 1)
        _ask_pool(frame, ffi.API_SCHEDULE, state[_HELP])
    _work_from(state, 0)
    joined = seats - 1 - atomic_swap(at(state, _FREE_SEATS), 0)
    deadline = _nanoseconds() + _PATIENCE_NANOSECONDS
    while atomic_load(at(state, _FINISHED)) < joined:
        if _nanoseconds() < deadline:
            _pause()
        else:
            _yield_core()  # The helper may be waiting for this very core.
    atomic_swap(at(state, _BUSY), 0)


@helper
def _fail(frame: Any) -> int:
    arguments = _arguments()
    arguments[0], arguments[1] = 4 * 8, 0
    arguments[2], arguments[3] = _state()[_MESSAGE], ffi.NOT_FOUND
    return call_address(words_at(frame[ffi.FRAME_API])[ffi.API_CREATE_ERROR], arguments)


@helper
def _place_buffers(fields: Any, places: Any, buffers: Any) -> Any:
    for index in range(buffers[ffi.LIST_SIZE]):
        fields[places[index]] = words_at(words_at(buffers[ffi.LIST_ITEMS])[index])[ffi.BUFFER_DATA]
    return at(places, buffers[ffi.LIST_SIZE])


def _handle(frame: Any) -> int:
    """The call's one attribute is: kernel id, field count, fields, and each buffer's field."""
    extension = words_at(frame[ffi.FRAME_EXTENSION])
    if address(extension) and extension[ffi.EXTENSION_TYPE] & 0xFFFFFFFF == ffi.METADATA_TYPE:
        words_at(extension[ffi.EXTENSION_METADATA])[ffi.METADATA_VERSION] = ffi.API_VERSION
        return 0
    attribute = words_at(words_at(words_at(frame[ffi.FRAME_ATTRIBUTES])[0])[ffi.ARRAY_DATA])
    fields = _fields()
    for index in range(attribute[1]):
        fields[index] = attribute[2 + index]
    places = _place_buffers(fields, at(attribute, 2 + attribute[1]), at(frame, ffi.FRAME_INPUTS))
    _place_buffers(fields, places, at(frame, ffi.FRAME_OUTPUTS))
    kernel = at(_state(), _KERNELS)
    while kernel[0] != attribute[0]:
        if not kernel[0]:
            return _fail(frame)
        kernel = at(kernel, 3)
    _run_tasks(frame, kernel[2], address(fields), call_address(kernel[1], fields))
    return 0


class Runtime:
    """The process's one handler and its table of kernels."""

    def __init__(self) -> None:
        # Never freed: a helper may still linger while Python shuts down.
        calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
        start = calloc(("calloc", ctypes.CDLL(None)))(_STATE_WORDS + _LINE, 8)
        start += -start % (8 * _LINE)
        binding.add_symbol(_STATE_SYMBOL, start)
        self.handler = compile_function(_handle, types.int64(WORDS))
        self._help = compile_function(_help, types.void(types.int64))
        self._kernels: list[tuple[Any, Any]] = []
        self._state = (ctypes.c_int64 * _STATE_WORDS).from_address(start)
        # XLA's pool is larger than this when the CPU is split into many devices.
        self._state[_CORES] = min(usable_cores(), MAX_THREADS)
        self._state[_HELP] = self._help.address
        self._state[_MESSAGE] = ctypes.addressof(_UNKNOWN_KERNEL)

    def add_kernel(self, identity: int, plan: Any, work: Any) -> None:
        entry = _KERNELS + 3 * len(self._kernels)
        self._state[entry : entry + 3] = [identity, plan.address, work.address]
        self._kernels.append((plan, work))
