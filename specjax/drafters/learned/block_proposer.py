"""Decoding with DFlash, DSpark and DFlash2. The cache holds the context; a block is scratch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.attention import RaggedBatch
from specjax.drafters.growth import roots_of, take_nodes
from specjax.drafters.interface import DraftContext, StateSizes, TargetPass
from specjax.drafters.learned.attending import PagedAttention, per_layer
from specjax.drafters.learned.dflash import DFlash2Network, DFlashNetwork, DSparkNetwork
from specjax.drafters.learned.proposer import Caches, NetworkProposer, kept_states
from specjax.drafters.trees import Level, Prediction, TreeShape, draft_tree, tree_from_depths
from specjax.models import Decoder
from specjax.sampling import top_candidates
from specjax.structures import SpeculativeProposals

Slots = Float[Array, "B slots hidden"]
Logits = Float[Array, "B depths Vd"]


class DFlashProposer(NetworkProposer):
    """One pass gives a distribution for each depth, and the tree is the best of their products."""

    network: DFlashNetwork

    def weights_read(self, target: Decoder) -> tuple[Any, Any]:
        return (self.network.layers, self.network.head(target)), ()

    def fit_shape(self, shape: TreeShape) -> TreeShape:
        most = self.network.config.chain_length
        return replace(shape, depth=min(shape.depth or most, most))

    def scratch_slots(self, budget: int) -> int:
        return self.network.config.block_size - 1

    def init_state(self, sizes: StateSizes) -> Caches:
        return self.create_caches(sizes, self.network.config.decoder.num_layers)

    def observe(self, state: Caches, context: DraftContext, seen: TargetPass) -> Caches:
        batch = seen.kept_batch
        entries = self.network.context(context.target, kept_states(seen), batch.positions)
        return tuple(cache.write(batch, k, v) for cache, (k, v) in zip(state, entries))

    def get_spec_proposals(
        self, state: Caches, context: DraftContext, budget: int
    ) -> tuple[SpeculativeProposals, Caches]:
        network, config = self.network, self.network.config
        context, rows = self.drafting_rows(context)
        anchors = context.history.lengths - 1
        batch = rows.batch(context, anchors, config.block_size)

        def within(window: int | None) -> RaggedBatch:
            own = anchors[batch.rows]
            span = network.visible_span(window, own, batch.slots - own)
            start, until = (jnp.where(batch.valid, bound, 0) for bound in span)
            return replace(batch, visible_from=start, visible_until=until)

        attend = PagedAttention(state, per_layer(config, within))
        anchor_ids = rows.pack(roots_of(context))
        hidden = network(context.target, anchor_ids, rows.pack(anchors), attend, rows.filled)
        # The whole block runs, as in training, but only the slots in reach need the head.
        first = config.first_draft_slot
        hidden = hidden[:, : first + min(self.shape.depth or budget, budget)]
        logits = self.logits(context.target, hidden[:, first:])
        return self.grow(context, budget, rows.unpack(hidden), rows.unpack(logits)), attend.caches

    def grow(
        self, context: DraftContext, budget: int, hidden: Slots, logits: Logits
    ) -> SpeculativeProposals:
        depths = Prediction(logits, self.network.draft_token_ids)
        return tree_from_depths(context, budget, self.shape, depths)

    def walk(
        self,
        context: DraftContext,
        budget: int,
        by_depth: Any,
        head: Callable[[Any, Int[Array, "B W"], Any], Prediction],
        state: Any = None,
    ) -> SpeculativeProposals:
        """Grows by `head(entries of by_depth, previous tokens, state)`; the layers run no more."""

        def predict(_: None, level: Level) -> tuple[Prediction, None]:
            nodes = level.frontier
            return head(take_nodes(by_depth, nodes.depths), nodes.token_ids, nodes.inherited), None

        first = jax.tree.map(lambda array: array[:, :1], by_depth)
        root = head(first, roots_of(context)[:, None], state)
        return draft_tree(context, budget, self.shape, root, predict)[0]


class DSparkProposer(DFlashProposer):
    """Each node's logits get the Markov bias of its parent, and its value the confidence."""

    network: DSparkNetwork

    def weights_read(self, target: Decoder) -> tuple[Any, Any]:
        markov = self.network.markov_head
        return super().weights_read(target)[0], () if markov is None else markov.markov_w2

    def grow(
        self, context: DraftContext, budget: int, hidden: Slots, logits: Logits
    ) -> SpeculativeProposals:
        network, markov = self.network, self.network.markov_head

        def head(slot: tuple[Array, Array], previous: Array, state: Any) -> Prediction:
            (hidden, logits), confidence = slot, None
            if markov is not None:
                state, features = markov.step(state, hidden, previous)
                logits += network.markov_bias(features, context.target.mesh)
            if network.confidence_head is not None:
                confidence = jax.nn.sigmoid(network.confidence_logits(hidden, previous))
            return Prediction(logits, network.draft_token_ids, state, confidence)

        first = network.config.first_draft_slot
        state = None if markov is None else markov.first_state(hidden[:, :1])
        if markov is not None and first:  # The anchor's slot drafts nothing, but moves the state.
            state, _ = markov.step(state, hidden[:, :1], roots_of(context)[:, None])  # type: ignore
        return self.walk(context, budget, (hidden[:, first:], logits), head, state)


class DFlash2Proposer(DFlashProposer):
    """Each node's children are its slot's best tokens, as the selector scores them after it."""

    network: DFlash2Network

    def grow(
        self, context: DraftContext, budget: int, hidden: Slots, logits: Logits
    ) -> SpeculativeProposals:
        def head(slot: tuple[Array, Array, Array], previous: Array, _: None) -> Prediction:
            hidden, logits, ids = slot
            return Prediction(self.network.selector_scores(hidden, previous, ids, logits), ids)

        config = self.network.config
        candidates = top_candidates(logits, config.selector_top_k)
        return self.walk(context, budget, (hidden[:, config.first_draft_slot :], *candidates), head)
