"""Filling a blueprint with weights, and taking them out again by name."""

import math
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from specjax.linear import prepare_weight, to_dense
from specjax.models.sharding import use_mesh
from specjax.models.specs import WeightSpec, weight_specs

Module = TypeVar("Module")
Progress = Callable[[int, int], None]

_RANDOM_DRAWS = 1 << 16
# Each holds up to three copies of one weight, so more would raise the peak memory.
_THREADS = 2


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Interleaved:
    """A joined weight whose rows are ordered by device first and by part second."""

    value: Any
    runs: int = field(metadata={"static": True})


def unwrap(weight: Any) -> tuple[Any, int]:
    """The weight itself, and into how many runs its parts are cut."""
    return (weight.value, weight.runs) if isinstance(weight, Interleaved) else (weight, 1)


def separate(joined: jax.Array, sizes: tuple[int, ...], runs: int, axis: int) -> list[jax.Array]:
    """Cuts `axis` into its parts. With a run on each device, nothing moves between devices."""
    axis %= joined.ndim
    before, after = joined.shape[:axis], joined.shape[axis + 1 :]
    by_run = joined.reshape(*before, runs, sum(sizes) // runs, *after)
    parts = jax.lax.split(by_run, [size // runs for size in sizes], axis + 1)
    return [part.reshape(*before, size, *after) for part, size in zip(parts, sizes)]


@dataclass(frozen=True)
class Placement:
    """In which type and form, and on which devices, a module's weights are held."""

    dtype: DTypeLike
    quantize: str | None = None
    mesh: Mesh | None = None
    trainable: bool = False
    """Keeps every weight a plain array."""

    def dtype_of(self, spec: WeightSpec) -> np.dtype:
        return jnp.dtype(spec.dtype or self.dtype)

    def quantizes(self, spec: WeightSpec) -> bool:
        return self.quantize is not None and spec.form == "matrix" and not self.trainable

    def sharding(self, spec: WeightSpec) -> NamedSharding | None:
        return None if self.mesh is None else NamedSharding(self.mesh, spec.partition(self.mesh))

    def place(self, spec: WeightSpec, joined: Any) -> Any:
        """Turns the array that `spec` describes into what the module holds."""
        dtype, sharding = self.dtype_of(spec), self.sharding(spec)
        if spec.form == "array" or self.trainable:
            weight: Any = jax.device_put(joined.astype(dtype), sharding)
        else:
            quantize = self.quantize if self.quantizes(spec) else None
            weight = prepare_weight(joined, dtype=dtype, quantize=quantize, sharding=sharding)
        runs = spec.interleaving(self.mesh)
        return weight if runs == 1 else Interleaved(weight, runs)

    def device_bytes(self, spec: WeightSpec) -> int:
        """What one device holds of this weight."""
        sharding = self.sharding(spec)
        shape = spec.shape if sharding is None else sharding.shard_shape(spec.shape)
        if self.quantizes(spec):
            return math.prod(shape[:-1]) * (shape[-1] + 4)
        return math.prod(shape) * self.dtype_of(spec).itemsize


def map_specs(function: Callable[..., Any], blueprint: Module, *modules: Module) -> Module:
    """Replaces each spec by `function(spec, *the modules' weights in its place)`."""

    def visit(leaf: Any, *weights: Any) -> Any:
        return function(leaf, *weights) if isinstance(leaf, WeightSpec) else leaf

    return jax.tree.map(visit, blueprint, *modules)


def fill_weights(
    blueprint: Module,
    read: Callable[[WeightSpec, str, tuple[int, ...]], np.ndarray],
    placement: Placement,
    progress: Progress | None = None,
) -> Module:
    """Builds the weights a few at a time from host tensors, given by `read(spec, name, shape)`.

    On a mesh only the slices that this process's devices hold are touched.
    """

    def build(spec: WeightSpec) -> Any:
        tensors = [read(spec, name, shape) for name, shape in spec.tensors()]
        dtype, sharding = placement.dtype_of(spec), placement.sharding(spec)
        block = partial(_read_block, spec, tensors, dtype, spec.interleaving(placement.mesh))
        with use_mesh(None), jax.default_device(device):
            if sharding is not None:
                joined: Any = jax.make_array_from_callback(spec.shape, sharding, block, dtype)
            elif tensors[0].shape == spec.shape:
                joined = tensors[0].astype(dtype, copy=False)
            else:
                joined = block((slice(None),) * len(spec.shape))
            # Waiting keeps transfers from piling up in memory.
            return jax.block_until_ready(placement.place(spec, joined))

    specs, weights, device = weight_specs(blueprint), {}, jax.config.jax_default_device
    done = list(accumulate(spec.size * placement.dtype_of(spec).itemsize for spec in specs))
    # Work that spans devices must be started in one order.
    threads = _THREADS if placement.mesh is None else 1
    with ThreadPoolExecutor(threads) as pool:
        for spec, weight, size in zip(specs, pool.map(build, specs), done):
            weights[spec] = weight
            if progress:
                progress(size, done[-1])
    return map_specs(weights.__getitem__, blueprint)


def _read_block(
    spec: WeightSpec, tensors: list[np.ndarray], dtype: np.dtype, runs: int, index: Any
) -> np.ndarray:
    """The slice `index` of the joined array, which is all of it or one device's share."""
    first, *rest = index
    start, stop, _ = first.indices(spec.shape[0])
    parts = len(spec.parts)
    if spec.experts:
        pieces = tensors[start * parts : stop * parts]
    elif runs > 1:
        run = start // (stop - start)
        pieces = [np.split(tensor, runs)[run][:, *rest] for tensor in spec.cut(tensors)]
    else:
        pieces = [tensor[first, *rest] for tensor in tensors]
    # Always a copy: a CPU device would otherwise keep reading a file that may be overwritten.
    joined = np.concatenate(pieces, dtype=dtype, casting="unsafe")
    return joined.reshape(stop - start, *spec.shape[1:]) if spec.experts else joined


def random_weights(
    blueprint: Module, placement: Placement, progress: Progress | None = None
) -> Module:
    """Weights for benchmarks, made as fast as memory is written and the same on any mesh."""

    def read(spec: WeightSpec, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if spec.init != "normal":
            return np.full(shape, spec.init == "ones", np.float32)
        # The rows of a large tensor are overlapping windows of one short random sequence.
        rows, width = math.prod(shape[:-1]), shape[-1]
        stride = min(width, max(1, _RANDOM_DRAWS // rows))
        generator = np.random.default_rng(zlib.crc32(name.encode()))
        draws = generator.standard_normal((rows - 1) * stride + width, np.float32) * width**-0.5
        draws = draws.astype(placement.dtype_of(spec))
        return np.lib.stride_tricks.sliding_window_view(draws, width)[::stride].reshape(shape)

    return fill_weights(blueprint, read, placement, progress)


def initial_weights(blueprint: Module, key: jax.Array) -> Module:
    """Plain float32 weights to start training from. Traceable."""
    specs = weight_specs(blueprint)
    keys = dict(zip(specs, jax.random.split(key, len(specs))))

    def draw(spec: WeightSpec) -> jax.Array:
        if spec.init == "normal":
            return 0.02 * jax.random.normal(keys[spec], spec.shape, jnp.float32)
        return jnp.full(spec.shape, spec.init == "ones", jnp.float32)

    return map_specs(draw, blueprint)


def abstract_weights(blueprint: Module, placement: Placement) -> Module:
    """Shapes, types and shardings without arrays, for compiling ahead of time."""

    def describe(spec: WeightSpec) -> Any:
        joined = jax.ShapeDtypeStruct(spec.shape, placement.dtype_of(spec))
        weight = jax.eval_shape(partial(placement.place, spec), joined)
        mesh, partition = placement.mesh, tuple(spec.partition(placement.mesh))
        if mesh is None:
            return weight
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(
                leaf.shape,
                leaf.dtype,
                sharding=NamedSharding(mesh, PartitionSpec(*partition[: leaf.ndim])),
            ),
            weight,
        )

    with use_mesh(None):
        return map_specs(describe, blueprint)


def weight_tensors(spec: WeightSpec, weight: Any) -> dict[str, jax.Array]:
    """One weight as the checkpoint tensors that it was joined from."""
    value, runs = unwrap(weight)
    parts = separate(to_dense(value), spec.section_rows, runs, axis=1 if spec.experts else 0)
    if spec.sections:
        parts = separate(jnp.concatenate(parts), spec.part_rows, 1, axis=0)
    if spec.experts:
        parts = [part for expert in zip(*map(jnp.unstack, parts)) for part in expert]
    return {name: part for (name, _), part in zip(spec.tensors(), parts)}


def named_tensors(blueprint: Module, module: Module) -> dict[str, jax.Array]:
    """A module's weights by their checkpoint names."""
    tensors: dict[str, jax.Array] = {}
    map_specs(lambda spec, weight: tensors.update(weight_tensors(spec, weight)), blueprint, module)
    return tensors
