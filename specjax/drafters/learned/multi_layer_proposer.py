"""Decoding with multi-layer EAGLE. Slot t of step k holds row t, which read token t + 1 + k.

So the last k entries of step k rest on tokens that are not yet committed. Once they are, those rows
are computed again, from the target's states that `MultiLayerEagleMetadata` has kept.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Int

from specjax.attention import RaggedBatch
from specjax.drafters.growth import roots_of, take_nodes
from specjax.drafters.interface import DraftContext, DrafterOptions, StateSizes, TargetPass
from specjax.drafters.learned.attending import PagedAttention, per_layer
from specjax.drafters.learned.multi_layer import MultiLayerNetwork
from specjax.drafters.learned.network import Hidden, only
from specjax.drafters.learned.proposer import (
    Caches,
    NetworkProposer,
    RootInputs,
    kept_states,
    set_seats,
)
from specjax.drafters.trees import Level, Prediction, TreeShape, draft_tree
from specjax.models import Decoder
from specjax.structures import MultiLayerEagleMetadata, SpeculativeProposals


@register_dataclass
@dataclass(frozen=True)
class MultiLayerState:
    caches: Caches
    """One for each step."""
    recent: MultiLayerEagleMetadata
    """By seat. Tokens and slots are left out, since the history and the positions give them."""
    roots: RootInputs


@dataclass(frozen=True)
class _Expanded:
    """The root and every node that was given children, level after level."""

    token_ids: Int[Array, "B n"]
    depths: Int[Array, "B n"]
    parents: Int[Array, "B n"]
    """An index into these nodes."""
    sees: Bool[Array, "B n scratch"]

    def add(self, level: Level) -> Self:
        nodes = level.frontier
        # The root has a whole level's places to itself, and here only one.
        parents = jnp.maximum(nodes.parents - nodes.valid.shape[1] + 1, 0)
        new = nodes.token_ids, jnp.where(nodes.valid, nodes.depths, 0), parents, level.sees
        return type(self)(*(jnp.concatenate(pair, 1) for pair in zip(vars(self).values(), new)))


class MultiLayerProposer(NetworkProposer):
    """Step k finds the children of depth k + 1. To see their ancestors, it reads them all."""

    network: MultiLayerNetwork

    @property
    def steps(self) -> int:
        return self.shape.depth or self.network.config.depth

    def bind(self, target: Decoder, options: DrafterOptions) -> Self:
        # One more than a slot depends on, so that a request on a cached prefix still reads the
        # rows at which the steps read its root.
        return super().bind(target, options).replace(lookahead=self.steps + 1)

    def weights_read(self, target: Decoder) -> tuple[Any, Any]:
        weights = self.network.mtp_layers[0], self.network.head(target)
        return weights, weights

    def fit_shape(self, shape: TreeShape) -> TreeShape:
        return replace(shape, depth=self.steps, by_level=True)

    def init_state(self, sizes: StateSizes) -> MultiLayerState:
        caches, shape = self.create_caches(sizes, self.steps), (sizes.rows, self.steps)
        width, dtype = self.network.config.decoder.hidden_size, caches[0].dtype
        recent = MultiLayerEagleMetadata(
            cached_len=jnp.zeros(sizes.rows, jnp.int32),
            cached_hidden_states=jnp.zeros((*shape, width), dtype),
            cached_positions=jnp.zeros(shape, jnp.int32),
        )
        return MultiLayerState(caches, recent, RootInputs.create(*shape, width, dtype=dtype))

    def reset_rows(self, state: MultiLayerState, rows: Bool[Array, " seats"]) -> MultiLayerState:
        recent = jax.tree.map(lambda x: jnp.where(rows, 0, x.T).T, state.recent)
        return replace(state, recent=recent, roots=state.roots.reset(rows))

    def observe(
        self, state: MultiLayerState, context: DraftContext, seen: TargetPass
    ) -> MultiLayerState:
        [kept] = self.network.features(context.target, kept_states(seen))
        recent = jax.tree.map(lambda array: array[context.seats], state.recent)
        batch, hidden = _with_recent_rows(recent, seen.kept_batch, kept, context.cached_lengths)
        changed = jnp.diff(batch.row_starts) > 0
        recent = jax.tree.map(
            lambda held, new: set_seats(held, context, changed, new),
            state.recent,
            _last_rows(batch, hidden, self.steps),
        )
        caches, root_inputs = state.caches, []
        for step in range(self.steps):
            root_inputs.append(hidden[batch.row_starts[1:] - 1 - step])
            token_ids = context.history.tokens[batch.rows, batch.slots + 1 + step]
            _, hidden, caches = self._read(context, caches, step, batch, token_ids, hidden)
        roots = state.roots.update(context, changed, jnp.stack(root_inputs, axis=1))
        return MultiLayerState(caches, recent, roots)

    def get_spec_proposals(
        self, state: MultiLayerState, context: DraftContext, budget: int
    ) -> tuple[SpeculativeProposals, MultiLayerState]:
        # Step k reads the root at row `lengths - 2 - k`, which a very short text lacks.
        ready = state.roots.ready(context) & (context.history.lengths > self.steps)
        context, rows = self.drafting_rows(context, ready)
        root_inputs = state.roots.hidden[context.seats]

        def run(step: int, nodes: _Expanded, hidden: Hidden, caches: Caches, width: int) -> Any:
            """The prediction at the last `width` nodes, and what the next step needs."""
            root_slots, shape = context.history.lengths - 2 - step, nodes.token_ids.shape
            positions = root_slots[:, None] + nodes.depths
            token_ids, hidden, positions, sees = (
                rows.pack(x).reshape(shape[0] * shape[1], *x.shape[2:])
                for x in (nodes.token_ids, hidden, positions, nodes.sees)
            )
            batch = rows.batch(context, root_slots, shape[1])
            batch = batch.with_tree(root_slots + 1, positions, sees)
            output, hidden, caches = self._read(context, caches, step, batch, token_ids, hidden)
            logits = self.logits(context.target, output.reshape(*shape, -1)[:, -width:])
            prediction = Prediction(rows.unpack(logits), self.network.draft_token_ids)
            return prediction, (nodes, rows.unpack(hidden.reshape(*shape, -1)), caches)

        def predict(carry: tuple[_Expanded, Hidden, Caches], level: Level) -> Any:
            (nodes, outputs, caches), step = carry, level.frontier.round
            nodes = nodes.add(level)
            # A node's row at this step was its parent's row at the step before.
            hidden = take_nodes(outputs, nodes.parents).at[:, 0].set(root_inputs[:, step])
            return run(step, nodes, hidden, caches, level.frontier.valid.shape[1])

        roots = roots_of(context)[:, None]
        zeros, scratch = jnp.zeros_like(roots), self.shape.scratch_slots(budget)
        nodes = _Expanded(roots, zeros, zeros, jnp.zeros((*roots.shape, scratch), bool))
        root, carry = run(0, nodes, root_inputs[:, :1], state.caches, 1)
        proposals, (*_, caches) = draft_tree(context, budget, self.shape, root, predict, carry)
        return proposals, replace(state, caches=caches)

    def _read(
        self,
        context: DraftContext,
        caches: Caches,
        step: int,
        batch: RaggedBatch,
        token_ids: Int[Array, " T"],
        hidden: Hidden,
    ) -> tuple[Hidden, Hidden, Caches]:
        windowed = per_layer(self.network.config, batch.windowed)[self.network.module_of(step)]
        attend = PagedAttention(caches, [windowed] * len(caches))
        embedded = self.network.embed(context.target, token_ids, batch.valid)
        outputs = self.network(step, embedded, hidden, batch.positions, attend, context.target.mesh)
        return *outputs, attend.caches


def _with_recent_rows(
    recent: Any, kept: RaggedBatch, hidden: Hidden, lengths: Int[Array, " B"]
) -> tuple[RaggedBatch, Hidden]:
    """The repair: puts the rows that `recent` holds in front of each row's new ones."""
    counts = jnp.diff(kept.row_starts)
    starts = lengths - counts
    adjoins = (counts > 0) & (recent.cached_positions[:, 0] + recent.cached_len == starts)
    shift = jnp.where(adjoins, recent.cached_len, 0)
    size = len(hidden) + recent.cached_positions.size
    limit = kept.longest_row + recent.cached_positions.shape[1]
    batch = RaggedBatch.causal(counts + shift, starts - shift, kept.page_table, size, limit)
    rows, offsets = batch.rows, batch.slots - starts[batch.rows]
    old = recent.cached_hidden_states[rows, offsets + shift[rows]]
    new = hidden[kept.row_starts[rows] + offsets]
    return batch, only(batch.valid, jnp.where(offsets[:, None] < 0, old, new))


def _last_rows(batch: RaggedBatch, hidden: Hidden, count: int) -> MultiLayerEagleMetadata:
    """The last `count` tokens of each row or fewer, oldest first, left-aligned and zero-filled."""
    lengths = jnp.minimum(jnp.diff(batch.row_starts), count)
    held = jnp.arange(count) < lengths[:, None]
    tokens = (batch.row_starts[1:] - lengths)[:, None] + jnp.arange(count)
    return MultiLayerEagleMetadata(
        cached_len=lengths,
        cached_hidden_states=only(held, hidden[tokens]),
        cached_positions=jnp.where(held, batch.positions[tokens], 0),
    )
