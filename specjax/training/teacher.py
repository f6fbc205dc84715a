"""The frozen target's part in training: its hidden states and its head."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.hardware import LARGE_PRODUCTS, AnyArray
from specjax.linear import take_rows, to_dense
from specjax.models import Decoder
from specjax.models.decoder import apply_head
from specjax.training.packing import Packed


class TargetStates(NamedTuple):
    tapped: Float[AnyArray, "taps batch tokens hidden"]
    last: Float[AnyArray, "batch tokens hidden"]
    """After the final norm."""


@functools.partial(jax.jit, static_argnames="taps", compiler_options=LARGE_PRODUCTS)
def target_states(target: Decoder, packed: Packed, taps: tuple[int, ...]) -> TargetStates:
    last, tapped = target.hidden_states(
        packed.token_ids, taps=taps, positions=packed.positions, mask=packed.document_ids
    )
    return TargetStates(tapped, last)


class Teacher(NamedTuple):
    """The target, and its head over the drafter's vocabulary as a plain array."""

    model: Decoder
    head: Float[Array, "Vd hidden"]

    @classmethod
    def of(cls, target: Decoder, draft_token_ids: Int[Array, " Vd"] | None) -> "Teacher":
        if draft_token_ids is None:
            return cls(target, to_dense(target.head))
        return cls(target, take_rows(target.head, draft_token_ids))

    def logits(self, last: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens Vd"]:
        return apply_head(self.head, last, cap=self.model.config.logit_cap)


class StateCache:
    """Runs the target on packed sequences, and keeps their states on the host for later epochs.

    It keeps the first sequences that fit `budget_bytes` and evicts none: in a shuffled order no
    other choice would hit more often.
    """

    def __init__(self, target: Decoder, taps: tuple[int, ...], budget_bytes: int) -> None:
        self._target, self._taps, self._free_bytes = target, taps, budget_bytes
        self._kept: dict[Hashable, TargetStates] = {}
        self._shardings: TargetStates | None = None

    def states(self, keys: Sequence[Hashable], packed: Packed) -> TargetStates:
        """The states of a batch whose rows `keys` name."""
        if all(key in self._kept for key in keys):
            tapped, last = zip(*(self._kept[key] for key in keys))
            joined = TargetStates(_join(tapped, axis=1), _join(last, axis=0))
            return jax.device_put(joined, self._shardings)
        states = target_states(self._target, packed, self._taps)
        self._shardings = jax.tree.map(lambda leaf: leaf.sharding, states)
        row_bytes = sum(leaf.nbytes for leaf in states) // len(keys)
        for row, key in enumerate(keys):
            if key not in self._kept and row_bytes <= self._free_bytes:
                tapped, last = jax.device_get(states)
                self._kept[key] = TargetStates(tapped[:, row, None].copy(), last[row, None].copy())
                self._free_bytes -= row_bytes
        return states


def _join(rows: tuple[np.ndarray, ...], axis: int) -> np.ndarray:
    return rows[0] if len(rows) == 1 else np.concatenate(rows, axis)
