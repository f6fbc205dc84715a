"""Distances between the teacher's distribution p and the drafter's q, token by token."""

from collections.abc import Callable, Mapping
from functools import cached_property

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.hardware import hardware
from specjax.training.config import LossName


class Comparison:
    """Draft logits against the teacher's, whose leading axes broadcast to theirs."""

    def __init__(self, logits: Float[Array, "... V"], teacher: Float[Array, "... V"]) -> None:
        self.logits = logits
        self.teacher = teacher
        self.log_normalizer = jax.nn.logsumexp(logits, axis=-1)
        self.log_q = logits - self.log_normalizer[..., None]
        self.log_p = teacher - jax.nn.logsumexp(teacher, axis=-1, keepdims=True)
        self.p, self.q = jnp.exp(self.log_p), jnp.exp(self.log_q)

    @cached_property
    def label(self) -> Int[Array, "..."]:
        """The teacher's first choice. Two maxima take a quarter of an argmax's time on a CPU."""
        best = self.teacher == self.teacher.max(axis=-1, keepdims=True)
        ids = jnp.arange(best.shape[-1], dtype=jnp.float32)
        return -jnp.where(best, -ids, -ids[-1]).max(axis=-1).astype(jnp.int32)

    @cached_property
    def label_logit(self) -> Float[Array, "..."]:
        if hardware() == "cpu":
            return jnp.take_along_axis(self.logits, self.label[..., None], axis=-1)[..., 0]
        # A gather's gradient is a scatter, for which the logits' would be written out in float32.
        is_label = jnp.arange(self.logits.shape[-1]) == self.label[..., None]
        return jnp.where(is_label, self.logits, 0).sum(axis=-1)

    @property
    def correct(self) -> Bool[Array, "..."]:
        return self.label_logit >= self.logits.max(axis=-1)

    @cached_property
    def overlap(self) -> Float[Array, "..."]:
        """The chance that a sampled draft is accepted."""
        return jnp.minimum(self.p, self.q).sum(axis=-1)

    def loss(self, terms: Mapping[LossName, float]) -> Float[Array, "..."]:
        """A weighted sum of the losses in `LOSSES`."""
        return sum((weight * LOSSES[name](self) for name, weight in terms.items()), jnp.zeros(()))


def _kl_div(pair: Comparison) -> Array:
    # Spelled without log q, the gradient is q - p with no further reduction.
    entropy = -(pair.p * pair.log_p).sum(axis=-1)
    return pair.log_normalizer - (pair.p * pair.logits).sum(axis=-1) - entropy


def _jsd(pair: Comparison) -> Array:
    log_mean = jnp.logaddexp(pair.log_p, pair.log_q) - jnp.log(2.0)
    return (pair.p * (pair.log_p - log_mean) + pair.q * (pair.log_q - log_mean)).sum(axis=-1) / 2


def _lk_hybrid(pair: Comparison) -> Array:
    share = jax.lax.stop_gradient(jnp.exp(-3 * pair.overlap))
    return share * _kl_div(pair) + (1 - share) * (1 - pair.overlap)


LOSSES: dict[str, Callable[[Comparison], Array]] = {
    "kl_div": _kl_div,
    "rkl": lambda pair: (pair.q * (pair.log_q - pair.log_p)).sum(axis=-1),
    "jsd": _jsd,
    "ce": lambda pair: pair.log_normalizer - pair.label_logit,
    "tv": lambda pair: 1 - pair.overlap,
    "nla": lambda pair: -jnp.log(jnp.maximum(pair.overlap, 1e-5)),
    "lk_hybrid": _lk_hybrid,
}


def dpace_weights(
    cross_entropy: Float[Array, "... slots"], mask: Bool[Array, "... slots"], alpha: float
) -> Float[Array, "... slots"]:
    """D-PACE: a slot weighs as much as the accepted length that depends on it."""
    survival = jnp.where(mask, (1 - alpha) * jnp.exp(-cross_entropy) + alpha, 1)
    reached = mask * jnp.cumprod(survival, axis=-1)
    return jax.lax.stop_gradient(jax.lax.cumsum(reached, reached.ndim - 1, reverse=True))
