"""The products that layers call, whatever form the weight has."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.cpu import PANEL
from specjax.hardware import hardware
from specjax.linear import dense
from specjax.linear.dense import Activation, Norm
from specjax.linear.grouped_tiles import lacks_loops, tiled_product
from specjax.linear.packed import PackedWeight, packed_product, unpack
from specjax.linear.weights import Weight

_SPARSE_ROUTES = 4  # Groups for each route.


def matmul(
    x: Float[Array, "*rows in"],
    weight: Weight,
    *,
    out_dtype: DTypeLike | None = None,
    norm: Norm | None = None,
    residual: Float[Array, "*rows out"] | None = None,
    cap: float | None = None,
) -> Float[Array, "*rows out"]:
    """`residual + soft_cap(rms_norm(x, norm) @ weight.T, cap)`, accumulated in float32.

    With a packed weight, trailing rows of zeros cost nothing, and a row's result is the same
    whatever rows run beside it.
    """
    return _product(x, weight, out_dtype, norm=norm, residual=residual, cap=cap)


def gated_matmul(
    x: Float[Array, "*rows in"],
    gate_up: Weight,
    *,
    norm: Norm | None = None,
    activation: Activation = "silu",
) -> Float[Array, "*rows half"]:
    """`activation(gate) * up`, where the weight holds the gate's rows and then the others."""
    return _product(x, gate_up, None, norm=norm, gate=activation)


def grouped_matmul(
    x: Float[Array, "rows in"],
    weight: Weight,
    group_sizes: Int[Array, " groups"],
    *,
    gated: bool = False,
    activation: Activation = "silu",
    largest_group: int | None = None,
) -> Float[Array, "rows out"]:
    """Multiplies rows, sorted by group, with their group's matrix of `weight[groups, out, in]`.

    Rows past the last group give zeros. `gated` is as in `gated_matmul`. `largest_group` is a
    static bound on `group_sizes`, which can spare a GPU work.
    """
    gate = activation if gated else None
    return _product(x, weight, None, group_sizes=group_sizes, gate=gate, largest=largest_group)


def routed_mlp(
    x: Float[Array, "tokens in"],
    chosen: Int[Array, "tokens k"],
    gate_up: Weight,
    down: Weight,
    gate: Activation | Callable[[Array, Array], Array] = "silu",
) -> Float[Array, "tokens k in"]:
    """Each token's gated MLP with each of its chosen groups' matrices. -1 gives any value.

    A `gate` that no kernel knows is a function of the first product's rows and their groups.
    """
    (tokens, k), count = chosen.shape, down.shape[0]
    routes = chosen.ravel()
    if lacks_loops() and _SPARSE_ROUTES * len(routes) <= count:
        # Few routes share a group, and sorting them would take ten launches.
        first, second = (unpack(w) if isinstance(w, PackedWeight) else w for w in (gate_up, down))
        both = dense.gathered_product(x.repeat(k, axis=0), first, routes)
        inner = gate(both, routes) if callable(gate) else dense.gate(gate, both)
        return dense.gathered_product(inner.astype(x.dtype), second, routes).reshape(tokens, k, -1)
    order = jnp.argsort(jnp.where(routes < 0, count, routes))
    sizes = (routes[:, None] == jnp.arange(count)).sum(axis=0, dtype=jnp.int32)
    first_product = partial(grouped_matmul, x[order // k], gate_up, sizes, largest_group=tokens)
    if callable(gate):
        inner = gate(first_product(), routes[order]).astype(x.dtype)
    else:
        inner = first_product(gated=True, activation=gate)
    outputs = grouped_matmul(inner, down, sizes, largest_group=tokens)
    places = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    return outputs[places.reshape(tokens, k)]


class _Operands(NamedTuple):
    x: Array
    weight: Any
    norm_scale: Array | None
    residual: Array | None
    group_sizes: Array | None


class _Options(NamedTuple):
    eps: float
    norm_offset: float | None
    gate: Activation | None
    cap: float | None
    out_dtype: np.dtype
    largest_group: int | None

    def norm(self, scale: Array | None) -> Norm | None:
        return None if scale is None else Norm(scale, self.eps, self.norm_offset)


def _product(
    x: Array,
    weight: Weight,
    out_dtype: DTypeLike | None,
    *,
    norm: Norm | None = None,
    residual: Array | None = None,
    group_sizes: Array | None = None,
    gate: Activation | None = None,
    cap: float | None = None,
    largest: int | None = None,
) -> Array:
    groups = () if group_sizes is None else group_sizes.shape
    if weight.shape != (*groups, weight.shape[-2], x.shape[-1]):
        raise ValueError(
            f"The weight has shape {weight.shape}, but this input needs "
            f"{(*groups, 'outputs', x.shape[-1])}."
        )
    scale, eps, offset = norm or (None, 0.0, None)
    operands = _Operands(x, weight, scale, residual, group_sizes)
    options = _Options(eps, offset, gate, cap, jnp.dtype(out_dtype or x.dtype), largest)
    fits = isinstance(weight, PackedWeight) and x.dtype == weight.dtype and x.size > 0
    return (_by_kernel if fits and hardware() == "cpu" else _by_xla)(options, operands)


def _by_xla(options: _Options, operands: _Operands) -> Array:
    return _around(partial(_xla_product, options), options, operands)


def _xla_product(options: _Options, x: Array, weight: Weight, group_sizes: Array | None) -> Array:
    plain = unpack(weight) if isinstance(weight, PackedWeight) else weight
    if group_sizes is None:
        return dense.product(x, plain, options.out_dtype)
    return tiled_product(x, plain, group_sizes, options.largest_group)


def _around(multiply: Any, options: _Options, operands: _Operands) -> Array:
    """The norm, the cap, the gate and the residual in XLA, around a bare product."""
    x, weight, scale, residual, group_sizes = operands
    x = dense.rms_norm(x, norm) if (norm := options.norm(scale)) else x
    result = dense.soft_cap(multiply(x, weight, group_sizes), options.cap)
    result = dense.gate(options.gate, result) if options.gate else result
    return (result if residual is None else result + residual).astype(options.out_dtype)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _by_kernel(options: _Options, operands: _Operands) -> Array:
    mappable = custom_vmap(partial(_call_kernel, options))
    mappable.def_vmap(partial(_map_kernel, options))
    return mappable(operands)


@_by_kernel.defjvp
def _differentiate_by_xla(options: _Options, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _by_kernel(options, *primals), jax.jvp(partial(_by_xla, options), primals, tangents)[1]


def _map_kernel(
    options: _Options, size: int, mapped: list[_Operands], operands: _Operands
) -> tuple[Array, bool]:
    """A mapped input is only more rows. Anything else that is mapped goes to XLA."""
    [flags] = mapped
    others = jax.tree.leaves((flags.weight, flags.norm_scale))
    if flags.x and not any(others) and operands.group_sizes is None:
        return _by_kernel(options, operands), True
    axes = jax.tree.map(lambda flag: 0 if flag else None, flags)
    return jax.vmap(partial(_by_xla, options), (axes,), axis_size=size)(operands), True


def _call_kernel(options: _Options, operands: _Operands) -> Array:
    """One call does everything, unless a size or a type is unusual."""
    x, weight, scale, residual, group_sizes = operands
    columns = weight.shape[-2] // (2 if options.gate else 1)
    odd_residual = residual is not None and (
        not residual.dtype == x.dtype == options.out_dtype
        or residual.shape != (*x.shape[:-1], columns)
    )
    odd_scale = scale is not None and scale.shape != x.shape[-1:]
    if weight.is_padded or columns % PANEL or odd_residual or odd_scale:
        return _around(packed_product, options, operands)
    norm = options.norm(scale)
    return packed_product(
        x, weight, group_sizes, norm, residual, options.gate, options.cap, options.out_dtype
    )
