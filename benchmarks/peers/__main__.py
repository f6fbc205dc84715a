"""Times specjax, llama.cpp and transformers on the same bf16 weights and prompts, in one run."""

import argparse
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path

import specjax
from benchmarks.kernels import memory_bandwidth
from benchmarks.peers import systems
from benchmarks.peers.systems import Answer, Job, Run, speed, step_length
from benchmarks.workload import Workload, arguments, machine, print_header, print_row

System = Callable[[Job], AbstractContextManager[Run]]

GREEDY = (
    "specjax, plain",
    "specjax, lookup",
    "specjax, draft model",
    "specjax, draft model and lookup",
    "llama.cpp, plain",
    "llama.cpp, n-gram",
    "llama.cpp, 2-gram",
    "llama.cpp, draft model and n-gram",
    "llama.cpp, draft model and n-gram, -fa off",
    "llama.cpp, draft model and n-gram, F16",
    "llama.cpp, draft model and n-gram, F16, -fa off",
    "transformers, plain",
    "transformers, prompt lookup",
    "transformers, draft model",
)
SAMPLED = (
    "specjax, draft model and lookup",
    "llama.cpp, draft model and n-gram",
    "llama.cpp, sampled draft model",
    "transformers, draft model",
)
BATCHED = ("specjax, lookup", "llama.cpp, 16 slots", "llama.cpp, 64 slots", "transformers, plain")
PREFILL = ("specjax, plain", "specjax, lookup", "llama.cpp, plain", "transformers, plain")


def all_systems(args: argparse.Namespace, folder: Path) -> dict[str, System]:
    @cache
    def as_gguf(model: str, matrices: str) -> Path:
        path = folder / f"{matrices}.gguf"
        subprocess.run(
            [args.peer_python, systems.HERE / "to_gguf.py", model, path, matrices], check=True
        )
        return path

    ours = partial(partial, systems.specjax_system, specjax.load_model(args.model))

    def llama(options: str = "", slots: int = 1, matrices: str = "BF16") -> System:
        def start(warm_up: Job) -> AbstractContextManager[Run]:
            sizes = ["-np", slots, "-c", 2048 + 512 * slots, "--kv-unified", "--cache-ram", 0]
            # Like specjax, llama.cpp drafts with 8-bit weights.
            drafts = ["-md", as_gguf(args.draft_model, "Q8_0")] if "draft-simple" in options else []
            command = ["-m", as_gguf(args.model, matrices), *sizes, *drafts, *options.split()]
            return systems.llama_cpp_system(args.llama_server, command, warm_up)

        return start

    def transformers(**options: object) -> System:
        options |= {"model": args.model, "dtype": args.transformers_dtype}
        return partial(systems.transformers_system, args.peer_python, options)

    ngram = "--spec-ngram-simple-size-n {} --spec-ngram-simple-size-m {}".format
    chain = f"--spec-draft-n-max {args.llama_drafts} --spec-draft-p-min {args.llama_p_min}"
    lookup = {n: f"--spec-type ngram-simple {ngram(n, min(args.llama_drafts, 5))}" for n in (2, 3)}
    both = f"--spec-type ngram-simple,draft-simple {ngram(4, args.llama_drafts)} {chain}"
    return {
        "specjax, plain": ours(None),
        "specjax, lookup": ours("lookup"),
        "specjax, draft model": ours(args.draft_model),
        "specjax, draft model and lookup": ours([args.draft_model, "lookup"]),
        "llama.cpp, plain": llama(),
        "llama.cpp, n-gram": llama(lookup[3]),
        "llama.cpp, 2-gram": llama(lookup[2]),
        "llama.cpp, draft model and n-gram": llama(both),
        "llama.cpp, draft model and n-gram, -fa off": llama(f"{both} -fa off"),
        "llama.cpp, draft model and n-gram, F16": llama(both, matrices="F16"),
        "llama.cpp, draft model and n-gram, F16, -fa off": llama(f"{both} -fa off", matrices="F16"),
        "llama.cpp, sampled draft model": llama(
            f"--spec-type draft-simple --spec-draft-sampling probabilistic {chain}"
        ),
        "llama.cpp, 16 slots": llama(slots=16),
        "llama.cpp, 64 slots": llama(slots=64),
        "transformers, plain": transformers(),
        "transformers, prompt lookup": transformers(prompt_lookup_num_tokens=10),
        "transformers, draft model": transformers(assistant_model=args.draft_model),
    }


class Comparison:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self._args, self._systems = args, all_systems(args, folder)
        self._workload = Workload(args.model, args.files)
        self._tasks, prompts = zip(*self._workload.spread(args.per_task))
        self._single = Job(list(prompts), args.tokens)

    def greedy(self) -> None:
        tasks = list(dict.fromkeys(self._tasks))
        columns = ["System", "Tokens/s", "Tokens/step", "Same tokens", "Total s", *tasks]
        print_header("Batch 1, greedy", columns)
        first = None
        for name, answers, seconds in self._run(GREEDY, self._single):
            first = first or answers
            same = sum(a.token_ids == b.token_ids for a, b in zip(answers, first))
            by_task = ([a for a, t in zip(answers, self._tasks) if t == task] for task in tasks)
            summary = speed(answers), step_length(answers), f"{same}/{len(answers)}", seconds
            print_row(name, *summary, *map(speed, by_task))

    def sampled(self) -> None:
        print_header("Batch 1, temperature 0.8", ["System", "Seed", "Tokens/s", "Tokens/step"])
        for names, seed in ((SAMPLED[:1], None), (SAMPLED, 1)):
            job = replace(self._single, temperature=0.8, seed=seed)
            for name, answers, _ in self._run(names, job):
                print_row(name, seed, speed(answers), step_length(answers))

    def batched(self) -> None:
        prompts = self._workload.mixed(self._args.batch, self._args.batch_longest)
        job = Job(prompts, self._args.batch_tokens, together=True)
        title = f"{len(job.prompts)} prompts at once, {sum(map(len, job.prompts))} prompt tokens"
        print_header(title, ["System", "Total s", "New tokens"])
        for name, answers, seconds in self._run(BATCHED, job):
            print_row(name, seconds, sum(len(answer.token_ids) for answer in answers))

    def prefill(self) -> None:
        job = Job(self._workload.passages(2), 1)
        tokens = sum(map(len, job.prompts))
        print_header(f"Prefill of {tokens} tokens", ["System", "Tokens/s"])
        for name, _, seconds in self._run(PREFILL, job):
            print_row(name, tokens / seconds)

    def _run(self, names: Sequence[str], job: Job) -> Iterator[tuple[str, list[Answer], float]]:
        copies = len(job.prompts) if job.together else 1
        warm_up = replace(job, prompts=[self._workload.warm_up[-4:]] * copies, tokens=3)
        names = [name for name in names if re.search(self._args.only, name)]
        # A shared machine's speed drifts, so systems take turns where they fit in memory together.
        apart = [name for name in names if job.together or name.startswith("transformers")]
        turns = [job] if job.together else [replace(job, prompts=[p]) for p in job.prompts]
        for group in ([name for name in names if name not in apart], *([name] for name in apart)):
            answers, seconds = {name: [] for name in group}, dict.fromkeys(group, 0.0)
            with ExitStack() as stack:
                runs = {name: stack.enter_context(self._systems[name](warm_up)) for name in group}
                for turn, (name, run) in product(turns, runs.items()):
                    started = time.perf_counter()
                    answers[name] += run(turn)
                    seconds[name] += time.perf_counter() - started
            yield from ((name, answers[name], seconds[name]) for name in group)


def main() -> None:
    cases = ["greedy", "sampled", "prefill", "batched"]
    parser = arguments(__doc__)
    parser.add_argument("--llama-server", type=Path, required=True)
    parser.add_argument("--peer-python", type=Path, required=True, help="has transformers and gguf")
    parser.add_argument("--llama-drafts", type=int, default=7, help="the most in a step")
    parser.add_argument("--llama-p-min", type=float, default=0.5)
    parser.add_argument("--transformers-dtype", default="bfloat16")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--only", default="", help="a pattern for the names of the systems")
    parser.add_argument("--per-task", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--batch-tokens", type=int, default=48)
    parser.add_argument("--batch-longest", type=int, default=2048, help="tokens of a prompt")
    args = parser.parse_args()
    print(f"{machine()}; memory bandwidth {memory_bandwidth() / 1e9:.1f} GB/s")
    with tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(args, Path(folder))
        for case in args.cases:
            getattr(comparison, case)()


if __name__ == "__main__":
    main()
