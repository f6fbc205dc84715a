"""What decoding asks of a recurrent state, at a small size, for comparing a back end with XLA."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from specjax.attention.layer_state import AcceptedPath
from specjax.attention.ragged import RaggedBatch
from specjax.recurrent.mixing import DeltaNetConfig, DeltaNetWeights
from specjax.trials import draw

if TYPE_CHECKING:
    from specjax.recurrent.state import RecurrentState

_SEES = np.array([[1, 0, 0, 0], [0, 1, 0, 0], [0, 1, 1, 0], [0, 1, 0, 1]], bool)
_ACCEPTED = (1, 3)


def exercise(kind: type["RecurrentState"], config: DeltaNetConfig) -> list[jax.Array]:
    """The outputs of a first token, of a tree beside a row with none, and of the token after."""
    shapes = (sum(config.conv_widths), 1, config.conv_taps), *[(config.value_heads,)] * 2
    conv, log_rate, bias = (draw(seed, np.float32, *shape) for seed, shape in enumerate(shapes))
    weights: Any = DeltaNetWeights._make(
        [conv, log_rate - 3, bias, np.ones(config.value_dim, "f4")]
    )
    joined, table = draw(3, np.float32, 3, 8, sum(config.widths)), jnp.zeros((2, 1))

    def batch_of(counts: list[int], lengths: list[int], slots: list[list[int]]) -> RaggedBatch:
        batch = RaggedBatch.causal(jnp.array(counts), jnp.array(lengths), table, 8, max(counts))
        return replace(batch, state_slots=jnp.array(slots), trunk_limit=1)

    @jax.jit
    def run(weights: DeltaNetWeights, joined: jax.Array) -> list[jax.Array]:
        state = kind.allocate(4, config, jnp.dtype("float32"), None)
        first, state = state.read(weights, joined[0], batch_of([1, 1], [0, 0], [[0, 2], [1, 1]]))
        batch, prefixes = batch_of([1, 5], [1, 1], [[1, 0], [2, 3]]), jnp.array([2, 2])
        batch = batch.with_tree(prefixes, batch.positions, jnp.pad(_SEES, ((2, 2), (0, 0))))
        trees, state = state.read(weights, joined[1], batch)
        path = AcceptedPath(batch, prefixes, jnp.array([_ACCEPTED] * 2), jnp.array([0, 2]), False)
        [state] = kind.commit_all([state], path)
        last, _ = state.read(weights, joined[2], batch_of([1, 1], [2, 4], [[0, 0], [3, 3]]))
        return [first[:2], trees[:6], last[:2]]

    return run(weights, joined)
