"""What a drafter implements, and what the engine shows it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, register_dataclass, register_pytree_with_keys
from jaxtyping import Array, Bool, Float, Int

if TYPE_CHECKING:
    from specjax.attention import RaggedBatch
    from specjax.drafters.calibration import Calibration, Guesses
    from specjax.models import Decoder
    from specjax.sampling import SamplingBatch, TokenHistory
    from specjax.structures import SpeculativeProposals, SpeculativeScores


@dataclass(frozen=True)
class DrafterOptions:
    """The settings of `load` that reach every drafter."""

    random_weights: bool = False
    attention: str | None = None
    chains: bool = False
    """The verifier is a ratio rule, so the drafter must propose one chain."""
    fixed_budget: bool = False
    """`draft_tokens` was given, so the drafter should fill its budget."""
    alone: bool = True
    """No other drafter shares its tree."""
    max_length: int | None = None
    progress: Callable[[int, int], None] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class StateSizes:
    """What a drafter's state must hold: the engine's seats and the shape of its page pool."""

    rows: int
    num_pages: int
    page_size: int


@register_dataclass
@dataclass(frozen=True)
class DraftContext:
    """The rows of one step. `B` and the history's width vary between calls with one state."""

    target: Decoder
    history: TokenHistory
    """Each row's tokens. The last is the root, which the target has not read."""
    sampling: SamplingBatch
    page_table: Int[Array, "B P"]
    """Shared by the target and all drafters. A page may be shared by rows with one prefix."""
    seats: Int[Array, " B"]
    """Each row's own index into per-row state."""
    cached_lengths: Int[Array, " B"]
    """How many tokens' keys and values the target holds."""
    max_drafts: Int[Array, " B"]
    """The most nodes worth proposing. At 0, spend nothing on the row and leave its pages alone."""
    max_depth: Int[Array, " B"]
    """The deepest node that the row's length limit leaves room for."""
    prices: Float[Array, " drafts"] | None = None
    """The value that the batch's r-th best node must beat to be verified."""
    calibration: Calibration | None = None
    """This drafter's record so far."""
    target_cache: tuple[Any, ...] = ()
    """To be read, and only while proposing."""
    window_table: Int[Array, "B P"] | None = None
    """The `page_table` of those of the target's caches that slide."""

    def up_to(self, positions: int, ready: Bool[Array, " B"] | bool = True) -> DraftContext:
        """Without drafts past a drafter's own `positions`, or for rows that are not `ready`."""
        max_depth = jnp.clip(positions - self.history.lengths, 0, self.max_depth)
        max_drafts = jnp.where(ready & (max_depth > 0), self.max_drafts, 0)
        return replace(self, max_drafts=max_drafts, max_depth=max_depth)

    def chances(self, guesses: Guesses) -> Float[Array, "B ..."]:
        """The drafter's guesses, corrected by its record."""
        return guesses.priors if self.calibration is None else self.calibration.chances(guesses)


@register_dataclass
@dataclass(frozen=True)
class TargetPass:
    """One pass of the target over `T` flat tokens, of which `S` were scored, and its outcome."""

    batch: RaggedBatch
    token_ids: Int[Array, " T"]
    previous: Int[Array, " T"]
    """The flat index of the token before each one, or -1 if that token is in the history."""
    is_prompt: Bool[Array, " T"]
    tapped: Float[Array, "taps T H"]
    scores: SpeculativeScores
    scored: Bool[Array, " S"]
    """Which rows of `scores.logits` are real."""
    prompt_top_ids: Int[Array, "T candidates"] | None
    """None in a step without prefill; -1 for other tokens, and while not `drafting`."""
    prompt_top_logprobs: Float[Array, "T candidates"] | None
    proposals: SpeculativeProposals | None
    """As this drafter returned them; None in a step compiled without drafting."""
    verified: Bool[Array, "B K"]
    accepted: Bool[Array, "B K"]
    kept: Int[Array, " T"]
    """The flat indices of the tokens that stay: prompt chunks, roots and accepted drafts."""
    kept_batch: RaggedBatch
    drafting: np.bool_
    """False while this drafter is switched off: do only what is nearly free. Known when tracing."""


class SpeculativeProposer:
    """A drafter. Only `get_spec_proposals` is required, and no proposal can change the output.

    Every subclass is a pytree: attributes that hold arrays, modules or other proposers are
    arguments of the compiled step, and the rest are static. All methods but `bind` are traced, so
    they must be pure.
    """

    taps: tuple[int, ...] = ()
    """The target's layers whose input it wants in `TargetPass.tapped`."""
    prompt_candidates: int = 0
    """How many of the target's best tokens it wants at each prompt position."""
    max_drafts: int | None = None
    """The most nodes that it can use, or None for any number."""
    lookahead: int = 1
    """How many of the tokens after a cache slot its content depends on."""
    cost: float = 0.0
    """Roughly the tokens that a call's time is worth. Above 0, a list also runs without it."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        _register(cls)  # Not before now, so that a class decorator may do it instead.
        return super().__new__(cls)

    def bind(self, target: Decoder, options: DrafterOptions) -> SpeculativeProposer:
        """This drafter made ready for `target`, on the host. Raises ValueError if it can't be."""
        return self

    def scratch_slots(self, budget: int) -> int:
        """How many cache slots past a row's length it writes while drafting `budget` nodes."""
        return 0

    def init_state(self, sizes: StateSizes) -> Any:
        """Its state: any pytree of arrays."""
        return ()

    def reset_rows(self, state: Any, rows: Bool[Array, " seats"]) -> Any:
        """The state with these seats cleared for new requests."""
        return state

    def observe(self, state: Any, context: DraftContext, seen: TargetPass) -> Any:
        """The state after a target pass. `context` already holds the tokens that it gave."""
        return state

    def get_spec_proposals(
        self, state: Any, context: DraftContext, budget: int
    ) -> tuple[SpeculativeProposals, Any]:
        """A chain or tree of at most `budget` nodes for each row, and the new state."""
        raise NotImplementedError(f"{type(self).__name__} must define get_spec_proposals")

    def lags(self, state: Any, context: DraftContext) -> Bool[Array, ""]:
        """Whether it was still catching up as it proposed, so that the step must not judge it."""
        return jnp.bool_(False)

    def replace(self, **attributes: Any) -> Self:
        """A shallow copy with these attributes set, so that `bind` leaves the original reusable."""
        changed = copy.copy(self)
        vars(changed).update(attributes)
        return changed


# JAX rebuilds pytrees with placeholders for leaves, so a rebuilt proposer remembers which of its
# attributes were traced.
_TRACED = "_traced_attributes"


@dataclass(frozen=True)
class _Static:
    traced: tuple[str, ...]
    attributes: dict[str, Any] = field(hash=False)

    def build(self, cls: type, values: Iterable[Any]) -> Any:
        proposer: Any = object.__new__(cls)
        vars(proposer).update(self.attributes, **dict(zip(self.traced, values)))
        vars(proposer)[_TRACED] = self.traced
        return proposer


def _register(cls: type) -> None:
    with suppress(ValueError):  # It already is a pytree.
        register_pytree_with_keys(cls, _flatten, lambda static, traced: static.build(cls, traced))


def _is_traced(value: Any) -> bool:
    kinds = (jax.Array, np.ndarray, jax.ShapeDtypeStruct, SpeculativeProposer)
    leaves = jax.tree.leaves(value, is_leaf=lambda node: isinstance(node, kinds))
    return any(isinstance(leaf, kinds) for leaf in leaves)


def _flatten(proposer: SpeculativeProposer) -> tuple[list[tuple[Any, Any]], _Static]:
    attributes = dict(vars(proposer))
    known = attributes.pop(_TRACED, ())
    traced = tuple(sorted(k for k, v in attributes.items() if k in known or _is_traced(v)))
    children = [(GetAttrKey(name), attributes.pop(name)) for name in traced]
    return children, _Static(traced, attributes)
