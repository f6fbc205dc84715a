"""Decoding with feedback. Cache slot t holds row t: the target's states at t, and token t + 1."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Int

from specjax.attention import RaggedBatch
from specjax.drafters.growth import roots_of
from specjax.drafters.interface import DraftContext, StateSizes, TargetPass
from specjax.drafters.learned.attending import PagedAttention, per_layer
from specjax.drafters.learned.eagle3 import FeedbackNetwork
from specjax.drafters.learned.network import Hidden
from specjax.drafters.learned.proposer import (
    Caches,
    NetworkProposer,
    RootInputs,
    kept_states,
)
from specjax.drafters.trees import Level, Prediction, draft_tree
from specjax.models import Decoder
from specjax.structures import SpeculativeProposals


@register_dataclass
@dataclass(frozen=True)
class Eagle3State:
    caches: Caches
    roots: RootInputs


class Eagle3Proposer(NetworkProposer):
    """One pass reads the root, and each further pass the best nodes that have no children yet."""

    network: FeedbackNetwork
    # One more than a slot depends on, so that a request on a cached prefix still reads the token
    # before its root, whose states the first draft needs.
    lookahead = 2

    def weights_read(self, target: Decoder) -> tuple[Any, Any]:
        weights = self.network.layers, self.network.head(target)
        return weights, weights

    def init_state(self, sizes: StateSizes) -> Eagle3State:
        decoder = self.network.config.decoder
        caches = self.create_caches(sizes, decoder.num_layers)
        roots = RootInputs.create(sizes.rows, decoder.hidden_size, dtype=caches[0].dtype)
        return Eagle3State(caches, roots)

    def reset_rows(self, state: Eagle3State, rows: Bool[Array, " seats"]) -> Eagle3State:
        return replace(state, roots=state.roots.reset(rows))

    def observe(self, state: Eagle3State, context: DraftContext, seen: TargetPass) -> Eagle3State:
        """Rewrites even accepted drafts' entries, which came from feedback and not the target."""
        batch = seen.kept_batch
        hidden = self.network.fuse(context.target, kept_states(seen))
        token_ids = context.history.tokens[batch.rows, batch.slots + 1]
        # Nothing reads the outputs, so XLA drops all of the last layer but its keys and values.
        *_, caches = self._read(context, state.caches, batch, batch.slots, token_ids, hidden)
        changed, last = jnp.diff(batch.row_starts) > 0, hidden[batch.row_starts[1:] - 1]
        return Eagle3State(caches, state.roots.update(context, changed, last))

    def get_spec_proposals(
        self, state: Eagle3State, context: DraftContext, budget: int
    ) -> tuple[SpeculativeProposals, Eagle3State]:
        context, rows = self.drafting_rows(context, state.roots.ready(context))
        root_slots = context.history.lengths - 2

        def step(caches: Caches, batch: RaggedBatch, *inputs: Array) -> tuple[Array, Array, Caches]:
            output, *rest = self._read(context, caches, batch, root_slots[batch.rows], *inputs)
            return self.logits(context.target, output), *rest  # type: ignore[return-value]

        def predict(caches: Caches, level: Level) -> tuple[Prediction, Caches]:
            inputs = level.pack(level.frontier.token_ids), level.pack(level.frontier.inherited)
            *outputs, caches = step(caches, level.batch(context.page_table, root_slots), *inputs)
            return self._prediction(*map(level.unpack, outputs)), caches

        inputs = rows.pack(roots_of(context)), rows.pack(state.roots.hidden[context.seats])
        *outputs, caches = step(state.caches, rows.batch(context, root_slots, 1), *inputs)
        root = self._prediction(*(rows.unpack(output)[:, None] for output in outputs))
        proposals, caches = draft_tree(context, budget, self.shape, root, predict, caches)
        return proposals, replace(state, caches=caches)

    def _prediction(self, logits: Array, feedback: Hidden) -> Prediction:
        return Prediction(logits, self.network.draft_token_ids, legacy=feedback)

    def _read(
        self,
        context: DraftContext,
        caches: Caches,
        batch: RaggedBatch,
        window_ends: Int[Array, " T"],
        token_ids: Int[Array, " T"],
        hidden: Hidden,
    ) -> tuple[Hidden, Hidden, Caches]:
        """One step of the network. As in training, a chain's window stays where it began."""

        def within(window: int | None) -> RaggedBatch:
            if window is None:
                return batch
            oldest = jnp.clip(window_ends - window + 1, 0, batch.visible_until)
            return replace(batch, visible_from=oldest)

        attend = PagedAttention(caches, per_layer(self.network.config, within))
        embedded = self.network.embed(context.target, token_ids, batch.valid)
        outputs = self.network(embedded, hidden, batch.positions, attend, context.target.mesh)
        return *outputs, attend.caches
