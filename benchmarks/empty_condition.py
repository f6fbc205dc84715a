"""Whether a loop in a CUDA graph goes wrong if its condition compiles to no kernel.

If that is the cause, a "bare" carried flag gives a wrong count or never ends, and a "computed"
condition is right. Only the latter can fail the run.
"""

import argparse
import multiprocessing

import jax
import jax.numpy as jnp

from benchmarks.workload import print_header, print_row

TRIPS, RUNS = 200, 50
CONDITIONS = {"computed": lambda carry, n: carry[0] < n, "bare": lambda carry, _: carry[2]}
CAPTURE_LOOPS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,WHILE",
    "xla_gpu_graph_min_graph_size": 1,
}


def counts(condition: str, size: int) -> list[int]:
    """The different trip counts of many runs of one loop."""

    def loop(x: jax.Array, n: jax.Array) -> jax.Array:
        def body(carry: tuple) -> tuple:
            i, x, _ = carry
            x = jnp.tanh(x @ x)
            i = i + 1 + jnp.isnan(x.sum())  # So that the flag is written late in the body.
            return i, x, i < n

        start = jnp.int32(0), x, n > 0
        return jax.lax.while_loop(lambda carry: CONDITIONS[condition](carry, n), body, start)[0]

    run = jax.jit(loop, compiler_options=CAPTURE_LOOPS)
    return sorted({int(run(jnp.eye(size), jnp.int32(TRIPS))) for _ in range(RUNS)})


def outcome(condition: str, size: int, seconds: float) -> list[int] | str:
    with multiprocessing.get_context("spawn").Pool(1) as process:
        try:
            return process.apply_async(counts, (condition, size)).get(seconds)
        except multiprocessing.TimeoutError:
            return f"no result in {seconds:.0f} s"
        except Exception as error:
            return f"fails ({str(error).partition(chr(10))[0]})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="of the matrix in the loop")
    parser.add_argument("--seconds", type=float, default=60, help="for each condition")
    args = parser.parse_args()
    print_header(f"A loop of {TRIPS} trips in a CUDA graph", ["Condition", "Trips counted"])
    found = {}
    for condition in CONDITIONS:
        found[condition] = outcome(condition, args.size, args.seconds)
        print_row(condition, found[condition])
    raise SystemExit(found["computed"] != [TRIPS])


if __name__ == "__main__":
    main()
