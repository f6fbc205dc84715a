"""From a neural drafter's logits to its chain or tree."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.attention import RaggedBatch
from specjax.attention.ragged import MAX_TREE_SLOTS
from specjax.drafters.calibration import Guesses
from specjax.drafters.growth import Children, Frontier, Growth, grow, spine_of, take_nodes
from specjax.drafters.interface import DraftContext, DrafterOptions
from specjax.hardware import branches_are_free, hardware
from specjax.models import Decoder, count_bytes
from specjax.sampling import (
    SamplingBatch,
    add_noise,
    gumbel_noise,
    process_logits,
    sample_tokens,
    top_candidates,
)
from specjax.sampling.pipeline import SMALL_VOCABULARY
from specjax.structures import PAD, SpeculativeProposals

# Of a network whose depth is left open: where it can stop early, and where all of them run.
_MOST_PASSES, _FIXED_PASSES = 12, 5
_SPINE_ROUNDS, _SPINE_WIDTH = 4, 16
_SHORTLIST = 16
# A drafter's best token is the target's best more often than its probability says.
_SHARPNESS = 1.1
_TOKENS_PER_STEP = 4.0
# Between models of like size, weights say little about time, and speculation cannot pay anyway.
_HIGHEST_PRICE = 0.2


def drafter_quantization(target: Decoder) -> str | None:
    """On a CPU a pass costs the reading of its weights, and rounding them loses few drafts."""
    fast = hardware() == "cpu" and target.dtype != jnp.float32
    return "int8" if fast else target.placement.quantize


def pass_cost(drafter: Any, target: Decoder) -> float:
    """The tokens that the engine makes in the time of one pass over the `drafter`'s weights."""
    return min(_TOKENS_PER_STEP * count_bytes(drafter) / count_bytes(target), _HIGHEST_PRICE)


@dataclass(frozen=True)
class TreeShape:
    """The most levels, and the most children of a node. What is None follows the text."""

    depth: int | None = None
    top_k: int | None = None
    price: float = 0.0
    fill: bool = False
    by_level: bool = False
    """For a drafter that needs each pass's depth as a Python int, `frontier.round`."""

    def __post_init__(self) -> None:
        for name, value in (("depth", self.depth), ("top_k", self.top_k)):
            if value is not None and (type(value) is not int or not 1 <= value <= MAX_TREE_SLOTS):
                raise ValueError(
                    f"{name} is {value!r}; use None or an integer from 1 to {MAX_TREE_SLOTS}"
                )

    def bind(self, options: DrafterOptions, price: float = 0.0) -> Self:
        """This shape in an engine. Unless `depth` is set, a pass must promise `price` tokens."""
        if options.chains and self.top_k not in (None, 1):
            raise ValueError(
                f"the drafter has top_k={self.top_k}, but rejection and block verification need a"
                " chain; use top_k=1, or leave verifier unset"
            )
        return replace(
            self,
            top_k=1 if options.chains else self.top_k,
            price=price if self.depth is None else 0.0,
            fill=options.fixed_budget,
        )

    @property
    def max_drafts(self) -> int | None:
        if self.depth is None or self.top_k is None:
            return None
        return min(sum(self.top_k**level for level in range(1, self.depth + 1)), MAX_TREE_SLOTS)

    def spine_growth(self, budget: int) -> Growth:
        """For rounds that run no network: a few wide ones, of which the first takes a spine."""
        size = min(budget, self.max_drafts or budget)
        width = min(size, max(_SPINE_WIDTH, -(-size // min(self.top_k or 4, 4))))
        return Growth(size, width, min(size, self.depth or _SPINE_ROUNDS))

    def growth(self, budget: int) -> Growth:
        """For rounds that are passes of a network, whose nodes all need a slot in its cache."""
        size = min(budget, self.max_drafts or budget)
        passes = _MOST_PASSES if branches_are_free() else _FIXED_PASSES
        if self.top_k == 1:
            rounds, width = min(size, self.depth or (size if self.fill else passes)), 1
        else:
            rounds = min(size, self.depth or passes)
            wanted = max(4, -(-size // min(self.top_k or 8, 8)))
            width = min(wanted, size, MAX_TREE_SLOTS // max(rounds - 1, 1))
        return Growth(size, width, rounds, self.price, self.fill, self.by_level)

    def limit(self, context: DraftContext) -> DraftContext:
        """The context with no room below this shape's depth."""
        deepest = self.depth or MAX_TREE_SLOTS
        return replace(context, max_depth=jnp.minimum(context.max_depth, deepest))

    def scratch_slots(self, budget: int) -> int:
        """The slots after the root's that `Level.batch` may write."""
        growth = self.growth(budget)
        return (growth.rounds - 1) * growth.width


@dataclass(frozen=True)
class Prediction:
    """A drafter's logits for the token after each of `W` nodes."""

    logits: Float[Array, "B W n"]
    token_ids: Int[Array, "#B #W n"] | Int[Array, " n"] | None = None
    """The target's id of each logit. None means 0 to n - 1, whatever the target's vocabulary."""
    legacy: Any = None
    """A pytree of `[B, W, ...]` that each node's children get as `frontier.inherited`."""
    confidence: Float[Array, "B W"] | None = None
    """The drafter's own chance that its first choice is accepted."""


@dataclass(frozen=True)
class Level:
    """A frontier, laid out for a pass of a drafter that attends to a paged cache."""

    frontier: Frontier
    sees: Bool[Array, "B W scratch"]

    def batch(self, page_table: Int[Array, "B P"], root_slots: Int[Array, " B"]) -> RaggedBatch:
        """The valid nodes as flat tokens. They see slots up to the root's, and their ancestors."""
        valid, prefix = self.frontier.valid, root_slots + 1
        first_slots = prefix + (self.frontier.round - 1) * valid.shape[1]
        batch = RaggedBatch.causal(
            valid.sum(-1), first_slots, page_table, valid.size, valid.shape[1]
        )
        positions = root_slots[:, None] + self.frontier.depths
        return batch.with_tree(prefix, self.pack(positions), self.pack(self.sees))

    def pack(self, array: Float[Array, "B W ..."]) -> Float[Array, "T ..."]:
        """Per-node values in the order of `batch`, with zeros for its padding."""
        flat = array.reshape(-1, *array.shape[2:])
        [valid] = jnp.nonzero(self.frontier.valid.ravel(), size=len(flat), fill_value=len(flat))
        return flat.at[valid].get(mode="fill", fill_value=0)

    def unpack(self, flat: Float[Array, "T ..."]) -> Float[Array, "B W ..."]:
        """The inverse of `pack`. Nodes that are not valid get any value."""
        valid = self.frontier.valid
        if len(valid) == 1:
            return flat[None]
        return flat[jnp.cumsum(valid.ravel()).reshape(valid.shape) - 1]


def draft_tree(
    context: DraftContext,
    budget: int,
    shape: TreeShape,
    root: Prediction,
    predict: Callable[[Any, Level], tuple[Prediction, Any]],
    carry: Any = None,
) -> tuple[SpeculativeProposals, Any]:
    """Grows proposals from the prediction at the root (`W` = 1), one `predict` call per pass.

    `carry`, such as the drafter's caches, goes through the calls and is returned. Rows whose
    `max_drafts` or `max_depth` is 0 have no valid nodes.
    """
    growth, rows = shape.growth(budget), len(root.logits)
    scratch = jnp.arange(shape.scratch_slots(budget))

    def children_of(prediction: Prediction, depths: Array, paths: Array, sees: Array) -> Any:
        children, probs = _children(context, shape, growth, prediction, depths, paths)
        return replace(children, legacy=(paths, sees, prediction.legacy)), probs

    def expand(state: tuple[Any, Any], frontier: Frontier) -> tuple[Children, Any]:
        (carry, chain_probs), (paths, sees, inherited) = state, frontier.inherited
        last = jnp.arange(1, growth.rounds + 1) == frontier.depths[..., None]
        paths = jnp.where(last, frontier.token_ids[..., None], paths)
        sees |= scratch == (frontier.round - 1) * growth.width + jnp.arange(growth.width)[:, None]
        prediction, carry = predict(carry, Level(replace(frontier, inherited=inherited), sees))
        children, probs = children_of(prediction, frontier.depths, paths, sees)
        if probs is not None:
            probs = jnp.where(frontier.valid[..., None], probs, 0)
            chain_probs = lax.dynamic_update_slice_in_dim(chain_probs, probs, frontier.round, 1)
        return children, (carry, chain_probs)

    first, probs = children_of(
        root,
        depths=jnp.zeros((rows, 1), jnp.int32),
        paths=jnp.full((rows, 1, growth.rounds), PAD, jnp.int32),
        sees=jnp.zeros((rows, 1, len(scratch)), bool),
    )
    if probs is not None:
        probs = jnp.pad(probs, ((0, 0), (0, growth.size - 1), (0, 0)))
    context = shape.limit(context)
    proposals, (carry, probs) = grow(context, growth, expand, (carry, probs), first=first)
    return _with_chain_probs(proposals, probs), carry


def tree_from_depths(
    context: DraftContext, budget: int, shape: TreeShape, depths: Prediction
) -> SpeculativeProposals:
    """Proposals from one parallel pass, whose `W` predictions are for depths 1 to `W`."""
    rows, count, _ = depths.logits.shape
    shape = replace(shape, depth=min(shape.depth or count, count))
    growth = shape.spine_growth(budget)
    levels = jnp.broadcast_to(jnp.arange(count), (rows, count))
    children, probs = _children(context, shape, growth, depths, levels, None)
    context = shape.limit(context)
    if probs is not None:
        ids, chances, notes = jax.tree.map(
            lambda array: array[:, : growth.size, 0],
            (children.token_ids, children.chances, children.notes),
        )
        room = jnp.minimum(context.max_drafts, context.max_depth)
        ids = jnp.where(jnp.arange(growth.size) < room[:, None], ids, PAD)
        chain = SpeculativeProposals(ids, values=jnp.cumprod(chances, axis=1), notes=notes)
        return _with_chain_probs(chain, probs[:, : growth.size])

    def expand(_: None, frontier: Frontier) -> tuple[Children, None]:
        return take_nodes(children, frontier.depths), None

    best = children.token_ids[:, : growth.width - 1, 0]
    best = jnp.pad(best, ((0, 0), (0, growth.width - 1 - best.shape[1])), constant_values=PAD)
    growth = replace(growth, rounds=min(growth.rounds, _SPINE_ROUNDS))
    return grow(context, growth, expand, spine=spine_of(context, best))[0]


def _with_chain_probs(proposals: SpeculativeProposals, probs: Array | None) -> SpeculativeProposals:
    if probs is None:
        return proposals
    probs = jnp.where(proposals.valid()[..., None], probs, 0)
    return replace(proposals, proposal_probs=probs, parents=None)


def _children(
    context: DraftContext,
    shape: TreeShape,
    growth: Growth,
    prediction: Prediction,
    depths: Int[Array, "B W"],
    paths: Int[Array, "B W D"] | None,
) -> tuple[Children, Float[Array, "B W V"] | None]:
    """Each node's children and, in a chain, the distribution that the child was drawn from."""
    if shape.top_k != 1 and _ranks_in_own_vocabulary(prediction, context.sampling):
        logits, own_ids = prediction.logits, prediction.token_ids
    else:
        logits, own_ids = _in_target_vocabulary(prediction, context.target.config.vocab_size), None
    # A tree takes only the best few tokens, and a filter that needs the search keeps them all.
    sampling = context.sampling if shape.top_k == 1 else context.sampling.without("search")
    logits = process_logits(logits, sampling, context.history, paths)
    positions = context.history.lengths[:, None] + depths
    if shape.top_k == 1:
        ids, priors, probs = _sample(context, logits, positions)
    else:
        count = min(shape.top_k or _SHORTLIST, growth.size)
        (ids, priors), probs = _rank(context, logits, own_ids, positions, count), None
    first = jnp.arange(ids.shape[-1]) == 0
    if prediction.confidence is not None:
        sure = prediction.confidence[..., None]
        priors = jnp.where(
            first, sure, priors * (1 - sure) / jnp.maximum(1 - priors[..., :1], 1e-6)
        )
    guesses = Guesses.classify(
        priors, first=first, sampled=context.sampling.temperature > 0, groups=depths[..., None] > 0
    )
    return Children(ids, context.chances(guesses), guesses, None), probs


def _ranks_in_own_vocabulary(prediction: Prediction, sampling: SamplingBatch) -> bool:
    """Whether only the best tokens need the target's ids, which saves a scatter of all logits."""
    ids, stages = prediction.token_ids, sampling.stages
    is_large = ids is not None and ids.ndim == 1 and len(ids) > SMALL_VOCABULARY
    return is_large and stages is not None and "penalties" not in stages


def _in_target_vocabulary(prediction: Prediction, vocab: int) -> Float[Array, "B W V"]:
    """Ids that the drafter lacks get -inf, and ids that the target lacks are left out."""
    logits = prediction.logits.astype(jnp.float32)
    if prediction.token_ids is None:
        return lax.pad(logits, -jnp.inf, [(0, 0, 0), (0, 0, 0), (0, vocab - logits.shape[-1], 0)])
    full = jnp.full((*logits.shape[:2], vocab), -jnp.inf, jnp.float32)
    if prediction.token_ids.ndim == 1:
        return full.at[..., prediction.token_ids].set(logits, mode="drop")
    rows, nodes, _ = jnp.indices(logits.shape, sparse=True)
    return full.at[rows, nodes, prediction.token_ids].set(logits, mode="drop")


def _sample(context: DraftContext, logits: Array, positions: Array) -> tuple[Array, Array, Array]:
    sampling = context.sampling.for_sampled_drafts(context.history.lengths)
    ids = sample_tokens(logits, sampling, positions)
    probs = jnp.nan_to_num(jax.nn.softmax(logits))
    # Under a ratio rule, whether a draft is verified must not depend on the token that was drawn.
    return ids[..., None], 0.4 + 0.57 * probs.max(-1, keepdims=True), probs


def _rank(
    context: DraftContext, logits: Array, own_ids: Array | None, positions: Array, count: int
) -> tuple[Array, Array]:
    """The tokens that the target is likeliest to pick under the shared noise, and their chances."""
    sampling, vocab = context.sampling, logits.shape[-1]
    listed = min(max(count, _SHORTLIST), vocab)
    if vocab <= SMALL_VOCABULARY:
        scores, ids = top_candidates(add_noise(logits, sampling, positions), listed)
    else:
        scores, ids = top_candidates(logits, listed)
        ids = ids if own_ids is None else jnp.asarray(own_ids)[ids]
        scores += gumbel_noise(sampling, positions[..., None], ids)
        scores, order = top_candidates(scores, listed)
        ids = jnp.take_along_axis(ids, order, axis=-1)
    # The drafter's error is in its logits as they were before the temperature divided them.
    scale = jnp.where(sampling.temperature > 0, sampling.temperature, 1)[:, None, None]
    priors = jax.nn.softmax(_SHARPNESS * scale * scores)
    return jnp.where(scores > -jnp.inf, ids, PAD)[..., :count], priors[..., :count]
