"""What all learned drafters' networks share: their input, embedding, head and vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from specjax.attention.rotary import Heads
from specjax.drafters.learned.config import DrafterConfig
from specjax.linear import Weight, take_rows
from specjax.linear.dense import soft_cap
from specjax.models import Decoder, Linear, RMSNorm
from specjax.models.decoder import apply_head

Hidden = Float[Array, "*tokens hidden"]
Rows = Int[Array, "B rows"]
Tapped = Float[Array, "taps *tokens width"]
# `attend(layer, q, k, v)` is all that differs between training and decoding.
Attend = Callable[[int, Heads, Heads, Heads], Heads]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Documents:
    """Rows of documents packed end to end, unshifted, with the target's states at each token."""

    token_ids: Int[Array, "B T"]
    positions: Int[Array, "B T"]
    document_ids: Int[Array, "B T"]
    """-1 for padding."""
    tapped: Float[Array, "taps B T width"]

    def tokens_ahead(self, distance: int) -> Int[Array, "B T"]:
        """The token that many places on; meaningless where that is past the document's end."""
        return jnp.roll(self.token_ids, -distance, axis=1)


class Frozen(nnx.Variable):
    """A weight that training leaves alone."""


class DraftNetwork(nnx.Module):
    """The base of the networks. As for a target, a constructor gives only the blueprint.

    Unless it has its own, a network borrows the target's embedding and head.
    """

    def __init__(self, config: DrafterConfig, draft_token_ids: Int[Array, " Vd"] | None) -> None:
        self.config = config
        self.vocabulary = None if draft_token_ids is None else Frozen(draft_token_ids)
        table = partial(_frozen_table, width=config.decoder.hidden_size)
        self.embed_tokens = (
            table("embed_tokens", config.decoder.vocab_size, form="array")
            if config.own_embedding
            else None
        )
        self.lm_head = table("lm_head", config.draft_vocab_size) if config.own_head else None

    @property
    def draft_token_ids(self) -> Int[Array, " Vd"] | None:
        """The target's id of each logit, if the vocabulary is reduced."""
        return None if self.vocabulary is None else self.vocabulary.get_value()

    def blueprint(self) -> "DraftNetwork":
        """This network with a `WeightSpec` in the place of each weight."""
        return type(self)(self.config, self.draft_token_ids)

    def embed(
        self, target: Decoder, token_ids: Int[Array, "*tokens"], valid: Bool[Array, "..."] | bool
    ) -> Hidden:
        """Zeros where not `valid`, which products can skip."""
        if self.embed_tokens is None:
            return only(valid, target.embed(token_ids))
        return only(valid, look_up(self.embed_tokens.weight, token_ids).astype(target.dtype))

    def features(self, target: Decoder, tapped: Tapped) -> list[Array]:
        """The target's states as the network was trained on them, one array per tap."""
        normed = target.config.num_layers if self.config.normed_last_tap else None
        states = dict(zip(self.config.taps, jnp.unstack(tapped.astype(target.dtype))))
        order = self.config.tap_order or self.config.taps
        return [target.norm(states[tap]) if tap == normed else states[tap] for tap in order]

    def head(self, target: Decoder) -> Weight:
        """The `[draft vocabulary, hidden]` weight that gives the logits."""
        return target.head if self.lm_head is None else self.lm_head.matrix(target.dtype)

    def logits(
        self, head: Weight, hidden: Hidden, markov: Array | None = None, mesh: Mesh | None = None
    ) -> Array:
        """Float32 logits over the draft vocabulary. Only DSpark has `markov` features."""
        logits = apply_head(head, hidden, mesh) * self.config.output_multiplier
        return soft_cap(logits, self.config.final_logit_softcapping)


class ChainStart(NamedTuple):
    by_row: Float[Array, "B rows ..."]
    shared: Any
    """What the chains of all rows read."""


class ChainNetwork(DraftNetwork):
    """A network that drafts step by step.

    In the training-time test every row starts a chain, which reads the true tokens. It comes in
    two parts, so that training runs the second only for the rows that lead into an answer.
    """

    def start_chains(self, target: Decoder, docs: Documents, steps: int) -> ChainStart:
        """The work that needs all rows."""
        raise NotImplementedError

    def run_chains(
        self, target: Decoder, docs: Documents, start: ChainStart, rows: Rows, steps: int
    ) -> Float[Array, "B rows steps hidden"]:
        """The head's input along the chains of `rows`, which are those of `start.by_row`."""
        raise NotImplementedError

    def unroll(self, target: Decoder, docs: Documents, steps: int) -> Float[Array, "S B T hidden"]:
        """Both parts, for every row."""
        start, rows = self.start_chains(target, docs, steps), jnp.indices(docs.token_ids.shape)[1]
        return jnp.moveaxis(self.run_chains(target, docs, start, rows, steps), 2, 0)


def norm_of(config: DrafterConfig, name: str, width: int | None = None) -> RMSNorm:
    return RMSNorm(name, config.decoder, width)


def look_up(table: nnx.Variable, ids: Int[Array, "*tokens"]) -> Float[Array, "*tokens width"]:
    return take_rows(table.get_value(), ids)


def only(valid: Bool[Array, "..."] | bool, x: Float[Array, "*tokens width"]) -> Array:
    return jnp.where(jnp.asarray(valid)[..., None], x, 0)


def _frozen_table(name: str, rows: int, width: int, form: str = "matrix") -> Linear:
    table = Linear({name: rows}, width, axes=("vocab", "hidden"), form=form)
    table.weight = Frozen(table.weight.get_value())  # type: ignore[assignment]
    return table
