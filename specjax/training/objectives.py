"""What a drafter is trained on: the training-time test for chains, random anchors for blocks.

Both lay their drafts out as `[batch, rows, slots]`. The host decides which slots count, so each
pass knows the denominators of its whole update, and the split into passes changes nothing.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from specjax.drafters.learned import BLOCK_KINDS, Documents, DrafterConfig
from specjax.drafters.learned.network import ChainStart
from specjax.hardware import AnyArray, hardware
from specjax.sampling import top_candidates
from specjax.training import metrics
from specjax.training.chunks import chunked_sum, take_rows
from specjax.training.config import LossSettings
from specjax.training.losses import Comparison, dpace_weights
from specjax.training.packing import Packed
from specjax.training.teacher import TargetStates, Teacher

# The weights that act after the vocabulary-wide product, and so inside a chunk.
_CHUNK_WEIGHTS = nnx.All(
    nnx.Param, nnx.Any(nnx.PathContains("markov_w2"), nnx.PathContains("candidate_selector"))
)
_CHAIN_WEIGHTS = nnx.All(nnx.Param, nnx.Any(nnx.PathContains("layers"), nnx.PathContains("norm")))


class Slots(NamedTuple):
    """The drafts that count."""

    mask: Bool[AnyArray, "*batch rows slots"]
    anchors: Int[AnyArray, "*batch rows"] | None = None


class Batch(NamedTuple):
    """One pass: a packed sequence for each data replica."""

    packed: Packed
    slots: Slots
    totals: Float[AnyArray, " slots"]
    """How many drafts count at each slot, over all passes of the update."""


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss of one kind of drafter, with the most logits and chains that exist at a time."""

    settings: LossSettings
    drafter: DrafterConfig
    chunk_logits: int
    chunk_chains: int

    def choose_slots(self, packed: Packed, rng: np.random.Generator) -> Slots:
        """For one sequence, on the host."""
        raise NotImplementedError

    def loss(
        self, network: Any, teacher: Teacher, batch: Batch, states: TargetStates
    ) -> tuple[Float[Array, ""], metrics.Metrics]:
        raise NotImplementedError

    def _chunk_size(self, mask: Array) -> int:
        """Rows whose logits fit, and that divide those of `mask` about evenly."""
        _, rows, slots = mask.shape
        chunks = -(-rows * slots * self.drafter.draft_vocab_size // self.chunk_logits)
        return -(-rows // chunks)


class TrainingTimeTest(Objective):
    """EAGLE-3 and multi-layer EAGLE: rows draft chains from the true tokens.

    Chains are taken a chunk at a time, and only those that reach a supervised token.
    """

    def choose_slots(self, packed: Packed, rng: np.random.Generator) -> Slots:
        steps = np.arange(self.settings.ttt_steps or self.drafter.depth)
        read = np.arange(len(packed.positions))[:, None] + 1 + steps
        supervised, positions = (
            np.pad(column, (0, len(steps)))[read] for column in (packed.loss_mask, packed.positions)
        )
        return Slots(supervised & (positions > steps))

    def loss(
        self, network: Any, teacher: Teacher, batch: Batch, states: TargetStates
    ) -> tuple[Float[Array, ""], metrics.Metrics]:
        mask, docs = batch.slots.mask, _documents(batch, states)
        steps = mask.shape[-1]
        start = network.start_chains(teacher.model, docs, steps)
        scale = self.settings.ttt_step_decay ** jnp.arange(steps) / (batch.totals + 1e-5)
        graph, chain_weights, others = nnx.split(network, _CHAIN_WEIGHTS, ...)  # type: ignore[misc]
        fixed, others = jax.lax.stop_gradient((network, others))
        head = _draft_head(fixed, teacher)

        def logits_loss(_: None, hidden: Array, labels: tuple[Array, Array]) -> tuple[Array, Any]:
            last, mask = labels
            pair = Comparison(fixed.logits(head, hidden), teacher.logits(last)[:, :, None])
            losses = jnp.where(mask, scale * pair.loss(self.settings.terms), 0)
            return losses.sum(), (pair.correct, pair.overlap)

        def chains_loss(shared: Any, by_row: Array, labels: tuple[Array, Array]) -> Any:
            (weights, context), (rows, mask) = shared, labels
            hidden = nnx.merge(graph, weights, others).run_chains(
                teacher.model, docs, ChainStart(by_row, context), rows, steps
            )
            # If a draft counts, so do those of the same token from all the rows up to it. Those
            # rows follow each other here too, and the teacher's logits are computed once for all.
            hidden, mask = _by_teacher(hidden), _by_teacher(mask)
            teachers = 1 + jnp.concatenate([rows, rows[:, -1:] + jnp.arange(1, steps)], axis=1)
            labels, needed = (take_rows(states.last, teachers), mask), mask.any(axis=-1)
            loss, results = chunked_sum(
                logits_loss, None, hidden, labels, needed, self._chunk_size(mask)
            )
            return loss, jax.tree.map(_by_chain, results)

        shared, labels = (chain_weights, start.shared), (jnp.indices(mask.shape[:2])[1], mask)
        loss, (correct, overlap) = chunked_sum(
            chains_loss, shared, start.by_row, labels, mask.any(axis=-1), self.chunk_chains
        )
        return loss, metrics.acceptance(correct, overlap, mask) | metrics.step_accuracies(
            correct, mask
        )


class AnchoredBlocks(Objective):
    """DFlash, DSpark and DFlash2: blocks that start at random tokens of the answers."""

    def choose_slots(self, packed: Packed, rng: np.random.Generator) -> Slots:
        count = min(self.settings.max_anchors, len(packed.loss_mask))
        chosen = np.sort(rng.permutation(np.flatnonzero(packed.loss_mask))[:count])
        anchors = np.pad(chosen, (0, count - len(chosen))).astype(np.int32)
        return self.slots_at(packed, anchors, np.arange(count) < len(chosen))

    def slots_at(self, packed: Packed, anchors: np.ndarray, valid: np.ndarray) -> Slots:
        size = self.drafter.block_size
        tokens = anchors[:, None] + np.arange(self.drafter.first_draft_slot, size)
        in_document = (
            np.pad(packed.document_ids, (0, size))[tokens] == packed.document_ids[anchors, None]
        )
        supervised = np.pad(packed.loss_mask, (0, size))[tokens]
        return Slots(valid[:, None] & in_document & supervised, anchors)

    def loss(
        self, network: Any, teacher: Teacher, batch: Batch, states: TargetStates
    ) -> tuple[Float[Array, ""], metrics.Metrics]:
        (mask, anchors), first = batch.slots, self.drafter.first_draft_slot
        assert anchors is not None
        hidden = network.draft_blocks(teacher.model, _documents(batch, states), anchors)
        previous = network.previous_tokens(batch.packed.token_ids, anchors)
        markov = network.markov_features(hidden, previous) if self.drafter.markov_rank else None
        rows = jax.tree.map(lambda leaf: leaf[:, :, first:], (hidden, markov))
        last = take_rows(states.last, anchors[..., None] + jnp.arange(mask.shape[-1]))
        scale = 1 / (batch.totals.sum() + 1e-5)

        graph, chunk_weights, others = nnx.split(network, _CHUNK_WEIGHTS, ...)  # type: ignore[misc]
        others, head = jax.lax.stop_gradient((others, _draft_head(network, teacher)))

        def chunk_loss(weights: nnx.State, rows: Any, labels: Any) -> tuple[Array, Any]:
            network = nnx.merge(graph, weights, others)
            (hidden, markov), (last, previous, mask) = rows, labels
            pair = Comparison(network.logits(head, hidden, markov), teacher.logits(last))
            loss, picked = self._weighted_sum(pair.loss(self.settings.terms), mask), pair.correct
            if self.drafter.kind == "dflash2":
                errors, picked = self._select(network, pair, hidden, previous)
                loss += self.settings.selector_alpha * self._weighted_sum(errors, mask)
            return scale * loss, (pair.correct, picked, pair.overlap)

        labels, needed = (last, previous[:, :, first:], mask), mask.any(axis=-1)
        loss, (correct, picked, overlap) = chunked_sum(
            chunk_loss, chunk_weights, rows, labels, needed, self._chunk_size(mask)
        )
        if self.drafter.enable_confidence_head:
            confidence = network.confidence_logits(hidden, previous)[:, :, first:]
            errors = optax.sigmoid_binary_cross_entropy(confidence.astype(jnp.float32), overlap)
            loss += self.settings.confidence_alpha * scale * self._decayed_sum(errors, mask)
        return loss, metrics.acceptance(picked, overlap, mask) | metrics.slot_accuracies(
            correct, mask, first
        )

    def _select(
        self, network: Any, pair: Comparison, hidden: Array, previous: Array
    ) -> tuple[Array, Array]:
        """The selector's cross-entropy, and whether it would have picked the label in decoding."""
        _, ids = top_candidates(jax.lax.stop_gradient(pair.logits), self.drafter.selector_top_k)
        offered = (ids == pair.label[..., None]).any(axis=-1)
        ids = ids.at[..., -1].set(jnp.where(offered, ids[..., -1], pair.label))
        logits = jnp.take_along_axis(pair.logits, ids, axis=-1)
        scores = network.selector_scores(hidden, previous, ids, logits)
        place = (ids == pair.label[..., None]).argmax(axis=-1)
        errors = optax.softmax_cross_entropy_with_integer_labels(scores, place)
        return errors, offered & (scores.argmax(axis=-1) == place)

    def _weighted_sum(self, losses: Array, mask: Array) -> Array:
        if self.settings.slot_weights == "decay":
            return self._decayed_sum(losses, mask)
        weights = dpace_weights(losses, mask, self.settings.dpace_alpha)
        return jnp.where(mask, weights * losses, 0).sum()

    def _decayed_sum(self, losses: Array, mask: Array) -> Array:
        weights = jnp.exp(-jnp.arange(mask.shape[-1]) / self.settings.gamma)
        return jnp.where(mask, weights * losses, 0).sum()


def create_objective(settings: LossSettings, drafter: DrafterConfig) -> Objective:
    kind = AnchoredBlocks if drafter.kind in BLOCK_KINDS else TrainingTimeTest
    # A CPU is fastest while a chunk stays in its caches, an accelerator with large products.
    logits, chains = (2**21, 128) if hardware() == "cpu" else (2**28, 2048)
    return kind(settings, drafter, chunk_logits=logits, chunk_chains=chains)


def _draft_head(network: Any, teacher: Teacher) -> Array:
    return network.head(teacher.model) if network.config.own_head else teacher.head


def _documents(batch: Batch, states: TargetStates) -> Documents:
    packed = batch.packed
    return Documents(packed.token_ids, packed.positions, packed.document_ids, states.tapped)


def _by_teacher(by_chain: Array) -> Array:
    """Moves step s down by s rows, to the row whose first step drafts the same token."""
    steps, rest = by_chain.shape[2], [(0, 0)] * (by_chain.ndim - 3)
    moved = [jnp.pad(by_chain[:, :, s], [(0, 0), (s, steps - 1 - s), *rest]) for s in range(steps)]
    return jnp.stack(moved, axis=2)


def _by_chain(by_teacher: Array) -> Array:
    _, rows, steps = by_teacher.shape
    return jnp.stack([by_teacher[:, s : s + rows - steps + 1, s] for s in range(steps)], axis=2)
