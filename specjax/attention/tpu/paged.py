"""The paged cache on TPU: how it divides a batch, and which kernel runs on each device's heads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from specjax.attention.cache import storable
from specjax.attention.kernel_cache import KernelCache, Plan
from specjax.attention.query_tiles import tokens_per_row
from specjax.attention.ragged import MAX_TREE_SLOTS, RaggedBatch
from specjax.attention.sharding import heads_per_device
from specjax.attention.tpu import long_rows, paged_kernel, parts, updates
from specjax.hardware import round_up

_ROW_MULTIPLE = 16
_MAX_PAGES_PER_STEP = 8
_QUERY_SHARE = 30  # Of VMEM, one part in so many holds a tile's queries of all heads in float32.
_STEP_BYTES = 2**20  # A step's keys of all heads.


@dataclass(frozen=True)
class TpuCache(KernelCache):
    """Kernels read and write the pools by DMA, since XLA's scatter is slow on a TPU."""

    implementation = "pallas_tpu"
    head_multiple = parts.LANES
    max_tile_rows: ClassVar[int] = 256

    @classmethod
    def allocate(
        cls,
        num_pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        dtype: jnp.dtype,
        mesh: Mesh | None,
    ) -> Self:
        """An empty cache, whose heads are paired if they are small and each device's are even."""
        own_heads = heads_per_device(mesh, kv_heads)
        paired = head_dim <= _PairedHeads.head_multiple and own_heads % 2 == 0
        kind = _PairedHeads if paired else TpuCache
        inherited: Any = super(TpuCache, kind)
        return inherited.allocate(num_pages, page_size, kv_heads, head_dim, dtype, mesh)

    def write(self, batch: RaggedBatch, k: Array, v: Array) -> Self:
        """Stores each token's key and value at its slot. No two rows may write to one page."""
        entries = storable(*(self.pad_heads(x).reshape(len(x), -1) for x in (k, v)))
        return self._update([self], updates.write, (batch, entries), (P(), P(None, self._heads)))[0]

    def move(self, page_table: Array, sources: Array, targets: Array) -> Self:
        """Copies slots within each row. Sources and targets rise, and no target is later."""
        return self.move_all([self], page_table, sources, targets)[0]

    @classmethod
    def move_all(
        cls, caches: Sequence[Self], page_table: Array, sources: Array, targets: Array
    ) -> tuple[Self, ...]:
        """`move` in caches of one shape, with one kernel for as many as fit in VMEM."""
        if not sources.size:
            return tuple(caches)
        rows, page_size = jnp.arange(len(page_table))[:, None], caches[0].page_size
        ends = [
            updates.addresses(page_table, rows, x, page_size).ravel() for x in (sources, targets)
        ]
        return cls._update(caches, updates.move, ends, (P(), P()))

    def copy_pages(self, sources: Array, targets: Array) -> Self:
        """Copies whole pages. An entry whose source is its target does nothing."""
        return self._update([self], updates.copy_pages, (sources, targets), (P(), P()))[0]

    def plan(self, batch: RaggedBatch, kv_heads: int, group: int) -> Plan:
        width = kv_heads * self.keys.shape[-1] // self.kv_heads
        most_rows = min(parts.vmem_limit() // _QUERY_SHARE // (4 * width), self.max_tile_rows)
        usual = max(tokens_per_row(batch), _ROW_MULTIPLE // group)
        wanted = batch.longest_row if _holds_prompts(batch) else min(usual, batch.longest_row)
        tokens = max(min(wanted, most_rows // group), 1)
        fitting = _STEP_BYTES // (self.page_size * width * self.dtype.itemsize)
        pages = max(min(fitting, _MAX_PAGES_PER_STEP, batch.page_table.shape[1]), 1)
        return Plan(
            tile_tokens=tokens,
            tile_rows=round_up(tokens * group, _ROW_MULTIPLE),
            pages_per_step=pages + pages % 2,  # Two pages of scores fill the lanes.
            splits=parts.cores() if len(batch.page_table) == 1 else 1,
        )

    def run_kernel(self, *arguments: Any) -> tuple[Array, Array]:
        return paged_kernel.attend(*arguments)

    def _attend(self, q: Array, batch: RaggedBatch, scale: float, sinks: Array | None) -> Array:
        def attend_own_heads(
            q: Array, batch: RaggedBatch, sinks: Array | None, keys: Array, values: Array
        ) -> Array:
            kv_heads = self.kv_heads * keys.shape[-1] // self.keys.shape[-1]
            own = replace(self, keys=keys, values=values, kv_heads=kv_heads, mesh=None)
            return own._attend_on_device(q, batch, scale, sinks)

        return self._on_own_heads(attend_own_heads, q, batch, sinks)

    def _attend_on_device(
        self, q: Array, batch: RaggedBatch, scale: float, sinks: Array | None
    ) -> Array:
        narrow, wide = (
            partial(KernelCache._attend, cache, scale=scale, sinks=sinks)
            for cache in (_NarrowTiles(**vars(self)), self)
        )
        if len(batch.page_table) > 1 and _holds_prompts(batch):
            return long_rows.attend_by_length(q, batch, short=narrow, long=wide)
        return wide(q, batch)


@dataclass(frozen=True)
class _NarrowTiles(TpuCache):
    """The same pools, for the rows that decode beside a prompt."""

    max_tile_rows = 32


@dataclass(frozen=True)
class _PairedHeads(TpuCache):
    """Two small heads share the lanes, and pass for one whose queries are 0 in the other's half."""

    head_multiple = parts.LANES // 2

    def _attend_on_device(
        self, q: Array, batch: RaggedBatch, scale: float, sinks: Array | None
    ) -> Array:
        pairs = replace(TpuCache(**vars(self)), kv_heads=self.kv_heads // 2, head_dim=parts.LANES)
        is_second = (jnp.arange(q.shape[1]) // (q.shape[1] // self.kv_heads) % 2 == 1)[:, None]
        q = self.pad_heads(q)
        q = jnp.concatenate([jnp.where(is_second, 0, q), jnp.where(is_second, q, 0)], axis=-1)
        first, second = jnp.split(pairs._attend_on_device(q, batch, scale, sinks), 2, axis=-1)
        return jnp.where(is_second, second, first)[..., : self.head_dim]


def _holds_prompts(batch: RaggedBatch) -> bool:
    """Whether a row may be longer than a root and its drafts."""
    return batch.longest_row > 1 + MAX_TREE_SLOTS
