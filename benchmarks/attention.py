"""Attention beside XLA, cuDNN, JAX's own Pallas kernels and torch, on the device at hand.

python -m benchmarks.attention [--torch-python PYTHON] [--toy]
"""

import argparse
import json
import os
import resource
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.attention_cases import Case, cases
from benchmarks.timing import attempt, milliseconds
from benchmarks.workload import machine, print_header, print_row
from specjax.attention import (
    PAGE_SIZE,
    FlashAttentionConfig,
    PagedCache,
    RaggedBatch,
    create_block_mask,
    flash_attention,
)
from specjax.hardware import hardware

Attention = Callable[..., jax.Array]
DENSE_SCORE_BYTES = 2**33
LAYERS = 8


def ours(case: Case, config: FlashAttentionConfig | None = None) -> tuple[Attention, Any]:
    """Each system is a function of q, k, v and a mask, and that mask."""
    if case.mask == "causal":
        config, mask = config or FlashAttentionConfig.causal(), None
    else:
        mask = create_block_mask(case.mask_mod(jnp.asarray), None, None, case.q_len, case.kv_len)
    return lambda q, k, v, mask: flash_attention(q, k, v, config, mask=mask), mask


def dense_mask(case: Case) -> jax.Array:
    queries, keys = jnp.arange(case.q_len)[:, None], jnp.arange(case.kv_len)
    return case.mask_mod(jnp.asarray)(0, 0, queries, keys)


def dot_product(implementation: str, case: Case) -> tuple[Attention, Any]:
    if implementation == "xla" and 4 * case.heads * case.q_len * case.kv_len > DENSE_SCORE_BYTES:
        raise MemoryError
    causal = case.mask == "causal"
    attention = partial(
        jax.nn.dot_product_attention, implementation=implementation, is_causal=causal
    )
    mask = None if causal else dense_mask(case)[None, None]
    return lambda q, k, v, mask: attention(q, k, v, mask=mask), mask


def jax_mosaic_gpu(case: Case) -> tuple[Attention, Any]:
    """It has a causal forward pass only, and takes float16."""
    from jax.experimental.pallas.ops.gpu import attention_mgpu

    config = attention_mgpu.TuningConfig(64, 128, max_concurrent_steps=2, causal=True)
    return lambda q, k, v, _: attention_mgpu.attention(q, k, v, config), None


def jax_splash(case: Case) -> tuple[Attention, Any]:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    causal = case.mask == "causal"
    shape = (case.q_len, case.kv_len)
    mask = splash.CausalMask(shape) if causal else splash.NumpyMask(np.asarray(dense_mask(case)))
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * case.heads),
        block_sizes=splash.BlockSizes(*[min(512, case.q_len)] * 8),
    )

    def attention(q: jax.Array, k: jax.Array, v: jax.Array, kernel: Any) -> jax.Array:
        by_head = (x[0].swapaxes(0, 1) for x in (q * case.head_dim**-0.5, k, v))
        return kernel(*by_head).swapaxes(0, 1)[None]

    return attention, kernel


def systems(case: Case) -> dict[str, Callable[[Case], Any]]:
    found: dict[str, Callable[[Case], Any]] = {"specjax": ours}
    if case.mask == "causal":
        found["specjax, long_sequence"] = partial(ours, config=FlashAttentionConfig.long_sequence())
    found["jax.nn, XLA"] = partial(dot_product, "xla")
    if hardware() in ("hopper", "gpu"):
        found["jax.nn, cuDNN"] = partial(dot_product, "cudnn")
    if hardware() == "hopper" and case.mask == "causal":
        found["JAX's Mosaic GPU kernel"] = jax_mosaic_gpu
    if hardware() == "tpu":
        found["JAX's splash attention"] = jax_splash
    return found


def with_gradients(attention: Attention, q: Any, k: Any, v: Any, mask: Any) -> Any:
    out, pullback = jax.vjp(lambda *qkv: attention(*qkv, mask), q, k, v)
    return pullback(out)


def measure(build: Callable[[Case], Any], case: Case, backward: bool) -> float:
    attention, mask = build(case)
    dtype = "float16" if build is jax_mosaic_gpu else case.dtype
    inputs = [jnp.asarray(x, dtype) for x in case.inputs()]
    function = jax.jit(partial(with_gradients, attention) if backward else attention)
    return milliseconds(lambda: function(*inputs, mask), jax.block_until_ready)


def whole_sequences(size: str, torch_results: dict[str, Any]) -> None:
    columns = ["Case", "System", "Forward, ms", "TFLOP/s", "Forward and backward, ms"]
    print_header("Whole sequences (TFLOP/s counts the pairs that attend)", columns)
    for case in cases(size):
        flops = 4 * case.heads * case.head_dim * int(dense_mask(case).sum())
        times = {
            name: [attempt(partial(measure, build, case, backward)) for backward in (False, True)]
            for name, build in systems(case).items()
        }
        for name, (forward, both) in (times | torch_results.get(str(case), {})).items():
            rate = flops / forward / 1e9 if isinstance(forward, float) else ""
            print_row(case, name, forward, rate, both)


def verification(rows: int, length: int, nodes: int, layers: int) -> tuple[float, float]:
    """Milliseconds per layer, and GB/s of cache read, with Llama-3.1-8B's heads."""
    pages, tokens = -(-(length + nodes) // PAGE_SIZE), rows * nodes
    table = np.random.default_rng(0).permutation(rows * pages).reshape(rows, pages)
    lengths, key = np.full(rows, length), jax.random.key(0)
    ancestors = np.tile(np.tri(nodes, dtype=bool), (rows, 1))
    batch = RaggedBatch.causal(np.full(rows, nodes), lengths, table, tokens)
    batch = jax.device_put(batch.with_tree(lengths, batch.positions, ancestors))

    @jax.jit
    def filled() -> PagedCache:
        whole = RaggedBatch.causal(lengths + nodes, 0 * lengths, table, rows * (length + nodes))
        x = jax.random.normal(key, (len(whole.rows), 8, 128), jnp.bfloat16)
        return PagedCache.create(rows * pages, PAGE_SIZE, 8, 128, x.dtype).write(whole, x, x)

    @jax.jit
    def attend(q: jax.Array, caches: list[PagedCache], batch: RaggedBatch) -> jax.Array:
        for cache in caches:  # Each has its own pool, so none is served from the device's cache.
            q = cache.attend(q, batch)
        return q

    q = jax.random.normal(key, (tokens, 32, 128), jnp.bfloat16)
    caches = [filled() for _ in range(layers)]
    time = milliseconds(lambda: attend(q, caches, batch), jax.block_until_ready) / layers
    return time, rows * (length + nodes) * 8 * 128 * 2 * 2 / time / 1e6


def peak_memory(length: int) -> float:
    """The process's peak in GiB after a causal forward and backward pass at 8 heads of 64."""
    case = Case("causal", length, 8, 8, 64, "float32")
    attention, mask = ours(case)
    jax.block_until_ready(jax.jit(partial(with_gradients, attention))(*case.inputs(), mask))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2 ** (30 if sys.platform == "darwin" else 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", help="a Python that has torch, to time it too")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, to check the benchmark")
    args = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Leaves torch some memory.
    on_cpu = hardware() == "cpu"
    size = "toy" if args.toy else "cpu" if on_cpu else "accelerator"
    print(f"{machine()}, jax {jax.__version__}")
    if on_cpu:  # First, while the peak is still its own.
        length = 256 if args.toy else 16384
        print(f"\nPeak memory with gradients at {length} tokens: {peak_memory(length):.2f} GiB")
    torch_results = {}
    if args.torch_python:
        command = [args.torch_python, "-m", "benchmarks.attention_peer", size]
        torch_results = json.loads(subprocess.check_output(command).splitlines()[-1])
    whole_sequences(size, torch_results)

    print_header("Verification over the paged cache", ["Rows", "Cached", "Nodes", "ms", "GB/s"])
    shapes = [(1, 4096, 16), (1, 32768, 16), (8, 8192, 32), (32, 4096, 8), (128, 2048, 1)]
    for shape in {"toy": [(2, 100, 4)], "cpu": shapes[:1]}.get(size, shapes):
        print_row(*shape, *verification(*shape, layers=2 if on_cpu else LAYERS))


if __name__ == "__main__":
    main()
