"""The delta rule over a ragged batch in plain XLA: rows side by side, and no loop over tokens."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.attention.ragged import locate, starts_of
from specjax.recurrent import delta_rule
from specjax.recurrent.delta_rule import Chunk, Matrices, Tokens, Values
from specjax.recurrent.paths import Paths


def read_trunks(
    tokens: Tokens, paths: Paths, states: Matrices, precision: Any
) -> tuple[Matrices, Values]:
    """Each row's state after its trunk, and the trunk's outputs.

    A row's first chunk takes the remainder. So all later chunks are full, and however the tokens
    fall into rows, the loop over those has a known and small count.
    """
    batch, size = paths.batch, min(delta_rule.CHUNK_TOKENS, paths.trunk_limit)
    starts, causal = batch.row_starts[:-1], jnp.tri(size, dtype=bool)
    further = jnp.maximum(paths.trunks - 1, 0) // size
    firsts = paths.trunks - further * size
    chunks = delta_rule.prepare(take_runs(tokens, starts, firsts, size), causal, None)
    states, outputs = delta_rule.advance(chunks, states, precision)
    offsets = jnp.arange(len(batch.rows)) - starts[batch.rows]
    outputs = outputs[batch.rows, offsets]
    if paths.trunk_limit == size:
        return states, outputs

    def advance(states: Matrices, step: tuple[Array, Chunk]) -> tuple[Matrices, Values]:
        row, chunk = step
        state, outputs = delta_rule.advance(chunk, states[row], precision)
        return jax.lax.dynamic_update_index_in_dim(states, state, row, 0), outputs

    first_chunks, count = starts_of(further), (batch.most_tokens - 1) // size
    rows, indices = locate(first_chunks, count)
    lengths = size * (jnp.arange(count) < first_chunks[-1])
    runs = take_runs(tokens, (starts + firsts)[rows] + indices * size, lengths, size)
    states, later = jax.lax.scan(advance, states, (rows, delta_rule.prepare(runs, causal, None)))
    offsets -= firsts[batch.rows]
    later = later[first_chunks[batch.rows] + offsets // size, offsets % size]
    return states, jnp.where(offsets[:, None, None, None] < 0, outputs, later)


def read_trees(
    tokens: Tokens, paths: Paths, states: Matrices, precision: Any
) -> tuple[Values, Values]:
    """The drafts' outputs and updates, from the state after their trunk."""
    batch, size = paths.batch, paths.batch.tree_limit
    # A product would spread one draft's NaN to its whole tree, and so change the output.
    is_finite = jnp.stack([jnp.isfinite(x).reshape(len(x), -1).all(-1) for x in tokens]).all(0)
    tokens = jax.tree.map(jnp.nan_to_num, tokens)
    counts = batch.row_starts[1:] - paths.tree_starts
    by_token = tokens, paths.ancestors, ~is_finite
    nodes, sees, broken = take_runs(by_token, paths.tree_starts, counts, size)
    outputs, updates = delta_rule.read(delta_rule.prepare(nodes, sees, None), states, precision)
    outputs = jnp.where((sees & broken[:, None]).any(-1)[..., None, None, None], jnp.nan, outputs)
    places = batch.rows, jnp.arange(len(batch.rows)) - paths.tree_starts[batch.rows]
    return outputs[places], updates[places]


def take_runs(arrays: Any, starts: Int[Array, " B"], lengths: Int[Array, " B"], size: int) -> Any:
    return take_tokens(arrays, starts[:, None] + jnp.arange(size), lengths)


def take_tokens(arrays: Any, indices: Int[Array, "B n"], counts: Int[Array, " B"]) -> Any:
    """The first `counts` of each row's tokens, and then zeros."""
    is_real = jnp.arange(indices.shape[1]) < counts[:, None]
    return jax.tree.map(
        lambda x: x.at[jnp.where(is_real, indices, len(x))].get(mode="fill", fill_value=0), arrays
    )
