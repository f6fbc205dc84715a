"""Turns a drafter's guesses of acceptance into the rates that such guesses really have."""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

GROUPS = 16
_PRIOR_EDGES = np.array([0.08, 0.25, 0.5, 0.8], np.float32)
_BINS = len(_PRIOR_EDGES) + 1
_KINDS = GROUPS * _BINS * 2
_DECAY = 0.993  # Per step, so that counts follow the last 150 steps or so.
_FAMILY_TRUST = 1.5  # How many outcomes a drafter's own guess is worth.
_KIND_TRUST = 3.0  # How many outcomes the family's record is worth to one of its kinds.
_MARGIN = 1e-3  # Keeps odds finite, so that evidence can move any guess.


@register_dataclass
@dataclass(frozen=True)
class Guesses:
    """The chance that a drafter gives each node if its parent is accepted, and the node's kind.

    Nodes of one kind are corrected alike. Kinds form two families: first choices and the rest.
    """

    priors: Float[Array, "B ..."]
    kinds: Int[Array, "B ..."]

    @classmethod
    def classify(
        cls, priors: Array, *, first: Array | bool, sampled: Bool[Array, " B"], groups: Array | int
    ) -> Self:
        """`groups`, below `GROUPS`, tells apart nodes whose evidence is of different sorts."""
        priors = jnp.clip(jnp.nan_to_num(priors), 0, 1 - _MARGIN)
        bins = (priors[..., None] >= _PRIOR_EDGES).sum(-1, dtype=jnp.int32)
        sampled = sampled.reshape(-1, *[1] * (priors.ndim - 1))
        return cls(priors, first * _KINDS + (groups * _BINS + bins) * 2 + sampled)


@register_dataclass
@dataclass(frozen=True)
class Calibration:
    """Decaying counts of hits and misses by kind, beside the counts that the priors foretold."""

    observed: Float[Array, "kinds 2"]
    expected: Float[Array, "kinds 2"]
    odds_factors: Float[Array, " kinds"]

    @classmethod
    def create(cls) -> Self:
        """One that takes every guess at its word."""
        shape = (2 * _KINDS, 2)
        return cls(jnp.zeros(shape), jnp.zeros(shape), jnp.ones(2 * _KINDS))

    def chances(self, guesses: Guesses) -> Float[Array, "B ..."]:
        """The corrected chance of each guess."""
        weight = guesses.priors * self.odds_factors[guesses.kinds]
        return weight / (weight + 1 - guesses.priors)

    def learn(self, guesses: Guesses, tried: Bool[Array, "B K"], hit: Bool[Array, "B K"]) -> Self:
        """Counts the outcomes of the `tried` guesses."""
        of_kind = (guesses.kinds.ravel() == jnp.arange(2 * _KINDS)[:, None]) & tried.ravel()

        def add(counts: Array, hits: Array) -> Array:
            # A sum, unlike a scatter, rounds alike on every device that holds a copy.
            pairs = jnp.stack([hits.ravel(), 1 - hits.ravel()])
            return _DECAY * counts + jnp.where(of_kind[:, None], pairs, 0).sum(-1)

        observed = add(self.observed, hit.astype(jnp.float32))
        expected = add(self.expected, guesses.priors)
        return type(self)(observed, expected, _odds_factors(observed, expected))


def _odds_factors(observed: Array, expected: Array) -> Array:
    """Observed over expected counts, drawn towards the family's ratio where a kind has few."""
    observed, expected = observed.reshape(2, _KINDS, 2), expected.reshape(2, _KINDS, 2)
    family = (observed.sum(1) + _FAMILY_TRUST) / (expected.sum(1) + _FAMILY_TRUST)
    ratios = (observed + _KIND_TRUST * family[:, None]) / (expected + _KIND_TRUST)
    return (ratios[..., 0] / ratios[..., 1]).ravel()
