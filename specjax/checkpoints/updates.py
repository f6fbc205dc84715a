"""New weights for a loaded model, as a trainer hands them over."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from specjax.checkpoints.layouts import SeparateTensors, text_name
from specjax.checkpoints.loading import check_tensors
from specjax.hardware import default_device
from specjax.linear import to_dense
from specjax.models import Decoder, Placement, WeightSpec, tensor_shapes
from specjax.models.decoder import EMBEDDING, HEAD
from specjax.models.sharding import auto_mesh, use_devices
from specjax.models.weights import map_specs, weight_tensors

NamedWeights = Mapping[str, Any] | Iterable[tuple[str, Any]]

_SOURCE = "the new weights"


def replace_weights(model: Decoder, weights: Decoder | NamedWeights) -> Decoder:
    """A model like `model`, with some or all of its weights replaced.

    `weights` is another model of the same config, or checkpoint names with their arrays, in any
    layout, type and sharding. They are copied, so the caller may go on to donate them. The result
    has the structure, types and shardings of `model`, and so needs no compilation.
    """
    with use_devices(None, model.norm):
        if isinstance(weights, Decoder):
            return _copy_model(model, weights)
        stored = _named_arrays(weights)
        if model.config.tie_word_embeddings:
            _tie_head(stored)
        tensors = SeparateTensors(stored, model.config)
        blueprint = model.blueprint()
        check_tensors(tensor_shapes(blueprint), tensors, _SOURCE)
        return map_specs(partial(_update, model.placement, tensors), blueprint, model)


def _copy_model(model: Decoder, source: Decoder) -> Decoder:
    theirs = vars(source.config)
    for name, value in vars(model.config).items():
        if theirs[name] != value:
            raise ValueError(
                f"the new model has another {name}: {theirs[name]!r:.200}, not {value!r:.200};"
                " it must have the config of the loaded one"
            )
    weights: dict[WeightSpec, Any] = {}
    map_specs(weights.__setitem__, source.blueprint(), source)

    def copy(spec: WeightSpec) -> Any:
        if spec.experts:
            return _place(model.placement, spec, [to_dense(weights[spec])])
        return _place(model.placement, spec, list(weight_tensors(spec, weights[spec]).values()))

    return map_specs(copy, model.blueprint())


def _named_arrays(weights: NamedWeights) -> dict[str, Any]:
    items = weights.items() if isinstance(weights, Mapping) else weights
    pairs: list[Any] = list(items) if isinstance(items, Iterable) else [None]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            f"weights is a {type(weights).__name__}; pass a model, or pairs of name and array"
        )
    arrays: dict[str, Any] = {}
    for name, array in pairs:
        if not isinstance(name, str) or not isinstance(array, jax.Array | np.ndarray):
            raise ValueError(
                f"{name!r:.80} comes with a {type(array).__name__}; each weight must be a"
                " checkpoint name with a JAX or NumPy array"
            )
        if (name := text_name(name)) in arrays:
            raise ValueError(f"{name} is given twice in {_SOURCE}")
        if isinstance(array, jax.Array) and array.is_deleted():
            raise ValueError(f"{name} has been deleted or donated; pass a live array")
        arrays[name] = _with_auto_axes(array)
    return arrays


def _with_auto_axes(array: Any) -> Any:
    """The same buffers, free to be sliced and reshaped across their shards."""
    if not isinstance(getattr(array, "sharding", None), NamedSharding):
        return array
    return jax.device_put(array, array.sharding.update(mesh=auto_mesh(array.sharding.mesh)))


def _tie_head(stored: dict[str, Any]) -> None:
    """A tied model's one table may come under either name, or under both."""
    if HEAD not in stored:
        return
    head = stored.pop(HEAD)
    table = stored.setdefault(EMBEDDING, head)
    if table is head:
        return
    beside = getattr(table, "sharding", None)
    if table.shape != head.shape or not jnp.array_equal(table, jax.device_put(head, beside)):
        raise ValueError(f"{HEAD} differs from {EMBEDDING}, but the model ties them; pass only one")


def _update(placement: Placement, tensors: SeparateTensors, spec: WeightSpec, old: Any) -> Any:
    if spec.experts and (stacked := tensors.stacked(spec)) is not None:
        return _place(placement, spec, [stacked])
    names = [name for name, _ in spec.tensors()]
    if not any(name in tensors for name in names):
        return old
    kept = {} if all(name in tensors for name in names) else weight_tensors(spec, old)
    return _place(placement, spec, [tensors[n] if n in tensors else kept[n] for n in names])


def _place(placement: Placement, spec: WeightSpec, parts: list[Any]) -> Any:
    """Joins a weight on its own devices, from its tensors or from its experts already stacked."""
    sharding: Any = placement.sharding(spec) or SingleDeviceSharding(default_device())
    # A single expert's tensor lacks the axis that is split.
    whole = placement.mesh is not None and parts[0].ndim < len(spec.shape)
    parts = jax.device_put(
        spec.cut(parts), sharding.update(spec=PartitionSpec()) if whole else sharding
    )
    runs = spec.interleaving(placement.mesh)
    joined = _join(parts, runs, spec.shape, placement.dtype_of(spec), sharding)
    return jax.block_until_ready(placement.place(spec, joined))


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _join(
    parts: list[jax.Array], runs: int, shape: tuple[int, ...], dtype: np.dtype, sharding: Sharding
) -> jax.Array:
    by_run = [part.astype(dtype).reshape(runs, -1, *part.shape[1:]) for part in parts]
    joined = jnp.concatenate(by_run, axis=1).reshape(shape)
    return jax.lax.with_sharding_constraint(joined, sharding)
