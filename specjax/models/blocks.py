"""A decoder's layers. Each makes its own state, and has a pass over that and one over whole rows.

Both passes are jitted on their own, so that layers of one shape are traced once.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from specjax.attention import FlashAttentionConfig, PagedCache, RaggedBatch, flash_attention
from specjax.attention.rotary import Angles, Heads
from specjax.models.config import LayerConfig, ModelConfig
from specjax.models.experts import Hidden, MixtureOfExperts
from specjax.models.layers import MLP, Linear, RMSNorm, parameter
from specjax.models.self_attention import Attention
from specjax.models.sharding import shard_rows
from specjax.models.weights import unwrap
from specjax.recurrent import DeltaNetConfig, DeltaNetWeights, RecurrentState, mix_sequences


class CacheSizes(NamedTuple):
    num_pages: int
    page_size: int
    window_pages: int
    state_slots: int


class LayerInputs(NamedTuple):
    """What a layer gets for each token besides the stream."""

    angles: Any
    extra: Float[Array, "*tokens width"] | None = None


class Layer(nnx.Module):
    """A mixer of tokens and then an MLP or experts, each on the normed stream and added to it."""

    def __init__(self, name: str, config: ModelConfig, layer: LayerConfig) -> None:
        self.input_layernorm = RMSNorm(f"{name}.input_layernorm", config)
        self.post_attention_layernorm = RMSNorm(f"{name}.post_attention_layernorm", config)
        self.mlp: Any = (
            (layer.experts.module or MixtureOfExperts)(f"{name}.mlp", config, layer.experts)
            if layer.experts
            else MLP(f"{name}.mlp", config, layer.intermediate_size, bias=config.mlp_bias)
        )

    def feed_forward(self, x: Hidden, mesh: Mesh | None, batch: RaggedBatch | None) -> Hidden:
        if isinstance(self.mlp, MixtureOfExperts):
            most = batch.most_tokens if batch else None
            return self.mlp(self.post_attention_layernorm(x), residual=x, mesh=mesh, most=most)
        return self.mlp(x, norm=self.post_attention_layernorm, residual=x)


class DecoderLayer(Layer):
    """Its mixer is softmax attention."""

    def __init__(
        self, name: str, config: ModelConfig, layer: LayerConfig, **attention_options: Any
    ) -> None:
        super().__init__(name, config, layer)
        assert layer.attention is not None
        self.self_attn = Attention(
            f"{name}.self_attn", config, layer.attention, owns_kv=layer.owns_kv, **attention_options
        )

    def create_state(self, sizes: CacheSizes, window: int | None, **options: Any) -> PagedCache:
        config, slides = self.self_attn.config, bool(window and sizes.window_pages)
        pages = sizes.window_pages if slides else sizes.num_pages
        shape = pages, sizes.page_size, config.num_kv_heads, config.head_dim
        return replace(PagedCache.create(*shape, **options), slides=slides)

    def finish(
        self,
        x: Hidden,
        attended: Heads,
        mesh: Mesh | None = None,
        batch: RaggedBatch | None = None,
        extra: Array | None = None,
    ) -> Hidden:
        """All that follows attention, on the residual stream `x`."""
        x = self.self_attn.output(attended, residual=x)
        if batch and self.self_attn.config.output_bias:  # Padding is free only while it is zero.
            x = jnp.where(batch.valid[:, None], x, 0)
        return self.feed_forward(x, mesh, batch)

    @jax.jit
    def forward(
        self, x: Hidden, inputs: LayerInputs, batch: RaggedBatch, cache: PagedCache
    ) -> tuple[Hidden, PagedCache]:
        angles: Angles = inputs.angles
        norm = self.input_layernorm
        attended, cache = self.self_attn.over_cache(x, angles, batch, cache, norm=norm)
        return self.finish(x, attended, cache.mesh, batch, inputs.extra), cache

    @partial(jax.jit, static_argnames="mesh")
    def __call__(
        self,
        x: Float[Array, "B T hidden"],
        inputs: LayerInputs,
        mask: Any,
        kv: tuple[Heads, ...] = (),
        mesh: Mesh | None = None,
    ) -> tuple[Float[Array, "B T hidden"], tuple[Heads, ...]]:
        """Causal without a mask. Also gives the K and V that it attended to: its own, or `kv`."""
        scale, sinks = self.self_attn.scoring
        config = FlashAttentionConfig(is_causal=mask is None, scale=scale)

        def attend(q: Heads, *own: Heads) -> Heads:
            nonlocal kv
            kv = own or kv
            return flash_attention(q, kv[0], kv[1], config, mask=mask, sinks=sinks, mesh=mesh)

        attended = self.self_attn(x, inputs.angles, attend, norm=self.input_layernorm)
        return shard_rows(self.finish(x, attended, mesh, None, inputs.extra), mesh), kv


class RecurrentLayer(Layer):
    """Its mixer is a Gated DeltaNet."""

    def __init__(self, name: str, config: ModelConfig, layer: LayerConfig) -> None:
        super().__init__(name, config, layer)
        assert isinstance(layer.mixer, DeltaNetConfig)
        self.config = mixer = layer.mixer
        name, channels, heads = f"{name}.linear_attn", sum(mixer.conv_widths), mixer.value_heads
        split: dict[str, Any] = {"axes": ("heads",), "units": mixer.key_heads}
        widths = zip(("qkv", "z", "b", "a"), (channels, *mixer.widths[3:]))
        outputs = {f"{name}.in_proj_{part}": width for part, width in widths}
        self.in_proj = Linear(outputs, config.hidden_size, sections=mixer.widths, **split)
        conv_shape = channels, 1, mixer.conv_taps
        self.conv = parameter(
            f"{name}.conv1d.weight", *conv_shape, sections=mixer.conv_widths, **split
        )
        self.log_rate, self.step_bias = (
            parameter(f"{name}.{part}", heads, init="zeros", dtype="float32", **split)
            for part in ("A_log", "dt_bias")
        )
        self.norm_scale = parameter(f"{name}.norm.weight", mixer.value_dim, init="ones")
        self.out_proj = Linear(
            {f"{name}.out_proj": config.hidden_size},
            mixer.conv_widths[2],
            axes=("hidden", "heads"),
            units=mixer.key_heads,
        )

    @property
    def weights(self) -> DeltaNetWeights:
        held = self.conv, self.log_rate, self.step_bias, self.norm_scale
        return DeltaNetWeights._make(unwrap(weight.get_value())[0] for weight in held)

    def create_state(self, sizes: CacheSizes, window: None, **options: Any) -> RecurrentState:
        return RecurrentState.create(sizes.state_slots, self.config, **options)

    @jax.jit
    def forward(
        self, x: Hidden, inputs: LayerInputs, batch: RaggedBatch, state: RecurrentState
    ) -> tuple[Hidden, RecurrentState]:
        mixed, state = state.read(self.weights, self.in_proj(x, norm=self.input_layernorm), batch)
        return self.feed_forward(self.out_proj(mixed, residual=x), state.mesh, batch), state

    @partial(jax.jit, static_argnames="mesh")
    def __call__(
        self,
        x: Float[Array, "B T hidden"],
        inputs: LayerInputs,
        documents: Int[Array, "B T"] | None,
        kv: tuple[()] = (),
        mesh: Mesh | None = None,
    ) -> tuple[Float[Array, "B T hidden"], tuple[()]]:
        joined = self.in_proj(x, norm=self.input_layernorm)
        mixed = mix_sequences(self.config, self.weights, joined, documents, mesh)
        return shard_rows(self.feed_forward(self.out_proj(mixed, residual=x), mesh, None), mesh), ()
