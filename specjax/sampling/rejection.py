"""The ratio rules for a sampled chain: token-wise rejection and block verification.

The drafter drew draft `i` from `q[i]`, and the target's distribution there is `p[i]`. Both rules
accept a prefix of the chain and draw one more token, so that the output follows `p` exactly.
Token-wise rejection stops at the first draft that fails its test. Block verification (Sun et al.
2024) keeps the longest prefix whose own test passes, which accepts more.
"""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from specjax.structures import PAD, SpecDecodeMetadata

RatioRule = Literal["rejection", "block"]
_Carry = tuple[Array, Array, Array]


class ChainOutcome(NamedTuple):
    """What a ratio rule decided.

    Attributes:
        accepted: How many drafts stay.
        residual: The distribution of the token that follows them.
        thresholds: Each draft's test passes if its uniform lies below this.
    """

    accepted: Int[Array, " batch"]
    residual: Float[Array, "batch vocab"]
    thresholds: Float[Array, "batch drafts"]


def verify_chain(
    rule: RatioRule,
    drafts: Int[Array, "batch drafts"],
    q: Float[Array, "batch drafts vocab"] | None,
    p: Float[Array, "batch drafts+1 vocab"],
    uniforms: Float[Array, "batch drafts"],
) -> ChainOutcome:
    """Apply a ratio rule to chains padded with -1, given one uniform in [0, 1) per draft.

    A draft that was chosen rather than sampled has `q` of `None`, or zero at its token.
    """
    p = p.astype(jnp.float32)
    q, ratios = _ratios(drafts, q, p)

    def excess(weight: Array, p: Array, q: Array) -> Array:
        return jnp.maximum(weight[:, None] * p - q, 0)

    def test_draft(carry: _Carry, index: Array) -> tuple[_Carry, Array]:
        accepted, accepted_weight, weight = carry
        threshold = jnp.minimum(weight * ratios[:, index], 1)
        if rule == "block":
            weight = threshold
            # Past a row's last draft q is 0, and the threshold comes out as the weight itself.
            mass = excess(weight, p[:, index + 1], q[:, index + 1]).sum(-1)
            threshold = jnp.where(weight < 1, mass / (mass + (1 - weight)), 1)
            passes = uniforms[:, index] < threshold
        else:
            passes = (uniforms[:, index] < threshold) & (accepted == index)
        accepted = jnp.where(passes, index + 1, accepted)
        return (accepted, jnp.where(passes, weight, accepted_weight), weight), threshold

    rows, length = drafts.shape
    accepted, weight = jnp.zeros(rows, jnp.int32), jnp.ones(rows, jnp.float32)
    thresholds = ratios
    if length:
        indices = jnp.arange(length, dtype=jnp.int32)
        (accepted, weight, _), steps = lax.scan(test_draft, (accepted, weight, weight), indices)
        thresholds = steps.T

    next_p, next_q = p[jnp.arange(rows), accepted], q[jnp.arange(rows), accepted]
    residual = excess(weight, next_p, next_q)
    # Only rounding can leave nothing. Adding an epsilon instead would revive masked tokens.
    residual = jnp.where(residual.sum(-1, keepdims=True) > 0, residual, next_p)
    return ChainOutcome(accepted, residual / residual.sum(-1, keepdims=True), thresholds)


def _ratios(drafts: Array, q: Array | None, p: Array) -> tuple[Array, Array]:
    """`q` for every slot of `p`, zero where no draft follows, and `p / q` at each draft."""
    drafts = jnp.pad(drafts, ((0, 0), (0, 1)), constant_values=PAD)
    one_hot = jax.nn.one_hot(drafts, p.shape[-1], dtype=jnp.float32)

    def at_draft(probs: Array) -> Array:
        return jnp.take_along_axis(
            probs, drafts[..., None], -1, mode="fill", fill_value=0, wrap_negative_indices=False
        )

    if q is None:
        return one_hot, at_draft(p)[:, :-1, 0]
    q = jnp.pad(q.astype(jnp.float32), ((0, 0), (0, 1), (0, 0)))
    drawn = at_draft(q)
    ratios = at_draft(p) / jnp.where(drawn > 0, drawn, 1)
    return jnp.where(drawn > 0, q, one_hot), ratios[:, :-1, 0]


def chain_tokens(
    drafts: Int[Array, "batch drafts"], accepted: Int[Array, " batch"], last: Int[Array, " batch"]
) -> Int[Array, "batch drafts+1"]:
    """Each row's accepted drafts and then its `last` token, padded with -1."""
    slots = jnp.arange(drafts.shape[1] + 1)
    tail = jnp.where(slots == accepted[:, None], last[:, None], PAD)
    return jnp.where(slots < accepted[:, None], jnp.pad(drafts, ((0, 0), (0, 1))), tail)


def rejection_sample(
    key: PRNGKeyArray,
    metadata: SpecDecodeMetadata,
    draft_probs: Float[Array, "drafts vocab"] | None,
    target_probs: Float[Array, "drafts+batch vocab"],
) -> Int[Array, "batch max_spec_len+1"]:
    """Verify a batch of chains token by token, so that the output follows the target exactly.

    Args:
        key: Randomness that is independent of what drew the drafts.
        metadata: The drafts, for example from `SpecDecodeMetadata.from_drafts`.
        draft_probs: The distribution that each draft was sampled from, or `None` for drafts that
            were chosen, as by an argmax or an n-gram match.
        target_probs: The target's distributions, in the order of `metadata.logits_indices`.
            One-hot rows give greedy verification.

    Returns:
        Each request's accepted drafts and one more token, padded with -1.
    """
    return _sample("rejection", key, metadata, draft_probs, target_probs)


def block_sample(
    key: PRNGKeyArray,
    metadata: SpecDecodeMetadata,
    draft_probs: Float[Array, "drafts vocab"] | None,
    target_probs: Float[Array, "drafts+batch vocab"],
) -> Int[Array, "batch max_spec_len+1"]:
    """Like `rejection_sample`, by block verification, which on average accepts at least as much."""
    return _sample("block", key, metadata, draft_probs, target_probs)


@functools.partial(jax.jit, static_argnames="rule")
def _sample(
    rule: RatioRule, key: Array, metadata: SpecDecodeMetadata, q: Array | None, p: Array
) -> Array:
    _check_shapes(metadata, q, p)
    counts, length = metadata.num_draft_tokens, metadata.max_spec_len
    slots = jnp.arange(length + 1)
    flat = (metadata.cu_num_draft_tokens - counts)[:, None] + slots[:-1]
    drafts = jnp.where(slots[:-1] < counts[:, None], metadata.draft_token_ids[flat], PAD)
    p = p[metadata.root_logits_indices()[:, None] + jnp.minimum(slots, counts[:, None])]

    test_key, residual_key = jax.random.split(key)
    uniforms = jax.random.uniform(test_key, drafts.shape)
    outcome = verify_chain(rule, drafts, None if q is None else q[flat], p, uniforms)
    last = jax.random.categorical(residual_key, jnp.log(outcome.residual))
    return chain_tokens(drafts, outcome.accepted, last).astype(jnp.int32)


def _check_shapes(metadata: SpecDecodeMetadata, q: Array | None, p: Array) -> None:
    drafts, batch = len(metadata.draft_token_ids), len(metadata.num_draft_tokens)
    if p.ndim != 2 or len(p) != drafts + batch:
        raise ValueError(
            f"target_probs must have shape [{drafts + batch}, vocab], a row for each of {drafts} "
            f"drafts and {batch} bonus tokens; got {list(p.shape)}."
        )
    if q is not None and q.shape != (drafts, p.shape[1]):
        raise ValueError(
            f"draft_probs must be None or have shape [{drafts}, {p.shape[1]}]; got {list(q.shape)}."
        )
