"""What the engine asks of any layer's state: pages, a window's pages or a recurrent state."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, runtime_checkable

import jax
from jaxtyping import Array, Int

from specjax.attention.ragged import RaggedBatch


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class AcceptedPath:
    """Which drafts of a pass stay. Draft j of a row was read at slot `prefix_lengths + j`."""

    batch: RaggedBatch
    prefix_lengths: Int[Array, " B"]
    drafts: Int[Array, "B depth"]
    """Rising, and meaningless past `counts`."""
    counts: Int[Array, " B"]
    is_chain: bool = field(metadata={"static": True})


class Forks(NamedTuple):
    """For requests that start inside a shared page: that page and their own, in each pool."""

    pages: tuple[Int[Array, " n"], Int[Array, " n"]]
    window_pages: tuple[Int[Array, " n"], Int[Array, " n"]]


@runtime_checkable
class LayerState(Protocol):
    """A layer makes its state. No state needs a reset: a row that starts at slot 0 reads none."""

    @classmethod
    def commit_all(cls, states: Sequence[Self], path: AcceptedPath) -> tuple[Self, ...]:
        """States of one shape, as if their last pass had read no drafts but those of `path`."""

    def fork(self, forks: Forks) -> Self:
        """Lets new requests go on from a prefix without changing it for others."""


def is_layer_state(node: object) -> bool:
    return isinstance(node, LayerState)


def commit(states: Sequence[Any], path: AcceptedPath) -> tuple[Any, ...]:
    """Commits the layers of each shape together, which a back end may do in one kernel."""
    groups = defaultdict(list)
    for index, state in enumerate(states):
        groups[jax.tree.structure(state)].append(index)
    committed: dict[int, Any] = {}
    for indices in groups.values():
        alike = [states[index] for index in indices]
        committed.update(zip(indices, alike[0].commit_all(alike, path)))
    return tuple(committed[index] for index in range(len(states)))
