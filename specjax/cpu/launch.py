"""Calls Numba kernels from JAX as XLA custom calls, with no Python and no GIL at run time."""

import functools
import hashlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_getattr_generic, models, register_model

from specjax.cpu.native import I64, compile_function
from specjax.cpu.threads import MAX_FIELDS, Runtime

_TARGET = "specjax_cpu_kernel"
_COMPILING = threading.Lock()
_LOADED: list[tuple["Kernel", "CallType"]] = []


class Kernel(NamedTuple):
    """`plan(call)` runs once and returns a count; `work(call, task)` then runs in parallel."""

    plan: Callable[[Any], int]
    work: Callable[[Any, int], None]


class Updated(NamedTuple):
    """A buffer that the kernel changes in place."""

    array: jax.Array


class Absent(NamedTuple):
    """A null pointer in place of an optional buffer, so that one compiled kernel serves both."""

    dtype: Any


def launch(kernel: Kernel, **fields: Any) -> dict[str, jax.Array]:
    """Runs a kernel, which reads each field as an attribute of its `call`. It checks no bounds.

    Args:
        kernel: It is compiled once for each combination of the fields' types.
        fields: Python numbers, or buffers, which the kernel sees as flat pointers: an array to
            read, a `jax.ShapeDtypeStruct` to write, `Updated` or `Absent`.

    Returns:
        The written and the updated buffers, by name.
    """
    inputs: dict[str, Any] = {}
    outputs: dict[str, jax.ShapeDtypeStruct] = {}
    aliases = {}
    for name, field in fields.items():
        if isinstance(field, Updated):
            aliases[len(inputs)] = len(outputs)
            inputs[name] = field.array
            outputs[name] = jax.ShapeDtypeStruct(field.array.shape, field.array.dtype)
        elif isinstance(field, jax.ShapeDtypeStruct):
            outputs[name] = field
        elif not isinstance(field, Absent | int | float):
            inputs[name] = field
    with _COMPILING:
        identity = _register(kernel, CallType({n: _type_of(f) for n, f in fields.items()}))
    assert len(fields) <= MAX_FIELDS
    places = [list(fields).index(name) for name in (*inputs, *outputs)]
    words = [identity, len(fields), *map(_word_of, fields.values()), *places]
    call = jax.ffi.ffi_call(
        _TARGET,
        list(outputs.values()),
        input_output_aliases=aliases,
        has_side_effect=not inputs,  # Or XLA would merge equal calls, and copy the result.
        vmap_method="sequential",
    )
    return dict(zip(outputs, call(*inputs.values(), call=np.array(words, np.int64))))


def loaded_kernels() -> list[tuple[Kernel, "CallType"]]:
    """All that the programs traced so far may call, in a form that can be pickled."""
    return list(_LOADED)


def load_kernels(kernels: list[tuple[Kernel, "CallType"]]) -> None:
    """Lets a program that another process traced run in this one."""
    with _COMPILING:
        for kernel, call in kernels:
            _register(kernel, call)


def _type_of(field: Any) -> Any:
    if isinstance(field, int | float):
        return types.float64 if isinstance(field, float) else types.int64
    dtype = jnp.dtype((field.array if isinstance(field, Updated) else field).dtype)
    return types.CPointer(types.uint16 if dtype == jnp.bfloat16 else numba.from_dtype(dtype))


def _word_of(field: Any) -> int:
    if isinstance(field, float):
        return int(np.float64(field).view(np.int64))
    return field if isinstance(field, int) else 0


@functools.cache
def _runtime() -> Runtime:
    runtime = Runtime()
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(runtime.handler.ctypes), platform="cpu")
    return runtime


@functools.cache
def _register(kernel: Kernel, call: "CallType") -> int:
    """Returns an id that is the same in every process, as JAX's persistent cache needs."""
    name = f"{kernel.work.__module__}.{kernel.work.__name__}{call}"
    identity = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
    plan = compile_function(kernel.plan, types.int64(call))
    work = compile_function(kernel.work, types.void(call, types.int64))
    _runtime().add_kernel(identity, plan, work)
    _LOADED.append((kernel, call))
    return identity


class CallType(types.Type):
    """A pointer to one 64-bit word per field."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        super().__init__(f"Call({', '.join(f'{name}: {kind}' for name, kind in fields.items())})")


register_model(CallType)(
    lambda manager, kind: models.PrimitiveModel(manager, kind, I64.as_pointer())
)


@infer_getattr
class _CallAttributes(AttributeTemplate):
    key = CallType

    def generic_resolve(self, call: CallType, name: str) -> Any:  # type: ignore[override]
        return call.fields.get(name)


@lower_getattr_generic(CallType)
def _read_field(context: Any, builder: ir.IRBuilder, call: CallType, words: Any, name: str) -> Any:
    word = builder.gep(words, [I64(list(call.fields).index(name))])
    kind = context.get_value_type(call.fields[name])
    value = builder.load(builder.bitcast(word, kind.as_pointer()))
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value
