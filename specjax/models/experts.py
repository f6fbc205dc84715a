"""A mixture of experts whose cost follows the routes taken."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.attention.ragged import pad_tokens
from specjax.attention.sharding import per_device
from specjax.linear import Weight, routed_mlp
from specjax.models.config import ExpertConfig, ModelConfig
from specjax.models.layers import Linear
from specjax.models.sharding import split_axes

Hidden = Float[Array, "*tokens hidden"]


class MixtureOfExperts(nnx.Module):
    """Sends each token to its best experts. None is dropped, so rows never affect each other."""

    def __init__(
        self,
        name: str,
        config: ModelConfig,
        experts: ExpertConfig,
        router: str = "gate",
        **router_options: Any,
    ) -> None:
        hidden, width, count = config.hidden_size, experts.width, experts.count
        self.router = Linear(
            {f"{name}.{router}": count}, hidden, form="unquantized_matrix", **router_options
        )
        expert = f"{name}.experts.{{}}"
        gate_up = {f"{expert}.gate_proj": width, f"{expert}.up_proj": width}
        self.gate_up_proj = Linear(gate_up, hidden, experts=count)
        self.down_proj = Linear({f"{expert}.down_proj": hidden}, width, experts=count)
        self.config, self.activation = experts, config.activation

    def __call__(
        self, x: Hidden, *, residual: Hidden, mesh: Mesh | None, most: int | None = None
    ) -> Hidden:
        """Tokens past the first `most` are padding, and get no room among the routes."""
        mixed = self.mix(x, self.router_logits(x), mesh, most)
        return self.add_shared(x, (residual + mixed).astype(x.dtype))

    def router_logits(self, x: Hidden) -> Float[Array, "*tokens experts"]:
        return self.router(x, out_dtype=jnp.float32)

    def add_shared(self, x: Hidden, total: Hidden) -> Hidden:
        """Adds what a family's experts for every token give."""
        return total

    def weights(self, dtype: DTypeLike) -> tuple[Any, ...]:
        """What `apply` gets, each with a first axis of experts."""
        return self.gate_up_proj.matrix(dtype), self.down_proj.matrix(dtype)

    def apply(
        self, x: Hidden, chosen: Int[Array, "tokens k"], *weights: Weight
    ) -> Float[Array, "tokens k hidden"]:
        """The outputs of the experts that one device holds. -1 gives any value."""
        return routed_mlp(x, chosen, weights[0], weights[1], self.activation)

    def mix(self, x: Hidden, logits: Array, mesh: Mesh | None, most: int | None) -> Hidden:
        """The weighted sum of each token's best experts, in float32."""
        tokens, logits = (array.reshape(-1, array.shape[-1]) for array in (x, logits))
        shares, chosen = jax.lax.top_k(jax.nn.softmax(logits[:most]), self.config.top_k)
        if self.config.renormalize:
            shares /= shares.sum(axis=-1, keepdims=True)
        # Padding is all zeros, and need not read any expert's weights.
        chosen = jnp.where(jnp.any(tokens[:most] != 0, axis=-1, keepdims=True), chosen, -1)
        axes = split_axes(mesh, "experts", self.config.count)

        def mix_own(x: Array, chosen: Array, shares: Array, weights: Any) -> Array:
            count = weights[0].shape[0]
            chosen -= 0 if axes is None else jax.lax.axis_index(axes) * count
            present = (chosen >= 0) & (chosen < count)
            by_token = self.apply(x, jnp.where(present, chosen, -1), *weights)
            total = jnp.where(present[..., None], by_token * shares[..., None], 0).sum(axis=1)
            return total if axes is None else jax.lax.psum(total, axes)

        # Each device runs the experts that it holds, where XLA would gather their weights.
        rows = PartitionSpec(split_axes(mesh, "rows", len(chosen)))
        run = per_device(mix_own, mesh, (rows, rows, rows, PartitionSpec(axes)), rows)
        mixed = run(tokens[:most], chosen, shares, self.weights(x.dtype))
        return pad_tokens(mixed, len(tokens)).reshape(x.shape)
