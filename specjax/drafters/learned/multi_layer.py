"""Multi-layer EAGLE (MTP). Step k at row t reads token t + 1 + k, and step k - 1's output at t."""

from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from specjax.attention.rotary import Heads
from specjax.drafters.learned.attending import attend_packed, layer_masks
from specjax.drafters.learned.config import DrafterConfig
from specjax.drafters.learned.eagle3 import sees_earlier_row
from specjax.drafters.learned.network import (
    Attend,
    ChainNetwork,
    ChainStart,
    Documents,
    Hidden,
    Rows,
    norm_of,
)
from specjax.models import Decoder, DecoderLayer, Linear


class StepModule(DecoderLayer):
    """A decoder layer between a projection of token and state, and a norm for the head."""

    def __init__(self, config: DrafterConfig, index: int) -> None:
        name, decoder = f"mtp_layers.{index}", config.decoder
        super().__init__(name, decoder, decoder.layers[index], separate_query=True)
        self.token_layernorm = norm_of(config, f"{name}.token_layernorm")
        self.hidden_layernorm = norm_of(config, f"{name}.hidden_layernorm")
        width = decoder.hidden_size
        self.input_proj = Linear({f"{name}.input_proj": width}, 2 * width)
        self.final_layernorm = norm_of(config, f"{name}.final_layernorm")


class MultiLayerNetwork(ChainNetwork):
    """Each step has its own keys and values, also where steps share a module."""

    def __init__(self, config: DrafterConfig, draft_token_ids: Int[Array, " Vd"] | None) -> None:
        super().__init__(config, draft_token_ids)
        self.mtp_layers = nnx.List(StepModule(config, i) for i in range(config.decoder.num_layers))

    def module_of(self, step: int) -> int:
        return step % len(self.mtp_layers)

    def __call__(
        self,
        step: int,
        embedded: Hidden,
        hidden: Hidden,
        positions: Int[Array, "*tokens"],
        attend: Attend,
        mesh: Mesh | None = None,
    ) -> tuple[Hidden, Hidden]:
        """One step: the head's input, and the next step's. `attend` gets the step as its layer."""
        module = self.mtp_layers[self.module_of(step)]
        both = [module.token_layernorm(embedded), module.hidden_layernorm(hidden)]
        hidden = module.input_proj(jnp.concatenate(both, axis=-1))
        angles = self.config.decoder.attention.rope(positions)
        norm, attend_here = module.input_layernorm, partial(attend, step)
        hidden = module.finish(
            hidden, module.self_attn(hidden, angles, attend_here, norm=norm), mesh
        )
        normed = module.final_layernorm(hidden)
        return normed, normed if self.config.norm_output else hidden

    def start_chains(self, target: Decoder, docs: Documents, steps: int) -> ChainStart:
        """Each step attends to the same step of other rows, so all rows run all steps here."""
        rows, length = docs.token_ids.shape
        masks = layer_masks(self.config, partial(sees_earlier_row, docs), rows, length, length)

        def attend(step: int, q: Heads, k: Heads, v: Heads) -> Heads:
            return attend_packed(q, k, v, masks[self.module_of(step)])

        [hidden], outputs = self.features(target, docs.tapped), []
        for step in range(steps):
            embedded = self.embed(target, docs.tokens_ahead(step + 1), True)
            output, hidden = self(step, embedded, hidden, docs.positions, attend, target.mesh)
            outputs.append(output)
        return ChainStart(jnp.stack(outputs, axis=2), ())

    def run_chains(
        self, target: Decoder, docs: Documents, start: ChainStart, rows: Rows, steps: int
    ) -> Float[Array, "B rows steps hidden"]:
        return start.by_row
