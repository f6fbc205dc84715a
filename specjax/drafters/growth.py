"""Best-first growth of a draft tree, a few nodes a round, from any source of children."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from specjax.drafters.interface import DraftContext
from specjax.hardware import repeat
from specjax.sampling import top_candidates
from specjax.structures import PAD, SpeculativeProposals

_EMPTY = -1.0  # The value of a place that holds no node.
_YIELD = 0.85  # What a node's descendants are expected to be worth, as a share of its own value.


@register_dataclass
@dataclass(frozen=True)
class Frontier:
    """The nodes of each row that get children in one round. Valid ones come first."""

    round: Any
    """0 for the root. Node `w` of round `r` has the place `r * W + w`."""
    token_ids: Int[Array, "B W"]
    depths: Int[Array, "B W"]
    valid: Bool[Array, "B W"]
    parents: Int[Array, "B W"]
    """The place of each node's parent."""
    inherited: Any
    """The `legacy` of each node's parent, as a pytree of `[B, W, ...]`."""


@register_dataclass
@dataclass(frozen=True)
class Children:
    """What follows each node of a frontier."""

    token_ids: Int[Array, "B W C"]
    """Distinct among siblings; -1 for none."""
    chances: Float[Array, "B W C"]
    """That the child is accepted if its parent is."""
    notes: Any
    """A pytree of `[B, W, C]`, which ends up in the proposals' `notes`."""
    legacy: Any
    """A pytree of `[B, W, ...]`, handed to the node's children when their turn comes."""


@dataclass(frozen=True)
class Growth:
    """How far a tree may grow."""

    size: int
    width: int
    rounds: int
    """The root's included. A CPU stops sooner where no more pay; other devices run them all."""
    price: float = 0.0
    """The tokens a row must expect from another round. At 0 any round that may help is run."""
    fill: bool = False
    """Whether to ignore the price while a row has fewer nodes than it may."""
    by_level: bool = False
    """Round `r` expands nodes of depth `r` only, and all rounds run, unrolled."""


@register_dataclass
@dataclass(frozen=True)
class _Nodes:
    """Sorted by falling value, so that parents come before their children."""

    token_ids: Int[Array, "B K"]
    values: Float[Array, "B K"]
    depths: Int[Array, "B K"]
    parents: Int[Array, "B K"]
    places: Int[Array, "B K"]  # -1 until the node is expanded.
    notes: Any


@register_dataclass
@dataclass(frozen=True)
class _Tree:
    nodes: _Nodes
    legacies: Any  # By place.
    frontier: Frontier
    frontier_values: Float[Array, "B W"]
    worth_growing: Bool[Array, ""]


Expand = Callable[[Any, Frontier], tuple[Children, Any]]


def grow(
    context: DraftContext,
    growth: Growth,
    expand: Expand,
    carry: Any = None,
    *,
    spine: Frontier | None = None,
    first: Children | None = None,
) -> tuple[SpeculativeProposals, Any]:
    """The most valuable nodes that `expand(carry, frontier)` finds, and the last carry.

    Each round expands the best nodes that have no children yet, whatever their depth, as in EAGLE-2
    (Li et al., 2024). Give either the root's children as `first` (with `W` = 1), or a `spine`.
    """
    root = spine or spine_of(context, jnp.zeros((len(context.seats), 0), jnp.int32))

    def one_round(state: tuple[_Tree, Any]) -> tuple[_Tree, Any]:
        tree, carry = state
        children, carry = expand(carry, tree.frontier)
        return _advance(tree, children, context, growth), carry

    if first is None:
        expand = jax.jit(expand)  # Traced once, for its shapes here and for the loop.
        tree = _seed(root, expand.eval_shape(carry, root)[0], growth)
    else:
        tree = _advance(_seed(root, first, growth), first, context, growth)
    if growth.by_level:
        for level in range(first is not None, growth.rounds):
            tree = replace(tree, frontier=replace(tree.frontier, round=level))
            tree, carry = one_round((tree, carry))
    elif rounds := growth.rounds - (first is not None):
        tree, carry = repeat(lambda state: state[0].worth_growing, one_round, (tree, carry), rounds)
    return _proposals(tree.nodes), carry


def take_nodes(arrays: Any, index: Int[Array, "B n"]) -> Any:
    """Entries `index[b]` of row `b`, from every `[B, N, ...]` array of a pytree."""
    return jax.tree.map(lambda array: jax.vmap(lambda row, at: row[at])(array, index), arrays)


def roots_of(context: DraftContext) -> Int[Array, " B"]:
    history = context.history
    return history.tokens[jnp.arange(len(history.lengths)), history.lengths - 1]


def spine_of(
    context: DraftContext, token_ids: Int[Array, "B W-1"], inherited: Any = None
) -> Frontier:
    """The root and a guess at the best path after it, padded with -1, as a first frontier.

    The first round expands the whole path, so a few rounds can grow a deep tree.
    """
    token_ids = jnp.concatenate([roots_of(context)[:, None], token_ids], axis=1)
    depths = jnp.broadcast_to(jnp.arange(token_ids.shape[1], dtype=jnp.int32), token_ids.shape)
    room = jnp.minimum(context.max_drafts, context.max_depth)[:, None]
    valid = (token_ids >= 0) & (depths < room)
    return Frontier(jnp.int32(0), token_ids, depths, valid, jnp.maximum(depths - 1, 0), inherited)


def _seed(root: Frontier, like: Children, growth: Growth) -> _Tree:
    """A tree without nodes, with room for notes and legacies like these."""
    shape = (len(root.valid), growth.size)
    none = jnp.full(shape, PAD, jnp.int32)
    notes = jax.tree.map(lambda array: jnp.zeros(shape, array.dtype), like.notes)
    places = (shape[0], growth.rounds * growth.width)
    legacies = jax.tree.map(lambda x: jnp.zeros((*places, *x.shape[2:]), x.dtype), like.legacy)
    nodes = _Nodes(none, jnp.full(shape, _EMPTY, jnp.float32), none, none, none, notes)
    return _Tree(nodes, legacies, root, jnp.ones(root.valid.shape), root.valid.any())


def _advance(tree: _Tree, children: Children, context: DraftContext, growth: Growth) -> _Tree:
    """Adds the frontier's children, and picks the next frontier."""
    start = tree.frontier.round * growth.width
    nodes = _keep_best(tree.nodes, _offspring(tree, children, start))
    legacies = jax.tree.map(
        lambda held, new: lax.dynamic_update_slice_in_dim(held, new.astype(held.dtype), start, 1),
        tree.legacies,
        children.legacy,
    )
    next_round = jnp.asarray(tree.frontier.round + 1, jnp.int32)
    room = jnp.minimum(context.max_drafts, growth.size)[:, None]
    ranks = jnp.arange(growth.size)
    waiting = (nodes.values >= 0) & (nodes.places < 0) & (ranks + 1 < room)
    bar = _bar(nodes, room, context.prices)
    waiting &= (nodes.depths < context.max_depth[:, None]) & (nodes.values >= bar)
    if growth.by_level:
        waiting &= nodes.depths == next_round
    turns = (waiting[:, None] & (ranks < ranks[:, None])).sum(-1, dtype=jnp.int32)
    called = waiting[:, None] & (turns[:, None] == jnp.arange(growth.width)[:, None])
    chosen, valid = take_nodes(nodes, (called * ranks).sum(-1)), called.any(-1)
    places = jnp.where(called.any(1), next_round * growth.width + turns, nodes.places)
    inherited = take_nodes(legacies, chosen.parents)
    frontier = Frontier(
        next_round, chosen.token_ids, chosen.depths, valid, chosen.parents, inherited
    )
    worth = _pays(frontier, chosen.values, bar, room, growth)
    return _Tree(replace(nodes, places=places), legacies, frontier, chosen.values, worth)


def _offspring(tree: _Tree, children: Children, first_place: Any) -> _Nodes:
    frontier, (rows, width, _) = tree.frontier, children.token_ids.shape
    chances = jnp.where(children.token_ids >= 0, children.chances, 0)
    chances /= jnp.maximum(chances.sum(-1, keepdims=True), 1)
    # In the first round each node follows the one before it, whose children give it its value.
    on_spine = frontier.valid & (frontier.round == 0)
    following = jnp.where(on_spine, frontier.token_ids, PAD)[:, 1:]
    following = jnp.pad(following, ((0, 0), (0, 1)), constant_values=PAD)[..., None]
    links = (children.token_ids == following) & (following >= 0)
    values = jnp.where(on_spine, _products_before((links * chances).sum(-1)), tree.frontier_values)
    valid = frontier.valid & (~on_spine | (_products_before(links.any(-1)) > 0))
    real = valid[..., None] & (children.token_ids >= 0)
    places = jnp.arange(width, dtype=jnp.int32)[:, None]
    nodes = _Nodes(
        token_ids=children.token_ids,
        values=jnp.where(real, values[..., None] * chances, _EMPTY),
        depths=frontier.depths[..., None] + 1,
        parents=first_place + places,
        places=jnp.where(links, places + 1, -1),
        notes=children.notes,
    )
    return jax.tree.map(lambda x: jnp.broadcast_to(x, real.shape).reshape(rows, -1), nodes)


def _products_before(factors: Array) -> Array:
    earlier = jnp.tri(factors.shape[1], k=-1, dtype=bool)
    return jnp.where(earlier, factors[:, None], 1.0).prod(-1)


def _keep_best(old: _Nodes, new: _Nodes) -> _Nodes:
    # Equal values stay in order, so a parent stays ahead of a child that is certain.
    both = jax.tree.map(lambda *arrays: jnp.concatenate(arrays, axis=1), old, new)
    values, best = top_candidates(both.values, old.values.shape[1])
    return replace(take_nodes(both, best), values=values)


def _bar(nodes: _Nodes, room: Int[Array, "B 1"], prices: Array | None) -> Float[Array, "B 1"]:
    """The value that a new node must beat to be verified; negative while there is free room."""
    ranks, bars = jnp.arange(nodes.values.shape[1]), nodes.values
    if prices is not None:
        # Prices go by rank in the batch. Among n similar trees, a row's r-th node ranks r * n.
        bars = jnp.maximum(bars, prices.at[ranks * (room > 0).sum()].get(mode="clip"))
    return jnp.where(ranks < room, bars, 1).min(-1, keepdims=True)


def _pays(frontier: Frontier, values: Array, bar: Array, room: Array, growth: Growth) -> Array:
    """Whether the frontier's descendants would clear the bar by more than a round's price."""
    gain = jnp.where(frontier.valid, jnp.maximum(_YIELD * values - jnp.maximum(bar, 0), 0), 0)
    pays = gain.sum() >= growth.price * (room > 0).sum()
    if growth.fill:
        pays |= (frontier.valid & (bar < 0)).any()
    return pays & frontier.valid.any() & (frontier.round < growth.rounds)


def _proposals(nodes: _Nodes) -> SpeculativeProposals:
    real = nodes.values >= 0
    is_parent = nodes.parents[..., None] == nodes.places[:, None]
    parents = (is_parent * jnp.arange(1, real.shape[1] + 1)).sum(-1, dtype=jnp.int32)
    return SpeculativeProposals(
        proposal_token_ids=jnp.where(real, nodes.token_ids, PAD),
        proposal_lens=real.sum(-1, dtype=jnp.int32),
        parents=jnp.where(real, parents, 0),
        values=jnp.maximum(nodes.values, 0),
        notes=nodes.notes,
    )
