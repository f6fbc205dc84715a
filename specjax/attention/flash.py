"""The entry to attention over whole sequences: checks the input and picks a back end."""

import functools
import importlib
from dataclasses import replace
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from specjax import trials
from specjax.attention import backends
from specjax.attention.block_mask import BlockMask, create_block_mask
from specjax.attention.config import FlashAttentionConfig
from specjax.attention.dropout import query_seeds
from specjax.attention.masks import MaskMod, document_mask
from specjax.attention.pattern import Pattern, Settings
from specjax.attention.sharding import head_axes, mesh_of, per_device, row_axes, vary_like
from specjax.attention.softmax import check_sinks, sink_peaks
from specjax.hardware import is_gpu

# Each has `choose_tiles`, `forward` and `backward`, and is imported on first use.
_MODULES = {
    "xla": "specjax.attention.xla",
    "pallas_gpu": "specjax.attention.hopper.flash",
    "pallas_tpu": "specjax.attention.tpu.flash",
}
_DTYPES = ("bfloat16", "float16", "float32")


def flash_attention(
    q: Float[Array, "B Q H D"],
    k: Float[Array, "B KV Hkv D"],
    v: Float[Array, "B KV Hkv D"],
    config: FlashAttentionConfig | None = None,
    *,
    mask: BlockMask | MaskMod | None = None,
    sinks: Float[Array, " H"] | None = None,
    dropout_key: Array | None = None,
    implementation: str | None = None,
    mesh: Mesh | None = None,
) -> Float[Array, "B Q H D"]:
    """Exact attention that never holds the score matrix. A query that sees no key gives zeros.

    Args:
        q: The queries, in bfloat16, float16 or float32.
        k: The keys. Each of their heads serves `H / Hkv` consecutive query heads.
        v: The values.
        config: Causality, scale, dropout and tiles. The default is bidirectional.
        mask: Which pairs attend, in addition to `config.is_causal`. A mask function is made
            into a `BlockMask` on every call, so make one yourself to use it several times.
        sinks: For each query head, an unscaled logit that joins the softmax and has no value.
        dropout_key: A random key, needed if `config.dropout` is not 0.
        implementation: "xla", "cudnn", "pallas_gpu" or "pallas_tpu"; None picks by the device
            and the input. On a CPU the Pallas kernels run in their interpreters.
        mesh: Heads are split over its model axis and rows over the others. The default is the
            mesh that `q` is on.

    Raises:
        ValueError: If the arguments do not fit each other or the forced implementation.
    """
    config = FlashAttentionConfig() if config is None else config
    q, k, v = _arrays("[batch, tokens, heads, head size]", q=q, k=k, v=v)
    _check_inputs(q, k, v, config, dropout_key)
    check_sinks(sinks, q.shape[2])
    mask = _checked_mask(mask, (q.shape[0], q.shape[2], q.shape[1], k.shape[1]))
    name = _choose(implementation, q, k, config, mask, sinks)
    return _attend(q, k, v, sinks, mask, dropout_key, config, name, mesh or mesh_of(q, k, v))


def flex_attention_forward(
    module: Any,
    query: Float[Array, "B H Q D"],
    key: Float[Array, "B Hkv KV D"],
    value: Float[Array, "B Hkv KV D"],
    attention_mask: BlockMask | MaskMod | None,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Float[Array, "B Q H D"], None]:
    """`flash_attention` with the signature of transformers' attention functions.

    Heads come before tokens in the inputs, and after them in the output. `module` and `kwargs`
    are unused, and the second result stands for the weights, which are never built.
    """
    inputs = _arrays("[batch, heads, tokens, head size]", query=query, key=key, value=value)
    q, k, v = (x.swapaxes(1, 2) for x in inputs)
    return flash_attention(q, k, v, FlashAttentionConfig(scale=scaling), mask=attention_mask), None


def _arrays(layout: str, **arrays: Any) -> list[Array]:
    for name, array in arrays.items():
        shape = getattr(array, "shape", None)
        if shape is None or len(shape) != 4 or 0 in shape:
            found = f"is a {type(array).__name__}" if shape is None else f"has shape {shape}"
            raise ValueError(f"{name} {found}; it must be a non-empty array of {layout}.")
    return [jnp.asarray(array) for array in arrays.values()]


def _check_inputs(q: Array, k: Array, v: Array, config: Any, dropout_key: Array | None) -> None:
    shapes = f"q has shape {q.shape}, k {k.shape} and v {v.shape}"
    if k.shape != v.shape:
        raise ValueError(f"{shapes}; k and v must have the same shape.")
    if (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        raise ValueError(f"{shapes}; they must have the same batch size and head size.")
    if q.shape[2] % k.shape[2]:
        raise ValueError(f"{shapes}; q's {q.shape[2]} heads must be a multiple of k's.")
    if not q.dtype == k.dtype == v.dtype or q.dtype.name not in _DTYPES:
        raise ValueError(
            f"q has dtype {q.dtype}, k {k.dtype} and v {v.dtype}; they must share one of {_DTYPES}."
        )
    if not isinstance(config, FlashAttentionConfig):
        raise ValueError(f"config is {config!r}; use a FlashAttentionConfig or None.")
    if config.dropout and not hasattr(dropout_key, "dtype"):
        raise ValueError(
            f"config.dropout is {config.dropout}, so pass a dropout_key from jax.random.key."
        )


def _checked_mask(mask: BlockMask | MaskMod | None, shape: tuple[int, ...]) -> BlockMask | None:
    if mask is None:
        return None
    if not isinstance(mask, BlockMask):
        return create_block_mask(mask, *shape)
    if mask.shape[2:] != shape[2:] or any(n not in (1, m) for n, m in zip(mask.shape, shape)):
        raise ValueError(
            f"mask was made for (B, H, Q_LEN, KV_LEN) = {mask.shape}, but q and k need {shape}, "
            "where B and H may be None."
        )
    return mask


def _choose(
    forced: str | None,
    q: Array,
    k: Array,
    config: FlashAttentionConfig,
    mask: BlockMask | None,
    sinks: Array | None,
) -> str:
    def objection(name: str) -> str | None:
        if name == "cudnn":
            return _cudnn_objection(q, k, config, mask, sinks)
        if name == "xla":
            return None
        setup = name, q.shape[-1], q.dtype
        return (
            backends.kernel_objection(name, q.dtype)
            or backends.size_objection(q.shape[-1], backends.MAX_FLASH_HEAD_DIM)
            or trials.failure(trials.FLASH, setup, functools.partial(_trial, *setup))
        )

    backends.check_name(forced, (*_MODULES, "cudnn"))
    return backends.choose(forced, (backends.native_kernel(), "cudnn"), objection)


def _trial(name: str, head_dim: int, dtype: jnp.dtype, by_kernel: bool) -> list[Array]:
    """Both passes over two documents, with tiles that are full, partial and empty."""
    length, config = 1100, FlashAttentionConfig.causal()
    q, k, v = (trials.draw(i, dtype, 1, length, n, head_dim) for i, n in enumerate((2, 1, 1)))
    documents = document_mask((jnp.arange(length) >= 1030)[None].astype(jnp.int32))
    mask = create_block_mask(documents, 1, None, length, length)
    options = {"config": config, "name": name if by_kernel else "xla", "mesh": None}
    out, pullback = jax.vjp(lambda *qkv: _attend(*qkv, None, mask, None, **options), q, k, v)
    # The gradient of a document's first query is all rounding error, so rows are compared together.
    return [out, *(gradient.ravel() for gradient in pullback(q))]


def _cudnn_objection(
    q: Array, k: Array, config: FlashAttentionConfig, mask: BlockMask | None, sinks: Array | None
) -> str | None:
    if not is_gpu() or not backends.has_cudnn_attention():
        return "it needs an NVIDIA GPU of the Ampere generation or later"
    if q.dtype.itemsize != 2 or q.shape[-1] % 8 or q.shape[-1] > 128:
        return (
            "it takes 16-bit types and head sizes that are multiples of 8 up to 128, "
            f"and found {q.dtype} and {q.shape[-1]}"
        )
    if mask is not None or config.dropout or config.block_size_m or config.block_size_n:
        return "it takes no mask, dropout or block sizes"
    if sinks is not None:
        return "it takes no sinks"
    if config.is_causal and q.shape[1] != k.shape[1]:
        return f"its causal mask needs equal lengths, and found {q.shape[1]} and {k.shape[1]}"
    return None


def _backend(name: str) -> ModuleType:
    return importlib.import_module(_MODULES[name])


@functools.partial(jax.jit, static_argnames=("config", "name", "mesh"))
def _attend(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    mask: BlockMask | None,
    dropout_key: Any,
    config: FlashAttentionConfig,
    name: str,
    mesh: Mesh | None,
) -> Array:
    (batch, q_len, heads, head_dim), kv_len = q.shape, k.shape[1]
    scale = float(config.scale or head_dim**-0.5)
    by_row, by_head = row_axes(mesh, batch), head_axes(mesh, k.shape[2])
    spec = P(by_row, None, by_head)
    if name == "cudnn":
        options: dict[str, Any] = {"scale": scale, "is_causal": config.is_causal}
        cudnn = functools.partial(jax.nn.dot_product_attention, implementation="cudnn", **options)
        return per_device(cudnn, mesh, (spec, spec, spec), spec)(q, k, v)

    block_m, block_n = _backend(name).choose_tiles(config, q_len, kv_len, head_dim, q.dtype)
    settings = Settings(q_len, kv_len, block_m, block_n, config.is_causal, config.dropout, scale)
    seeds = query_seeds(dropout_key, batch, heads, q_len) if config.dropout else None
    rows, head_ids = jnp.arange(batch, dtype=jnp.int32), jnp.arange(heads, dtype=jnp.int32)
    pattern = Pattern(mask, rows, head_ids, seeds, settings)

    def run(q: Array, k: Array, v: Array, sinks: Array | None, pattern: Pattern) -> Array:
        q, k, v, sinks = vary_like((q, k, v, sinks), (q, k, v, sinks, pattern))
        return _differentiable(name, q, k, v, sinks, pattern)

    specs = (spec, spec, spec, P(by_head), _pattern_specs(pattern, by_row, by_head))
    return per_device(run, mesh, specs, spec)(q, k, v, sinks, pattern)


def _pattern_specs(pattern: Pattern, by_row: Any, by_head: Any) -> Pattern:
    specs = jax.tree.map(lambda _: P(), pattern)
    changes: dict[str, Any] = {"rows": P(by_row), "heads": P(by_head)}
    if pattern.seeds is not None:
        changes["seeds"] = P(by_row, by_head)
    if pattern.mask is not None:
        sizes = pattern.mask.blocks.shape
        blocks = P(*(axes if size > 1 else None for axes, size in zip((by_row, by_head), sizes)))
        changes["mask"] = replace(specs.mask, blocks=blocks)
    return replace(specs, **changes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(
    name: str, q: Array, k: Array, v: Array, sinks: Array | None, pattern: Pattern
) -> Array:
    return _forward(name, q, k, v, sinks, pattern)[0]


def _forward(
    name: str, q: Array, k: Array, v: Array, sinks: Array | None, pattern: Pattern
) -> tuple[Array, Any]:
    out, lse = vary_like(_backend(name).forward(q, k, v, pattern), q)
    if sinks is not None:  # The backward kernels learn of them through `out` and `lse` alone.
        of_keys, lse = lse, jnp.logaddexp2(lse, sink_peaks(sinks)[:, None])
        out = (out * jnp.exp2(of_keys - lse).swapaxes(1, 2)[..., None]).astype(out.dtype)
    return out, (q, k, v, sinks, out, lse, pattern)


def _backward(name: str, saved: Any, d_out: Array) -> tuple[Any, ...]:
    q, k, v, sinks, out, lse, pattern = saved
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(axis=-1).swapaxes(1, 2)
    d_qkv = _backend(name).backward(q, k, v, d_out, lse, delta * pattern.settings.scale, pattern)
    d_sinks = None
    if sinks is not None:
        shares = jnp.exp2(sink_peaks(sinks)[:, None] - lse)
        d_sinks = -(shares * delta).sum(axis=(0, 2)).astype(sinks.dtype)
    return *vary_like(d_qkv, q), d_sinks, None


_differentiable.defvjp(_forward, _backward)
