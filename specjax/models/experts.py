"""A mixture of experts whose cost follows the routes taken."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from specjax.attention.ragged import pad_tokens
from specjax.attention.sharding import per_device
from specjax.linear import Weight, routed_mlp
from specjax.models.config import ExpertConfig, ModelConfig
from specjax.models.layers import MLP, Linear
from specjax.models.sharding import split_axes


class MixtureOfExperts(nnx.Module):
    """Sends each token to its best experts. None is dropped, so rows never affect each other."""

    def __init__(self, name: str, config: ModelConfig, experts: ExpertConfig) -> None:
        hidden, width, count = config.hidden_size, experts.width, experts.count
        router = "gate.wg" if config.is_hunyuan else "gate"
        self.router_dtype = "float32" if config.is_hunyuan else None
        self.router = Linear(
            {f"{name}.{router}": count}, hidden, form="unquantized_matrix", dtype=self.router_dtype
        )
        expert = f"{name}.experts.{{}}"
        gate_up = {f"{expert}.gate_proj": width, f"{expert}.up_proj": width}
        self.gate_up_proj = Linear(gate_up, hidden, experts=count)
        self.down_proj = Linear({f"{expert}.down_proj": hidden}, width, experts=count)
        shared = experts.shared_width
        self.shared_mlp = MLP(f"{name}.shared_mlp", hidden, shared) if shared else None
        self.config = experts

    def __call__(
        self,
        x: Float[Array, "*tokens hidden"],
        *,
        residual: Float[Array, "*tokens hidden"],
        mesh: Mesh | None,
        most: int | None = None,
    ) -> Float[Array, "*tokens hidden"]:
        """Tokens past the first `most` are padding, and get no room among the routes."""
        tokens = x.reshape(-1, x.shape[-1])
        weights = self.gate_up_proj.matrix(x.dtype), self.down_proj.matrix(x.dtype)
        live, chosen, shares = (array[:most] for array in (tokens, *self.route(tokens)))
        mixed = pad_tokens(_mix_on_mesh(mesh, live, chosen, shares, *weights), len(tokens))
        y = (residual + mixed.reshape(x.shape)).astype(x.dtype)
        return y if self.shared_mlp is None else self.shared_mlp(x, residual=y)

    def route(
        self, x: Float[Array, "tokens hidden"]
    ) -> tuple[Int[Array, "tokens k"], Float[Array, "tokens k"]]:
        """Each token's experts and their shares of its output."""
        logits = self.router(x.astype(self.router_dtype or x.dtype), out_dtype=jnp.float32)
        shares, chosen = jax.lax.top_k(jax.nn.softmax(logits), self.config.top_k)
        if self.config.renormalize:
            shares /= shares.sum(axis=-1, keepdims=True)
        # Padding is all zeros, and so is any expert's answer to it: it need not read their weights.
        return jnp.where(jnp.any(x != 0, axis=-1, keepdims=True), chosen, -1), shares


def _mix_on_mesh(
    mesh: Mesh | None,
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens k"],
    shares: Float[Array, "tokens k"],
    gate_up: Weight,
    down: Weight,
) -> Float[Array, "tokens hidden"]:
    """Lets each device run the experts that it holds, where XLA would gather their weights."""
    axes = split_axes(mesh, "experts", down.shape[0])
    rows, experts = PartitionSpec(split_axes(mesh, "rows", len(x))), PartitionSpec(axes)

    def mix_locally(x: Array, chosen: Array, shares: Array, gate_up: Weight, down: Weight) -> Array:
        if axes is None:
            return _mix(x, chosen, shares, gate_up, down)
        first = jax.lax.axis_index(axes) * down.shape[0]
        return jax.lax.psum(_mix(x, chosen - first, shares, gate_up, down), axes)

    mix = per_device(mix_locally, mesh, (rows, rows, rows, experts, experts), rows)
    return mix(x, chosen, shares, gate_up, down)


def _mix(
    x: Float[Array, "tokens hidden"],
    chosen: Int[Array, "tokens k"],
    shares: Float[Array, "tokens k"],
    gate_up: Weight,
    down: Weight,
) -> Float[Array, "tokens hidden"]:
    """The weighted sum of the chosen experts, in float32. Those out of range add nothing."""
    present = (chosen >= 0) & (chosen < down.shape[0])
    by_token = routed_mlp(x, jnp.where(present, chosen, -1), gate_up, down)
    return jnp.where(present[..., None], by_token * shares[..., None], 0).sum(axis=1)
