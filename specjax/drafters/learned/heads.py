"""What DSpark and DFlash2 add to DFlash, so that a slot can depend on the token before it."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.drafters.learned.config import DrafterConfig
from specjax.drafters.learned.network import Hidden, look_up
from specjax.models import Linear, WeightSpec

Features = Float[Array, "*tokens rank"]


class MarkovHead(nnx.Module):
    """DSpark's low-rank bias on a slot's logits."""

    def __init__(self, config: DrafterConfig) -> None:
        rank, hidden, kind = config.markov_rank, config.decoder.hidden_size, config.markov_head_type
        self.markov_w1 = _table("markov_head.markov_w1.weight", config.decoder.vocab_size, rank)
        self.markov_w2 = Linear(
            {"markov_head.markov_w2": config.draft_vocab_size}, rank, axes=("vocab", None)
        )
        self.gate_proj = (
            Linear({"markov_head.gate_proj": rank}, hidden + rank, bias=True)
            if kind == "gated"
            else None
        )
        self.joint_proj = (
            Linear({"markov_head.joint_proj": 3 * rank}, 2 * rank + hidden, bias=True)
            if kind == "rnn"
            else None
        )

    def embed(self, previous: Int[Array, "*tokens"], hidden: Hidden) -> Features:
        return look_up(self.markov_w1, previous).astype(hidden.dtype)

    def step(
        self, state: Features, hidden: Hidden, previous: Int[Array, "*tokens"]
    ) -> tuple[Features, Features]:
        """The next slot's state, and what `markov_w2` turns into this slot's bias."""
        embedded = self.embed(previous, hidden)
        if self.gate_proj is not None:
            gate = self.gate_proj(jnp.concatenate([hidden, embedded], axis=-1))
            return state, jax.nn.sigmoid(gate) * embedded
        if self.joint_proj is None:
            return state, embedded
        joint = self.joint_proj(jnp.concatenate([state, embedded, hidden], axis=-1))
        forget, candidate, output = jnp.split(joint, 3, axis=-1)
        kept = jax.nn.sigmoid(forget)
        return kept * state + (1 - kept) * jnp.tanh(candidate), jnp.tanh(output)

    def first_state(self, hidden: Hidden) -> Features:
        return jnp.zeros((*hidden.shape[:-1], self.markov_w1.shape[1]), hidden.dtype)

    def along_block(
        self, hidden: Float[Array, "*blocks slots hidden"], previous: Int[Array, "*blocks slots"]
    ) -> Float[Array, "*blocks slots rank"]:
        """The features of all slots, when their previous tokens are known."""
        if self.joint_proj is None:
            return self.step(self.first_state(hidden), hidden, previous)[1]
        slots = jnp.moveaxis(hidden, -2, 0), jnp.moveaxis(previous, -1, 0)
        first = self.first_state(slots[0][0])
        _, features = jax.lax.scan(lambda state, slot: self.step(state, *slot), first, slots)
        return jnp.moveaxis(features, 0, -2)


class Selector(nnx.Module):
    """DFlash2's score for each of a slot's best tokens, given the token before it."""

    def __init__(self, config: DrafterConfig) -> None:
        name, vocab, rank = "candidate_selector", config.decoder.vocab_size, config.selector_rank
        self.hidden_projection = Linear(
            {f"{name}.hidden_projection": rank}, config.decoder.hidden_size
        )
        self.predecessor_codebook = _table(f"{name}.predecessor_codebook", vocab, rank)
        self.successor_codebook = _table(f"{name}.successor_codebook", vocab, rank)

    def __call__(
        self, hidden: Hidden, previous: Int[Array, "*tokens"], candidates: Int[Array, "*tokens k"]
    ) -> Float[Array, "*tokens k"]:
        """What is added to the candidates' logits."""
        projected = self.hidden_projection(hidden, out_dtype=jnp.float32)
        query = look_up(self.predecessor_codebook, previous) * projected
        return jnp.sum(query[..., None, :] * look_up(self.successor_codebook, candidates), axis=-1)


class BlockConvolution(nnx.Module):
    """DFlash2's causal convolutions along a block, one before and one after a sublayer."""

    def __init__(self, name: str, config: DrafterConfig) -> None:
        hidden, size = config.decoder.hidden_size, config.conv_kernel_size
        self.group_size = config.conv_group_size
        self.base_kernel: nnx.Param[Any] = nnx.Param(
            WeightSpec.of(f"{name}.base_kernel", 2, size, hidden, init="zeros")
        )
        outputs = {f"{name}.kernel_projection": 2 * size * (hidden // self.group_size)}
        self.kernel_projection = Linear(outputs, hidden, init="zeros")

    def become_identity(self) -> None:
        self.base_kernel.set_value(self.base_kernel.get_value().at[:, 0].set(1))

    def kernels(self, x: Hidden) -> tuple[Float[Array, "*tokens size hidden"], ...]:
        """Each slot's two kernels, from the sublayer's normed input."""
        base = self.base_kernel.get_value().astype(x.dtype)
        by_group = self.kernel_projection(x).reshape(*x.shape[:-1], *base.shape[:2], -1)
        return jnp.unstack(base + jnp.repeat(by_group, self.group_size, axis=-1), axis=-3)


def convolve(
    kernel: Float[Array, "*blocks slots size hidden"], x: Float[Array, "*blocks slots hidden"]
) -> Float[Array, "*blocks slots hidden"]:
    slots, size = kernel.shape[-3:-1]
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(size - 1, 0), (0, 0)])
    lagged = [padded[..., start : start + slots, :] for start in reversed(range(size))]
    return jnp.sum(kernel * jnp.stack(lagged, axis=-2), axis=-2)


def _table(name: str, vocab: int, rank: int) -> nnx.Param:
    return nnx.Param(WeightSpec.of(name, vocab, rank))
