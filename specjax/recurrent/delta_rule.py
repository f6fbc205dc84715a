"""The gated delta rule (Yang et al., 2025) for a chunk of tokens at once, under any ancestor mask.

Token by token, a head's matrix S follows `S = exp(g) S; u = beta (v - k S); S += k' u; o = q S`.
Each `u` depends only on the first S and on the `u` of the token's ancestors, so one triangular
system gives them all. A causal mask makes that a chunk of a prompt, and a tree's mask verifies
drafts with no S for any node.

Axes: tokens `n`, key heads `h`, the value heads `r` of each, and channels `k` and `v`.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

CHUNK_TOKENS = 64

Matrices = Float[Array, "*chunks h r v k"]
Values = Float[Array, "*chunks n h r v"]

_exact = partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


class Tokens(NamedTuple):
    """All float32. A token of zeros changes nothing, and so serves as padding."""

    q: Float[Array, "*chunks n h k"]
    k: Float[Array, "*chunks n h k"]
    v: Values
    log_decay: Float[Array, "*chunks n h r"]
    beta: Float[Array, "*chunks n h r"]


class Chunk(NamedTuple):
    """What does not depend on S, and so is found for all chunks side by side."""

    tokens: Tokens
    solver: Float[Array, "*chunks h r n n"]
    scores: Float[Array, "*chunks h r n n"]
    inherited: Float[Array, "*chunks n h r"]
    """How much of the first S is left at each token."""
    lasting: Float[Array, "*chunks n h r"]
    """How much of each token's update is left at the last token."""


def prepare(
    tokens: Tokens, sees: Bool[Array, "*#chunks n n"], inherits: Bool[Array, "*#chunks n"] | None
) -> Chunk:
    """`sees` has each token's ancestors, which come before it, and itself.

    A token starts from zeros and not from the first S where `inherits` is False.
    """
    totals = jnp.where(sees[..., None, None], tokens.log_decay[..., None, :, :, :], 0).sum(-3)
    by_head = jnp.moveaxis(totals, -3, -1)
    gaps = by_head[..., :, None] - by_head[..., None, :]
    decays = jnp.exp(jnp.where(sees[..., None, None, :, :], gaps, -jnp.inf))
    overlaps, scores = (
        _exact("...ihk,...jhk->...hij", x, tokens.k)[..., None, :, :] * decays
        for x in (tokens.k, tokens.q)
    )
    beta = jnp.moveaxis(tokens.beta, -3, -1)
    solver = _invert_unit_lower(beta[..., None] * overlaps) * beta[..., None, :]
    inherited = jnp.exp(totals) * (1 if inherits is None else inherits[..., None, None])
    return Chunk(tokens, solver, scores, inherited, jnp.moveaxis(decays[..., -1, :], -1, -3))


def read(chunk: Chunk, state: Matrices, precision: Any) -> tuple[Values, Values]:
    """Each token's output and update."""
    contract = partial(jnp.einsum, precision=precision)
    expected, recalled = (
        chunk.inherited[..., None] * contract("...nhk,...hrvk->...nhrv", x, state)
        for x in (chunk.tokens.k, chunk.tokens.q)
    )
    updates = contract("...hrij,...jhrv->...ihrv", chunk.solver, chunk.tokens.v - expected)
    return recalled + contract("...hrij,...jhrv->...ihrv", chunk.scores, updates), updates


def advance(chunk: Chunk, state: Matrices, precision: Any) -> tuple[Matrices, Values]:
    """S after the chunk's last token, and each token's output."""
    outputs, updates = read(chunk, state, precision)
    kept, lasting = chunk.inherited[..., -1, :, :], chunk.lasting[..., None] * updates
    return _update(state, kept, chunk.tokens.k, lasting, precision), outputs


def accept(
    state: Matrices,
    k: Float[Array, "*chunks n h k"],
    updates: Values,
    log_decay: Float[Array, "*chunks n h r"],
    precision: Any,
) -> Matrices:
    """S after one path of a chunk, from what `read` found for that path's tokens."""
    is_later = np.tri(k.shape[-3], k=-1, dtype=bool).T[..., None, None]
    lasting = jnp.exp(jnp.where(is_later, log_decay[..., None, :, :, :], 0).sum(-3))
    return _update(state, jnp.exp(log_decay.sum(-3)), k, lasting[..., None] * updates, precision)


def _update(state: Matrices, kept: Array, k: Array, updates: Values, precision: Any) -> Matrices:
    added = jnp.einsum("...nhk,...nhrv->...hrvk", k, updates, precision=precision)
    return kept[..., None, None] * state + added


def _invert_unit_lower(matrix: Float[Array, "*batch n n"]) -> Float[Array, "*batch n n"]:
    """The inverse of one plus the strictly lower part, by merging diagonal blocks in pairs.

    The series in the matrix's powers takes as many products, and overflows where keys repeat.
    """
    size = matrix.shape[-1]
    row, column = np.indices((size, size))

    def corners(level: int) -> Array:  # Negated, since cuBLAS can add to a product for free.
        return jnp.where(((row ^ column) >> level == 1) & (row > column), -matrix, 0)

    inverse = jnp.eye(size, dtype=matrix.dtype) + corners(0)
    for level in range(1, (size - 1).bit_length()):
        left = _exact("...ij,...jk->...ik", inverse, corners(level))
        inverse += _exact("...ij,...jk->...ik", left, inverse)
    return inverse
