"""Mask functions as traced programs, so that they pass through `jit` and into kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, new_jaxpr_eqn
from jaxtyping import Array

from specjax.attention.masks import MaskMod

BATCH, HEAD, QUERY, KEY = range(4)

# What both kernel compilers can do to a tile, elementwise.
_KERNEL_TYPES = ("bool", "int32", "float32")
_KERNEL_OPERATIONS = {
    *("and", "or", "xor", "not", "eq", "ne", "lt", "le", "gt", "ge", "select_n"),
    *("add", "sub", "mul", "div", "rem", "neg", "abs", "min", "max", "convert_element_type"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic"),
}


@dataclass(frozen=True)
class _Code:
    """A jaxpr that compares by its text, so that tracing a function anew compiles nothing."""

    text: str
    jaxpr: Jaxpr = field(compare=False, repr=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MaskProgram:
    """A mask function as a pytree, whose leaves are the arrays that it closed over."""

    arrays: tuple[Array, ...]
    code: _Code = field(metadata={"static": True})

    @staticmethod
    def trace(mask_mod: MaskMod) -> "MaskProgram":
        """Raises ValueError unless `mask_mod` maps four scalars to one boolean."""
        if not callable(mask_mod):
            raise ValueError(
                f"The mask is a {type(mask_mod).__name__}; use a function of (b, h, q, kv)."
            )
        # Inlines inner jits, whose constants would otherwise be hidden from the text.
        try:
            with jax.disable_jit():
                traced = jax.make_jaxpr(lambda *indices: mask_mod(*indices))(
                    *[jax.ShapeDtypeStruct((), jnp.int32)] * 4
                )
        except TypeError as error:
            raise ValueError(
                "mask_mod cannot be traced; take (b, h, q, kv), use & and | for `and` and `or`, "
                f"and index JAX arrays only: {str(error).partition(chr(10))[0]}"
            ) from error
        if [(out.shape, out.dtype) for out in traced.out_avals] != [((), bool)]:
            raise ValueError(f"mask_mod returns {traced.out_avals}; it must return one boolean.")
        arrays = tuple(jnp.asarray(array) for array in traced.consts)
        return MaskProgram(arrays, _Code(str(traced.jaxpr), traced.jaxpr))

    def __call__(self, *indices: Array) -> Array:
        return self._value(self.code.jaxpr.outvars[0], indices)

    def axes(self) -> frozenset[int]:
        """Which of its four arguments the result depends on."""
        result = self.code.jaxpr.outvars[0]
        return frozenset() if isinstance(result, Literal) else self._dependencies()[result]

    def split(self, *indices: Array) -> tuple[Callable[..., Array], dict[str, Array]]:
        """Separates what a kernel must do per pair from what XLA can do beforehand.

        Kernels cannot gather. But most look-ups depend on the query or on the key alone, and
        become vectors. Only a function that looks up by both, or does something else to a pair
        that kernels cannot, is tabulated in full, at a byte per pair.

        Args:
            indices: The batch rows, heads, queries and keys.

        Returns:
            An elementwise `rule(load)`, and tables with four axes, of size 1 where they do not
            vary. `load(name)` must give the rule a tile of that table.
        """
        jaxpr, depends = self.code.jaxpr, self._dependencies()
        joint = [eqn for eqn in jaxpr.eqns if depends[eqn.outvars[0]] >= {QUERY, KEY}]
        if not all(map(_fits_kernels, joint)):
            pairs = tabulate(self, indices, self.axes()).astype(jnp.int8)
            return lambda load: load("pairs").astype(jnp.int32) != 0, {"pairs": pairs}

        made = {eqn.outvars[0] for eqn in joint}
        used = [var for eqn in joint for var in eqn.invars] + jaxpr.outvars
        inputs = dict.fromkeys(var for var in used if isinstance(var, Var) and var not in made)
        named = {f"mask_{index}": var for index, var in enumerate(inputs)}

        def table_of(var: Var) -> Array:
            axes = depends[var] if KEY in depends[var] else depends[var] | {QUERY}
            table = tabulate(lambda *at: self._value(var, at), indices, axes)
            return table.astype(jnp.int32) if table.dtype == bool else table

        def rule(load: Callable[[str], Array]) -> Array:
            tiles = {var: load(name) for name, var in named.items()}
            return _on_tiles(jaxpr.outvars[0], joint, tiles)

        return rule, {name: table_of(var) for name, var in named.items()}

    def _value(self, var: Any, indices: Sequence[Array]) -> Array:
        # Made anew, since an equation restores the mesh of its trace, even inside a shard_map.
        eqns = [
            new_jaxpr_eqn(eqn.invars, eqn.outvars, eqn.primitive, eqn.params, eqn.effects)
            for eqn in self.code.jaxpr.eqns
        ]
        jaxpr = self.code.jaxpr.replace(eqns=eqns, outvars=[var])
        [value] = jax.core.eval_jaxpr(jaxpr, self.arrays, *indices)
        return jnp.asarray(value)

    def _dependencies(self) -> dict[Var, frozenset[int]]:
        jaxpr = self.code.jaxpr
        depends: dict[Var, frozenset[int]] = dict.fromkeys(jaxpr.constvars, frozenset())
        depends |= {var: frozenset([axis]) for axis, var in enumerate(jaxpr.invars)}
        for eqn in jaxpr.eqns:
            sources = [depends[var] for var in eqn.invars if isinstance(var, Var)]
            depends |= dict.fromkeys(eqn.outvars, frozenset().union(*sources))
        return depends


def tabulate(
    function: Callable[..., Array], indices: Sequence[Array], axes: frozenset[int]
) -> Array:
    """A function of four scalars on a grid of indices, with size 1 outside `axes`."""
    for axis in (KEY, QUERY, HEAD, BATCH):
        function = jax.vmap(function, [0 if other == axis else None for other in range(4)])
    return function(*(index if axis in axes else index[:1] for axis, index in enumerate(indices)))


def _on_tiles(result: Any, eqns: Sequence[JaxprEqn], tiles: dict[Var, Array]) -> Array:
    """Runs scalar equations elementwise."""
    shape = next(iter(tiles.values())).shape
    values = {var: tile != 0 if _dtype(var) == "bool" else tile for var, tile in tiles.items()}

    def read(var: Any) -> Array:
        return jnp.full(shape, var.val, _dtype(var)) if isinstance(var, Literal) else values[var]

    for eqn in eqns:
        values[eqn.outvars[0]] = eqn.primitive.bind(*map(read, eqn.invars), **eqn.params)
    return read(result)


def _dtype(var: Any) -> str:
    return var.aval.dtype.name


def _fits_kernels(eqn: JaxprEqn) -> bool:
    operands: list[Any] = [*eqn.invars, *eqn.outvars]
    scalars = all(var.aval.shape == () and _dtype(var) in _KERNEL_TYPES for var in operands)
    return scalars and eqn.primitive.name in _KERNEL_OPERATIONS
