"""Parts a batch's long rows from its short ones, so that each kind gets tiles of its own size."""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.attention.ragged import RaggedBatch, locate, starts_of

LONG_ROW = 32

Attend = Callable[[Float[Array, "T H D"], RaggedBatch], Float[Array, "T H D"]]


def attend_by_length(
    q: Float[Array, "T H D"], batch: RaggedBatch, short: Attend, long: Attend
) -> Float[Array, "T H D"]:
    """`long` on the rows of at least `LONG_ROW` tokens, and `short` on the others."""
    tokens, rows = len(batch.rows), len(batch.page_table)
    is_long = jnp.diff(batch.row_starts) >= LONG_ROW

    def attend_to(attend: Attend, chosen: Array, most_rows: int, longest: int) -> Array:
        part, sources, places = _select(batch, chosen, most_rows, longest)
        return attend(q[sources], part).at[places].get(mode="fill", fill_value=0)

    return jnp.where(
        is_long[batch.rows, None, None],
        attend_to(long, is_long, min(rows, tokens // LONG_ROW), batch.longest_row),
        attend_to(short, ~is_long, rows, LONG_ROW - 1),
    )


def _select(
    batch: RaggedBatch, chosen: Bool[Array, " B"], most_rows: int, longest: int
) -> tuple[RaggedBatch, Int[Array, " t"], Int[Array, " T"]]:
    """The batch of the chosen rows, the tokens that it takes, and where in it each token went.

    Padding goes to a place that is out of range.
    """
    tokens, ranks = len(batch.rows), starts_of(chosen)
    size = min(tokens, most_rows * longest)
    old_rows, _ = locate(ranks, most_rows)
    counts = jnp.where(jnp.arange(most_rows) < ranks[-1], jnp.diff(batch.row_starts)[old_rows], 0)
    row_starts = starts_of(counts)
    rows, offsets = locate(row_starts, size)
    sources = jnp.minimum(batch.row_starts[old_rows[rows]] + offsets, tokens - 1)
    by_token = replace(batch, row_starts=None, page_table=None)  # type: ignore[arg-type]
    part = replace(
        jax.tree.map(lambda x: x[sources], by_token),
        row_starts=row_starts,
        page_table=batch.page_table[old_rows],
        rows=rows,
        row_limit=longest,
    )
    places = row_starts[ranks[batch.rows]] + jnp.arange(tokens) - batch.row_starts[batch.rows]
    return part, sources, jnp.where(batch.valid, places, size)
