"""Decoding steps of the delta rule on Hopper: one launch to read the trees, and one to commit.

The chunked form takes some forty small launches for a tree. Here a block of threads keeps 64 rows
of one matrix in its registers, and takes them along one path. All leaves' paths run side by side.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from specjax.attention.hopper import parts
from specjax.attention.hopper.parts import ROWS, Ref
from specjax.attention.softmax import across
from specjax.recurrent.delta_rule import Tokens, Values
from specjax.recurrent.paths import Paths
from specjax.recurrent.state import RecurrentState


class Walks(NamedTuple):
    """Paths of flat tokens, each from the state in a slot, or from zeros where that is -1."""

    tokens: Int[Array, "W steps"]
    lengths: Int[Array, " W"]
    sources: Int[Array, " W"]
    targets: Int[Array, " W"] | None
    """The slot for the state at the path's end, if that is kept."""
    first_outputs: Int[Array, " W"] | None
    """The step from which on the path writes its tokens' outputs, if any does."""


@dataclass(frozen=True)
class HopperState(RecurrentState):
    """In a step with trees even the roots wait for the commit, so a matrix is written only once."""

    def _recur(self, tokens: Tokens, paths: Paths) -> tuple[Values, Array, Any]:
        if paths.trunk_limit > 1:
            return super()._recur(tokens, paths)
        if paths.batch.tree_limit:
            return *walk(self.matrices, tokens, _leaf_walks(paths)), tokens
        roots = paths.batch.row_starts[:-1, None]
        walks = Walks(roots, paths.trunks, paths.sources, paths.targets, 0 * paths.trunks)
        return *walk(self.matrices, tokens, walks), ()

    def _accept(self, found: Any, paths: Paths, accepted: Array, counts: Array) -> Array:
        if paths.trunk_limit > 1:
            return super()._accept(found, paths, accepted, counts)
        tokens = _after_roots(paths.batch.row_starts[:-1], paths.trunks, accepted)
        walks = Walks(tokens, paths.trunks + counts, paths.sources, paths.targets, None)
        return walk(self.matrices, found, walks)[1]


def _after_roots(roots: Array, trunks: Array, drafts: Array) -> Array:
    with_root = jnp.column_stack([roots, drafts])
    return jnp.where(trunks[:, None] > 0, with_root, jnp.roll(with_root, -1, axis=1))


def _leaf_walks(paths: Paths) -> Walks:
    """A walk for each token, which is empty unless that is a leaf."""
    batch, sees = paths.batch, paths.ancestors
    rows, flat, nodes = batch.rows, jnp.arange(len(sees)), jnp.arange(sees.shape[1])
    is_at_depth = sees[:, None] & (jnp.cumsum(sees, axis=1)[:, None] == nodes[:, None] + 1)
    drafts = paths.tree_starts[rows, None] + is_at_depth.argmax(-1)
    tokens = _after_roots(batch.row_starts[rows], paths.trunks[rows], drafts)
    lengths = jnp.where(batch.valid, paths.trunks[rows] + sees.sum(-1), 0)
    is_step = jnp.arange(tokens.shape[1]) < lengths[:, None]
    # A token's output is left to its last descendant, and so a leaf writes the end of its path.
    last = jnp.full(len(flat), -1).at[tokens].max(jnp.where(is_step, flat[:, None], -1))
    shared = (is_step & (last[tokens] != flat[:, None])).sum(-1)
    return Walks(tokens, jnp.where(last == flat, lengths, 0), paths.sources[rows], None, shared)


def walk(matrices: Array, tokens: Tokens, walks: Walks) -> tuple[Values, Array]:
    """The outputs, of which padding's are left unwritten, and the matrices."""
    _, heads, group, value_dim, key_dim = matrices.shape
    states, shape = jax.new_ref(matrices), (ROWS, key_dim)

    def body(walks: Walks, tokens: Any, *outputs: Ref) -> None:
        index, head, member, part = map(lax.axis_index, grid)
        rows, length = pl.ds(part * ROWS, ROWS), walks.lengths[index]

        def step(number: Array, state: Array) -> Array:
            token = walks.tokens[index, number]
            k = parts.spread(tokens.k.at[token, head], shape, 1)
            v = tokens.v.at[token, head, member, rows]
            state *= tokens.log_decay[token, head, member]
            update = plgpu.load(v, layout=parts.ROW_LAYOUT, optimized=False) - (state * k).sum(1)
            state += across(update * tokens.beta[token, head, member], state) * k
            if walks.first_outputs is not None:

                @pl.when(number >= walks.first_outputs[index])
                def _() -> None:
                    q = parts.spread(tokens.q.at[token, head], shape, 1)
                    outputs[0][token, head, member, rows] = (state * q).sum(1)

            return state

        @pl.when(length > 0)
        def _() -> None:
            source = walks.sources[index]
            stored = states.at[jnp.maximum(source, 0), head, member, rows]
            state = plgpu.load(stored, layout=parts.TILE_LAYOUT, optimized=False)
            state = jnp.where(lax.broadcast(source >= 0, shape), state, 0)
            state = lax.fori_loop(0, length, step, state)
            if walks.targets is not None:
                states[walks.targets[index], head, member, rows] = state

    grid = {"walk": len(walks.lengths), "head": heads, "member": group, "part": value_dim // ROWS}
    out_types = () if walks.first_outputs is None else (jax.ShapeDtypeStruct(tokens.v.shape, "f4"),)
    walks = jax.tree.map(lambda x: x.astype(jnp.int32), walks)
    decaying = tokens._replace(log_decay=jnp.exp(tokens.log_decay))
    outputs = parts.launch(body, out_types, [], grid, groups=0)(walks, decaying)
    return outputs[0] if outputs else tokens.v, jax.freeze(states)
