"""A plain function as a drafter."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from specjax.drafters.interface import DraftContext, DrafterOptions, SpeculativeProposer
from specjax.models import Decoder
from specjax.structures import PAD, SpeculativeProposals

_TRIAL_LENGTH = 256


class FunctionDrafter(SpeculativeProposer):
    """Drafts a chain with `propose(tokens, length)`, a JAX function of one row.

    `tokens` is the row's history, padded with -1 from `length` on. The function returns a fixed
    number of draft ids, with -1 for none.
    """

    def __init__(self, propose: Callable[[Array, Array], ArrayLike]) -> None:
        self.propose = propose

    def bind(self, target: Decoder, options: DrafterOptions) -> "FunctionDrafter":
        tokens = jax.ShapeDtypeStruct((options.max_length or _TRIAL_LENGTH,), jnp.int32)
        drafts = jax.eval_shape(self._draft_row, tokens, jax.ShapeDtypeStruct((), jnp.int32))
        return self.replace(max_drafts=drafts.size)

    def get_spec_proposals(
        self, state: Any, context: DraftContext, budget: int
    ) -> tuple[SpeculativeProposals, Any]:
        drafts = jax.vmap(self._draft_row)(context.history.tokens, context.history.lengths)
        return SpeculativeProposals(drafts[:, :budget]), state

    def _draft_row(self, tokens: Int[Array, " L"], length: Int[Array, ""]) -> Int[Array, " K"]:
        name = getattr(self.propose, "__name__", repr(self.propose))
        wanted = "return one or more integer ids in one dimension, with -1 for none"
        try:
            result = self.propose(jnp.where(jnp.arange(len(tokens)) < length, tokens, PAD), length)
        except (TypeError, IndexError) as error:
            raise ValueError(
                f"the drafter {name} cannot be traced as propose(tokens, length), whose control"
                f" flow and shapes must not depend on values: {str(error).partition(chr(10))[0]}"
            ) from error
        try:
            drafts = jnp.asarray(result)
        except (TypeError, ValueError):
            raise ValueError(f"the drafter {name} returned {result!r:.80}; {wanted}") from None
        if drafts.ndim != 1 or not drafts.size or not jnp.issubdtype(drafts.dtype, jnp.integer):
            found = f"{drafts.dtype} of shape {drafts.shape}"
            raise ValueError(f"the drafter {name} returned {found}; {wanted}")
        return drafts.astype(jnp.int32)
