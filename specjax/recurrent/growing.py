"""A tree that a draft model reads over several passes, a few nodes at a time."""

from dataclasses import dataclass, replace
from typing import Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int32

from specjax.attention.ragged import RaggedBatch, pack_bits
from specjax.recurrent.mixing import DeltaNetWeights
from specjax.recurrent.state import RecurrentState


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GrowingTree:
    """Stands in for a state. It keeps the nodes' inputs, and mixes the whole tree at each pass."""

    state: RecurrentState
    joined: Float[Array, "B nodes width"]
    tree_bits: Int32[Array, "B nodes 4"]

    @classmethod
    def on(cls, state: RecurrentState, rows: int, nodes: int) -> Self:
        alone = pack_bits(jnp.eye(nodes, dtype=bool))
        joined = jnp.zeros((rows, nodes, sum(state.config.widths)), state.dtype)
        return cls(state, joined, jnp.broadcast_to(alone, (rows, *alone.shape)))

    @property
    def mesh(self) -> Mesh | None:
        return self.state.mesh

    def read(
        self, weights: DeltaNetWeights, joined: Float[Array, "T width"], batch: RaggedBatch
    ) -> tuple[Float[Array, "T values"], Self]:
        """`RecurrentState.read`, for a batch of nodes whose ancestors came in earlier ones."""
        rows, size, _ = self.joined.shape
        nodes = jnp.where(batch.valid, batch.slots - batch.visible_until, size)
        held = self.joined.at[batch.rows, nodes].set(joined, mode="drop")
        bits = self.tree_bits.at[batch.rows, nodes].set(batch.tree_bits, mode="drop")
        counts = jnp.where(jnp.diff(batch.row_starts) > 0, nodes[batch.row_starts[1:] - 1] + 1, 0)
        trees = RaggedBatch.causal(counts, jnp.ones(rows), batch.page_table, rows * size, size)
        places = trees.rows, trees.slots - 1
        trees = replace(
            trees,
            tree_bits=jnp.where(trees.valid[:, None], bits[places], 0),
            state_slots=batch.state_slots,
            tree_limit=size,
            trunk_limit=0,
        )
        mixed, state = self.state.read(weights, held[places], trees)
        mixed = jnp.where(batch.valid[:, None], mixed[trees.row_starts[batch.rows] + nodes], 0)
        return mixed, type(self)(replace(state, drafts=None), held, bits)
