"""What the Hopper and TPU caches share: tiles of queries in, and partial results merged."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from specjax.attention.cache import PagedCache
from specjax.attention.pattern import pad_axis
from specjax.attention.query_tiles import QueryTiles, tile_queries
from specjax.attention.ragged import RaggedBatch
from specjax.attention.sharding import head_axes, per_device
from specjax.attention.softmax import sink_peaks


class Plan(NamedTuple):
    """How a kernel divides a batch."""

    tile_tokens: int
    # A tile's (token, head) pairs per KV head, padded.
    tile_rows: int
    pages_per_step: int
    # Each tile's steps are dealt to this many parts, which run side by side.
    splits: int


class Work(NamedTuple):
    """One entry for each split of each tile, which takes steps of `pages_per_step` pages.

    Steps from `begin` to `end` are taken. Those from `full_begin` to `full_end` need no mask.
    """

    row: Array
    begin: Array
    full_begin: Array
    full_end: Array
    end: Array


@dataclass(frozen=True)
class KernelCache(PagedCache, ABC):
    """A cache whose attention is a Pallas kernel, run on each device's own heads."""

    @abstractmethod
    def plan(self, batch: RaggedBatch, kv_heads: int, group: int) -> Plan:
        """The division of a batch, for one device's KV heads and their query heads each."""

    @abstractmethod
    def run_kernel(
        self,
        plan: Plan,
        scale: float,
        work: Work,
        page_table: Int[Array, "B P"],
        rules: Int[Array, "N 6 rows"],
        q: Float[Array, "N Hkv rows D"],
        keys: Array,
        values: Array,
    ) -> tuple[Float[Array, "N splits Hkv rows D"], Float[Array, "N splits Hkv rows"]]:
        """Each split's output and log-sum. Those of a split with no step may be left unwritten."""

    def _attend(self, q: Array, batch: RaggedBatch, scale: float, sinks: Array | None) -> Array:
        def attend_own_heads(
            q: Array, batch: RaggedBatch, sinks: Array | None, keys: Array, values: Array
        ) -> Array:
            kv_heads = keys.shape[-1] // q.shape[-1]
            group = q.shape[1] // kv_heads
            plan = self.plan(batch, kv_heads, group)
            tiles = tile_queries(batch, plan.tile_tokens)
            tiled = pad_axis(tiles.fold(q, kv_heads), 2, plan.tile_rows)
            partial = self._attend_tiles(plan, tiles, group, batch, scale, tiled, keys, values)
            if sinks is not None:
                sinks = pad_axis(tiles.fold_heads(sink_peaks(sinks), kv_heads), 1, plan.tile_rows)
            merged = _merge_splits(*partial, sinks)[:, :, : plan.tile_tokens * group]
            return tiles.unfold(merged.astype(q.dtype))

        out = self._on_own_heads(attend_own_heads, self.pad_heads(q), batch, sinks)
        return out[..., : self.head_dim]

    def _on_own_heads(
        self, attend: Callable[..., Array], q: Array, batch: RaggedBatch, sinks: Array | None
    ) -> Array:
        """Runs `attend(q, batch, sinks, keys, values)` on each device's own heads."""
        q_spec = P(None, self._heads)
        specs = q_spec, P(), P(self._heads), self._pool_spec, self._pool_spec
        return per_device(attend, self.mesh, specs, q_spec)(q, batch, sinks, *self._pools)

    @property
    def _heads(self) -> tuple[str, ...] | None:
        return head_axes(self.mesh, self.kv_heads)

    @property
    def _pool_spec(self) -> P:
        return P(None, None, self._heads)

    @property
    def _pools(self) -> list[Array]:
        return [lax.bitcast_convert_type(x, self.dtype) for x in (self.keys, self.values)]

    def _with_pools(self, keys: Array, values: Array) -> Self:
        return replace(self, keys=keys.view(self.keys.dtype), values=values.view(self.keys.dtype))

    @classmethod
    def _update(
        cls,
        caches: Sequence[Self],
        kernel: Callable[..., list[Array]],
        arguments: Sequence[Any],
        specs: Sequence[P],
    ) -> tuple[Self, ...]:
        """Runs `kernel(pools, *arguments)` on each device's own heads of all these caches."""
        first, spec = caches[0], caches[0]._pool_spec
        pools = [pool for cache in caches for pool in cache._pools]
        pools = per_device(kernel, first.mesh, (spec, *specs), spec)(pools, *arguments)
        return tuple(map(cls._with_pools, caches, pools[::2], pools[1::2]))

    def _attend_tiles(
        self,
        plan: Plan,
        tiles: QueryTiles,
        group: int,
        batch: RaggedBatch,
        scale: float,
        q: Float[Array, "N Hkv rows D"],
        *pools: Array,
    ) -> tuple[Array, Array, Bool[Array, "N splits"]]:
        """What `run_kernel` gives, and which splits it has written."""
        work = _deal(tiles, plan.pages_per_step * self.page_size, plan.splits)
        table = pad_axis(batch.page_table, 1, plan.pages_per_step)
        rules = pad_axis(jnp.repeat(tiles.rules, group, axis=2), 2, plan.tile_rows)
        return *self.run_kernel(plan, scale, work, table, rules, q, *pools), work.begin < work.end


def _deal(tiles: QueryTiles, span: int, splits: int) -> Work:
    """Divides each tile's live steps of `span` slots evenly among its splits."""
    first, last = tiles.start[:, None] // span, -(-tiles.stop[:, None] // span)
    cuts = first + (last - first) * jnp.arange(splits + 1) // splits
    begin, end = cuts[:, :-1], cuts[:, 1:]
    full_begin = jnp.clip(-(-tiles.shared_from[:, None] // span), begin, end)
    full_end = jnp.clip(tiles.shared_until[:, None] // span, full_begin, end)
    return Work(*jnp.broadcast_arrays(tiles.rows[:, None], begin, full_begin, full_end, end))


def _merge_splits(out: Array, lse: Array, written: Array, sinks: Array | None) -> Array:
    written = written[:, :, None, None]
    out = jnp.where(written[..., None], out, 0)
    if out.shape[1] == 1 and sinks is None:
        return out[:, 0]
    lse = jnp.where(written, lse, jnp.finfo(lse.dtype).min)
    peak = lse.max(axis=1, keepdims=True)
    weights = jnp.exp2(lse - peak)
    total = weights.sum(axis=1, keepdims=True)
    if sinks is not None:
        total += jnp.exp2(sinks - peak)  # If this overflows, the shares are rightly 0.
    return (out * (weights / total)[..., None]).sum(axis=1)
