"""What Numba lacks for systems code: pointer arithmetic, the stack, atomics and C calls."""

import functools
import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, register_jitable

from specjax.cpu.code_cache import CheckedCache

I32, I64 = ir.IntType(32), ir.IntType(64)
WORDS = types.CPointer(types.int64)
CACHE_LINE = 64

# Kernels neither allocate nor raise, so they need no reference counts and no checks for zero.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
helper = register_jitable(**_OPTIONS)
inline = register_jitable(**_OPTIONS, forceinline=True)


def target_has(feature: str) -> bool:
    """Whether Numba compiles for a CPU with this feature; NUMBA_CPU_FEATURES can limit it."""
    return f"+{feature}" in _target()[2].split(",")


def compile_function(function: Any, signature: Any) -> Any:
    """`function` as a C function, from Numba's disk cache where possible."""
    # Numba's cache watches only the function's own file, so the name stands for the rest.
    build = repr((_sources(), _target(), str(signature))).encode()
    renamed = FunctionType(function.__code__, function.__globals__)
    renamed.__qualname__ = f"{function.__name__}_{hashlib.sha256(build).hexdigest()[:16]}"
    compiled: Any = CFunc(renamed, (signature.args, signature.return_type), {}, dict(_OPTIONS))
    with suppress(RuntimeError, OSError):  # No cache folder is writable.
        compiled._cache = CheckedCache(renamed)
    compiled.compile()
    return compiled


def _target() -> tuple[str, str, str]:
    return cpu_target.target_context.codegen().magic_tuple()


@functools.cache
def _sources() -> str:
    package = Path(__file__).parents[1]
    paths = sorted([*package.glob("cpu/*.py"), *package.glob("*/cpu_kernel*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def primitive(result: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes a Numba function of `emit(builder, argument_types, *values)`, which writes LLVM IR.

    `result` is its Numba type, or a function of the argument types. Integers arrive as int64 and
    floats as float32.
    """

    def widen(kind: Any) -> Any:
        if isinstance(kind, types.Integer):
            return types.int64
        return types.float32 if isinstance(kind, types.Float) else kind

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        class Template(AbstractTemplate):
            key = emit

            def generic(self, args: Any, _keywords: Any) -> Any:
                returned = result if isinstance(result, types.Type) else result(*args)
                return returned(*map(widen, args))

        infer_global(emit, types.Function(Template))

        @lower_builtin(emit, types.VarArg(types.Any))
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            value = emit(builder, signature.args, *values)
            return context.get_dummy_value() if signature.return_type == types.void else value

        return emit

    return define


def emit_call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _data_type(kind: Any) -> ir.Type:
    return cpu_target.target_context.get_data_type(kind)


@primitive(lambda pointer, _: pointer)
def at(builder: ir.IRBuilder, _: Any, pointer: Any, index: Any) -> Any:
    """`pointer + index`, in elements."""
    return builder.gep(pointer, [index])


@primitive(types.int64)
def address(builder: ir.IRBuilder, _: Any, pointer: Any) -> Any:
    return builder.ptrtoint(pointer, I64)


@primitive(WORDS)
def words_at(builder: ir.IRBuilder, _: Any, location: Any) -> Any:
    """A pointer to 64-bit words at an address."""
    return builder.inttoptr(location, I64.as_pointer())


@primitive(lambda _, model: model)
def viewed_as(builder: ir.IRBuilder, _: Any, pointer: Any, model: Any) -> Any:
    """`pointer` with the element type of `model`."""
    return builder.bitcast(pointer, model.type)


@primitive(types.int64)
def item_size(_builder: ir.IRBuilder, kinds: Any, _pointer: Any) -> Any:
    return I64(kinds[0].dtype.bitwidth // 8)


@primitive(types.void)
def copy(builder: ir.IRBuilder, kinds: Any, target: Any, source: Any, count: Any) -> None:
    cgutils.raw_memcpy(builder, target, source, count, kinds[0].dtype.bitwidth // 8)


@primitive(types.void)
def fill_zeros(builder: ir.IRBuilder, kinds: Any, target: Any, count: Any) -> None:
    cgutils.memset(builder, target, builder.mul(count, I64(kinds[0].dtype.bitwidth // 8)), 0)


@primitive(types.int64)
def bit_length(builder: ir.IRBuilder, _: Any, value: Any) -> Any:
    return builder.sub(I64(64), builder.ctlz(value, cgutils.false_bit))


def emit_prefetch(builder: ir.IRBuilder, location: Any) -> None:
    """Asks for a cache line in the L2 cache. Any address is harmless."""
    pointer = builder.inttoptr(location, cgutils.voidptr_t)
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


@primitive(types.void)
def prefetch(builder: ir.IRBuilder, _: Any, location: Any, size: Any) -> None:
    with cgutils.for_range_slice(builder, I64(0), size, I64(CACHE_LINE)) as (offset, _count):
        emit_prefetch(builder, builder.add(location, offset))


def stack_array(dtype: Any, size: int) -> Callable[[], Any]:
    """A Numba function that gives its caller `size` uninitialized elements on the stack."""

    @primitive(types.CPointer(dtype))
    def allocate(builder: ir.IRBuilder, _: Any) -> Any:
        with builder.goto_entry_block():
            array = builder.alloca(_data_type(dtype), size)
        array.align = 64
        return array

    return allocate


@primitive(types.int64)
def atomic_load(builder: ir.IRBuilder, _: Any, pointer: Any) -> Any:
    return builder.load_atomic(pointer, "seq_cst", 8)


@primitive(types.int64)
def atomic_add(builder: ir.IRBuilder, _: Any, pointer: Any, amount: Any) -> Any:
    """Adds, and returns the old value."""
    return builder.atomic_rmw("add", pointer, amount, "seq_cst")


@primitive(types.int64)
def atomic_swap(builder: ir.IRBuilder, _: Any, pointer: Any, value: Any) -> Any:
    return builder.atomic_rmw("xchg", pointer, value, "seq_cst")


@primitive(types.boolean)
def atomic_replace(builder: ir.IRBuilder, _: Any, pointer: Any, old: Any, new: Any) -> Any:
    """Stores `new` if `old` is there, and tells whether it did."""
    return builder.extract_value(builder.cmpxchg(pointer, old, new, "seq_cst"), 1)


@primitive(types.int64)
def call_address(builder: ir.IRBuilder, _: Any, function: Any, *values: Any) -> Any:
    """Calls the C function at an address."""
    kind = ir.FunctionType(I64, [value.type for value in values])
    return builder.call(builder.inttoptr(function, kind.as_pointer()), values)
