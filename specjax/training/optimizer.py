"""Muon or AdamW, with clipping and a schedule."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from specjax.hardware import hardware
from specjax.linear import matmul
from specjax.training.config import OptimizerSettings

_RATES = {"muon": 1e-3, "adamw": 2.5e-4}
_TABLES = ("codebook", "markov_w")
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def create_schedule(settings: OptimizerSettings, steps: int, hidden_size: int) -> optax.Schedule:
    # Muon's rate goes through speculators' at a width of 4096, and the best measured at 576.
    peak = settings.learning_rate or _RATES[settings.name] * (4096 / hidden_size) ** 0.75
    warmup = int(settings.warmup * steps)
    decay = {
        "linear": optax.linear_schedule(peak, 0.0, steps - warmup),
        "cosine": optax.cosine_decay_schedule(peak, steps - warmup),
        "constant": optax.constant_schedule(peak),
    }[settings.schedule]
    rise = optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1))
    return optax.join_schedules([rise, decay], [warmup])


def create_optimizer(
    settings: OptimizerSettings, schedule: optax.Schedule, dtype: DTypeLike
) -> optax.GradientTransformation:
    """Muon's products run in `dtype`."""
    direction = optax.scale_by_adam(b2=0.95)
    if settings.name == "muon":
        muon = optax.chain(
            optax.trace(0.95, nesterov=True),
            optax.stateless_with_tree_map(lambda update, _: orthogonalize(update, dtype)),
        )
        direction = optax.partition({True: muon, False: direction}, _is_matrix)
    return optax.chain(
        optax.clip_by_global_norm(settings.clip),
        direction,
        optax.add_decayed_weights(settings.weight_decay, _is_matrix),
        optax.scale_by_learning_rate(schedule),
    )


def orthogonalize(update: Float[Array, "m n"], dtype: DTypeLike) -> Float[Array, "m n"]:
    """Muon's step: five iterations bring the singular values near one. It gets AdamW's size.

    `optax.contrib.muon` iterates in the weights' float32, at twice the time or more.
    """
    side, length = sorted(update.shape)
    is_tall = len(update) > side
    first, third, fifth = _NEWTON_SCHULZ

    def factor_for(gram: Array) -> Array:
        squared = matmul(gram, gram, out_dtype=jnp.float32)
        return (first * jnp.eye(side) + third * gram + fifth * squared).astype(dtype)

    def iterate(x: Array, twice: bool) -> Array:
        wide = x.T if is_tall else x
        gram = matmul(wide, wide)
        factor = factor_for(gram)
        if twice:  # The next Gram matrix follows from this one, without a product on the long side.
            factor = matmul(factor_for(matmul(matmul(factor, gram), factor)), factor)
        return matmul(x, factor) if is_tall else matmul(factor, x.T)

    x = (update / (jnp.linalg.norm(update) + 1e-12)).astype(dtype)
    twice, unroll = length > 1.5 * side, hardware() != "cpu"
    x = jax.lax.fori_loop(0, 2 if twice else 5, lambda _, x: iterate(x, twice), x, unroll=unroll)
    x = iterate(x, twice=False) if twice else x
    return x.astype(update.dtype) * 0.2 * length**0.5


def _is_matrix(weights: PyTree) -> PyTree:
    def check(path: jax.tree_util.KeyPath, weight: Array) -> bool:
        is_table = any(name in jax.tree_util.keystr(path) for name in _TABLES)
        return weight.ndim == 2 and min(weight.shape) > 1 and not is_table

    return jax.tree.map_with_path(check, weights)
