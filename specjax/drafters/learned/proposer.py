"""What the learned drafters' proposers share: binding, page pools and the choice of rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from specjax.attention import PagedCache, RaggedBatch
from specjax.drafters.interface import (
    DraftContext,
    DrafterOptions,
    SpeculativeProposer,
    StateSizes,
    TargetPass,
)
from specjax.drafters.learned.network import Hidden, Tapped, only
from specjax.drafters.trees import TreeShape, pass_cost
from specjax.models import Decoder
from specjax.models.fields import MAX_SIZE

Caches = tuple[PagedCache, ...]


class NetworkProposer(SpeculativeProposer):
    """Drafts with a loaded network. Its pools hold an entry for each token the target has read."""

    create_cache: Callable[[int, int], PagedCache]

    def __init__(self, network: Any, shape: TreeShape) -> None:
        self.network, self.shape, self.taps = network, shape, network.config.taps

    def bind(self, target: Decoder, options: DrafterOptions) -> Self:
        self.network.config.check_fit(target.config)
        once, each_round = self.weights_read(target)
        shape = self.fit_shape(self.shape.bind(options, pass_cost(each_round, target)))
        attention = self.network.config.decoder.attention
        create_cache = partial(
            PagedCache.create,
            kv_heads=attention.num_kv_heads,
            head_dim=attention.head_dim,
            dtype=target.dtype,
            implementation=options.attention,
            mesh=target.mesh,
        )
        return self.replace(
            shape=shape,
            max_drafts=shape.max_drafts,
            cost=pass_cost(once, target) + pass_cost(each_round, target),
            create_cache=create_cache,
        )

    def weights_read(self, target: Decoder) -> tuple[Any, Any]:
        """The weights that give the root's children, and those of each further round."""
        raise NotImplementedError

    def fit_shape(self, shape: TreeShape) -> TreeShape:
        """The shape within what the network can draft."""
        return shape

    def scratch_slots(self, budget: int) -> int:
        return self.shape.scratch_slots(budget)

    def create_caches(self, sizes: StateSizes, count: int) -> Caches:
        return tuple(self.create_cache(sizes.num_pages, sizes.page_size) for _ in range(count))

    def drafting_rows(
        self, context: DraftContext, ready: Bool[Array, " B"] | bool = True
    ) -> tuple[DraftContext, "ActiveRows"]:
        """The context without the rows that are not ready, or are past a dynamic RoPE's length.

        `max_position_embeddings` is no limit otherwise: it often is just the training length.
        """
        limit = self.network.config.decoder.rope_limit
        context = context.up_to(limit or MAX_SIZE, ready)
        return context, ActiveRows(context.max_drafts > 0)

    def logits(self, target: Decoder, hidden: Hidden) -> Float[Array, "*tokens Vd"]:
        return self.network.logits(self.network.head(target), hidden, mesh=target.mesh)


@dataclass(frozen=True)
class ActiveRows:
    """Moves the rows that draft to the front, where a ragged batch wants them."""

    active: Bool[Array, " B"]

    @property
    def filled(self) -> Bool[Array, " B"]:
        """Which packed rows are real."""
        return jnp.arange(len(self.active)) < self.active.sum()

    def batch(self, context: DraftContext, first_slots: Int[Array, " B"], n: int) -> RaggedBatch:
        """`n` causal tokens for each active row, in the order of `pack`."""
        size = len(self.active) * n
        return RaggedBatch.causal(self.active * n, first_slots, context.page_table, size, n)

    def pack(self, array: Array) -> Array:
        """The active rows, then zeros."""
        count = len(self.active)
        [rows] = jnp.nonzero(self.active, size=count, fill_value=count)
        return array.at[rows].get(mode="fill", fill_value=0)

    def unpack(self, array: Array) -> Array:
        """The inverse of `pack`. Other rows get any value."""
        return array if len(array) == 1 else array[jnp.cumsum(self.active) - 1]


@register_dataclass
@dataclass(frozen=True)
class RootInputs:
    """The hidden input with which an EAGLE drafter reads each seat's newest token."""

    hidden: Float[Array, "seats ... hidden"]
    lengths: Int[Array, " seats"]
    """How many tokens the target had read then; -1 for a new request."""

    @classmethod
    def create(cls, seats: int, *shape: int, dtype: Any) -> Self:
        return cls(jnp.zeros((seats, *shape), dtype), jnp.full(seats, -1, jnp.int32))

    def reset(self, seats: Bool[Array, " seats"]) -> Self:
        return replace(self, lengths=jnp.where(seats, -1, self.lengths))

    def update(self, context: DraftContext, changed: Bool[Array, " B"], hidden: Array) -> Self:
        return type(self)(
            set_seats(self.hidden, context, changed, hidden),
            set_seats(self.lengths, context, changed, context.cached_lengths),
        )

    def ready(self, context: DraftContext) -> Bool[Array, " B"]:
        return self.lengths[context.seats] == context.history.lengths - 1


def set_seats(held: Array, context: DraftContext, changed: Bool[Array, " B"], new: Array) -> Array:
    return held.at[jnp.where(changed, context.seats, len(held))].set(new, mode="drop")


def kept_states(seen: TargetPass) -> Tapped:
    """The tapped states in the order of `seen.kept_batch`, with zeros for its padding."""
    return only(seen.kept_batch.valid, seen.tapped[:, seen.kept])
