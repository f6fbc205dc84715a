"""Accuracy and accepted length, as (sum, total) pairs that pool over batches."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Metrics = dict[str, Float[Array, "2"]]
Slots = Bool[Array, "... slots"]


def ratio(amount: Array, total: Array) -> Float[Array, "2"]:
    return jnp.stack([amount.sum(dtype=jnp.float32), total.sum(dtype=jnp.float32)])


def means(metrics: Metrics) -> dict[str, float]:
    """Each pair's quotient, for the pairs that counted anything."""
    return {name: float(pair[0] / pair[1]) for name, pair in metrics.items() if pair[1]}


def acceptance(picked: Slots, overlap: Float[Array, "... slots"], mask: Slots) -> Metrics:
    """Tokens per step, the bonus token included: `eal` when greedy, `accept_len` when sampling."""
    counted = mask.any(axis=-1)

    def length(chance: Array) -> Array:
        return ratio(counted * (1 + jnp.cumprod(mask * chance, axis=-1).sum(axis=-1)), counted)

    return {
        "eal": length(picked.astype(jnp.float32)),
        "accept_len": length(overlap),
        "accept_rate": ratio(mask * overlap, mask),
    }


def step_accuracies(correct: Slots, mask: Slots) -> Metrics:
    """How often a chain is right up to each step: of all chains, and of those right before it."""
    metrics, alive = {}, mask[..., 0]
    for step in range(mask.shape[-1]):
        right = alive & correct[..., step] & mask[..., step]
        metrics[f"full_acc_{step}"] = ratio(right, mask[..., step])
        metrics[f"cond_acc_{step}"] = ratio(right, alive & mask[..., step])
        alive = right
    return metrics


def slot_accuracies(correct: Slots, mask: Slots, first_slot: int) -> Metrics:
    """How often each slot of a block is right, whatever the others are."""
    right = correct & mask
    return {"full_acc": ratio(right, mask)} | {
        f"position_{first_slot + slot}_acc": ratio(right[..., slot], mask[..., slot])
        for slot in range(mask.shape[-1])
    }
