"""How much memory an engine's caches take by default, beside those of other engines."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import jax

from specjax.drafters import Mixture
from specjax.hardware import hardware
from specjax.models import Decoder, count_bytes, free_bytes, total_bytes
from specjax.models.replicas import agree, count_replicas
from specjax.models.sharding import axes_size, local_devices, split_axes

# Of an accelerator's room. As much again is left for `plain()`, and half as much for a third.
_CACHE_SHARE = 0.39
_ACTIVATION_SHARE = 0.05  # Of all its memory.

# A cache is allocated at its engine's first call, so free memory does not show it until then.
_PROMISES: WeakKeyDictionary[object, Callable[[jax.Device], int]] = WeakKeyDictionary()


def promise(owner: object, model: Decoder, size: int, is_allocated: Callable[[], bool]) -> None:
    """While `owner` lives, later engines leave room for its `size` bytes of cache."""
    with model.on_devices():
        devices, each = local_devices(model.mesh), size // _count_shards(model)
    _PROMISES[owner] = lambda device: each * (device in devices and not is_allocated())


def default_cache_bytes(model: Decoder, drafter: Mixture | None, lazy: bool, needed: int) -> int:
    """A share of what the weights leave, halved until it fits beside the rest, or what is `needed`.

    So it seldom changes between runs, and the programs on disk, which serve one size, are found.
    A `lazy` cache takes memory only for the pages in use.
    """
    devices, shards = local_devices(model.mesh), 1 if hardware() == "cpu" else _count_shards(model)
    total, weights = min(map(total_bytes, devices)), _device_bytes(model)
    spare = max(total - weights - _device_bytes(drafter), total // 16)
    if hardware() == "cpu":  # The rest is for other programs.
        budget = spare // (3 if lazy else 8)
        usable = most = int(0.8 * min(map(free_bytes, devices)))
    else:
        # `update_weights` holds the old weights and the new, if the device can do that at all.
        activations = min(int(_ACTIVATION_SHARE * total), spare // 3)
        copy = weights if 2 * weights < spare else 0
        budget = int(_CACHE_SHARE * (spare - activations - copy))
        most = min(map(_unpromised_bytes, devices)) - activations
        usable = max(most - copy, most // 4)
    while budget > max(usable, 0):
        budget //= 2
    return agree(model.mesh, max(budget * shards, min(needed, most * shards)))


def lacks_room_for_a_copy(model: Decoder) -> bool:
    with model.on_devices():
        free = min(map(free_bytes, local_devices(model.mesh)))
        return hardware() != "cpu" and agree(model.mesh, free) < 1.25 * _device_bytes(model)


def _unpromised_bytes(device: jax.Device) -> int:
    return free_bytes(device) - sum(promised(device) for promised in list(_PROMISES.values()))


def _count_shards(model: Decoder) -> int:
    """Into how many different parts the devices cut the caches."""
    heads = split_axes(model.mesh, "heads", model.config.attention.num_kv_heads)
    return axes_size(model.mesh, heads) * count_replicas(model.mesh)


def _device_bytes(weights: object) -> int:
    """What one device holds of them."""

    def shard(x: jax.Array) -> jax.ShapeDtypeStruct:
        sharding = getattr(x, "sharding", None)
        return jax.ShapeDtypeStruct(sharding.shard_shape(x.shape) if sharding else x.shape, x.dtype)

    return count_bytes([shard(x) for x in jax.tree.leaves(weights) if hasattr(x, "dtype")])
