"""One layer's keys and values in a pool of pages."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax import cpu, trials
from specjax.attention import backends, paged_xla
from specjax.attention.cache_trial import exercise
from specjax.attention.layer_state import AcceptedPath, Forks
from specjax.attention.ragged import RaggedBatch
from specjax.attention.rotary import Projection
from specjax.attention.sharding import constrain, head_axes, heads_per_device
from specjax.attention.softmax import check_sinks
from specjax.hardware import hardware, round_up, storage_dtype

PAGE_SIZE = 64

# Imported on first use, so that `import specjax` loads neither Numba nor Pallas.
BACK_ENDS = {
    "xla": ("specjax.attention.cache", "PagedCache"),
    "cpu": ("specjax.attention.cpu_cache", "CpuCache"),
    "pallas_gpu": ("specjax.attention.hopper.paged", "HopperCache"),
    "pallas_tpu": ("specjax.attention.tpu.paged", "TpuCache"),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedCache:
    """A pool of pages that rows reach through their page tables. Make one with `create`.

    This class is the XLA back end, and the other back ends are its subclasses. The pools are
    `[pages, page_size, kv_heads * stored head size]` here, but their layout is private.
    """

    keys: Array
    values: Array
    page_size: int = field(metadata={"static": True})
    kv_heads: int = field(metadata={"static": True})
    head_dim: int = field(metadata={"static": True})
    dtype: jnp.dtype = field(metadata={"static": True})
    mesh: Mesh | None = field(metadata={"static": True})
    live_blocks: int | None = field(default=None, metadata={"static": True})
    """A bound on the blocks of 256 slots in a batch's rows, which sizes XLA's work on a GPU."""
    slides: bool = field(default=False, metadata={"static": True})
    """Its pages are those of a sliding window, which rows reach through their `window_table`."""

    implementation: ClassVar[str] = "xla"
    # Heads are padded with zeros to a multiple of this size.
    head_multiple: ClassVar[int] = 1

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(cls)

    @staticmethod
    def create(
        num_pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        dtype: DTypeLike,
        *,
        implementation: str | None = None,
        mesh: Mesh | None = None,
    ) -> "PagedCache":
        """An empty cache, with its heads over the mesh's model axis. It can be traced.

        `implementation` is "xla", "cpu", "pallas_gpu" or "pallas_tpu"; None picks by the device.
        """
        backends.check_name(implementation, tuple(BACK_ENDS))
        dtype = jnp.dtype(dtype)
        sizes = page_size, kv_heads, head_dim, dtype

        def objection(name: str) -> str | None:
            if name == "xla":
                return None
            if too_wide := backends.size_objection(head_dim, backends.MAX_PAGED_HEAD_DIM):
                return too_wide
            if name == "cpu":
                return _cpu_objection(dtype, mesh)
            return _kernel_objection(name, *sizes, mesh)

        name = backends.choose(implementation, ("cpu", backends.native_kernel()), objection)
        return _load_class(name).allocate(num_pages, *sizes, mesh)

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
        """An empty cache of this back end."""
        shape = (num_pages, page_size, kv_heads * round_up(head_dim, cls.head_multiple))
        spec = P(None, None, head_axes(mesh, kv_heads))
        keys, values = (constrain(jnp.zeros(shape, storage_dtype(dtype)), mesh, spec) for _ in "kv")
        return cls(keys, values, page_size, kv_heads, head_dim, dtype, mesh)

    def write(
        self, batch: RaggedBatch, k: Float[Array, "T Hkv D"], v: Float[Array, "T Hkv D"]
    ) -> Self:
        """Stores each token's key and value at its slot. Padding writes nothing.

        No two rows may write to one page.
        """
        pages, offsets = self._address(batch.page_table, batch.rows, batch.slots)
        k, v = (self.pad_heads(x).reshape(len(x), -1) for x in (k, v))
        k, v = (x.view(self.keys.dtype) for x in storable(k, v))
        return self._scatter(batch.valid, pages, (offsets,), k, v)

    def move(
        self, page_table: Int[Array, "B P"], sources: Int[Array, "B n"], targets: Int[Array, "B n"]
    ) -> Self:
        """Copies slots within each row. Sources and targets rise, and no target is later."""
        rows = jnp.arange(len(page_table))[:, None]
        source = self._address(page_table, rows, sources)
        pages, offsets = self._address(page_table, rows, targets)
        moved = self.keys[source], self.values[source]
        return self._scatter(sources != targets, pages, (offsets,), *moved)

    @classmethod
    def move_all(
        cls, caches: Sequence[Self], page_table: Array, sources: Array, targets: Array
    ) -> tuple[Self, ...]:
        """`move` in caches of one shape, which a back end may do in one kernel."""
        return tuple(cache.move(page_table, sources, targets) for cache in caches)

    def copy_pages(self, sources: Int[Array, " n"], targets: Int[Array, " n"]) -> Self:
        """Copies whole pages. An entry whose source is its target does nothing."""
        copied = self.keys[sources], self.values[sources]
        return self._scatter(sources != targets, targets, (), *copied)

    @classmethod
    def commit_all(cls, states: Sequence[Self], path: AcceptedPath) -> tuple[Self, ...]:
        """Copies the accepted drafts' keys and values to the slots of their positions."""
        if path.is_chain:
            return tuple(states)
        first, depths = path.prefix_lengths[:, None], jnp.arange(path.drafts.shape[1])
        sources = first + jnp.where(depths < path.counts[:, None], path.drafts, depths)
        table = path.batch.in_pool(states[0].slides).page_table
        return cls.move_all(states, table, sources, first + depths)

    def fork(self, forks: Forks) -> Self:
        return self.copy_pages(*(forks.window_pages if self.slides else forks.pages))

    def attend(
        self,
        q: Float[Array, "T Hq D"],
        batch: RaggedBatch,
        scale: float | None = None,
        sinks: Float[Array, " Hq"] | None = None,
    ) -> Float[Array, "T Hq D"]:
        """Each token's attention over the slots that it sees; zeros for padding.

        A sink is an unscaled logit that joins its head's softmax and has no value.
        """
        if q.ndim != 3 or q.shape[1] % self.kv_heads or q.shape[2] != self.head_dim:
            raise ValueError(
                f"q has shape {q.shape}, but this cache needs "
                f"[tokens, a multiple of {self.kv_heads} heads, {self.head_dim}]."
            )
        check_sinks(sinks, q.shape[1])
        return self._attend(q, batch, self._scale(scale), sinks).astype(q.dtype)

    def write_and_attend(
        self,
        batch: RaggedBatch,
        qkv: Projection,
        scale: float | None = None,
        sinks: Float[Array, " Hq"] | None = None,
    ) -> tuple[Float[Array, "T Hq D"], Self]:
        """A layer's whole use of its cache, which a back end may do in fewer kernels."""
        q, k, v = qkv.heads()
        cache = self.write(batch, k, v)
        return cache.attend(q, batch, scale, sinks), cache

    def pad_heads(self, x: Float[Array, "T H D"]) -> Float[Array, "T H stored"]:
        """`x` in the cache's type and stored head size."""
        padding = -self.head_dim % self.head_multiple
        return jnp.pad(x.astype(self.dtype), ((0, 0), (0, 0), (0, padding)))

    def _scale(self, scale: float | None) -> float:
        return self.head_dim**-0.5 if scale is None else float(scale)

    def _attend(self, q: Array, batch: RaggedBatch, scale: float, sinks: Array | None) -> Array:
        pools = self.keys, self.values
        return paged_xla.attend(q.astype(self.dtype), batch, *pools, scale, sinks, self.live_blocks)

    def _address(self, page_table: Array, rows: Array, slots: Array) -> tuple[Array, Array]:
        return page_table[rows, slots // self.page_size], slots % self.page_size

    def _scatter(
        self, wanted: Array, pages: Array, within: tuple[Array, ...], k: Array, v: Array
    ) -> Self:
        index = (jnp.where(wanted, pages, len(self.keys)), *within)
        return replace(
            self,
            keys=self.keys.at[index].set(k, mode="drop"),
            values=self.values.at[index].set(v, mode="drop"),
        )


def is_paged(node: object) -> bool:
    return isinstance(node, PagedCache)


def storable(k: Array, v: Array) -> tuple[Array, Array]:
    """A masked value is multiplied by 0, so it must be finite.

    A key is masked by selection, so it carries the failure to just the queries that see the slot.
    """
    finite = jnp.abs(v.astype(jnp.float32)) < jnp.inf
    return jnp.where(finite, k, jnp.nan), jnp.where(finite, v, 0)


def _load_class(name: str) -> type[PagedCache]:
    module, class_name = BACK_ENDS[name]
    return getattr(importlib.import_module(module), class_name)


def _kernel_objection(
    name: str, page_size: int, kv_heads: int, head_dim: int, dtype: jnp.dtype, mesh: Mesh | None
) -> str | None:
    if page_size != PAGE_SIZE:
        return f"it takes pages of {PAGE_SIZE} slots, and found {page_size}"
    sizes = page_size, heads_per_device(mesh, kv_heads), head_dim, dtype
    return backends.kernel_objection(name, dtype) or trials.failure(
        trials.PAGED,
        (name, *sizes),
        lambda by_kernel: exercise(_load_class(name if by_kernel else "xla"), *sizes),
    )


def _cpu_objection(dtype: jnp.dtype, mesh: Mesh | None) -> str | None:
    if hardware() != "cpu" or not backends.is_single_device(mesh):
        return f"it needs one CPU device, and found {mesh.size if mesh else 1} of kind {hardware()}"
    return cpu.objection(dtype)
