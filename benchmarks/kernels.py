"""The CPU kernels beside XLA and beside the machine's memory bandwidth.

python -m benchmarks.kernels            # about a minute; add --kernels-only to skip the models
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workload import DRAFT_MODEL, TARGET, machine, print_header, print_row
from specjax import load_model
from specjax.attention import PAGE_SIZE, PagedCache, RaggedBatch
from specjax.cpu import LANES
from specjax.cpu.launch import Kernel, launch
from specjax.cpu.memory import empty_on_huge_pages
from specjax.cpu.native import address, at, prefetch
from specjax.cpu.vectors import broadcast, lane_sum, load
from specjax.hardware import compiler_options
from specjax.linear import matmul, prepare_weight

CACHED_TOKENS = 400
LONGEST = 128
ROW_PAGES = -(-(CACHED_TOKENS + LONGEST) // PAGE_SIZE)
_TASK_FLOATS = 1 << 16
_PREFETCH_BYTES = 8192


def seconds(function: Callable[[], Any], repeats: int = 7) -> list[float]:
    """The times of `repeats` calls, after one that compiles."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        jax.block_until_ready(function())
        times.append(time.perf_counter() - start)
    return times[1:]


def milliseconds(function: Callable[[], Any], repeats: int = 7) -> float:
    return 1e3 * statistics.median(seconds(function, repeats))


def _count_tasks(call: Any) -> int:
    return call.tasks


def _sum_part(call: Any, task: int) -> None:
    total = broadcast(0.0)
    for index in range(task * _TASK_FLOATS, (task + 1) * _TASK_FLOATS, 2 * LANES):
        prefetch(address(at(call.x, index)) + _PREFETCH_BYTES, 8 * LANES)
        total += load(call.x, index) + load(call.x, index + LANES)
    call.out[task] = lane_sum(total)


def memory_bandwidth() -> float:
    """Bytes a second that all cores read from 1 GiB on huge pages: the median of 15 passes."""
    host = empty_on_huge_pages((1 << 28,), np.dtype(np.float32))
    host[:] = 1
    x, tasks = jax.device_put(host, jax.devices("cpu")[0]), host.size // _TASK_FLOATS
    out = jax.ShapeDtypeStruct((tasks,), jnp.float32)
    read = jax.jit(lambda x: launch(Kernel(_count_tasks, _sum_part), tasks=tasks, x=x, out=out))
    return host.nbytes / statistics.median(seconds(partial(read, x), 15))


def normal(*shape: int) -> np.ndarray:
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    return (values * shape[-1] ** -0.5).astype(jnp.bfloat16)


def products(row_counts: Sequence[int] = (1, 4, 8, 12, 16, 32, 128)) -> None:
    up, down = normal(8192, 2048), normal(2048, 8192)

    @jax.jit
    def chain(x: jax.Array, weights: list[Any]) -> jax.Array:
        for weight in weights:
            x = matmul(x, weight)
        return x

    forms: dict[str, Callable[[np.ndarray], Any]] = {
        "XLA, bf16": jnp.array,
        "Kernel, bf16": partial(prepare_weight, dtype=jnp.bfloat16),
        "Kernel, int8": partial(prepare_weight, dtype=jnp.bfloat16, quantize="int8"),
    }
    print_header("Products with 403 million weights, ms by rows", ["Form", *map(str, row_counts)])
    for name, prepare in forms.items():
        weights = [prepare(array) for array in [up, down] * 12]
        calls = (partial(chain, normal(rows, 2048), weights) for rows in row_counts)
        print_row(name, *(milliseconds(call, 5) for call in calls))


def one_row(first: Any, count: Any, size: int) -> RaggedBatch:
    return RaggedBatch.causal(
        jnp.array([count]), jnp.array([first]), np.arange(ROW_PAGES)[None], size
    )


@partial(jax.jit, donate_argnums=0)
def filled(cache: PagedCache) -> PagedCache:
    slots = ROW_PAGES * PAGE_SIZE
    heads = normal(slots, cache.kv_heads, cache.head_dim)
    return cache.write(one_row(0, slots, slots), heads, heads)


def attention(token_counts: Sequence[int] = (1, 16, 32, 128)) -> None:
    @jax.jit
    def layers(q: jax.Array, caches: list[PagedCache]) -> jax.Array:
        batch = one_row(CACHED_TOKENS, len(q), len(q))
        for cache in caches:
            q = cache.attend(q, batch)
        return q

    title = f"Attention of 24 layers, 32 heads of 64, {CACHED_TOKENS} cached tokens, ms by queries"
    print_header(title, ["Back end", *map(str, token_counts)])
    for name in "xla", "cpu":
        shape = ROW_PAGES, PAGE_SIZE, 32, 64, jnp.bfloat16
        caches = [filled(PagedCache.create(*shape, implementation=name)) for _ in range(24)]
        calls = (partial(layers, normal(tokens, 32, 64), caches) for tokens in token_counts)
        print_row(name, *(milliseconds(call, 5) for call in calls))


def forward_passes(name: str, quantize: str | None, cases: Sequence[tuple[int, int]]) -> None:
    """Whole passes with logits, several in one loop as the engine runs them."""
    model = load_model(name, dtype="bfloat16", quantize=quantize)
    state = [tuple(map(filled, model.init_cache(ROW_PAGES)))]
    weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(model))

    @partial(jax.jit, static_argnums=2, donate_argnums=1, compiler_options=compiler_options())
    def passes(model: Any, cache: Any, size: int, live: int, count: int) -> Any:
        def one(_: Any, carry: Any) -> Any:
            ids, cache = carry
            normed, _, cache = model.forward(ids, one_row(CACHED_TOKENS, live, size), cache)
            logits = model.logits(normed if size < LONGEST else normed[-1:])
            return ids + (logits[0, 0] > 0), cache

        return jax.lax.fori_loop(0, count, one, (jnp.arange(size) + 1000, cache))[1]

    def run(size: int, live: int, count: int) -> Any:
        state.append(passes(model, state.pop(), size, live, count))
        return state

    for live, size in cases:
        count = 1 if size == LONGEST else max(3, int(4e9) // weight_bytes)
        each = milliseconds(partial(run, size, live, count), 5) / count
        read, bandwidth = weight_bytes / each / 1e6, memory_bandwidth() / 1e9
        cells = f"{live} of {size}", each, round(1e3 * live / each), read, bandwidth
        print_row(name.split("/")[-1], quantize or "bf16", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels-only", action="store_true")
    kernels_only = parser.parse_args().kernels_only
    print(f"{machine()}; memory bandwidth {memory_bandwidth() / 1e9:.1f} GB/s")
    products()
    attention()
    if kernels_only:
        return
    columns = ["Model", "Weights", "Live tokens", "ms", "Tokens/s", "Weights GB/s", "Memory GB/s"]
    print_header(f"Forward passes after {CACHED_TOKENS} cached tokens", columns)
    forward_passes(TARGET, None, [(1, 1), (8, 16), (16, 16), (16, 32), (32, 32), (128, 128)])
    forward_passes(TARGET, "int8", [(1, 1), (8, 8)])
    forward_passes(DRAFT_MODEL, "int8", [(1, 4), (4, 4), (8, 8)])


if __name__ == "__main__":
    main()
