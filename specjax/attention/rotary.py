"""What lies between a layer's QKV product and attention: RoPE (Su et al., 2021) and QK-norm."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.tree_util import register_dataclass
from jaxtyping import Array, Float

from specjax.linear.dense import Norm, rms_norm

Heads = Float[Array, "*tokens heads dim"]


class Angles(NamedTuple):
    """The rotation at each token's position. It turns a head's first `2 * half` channels."""

    cos: Float[Array, "*tokens half"]
    sin: Float[Array, "*tokens half"]

    def rotate(self, x: Heads) -> Heads:
        by_head = Angles(self.cos[..., None, :], self.sin[..., None, :])
        pieces = lax.split(x, self.piece_sizes(x.shape[-1]), x.ndim - 1)
        return jnp.concatenate(by_head.rotate_pieces(*pieces), axis=-1)

    def piece_sizes(self, dim: int) -> tuple[int, ...]:
        """The two runs of a head's channels that turn together, and then the rest, if any."""
        half = self.cos.shape[-1]
        return (half, half) if 2 * half == dim else (half, half, dim - 2 * half)

    def rotate_pieces(self, first: Array, second: Array, *rest: Array) -> list[Array]:
        """Elementwise, so that it runs in XLA and in a kernel."""
        a, b = first.astype(jnp.float32), second.astype(jnp.float32)
        rotated = a * self.cos - b * self.sin, b * self.cos + a * self.sin
        return [*(half.astype(first.dtype) for half in rotated), *rest]


@register_dataclass
@dataclass(frozen=True)
class Rotation:
    """What a layer does to its queries, or to its keys. With `norm_scale` that includes a norm."""

    angles: Angles
    norm_scale: Float[Array, " dim"] | None
    eps: float = field(metadata={"static": True})
    norm_after_rope: bool = field(metadata={"static": True})
    norm_offset: float | None = field(default=None, metadata={"static": True})

    def __call__(self, x: Heads) -> Heads:
        if self.norm_scale is None:
            return self.angles.rotate(x)
        norm = Norm(self.norm_scale, self.eps, self.norm_offset)
        if self.norm_after_rope:
            return rms_norm(self.angles.rotate(x), norm)
        return self.angles.rotate(rms_norm(x, norm))


@register_dataclass
@dataclass(frozen=True)
class Projection:
    """The QKV product as it was written, from which one kernel can prepare all three."""

    joined: Float[Array, "*tokens runs heads dim"]
    """A run is one device's query heads, then its key heads, then its value heads."""
    rotate_query: Rotation
    rotate_key: Rotation
    kv_heads: int = field(metadata={"static": True})
    """Of one run."""

    @property
    def query_heads(self) -> int:
        """Of all runs."""
        runs, heads = self.joined.shape[-3:-1]
        return runs * (heads - 2 * self.kv_heads)

    def heads(self) -> tuple[Heads, Heads, Heads]:
        """Q, K and V, ready to attend and to be cached."""
        *tokens, _, heads, dim = self.joined.shape
        sizes = heads - 2 * self.kv_heads, self.kv_heads, self.kv_heads
        parts = lax.split(self.joined, sizes, self.joined.ndim - 2)
        q, k, v = (part.reshape(*tokens, -1, dim) for part in parts)
        return self.rotate_query(q), self.rotate_key(k), v
