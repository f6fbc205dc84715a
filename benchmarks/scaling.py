"""Time per token and peak memory with ten times the prompts, or ten times `max_length`."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import specjax
from benchmarks.workload import Workload, arguments, machine, print_header, print_row

BATCH_SIZE, NEW_TOKENS, MAX_LENGTH = 4, 48, 800


def measure(model: str, prompts: list[list[int]], max_length: int) -> tuple[float, float]:
    engine = specjax.load(model, max_length=max_length, batch_size=BATCH_SIZE)
    engine.generate([[1]] * BATCH_SIZE, max_new_tokens=3, ignore_eos=True)
    started = time.perf_counter()
    engine.generate(prompts, max_new_tokens=NEW_TOKENS, ignore_eos=True)
    milliseconds = 1e3 * (time.perf_counter() - started) / (len(prompts) * NEW_TOKENS)
    return milliseconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--prompts", type=int, default=8)
    args = parser.parse_args()
    many = Workload(args.model, args.files).mixed(10 * args.prompts, longest=80)
    few = many[::10]
    print_header(f"Scaling on {machine()}", ["Prompts", "max_length", "ms/token", "Peak GiB"])
    for prompts, max_length in ((few, MAX_LENGTH), (many, MAX_LENGTH), (few, 10 * MAX_LENGTH)):
        # A process each, since a peak cannot be reset.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result = process.submit(measure, args.model, prompts, max_length).result()
        print_row(len(prompts), max_length, *result)


if __name__ == "__main__":
    main()
