"""A Numba type for `LANES` float32 values, with `+`, `-`, `*`, `/` and a few functions.

A scalar beside a vector is broadcast. In memory, uint16 stands for bf16.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from specjax.cpu import LANES
from specjax.cpu.native import I32, I64, emit_call, inline, primitive, target_has

F32 = ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
HALVES, DOUBLES = ir.VectorType(ir.IntType(16), LANES), ir.VectorType(ir.DoubleType(), LANES)
HAS_BF16 = target_has("avx512bf16")
LOG2_E = math.log2(math.e)


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


Vector = VectorType()
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def emit_broadcast(builder: ir.IRBuilder, value: Any) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    first = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, I32(0))
    return builder.shuffle_vector(first, first, INTS(0))


def emit_read(builder: ir.IRBuilder, pointer: Any, index: Any, kind: ir.Type) -> Any:
    return builder.load(builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer()), align=1)


def emit_write(builder: ir.IRBuilder, pointer: Any, index: Any, value: Any) -> None:
    target = builder.bitcast(builder.gep(pointer, [index]), value.type.as_pointer())
    builder.store(value, target, align=1)


def emit_load(builder: ir.IRBuilder, dtype: Any, pointer: Any, index: Any) -> Any:
    if dtype == types.float32:
        return emit_read(builder, pointer, index, FLOATS)
    halves = builder.zext(emit_read(builder, pointer, index, HALVES), INTS)
    return builder.bitcast(builder.shl(halves, INTS(16)), FLOATS)


def emit_fma(builder: ir.IRBuilder, *values: Any) -> Any:
    values = tuple(emit_broadcast(builder, value) for value in values)
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, *values)


def _emit_bf16_bits(builder: ir.IRBuilder, value: Any) -> Any:
    """The nearest bf16, ties to even, in the upper half of each lane."""
    if HAS_BF16:
        halves = emit_call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", HALVES, value)
        return builder.shl(builder.zext(halves, INTS), INTS(16))
    bits = builder.bitcast(value, INTS)
    odd = builder.and_(builder.lshr(bits, INTS(16)), INTS(1))
    rounded = builder.add(bits, builder.add(odd, INTS(0x7FFF)))
    return builder.select(builder.fcmp_unordered("uno", value, value), INTS(0x7FC00000), rounded)


def _define_operator(instruction: str, *operators: Any) -> None:
    class Template(AbstractTemplate):
        def generic(self, args: Any, _keywords: Any) -> Any:
            if Vector not in args:
                return None
            return Vector(*(kind if kind == Vector else types.float32 for kind in args))

    def lower(_context: Any, builder: ir.IRBuilder, _signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*(emit_broadcast(builder, v) for v in values))

    for function in operators:
        infer_global(function)(Template)
        for kinds in (Vector, Vector), (Vector, types.float32), (types.float32, Vector):
            lower_builtin(function, *kinds)(lower)


_define_operator("fadd", operator.add, operator.iadd)
_define_operator("fsub", operator.sub)
_define_operator("fmul", operator.mul, operator.imul)
_define_operator("fdiv", operator.truediv)


@primitive(Vector)
def broadcast(builder: ir.IRBuilder, _: Any, value: Any) -> Any:
    return emit_broadcast(builder, value)


@primitive(Vector)
def load(builder: ir.IRBuilder, kinds: Any, pointer: Any, index: Any) -> Any:
    """The vector that starts at `pointer[index]`."""
    return emit_load(builder, kinds[0].dtype, pointer, index)


@primitive(types.void)
def store(builder: ir.IRBuilder, kinds: Any, pointer: Any, index: Any, value: Any) -> None:
    """Writes a vector from `pointer[index]` on, rounded to the pointer's type."""
    value = emit_broadcast(builder, value)
    if kinds[0].dtype == types.uint16:
        value = builder.trunc(builder.lshr(_emit_bf16_bits(builder, value), INTS(16)), HALVES)
    emit_write(builder, pointer, index, value)


@primitive(types.void)
def store_exact(builder: ir.IRBuilder, kinds: Any, pointer: Any, index: Any, value: Any) -> None:
    """`store` for values that need no rounding."""
    if kinds[0].dtype == types.uint16:
        value = builder.trunc(builder.lshr(builder.bitcast(value, INTS), INTS(16)), HALVES)
    emit_write(builder, pointer, index, value)


@primitive(types.boolean)
def is_zero(builder: ir.IRBuilder, kinds: Any, pointer: Any, size: Any) -> Any:
    """Whether `pointer[:size]` holds nothing but zeros, of either sign."""
    width = kinds[0].dtype.bitwidth
    kind = ir.VectorType(ir.IntType(width), LANES)
    bits = cgutils.alloca_once_value(builder, kind(0))
    with cgutils.for_range_slice(builder, I64(0), size, I64(LANES)) as (index, _):
        builder.store(
            builder.or_(builder.load(bits), emit_read(builder, pointer, index, kind)), bits
        )
    name = f"llvm.vector.reduce.or.v{LANES}i{width}"
    merged = emit_call(builder, name, kind.element, builder.load(bits))
    return cgutils.is_null(builder, builder.shl(merged, kind.element(1)))


@primitive(Vector)
def round_like(builder: ir.IRBuilder, kinds: Any, value: Any, _pointer: Any) -> Any:
    """What storing `value` through the pointer and loading it again would give."""
    if kinds[1].dtype == types.float32:
        return value
    return builder.bitcast(builder.and_(_emit_bf16_bits(builder, value), INTS(-0x10000)), FLOATS)


@primitive(types.void)
def add_to_doubles(builder: ir.IRBuilder, _: Any, pointer: Any, index: Any, value: Any) -> None:
    total = emit_read(builder, pointer, index, DOUBLES)
    emit_write(builder, pointer, index, builder.fadd(total, builder.fpext(value, DOUBLES)))


@primitive(Vector)
def fma(builder: ir.IRBuilder, _: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`."""
    return emit_fma(builder, a, b, c)


@primitive(Vector)
def maximum(builder: ir.IRBuilder, _: Any, a: Any, b: Any) -> Any:
    """The larger of each pair, or `b` where either is NaN."""
    a, b = emit_broadcast(builder, a), emit_broadcast(builder, b)
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@primitive(Vector)
def where(builder: ir.IRBuilder, _: Any, bits: Any, value: Any, other: Any) -> Any:
    """Lane i of `value` where bit i is set, and `other` elsewhere."""
    lanes = emit_broadcast(builder, builder.trunc(bits, I32))
    flags = builder.and_(lanes, INTS([1 << lane for lane in range(LANES)]))
    wanted = builder.icmp_unsigned("!=", flags, INTS(0))
    return builder.select(wanted, value, emit_broadcast(builder, other))


@primitive(types.boolean)
def all_within(builder: ir.IRBuilder, _: Any, value: Any, low: Any, high: Any) -> Any:
    """Whether `low <= value <= high` in every lane. It is not so for NaN."""
    above = builder.fcmp_ordered(">=", value, emit_broadcast(builder, low))
    below = builder.fcmp_ordered("<=", value, emit_broadcast(builder, high))
    name = f"llvm.vector.reduce.and.v{LANES}i1"
    return emit_call(builder, name, ir.IntType(1), builder.and_(above, below))


@primitive(types.float32)
def lane_sum(builder: ir.IRBuilder, _: Any, value: Any) -> Any:
    return emit_call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", F32, F32(0), value)


@primitive(types.float32)
def lane_max(builder: ir.IRBuilder, _: Any, value: Any) -> Any:
    """For values that are not NaN."""
    largest = emit_call(builder, f"llvm.vector.reduce.fmax.v{LANES}f32", F32, value)
    largest.fastmath.add("nnan")
    return largest


@primitive(Vector)
def nearest_integer(builder: ir.IRBuilder, _: Any, value: Any) -> Any:
    return emit_call(builder, f"llvm.rint.v{LANES}f32", FLOATS, value)


@primitive(Vector)
def _power_of_two(builder: ir.IRBuilder, _: Any, exponent: Any) -> Any:
    """For whole exponents from -127, which gives 0, to 127."""
    # The sum's last bits are the biased exponent.
    bits = builder.bitcast(builder.fadd(exponent, FLOATS(2.0**23 + 127)), INTS)
    return builder.bitcast(builder.shl(bits, INTS(23)), FLOATS)


@inline
def sum_of_squares(x: Any, width: int) -> float:
    squares = broadcast(0.0)
    for k in range(0, width, LANES):
        value = load(x, k)
        squares = fma(value, value, squares)
    return lane_sum(squares)


@inline
def exp2(x: Any, shift: float) -> Any:
    """`2 ** (x - shift)` for a whole `shift`, which changes no rounding. Below `2 ** 127`."""
    whole = nearest_integer(x)
    fraction = x - whole
    power = fma(fraction, 1.535336188319500e-4, 1.339887440266574e-3)  # Cephes' exp2f.
    power = fma(power, fraction, 9.618437357674640e-3)
    power = fma(power, fraction, 5.550332471162809e-2)
    power = fma(power, fraction, 2.402264791363012e-1)
    power = fma(power, fraction, 6.931472028550421e-1)
    return fma(power, fraction, 1.0) * _power_of_two(maximum(-127.0, whole - shift))


@inline
def _times_sigmoid(x: Any, logit: Any) -> Any:
    return x / (1.0 + exp2(maximum(-87.0, logit) * -LOG2_E, 0.0))


@inline
def silu(x: Any) -> Any:
    return _times_sigmoid(x, x)


@inline
def gelu(x: Any) -> Any:
    """The approximation by tanh, which is a sigmoid of twice its argument."""
    return _times_sigmoid(x, fma(x * x, 0.044715, 1.0) * x * math.sqrt(8 / math.pi))


@inline
def tanh(x: Any) -> Any:
    return _times_sigmoid(2.0, 2.0 * x) - 1.0
