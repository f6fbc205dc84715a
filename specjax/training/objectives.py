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
    """The loss of one kind of drafter. `chunk_logits` bounds the logits that exist at a time."""

    settings: LossSettings
    drafter: DrafterConfig
    chunk_logits: int

    def choose_slots(self, packed: Packed, rng: np.random.Generator) -> Slots:
        """For one sequence, on the host."""
        raise NotImplementedError

    def loss(
        self, network: Any, teacher: Teacher, batch: Batch, states: TargetStates
    ) -> tuple[Float[Array, ""], metrics.Metrics]:
        raise NotImplementedError

    def _chunk_size(self, batch: Batch) -> int:
        rows = self.chunk_logits // (batch.slots.mask.shape[-1] * self.drafter.draft_vocab_size)
        return 1 << max(rows.bit_length() - 1, 0)


class TrainingTimeTest(Objective):
    """EAGLE-3 and multi-layer EAGLE: every row drafts a chain from the true tokens.

    Drafts are grouped by the position of their teacher, so its logits are computed once.
    """

    def choose_slots(self, packed: Packed, rng: np.random.Generator) -> Slots:
        steps = np.arange(self.settings.ttt_steps or self.drafter.depth)
        return Slots(packed.loss_mask[:, None] & (packed.positions[:, None] > steps))

    def loss(
        self, network: Any, teacher: Teacher, batch: Batch, states: TargetStates
    ) -> tuple[Float[Array, ""], metrics.Metrics]:
        mask = batch.slots.mask
        steps = mask.shape[-1]
        hidden = network.unroll(teacher.model, _documents(batch, states), steps)
        by_teacher = jnp.stack([jnp.roll(hidden[s], s + 1, axis=1) for s in range(steps)], axis=2)
        scale = self.settings.ttt_step_decay ** jnp.arange(steps) / (batch.totals + 1e-5)
        fixed = jax.lax.stop_gradient(network)
        head = _draft_head(fixed, teacher)

        def chunk_loss(_: None, hidden: Array, labels: tuple[Array, Array]) -> tuple[Array, Any]:
            last, mask = labels
            pair = Comparison(fixed.logits(head, hidden), teacher.logits(last)[:, :, None])
            losses = jnp.where(mask, scale * pair.loss(self.settings.terms), 0)
            return losses.sum(), (pair.correct, pair.overlap)

        labels, needed = (states.last, mask), mask.any(axis=-1)
        loss, results = chunked_sum(
            chunk_loss, None, by_teacher, labels, needed, self._chunk_size(batch)
        )
        correct, overlap, mask = map(_by_chain, (*results, mask))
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
            chunk_loss, chunk_weights, rows, labels, needed, self._chunk_size(batch)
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
    return kind(settings, drafter, chunk_logits=2**21 if hardware() == "cpu" else 2**27)


def _draft_head(network: Any, teacher: Teacher) -> Array:
    return network.head(teacher.model) if network.config.own_head else teacher.head


def _documents(batch: Batch, states: TargetStates) -> Documents:
    packed = batch.packed
    return Documents(packed.token_ids, packed.positions, packed.document_ids, states.tapped)


def _by_chain(by_teacher: Array) -> Array:
    """Moves each step's entries back to the row whose chain they belong to."""
    steps = range(by_teacher.shape[-1])
    return jnp.stack([jnp.roll(by_teacher[..., s], -s - 1, axis=1) for s in steps], axis=-1)
