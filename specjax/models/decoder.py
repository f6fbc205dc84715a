"""The decoder: whole sequences for scoring and training, and flat tokens over a paged cache."""

import functools
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, ArrayLike, Float, Int

from specjax import attention
from specjax.attention import PAGE_SIZE, RaggedBatch
from specjax.attention.ragged import pad_tokens
from specjax.attention.rotary import Heads
from specjax.attention.sharding import constrain
from specjax.hardware import round_up, token_multiple
from specjax.linear import Weight, matmul, take_rows
from specjax.models.blocks import CacheSizes, DecoderLayer, LayerInputs
from specjax.models.config import ModelConfig
from specjax.models.layers import Linear, RMSNorm
from specjax.models.sharding import call_on_mesh, shard_rows, split_axes, use_devices
from specjax.models.weights import Placement

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

Cache = tuple[Any, ...]
"""A `LayerState` for each layer that has its own."""


@dataclass(frozen=True, eq=False)
class ModelInfo:
    """What comes with a model besides its weights. It is static, and compared by identity."""

    name: str = "unnamed"
    folder: Path | None = None
    tokenizer: Any = field(default=None, repr=False)
    generation_config: dict[str, Any] = field(default_factory=dict, repr=False)
    eos_token_ids: tuple[int, ...] = ()
    checkpoint_config: dict[str, Any] = field(default_factory=dict, repr=False)
    mtp_checkpoint: Any = field(default=None, repr=False)
    """The checkpoint with its modules for multi-token prediction, if it has any."""
    is_random: bool = False


class Decoder(nnx.Module):
    """A target model. `specjax.load_model` makes one; the constructor gives only its blueprint."""

    def __init__(
        self, config: ModelConfig, placement: Placement, info: ModelInfo | None = None
    ) -> None:
        self.config, self.placement, self.info = config, placement, info or ModelInfo()
        table = partial(Linear, inputs=config.hidden_size, axes=("vocab", "hidden"))
        tied, vocab = config.tie_word_embeddings, config.vocab_size
        self.embed_tokens = table({"model.embed_tokens": vocab}, form="matrix" if tied else "array")
        self.layers = nnx.List(
            (layer.module or DecoderLayer)(f"model.layers.{i}", config, layer)
            for i, layer in enumerate(config.layers)
        )
        self.norm = RMSNorm("model.norm", config)
        self.layer_inputs = config.layer_inputs and config.layer_inputs.blueprint(config)
        self.lm_head = None if tied else table({"lm_head": vocab})

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(self.placement.dtype)

    @property
    def mesh(self) -> Mesh | None:
        return self.placement.mesh

    @property
    def head(self) -> Weight:
        """The `[vocabulary, hidden]` weight that gives the logits."""
        return (self.lm_head or self.embed_tokens).matrix(self.dtype)

    def on_devices(self) -> AbstractContextManager[None]:
        """A context in which arrays are made, and kernels chosen, for this model's devices."""
        return use_devices(self.mesh, self.norm)

    def blueprint(self) -> "Decoder":
        """This model with a `WeightSpec` in the place of each weight."""
        return Decoder(self.config, self.placement, self.info)

    def embed(self, token_ids: Int[Array, "*tokens"]) -> Float[Array, "*tokens hidden"]:
        return take_rows(self.embed_tokens.weight.get_value(), token_ids).astype(self.dtype)

    def first_stream(self, token_ids: Int[Array, "*tokens"]) -> Float[Array, "*tokens hidden"]:
        """The embedding as the first layer gets it."""
        embedded, scale = self.embed(token_ids), self.config.embedding_scale
        return embedded if scale == 1 else embedded * jnp.asarray(scale, self.dtype)

    def logits(self, normed: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens vocab"]:
        """Float32 logits, with the whole vocabulary on each device."""

        def by_rows(mesh: Any) -> PartitionSpec:
            return PartitionSpec(split_axes(mesh, "rows", len(normed)))

        apply = partial(apply_head, mesh=self.mesh, cap=self.config.logit_cap)
        return call_on_mesh(self.mesh, apply, self.head, normed, out=by_rows)

    def __call__(self, token_ids: Int[ArrayLike, "B T"], *, taps: Sequence[int] = ()) -> Any:
        """Float32 logits `[B, T, V]`; with `taps`, also hidden states `[len(taps), B, T, H]`.

        Tap i is the stream that enters layer i, and the last tap comes before the final norm.
        """
        normed, tapped = self.hidden_states(token_ids, taps=taps)
        logits = self.logits(normed)
        return (logits, tapped) if len(taps) else logits

    def hidden_states(
        self,
        token_ids: Int[ArrayLike, "B T"],
        *,
        taps: Sequence[int] = (),
        positions: Int[Array, "B T"] | None = None,
        mask: Int[Array, "B T"] | None = None,
    ) -> tuple[Float[Array, "B T hidden"], Float[Array, "taps B T hidden"]]:
        """The last state after its norm, and the tapped ones.

        For packed rows, `mask` holds each token's document id, negative for padding.
        """
        token_ids, taps = self._checked_ids(token_ids), self._checked_taps(taps)

        def by_rows(mesh: Any) -> tuple[PartitionSpec, PartitionSpec]:
            rows = split_axes(mesh, "rows", len(token_ids))
            return PartitionSpec(rows), PartitionSpec(None, rows)

        run = partial(Decoder._hidden_states, taps=taps)
        return call_on_mesh(self.mesh, run, self, token_ids, positions, mask, out=by_rows)

    @partial(jax.jit, static_argnames="taps")
    def _hidden_states(
        self, token_ids: Array, positions: Array | None, documents: Array | None, taps: tuple
    ) -> tuple[Array, Array]:
        rows, length = token_ids.shape
        states = [shard_rows(self.first_stream(token_ids), self.mesh)]
        places = jnp.arange(length) if positions is None else positions
        inputs = self._inputs(token_ids, states[0], places)
        mask_of = functools.cache(lambda window: _block_mask(window, documents, rows, length))
        keys_and_values: list[tuple[Heads, ...]] = []
        for layer, config, own in zip(self.layers, self.config.layers, inputs):
            mask = mask_of(config.window) if config.attention else documents
            shared = () if config.kv_source is None else keys_and_values[config.kv_source]
            x, kv = layer(states[-1], own, mask, shared, mesh=self.mesh)
            states.append(x)
            keys_and_values.append(kv)
        return self.norm(states[-1]), _stack_taps(states, taps)

    def init_cache(
        self,
        num_pages: int,
        page_size: int = PAGE_SIZE,
        implementation: str | None = None,
        *,
        window_pages: int = 0,
        state_slots: int = 1,
    ) -> Cache:
        """The empty state of each layer that has its own. It can be traced.

        With `window_pages`, layers with a window have a pool of that size, and need a batch's
        `window_table`. A recurrent layer keeps `state_slots` states.
        """
        sizes = CacheSizes(num_pages, page_size, window_pages, state_slots)
        options = {"dtype": self.dtype, "implementation": implementation, "mesh": self.mesh}
        with self.on_devices():
            pairs = zip(self.layers, self.config.layers)
            return tuple(
                layer.create_state(sizes, config.window, **options)
                for layer, config in pairs
                if config.kv_source is None
            )

    def forward(
        self,
        token_ids: Int[Array, " T"],
        batch: RaggedBatch,
        cache: Cache,
        *,
        taps: Sequence[int] = (),
    ) -> tuple[Float[Array, "T hidden"], Float[Array, "taps T hidden"], Cache]:
        """Reads flat tokens into the cache. Gives the normed last state and the tapped ones.

        After a batch with trees, the cache needs `layer_state.commit`.
        """
        taps, held = self._checked_taps(taps), list(cache)
        with self.on_devices():
            tokens, size = len(token_ids), round_up(len(token_ids), token_multiple())
            token_ids, batch = pad_tokens(token_ids, size), batch.padded(size)
            # Products skip padding that is zero.
            embedded = jnp.where(batch.valid[:, None], self.first_stream(token_ids), 0)
            states = [constrain(embedded, self.mesh, PartitionSpec())]
            inputs = self._inputs(token_ids, states[0], batch.positions)
            within = functools.cache(batch.windowed)
            for index, (layer, config) in enumerate(zip(self.layers, self.config.layers)):
                own = self.config.state_index(index)
                x, held[own] = layer.forward(
                    states[-1], inputs[index], within(config.window), held[own]
                )
                states.append(constrain(x, self.mesh, PartitionSpec()))
            normed, tapped = self.norm(states[-1]), _stack_taps(states, taps)
            return normed[:tokens], tapped[:, :tokens], tuple(held)

    def _inputs(self, token_ids: Array, stream: Array, positions: Array) -> list[LayerInputs]:
        layers, angles = self.config.layers, functools.cache(lambda rope: rope(positions))
        extras = self.layer_inputs(token_ids, stream) if self.layer_inputs else [None] * len(layers)
        return [
            LayerInputs(layer.attention and angles(layer.attention.rope), extra)
            for layer, extra in zip(layers, extras)
        ]

    def _checked_taps(self, taps: Sequence[int]) -> tuple[int, ...]:
        last = self.config.num_layers
        if not isinstance(taps, Iterable) or any(tap not in range(last + 1) for tap in taps):
            raise ValueError(f"taps is {taps!r}; pass a tuple of integers from 0 to {last}")
        return tuple(map(int, taps))

    def _checked_ids(self, token_ids: Any) -> Any:
        readable = not isinstance(token_ids, jax.core.Tracer) and (
            getattr(token_ids, "is_fully_addressable", True)
        )
        ids = np.asarray(token_ids) if readable else token_ids
        if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(
                f"token_ids is {ids.dtype} of shape {ids.shape}; pass integers [rows, length]"
            )
        vocab, limit = self.config.vocab_size, self.config.rope_limit
        if readable and not 0 <= ids.min() <= ids.max() < vocab:
            raise ValueError(
                f"token_ids run from {ids.min()} to {ids.max()}; the vocabulary is 0 to {vocab - 1}"
            )
        if limit and ids.shape[1] > limit:
            raise ValueError(f"token_ids has {ids.shape[1]} columns; dynamic RoPE ends at {limit}")
        return ids


@partial(jax.jit, static_argnames=("mesh", "cap"))
def apply_head(
    head: Weight,
    hidden: Float[Array, "*tokens width"],
    mesh: Mesh | None = None,
    cap: float | None = None,
) -> Float[Array, "*tokens vocab"]:
    """Float32 logits. With `mesh` they end up whole on each device; a loss leaves them split."""
    if mesh is None:
        return matmul(hidden, head, out_dtype=jnp.float32, cap=cap)
    logits = apply_head(head, hidden.reshape(-1, hidden.shape[-1]), cap=cap)
    # Told only that the logits end up whole, XLA would gather the weights instead.
    split = PartitionSpec(*map(partial(split_axes, mesh), ("rows", "vocab"), logits.shape))
    logits = shard_rows(constrain(logits, mesh, split), mesh)
    return logits.reshape(*hidden.shape[:-1], logits.shape[-1])


def _block_mask(window: int | None, documents: Array | None, rows: int, length: int) -> Any:
    if window is None and documents is None:
        return None  # cuDNN takes causal attention, but no mask.
    rule = attention.causal_mask if window is None else attention.sliding_window_mask(window)
    if documents is None:
        return attention.create_block_mask(rule, None, None, length, length)
    rule = attention.and_masks(rule, attention.document_mask(documents))
    return attention.create_block_mask(rule, rows, None, length, length)


def _stack_taps(states: list[Array], taps: tuple[int, ...]) -> Array:
    return jnp.stack([states[tap] for tap in taps]) if taps else states[0][None][:0]
