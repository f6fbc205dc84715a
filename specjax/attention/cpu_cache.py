"""The paged cache on a CPU, read and written by Numba kernels."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from specjax.attention import cpu_kernels
from specjax.attention.cache import PagedCache
from specjax.attention.ragged import RaggedBatch
from specjax.attention.softmax import NO_PEAK, sink_peaks
from specjax.cpu import LANES, PANEL, WORD_TYPES
from specjax.cpu.launch import Absent, Kernel, Updated, launch
from specjax.cpu.tiles import TILE_ROWS, staged_dtype
from specjax.cpu.vectors import LOG2_E
from specjax.hardware import round_up


@dataclass(frozen=True)
class CpuCache(PagedCache):
    """Keys are `[pages, kv_heads, 32-bit words, slots]`, values `[pages, kv_heads, slots, dim]`.

    So a head's part of a page is, in both, a matrix that the product's inner loop can read.
    """

    implementation: ClassVar[str] = "cpu"
    head_multiple: ClassVar[int] = 2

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
        """The pools are left unwritten, so the system backs a page only once it is used."""
        dim = round_up(head_dim, cls.head_multiple)
        key_page = kv_heads, dim * dtype.itemsize // 4, page_size
        pages = num_pages + _spare_pages(key_page)
        keys, values = (pages, *key_page), (pages, kv_heads, page_size, dim)
        pools = launch(
            cpu_kernels.ALLOCATE,
            keys=jax.ShapeDtypeStruct(keys, WORD_TYPES[dtype.name]),
            values=jax.ShapeDtypeStruct(values, jnp.uint16 if dtype.itemsize == 2 else dtype),
        )
        return cls(pools["keys"], pools["values"], page_size, kv_heads, head_dim, dtype, mesh)

    def write(self, batch: RaggedBatch, k: Array, v: Array) -> Self:
        """Stores each token's key and value at its slot. Padding writes nothing."""
        shape = (len(batch.slots), self.kv_heads, self.head_dim)
        if not k.shape == v.shape == shape:
            raise ValueError(f"k and v have shapes {k.shape} and {v.shape}; both must be {shape}.")
        return self._update(
            cpu_kernels.WRITE,
            batch.page_table,
            tokens=len(k),
            k=self.pad_heads(k),
            v=self.pad_heads(v),
            **_indices(row_starts=batch.row_starts, rows=batch.rows, slots=batch.slots),
        )

    def move(self, page_table: Array, sources: Array, targets: Array) -> Self:
        """Copies slots within each row. Sources and targets rise, and no target is later."""
        shape = (len(page_table), sources.shape[-1])
        sources, targets = (jnp.broadcast_to(slots, shape) for slots in (sources, targets))
        indices = _indices(sources=sources, targets=targets)
        return self._update(cpu_kernels.MOVE, page_table, moves=shape[1], **indices)

    def _attend(self, q: Array, batch: RaggedBatch, scale: float, sinks: Array | None) -> Array:
        if len(q) != len(batch.slots):
            raise ValueError(f"q has {len(q)} tokens, and the batch {len(batch.slots)}.")
        q = jnp.pad(q.astype(self.dtype), ((0, 0), (0, 0), (0, -self.head_dim % LANES)))
        group = q.shape[1] // self.kv_heads
        blocks = 1 + 2 * len(batch.page_table) + len(q) * group // TILE_ROWS
        written = launch(
            cpu_kernels.ATTEND,
            **self._layout(batch.page_table),
            keys=self.keys,
            values=self.values,
            tokens=len(q),
            group=group,
            query_dim=q.shape[2],
            scale=scale * LOG2_E,
            sinks=jnp.full(q.shape[1], NO_PEAK, jnp.float32)
            if sinks is None
            else sink_peaks(sinks),
            q=q,
            **_indices(
                row_starts=batch.row_starts,
                visible_from=batch.visible_from,
                visible_until=batch.visible_until,
                tree_bits=batch.tree_bits,
            ),
            staged=Absent(staged_dtype(q.dtype)),
            blocks=jax.ShapeDtypeStruct((blocks, cpu_kernels.BLOCK_WORDS), jnp.int32),
            out=jax.ShapeDtypeStruct(q.shape, q.dtype),
        )
        return written["out"][..., : self.head_dim]

    def _update(self, kernel: Kernel, page_table: Array, **fields: Any) -> Self:
        pools = {"keys": Updated(self.keys), "values": Updated(self.values)}
        updated: dict[str, Any] = launch(kernel, **self._layout(page_table), **pools, **fields)
        return replace(self, **updated)

    def _layout(self, page_table: Array) -> dict[str, Any]:
        return {
            "pages": len(self.keys) - _spare_pages(self.keys.shape[1:]),
            "page_size": self.page_size,
            "key_words": self.keys.shape[2],
            "kv_heads": self.kv_heads,
            "dim": self.values.shape[3],
            "batch_size": page_table.shape[0],
            "table_width": page_table.shape[1],
            **_indices(page_table=page_table),
        }


def _spare_pages(key_page: tuple[int, ...]) -> int:
    """The kernel reads whole panels, and so up to a panel past the last page in use."""
    return -(-PANEL // math.prod(key_page))


def _indices(**arrays: Array) -> dict[str, Array]:
    return {name: jnp.asarray(array, jnp.int32) for name, array in arrays.items()}
