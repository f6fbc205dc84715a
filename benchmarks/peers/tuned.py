"""specjax with a learned drafter against transformers, greedy, on the device at hand, in one run.

    python -m benchmarks.peers.tuned spec_bench.jsonl --model TARGET --draft-model DRAFTER \
        --peer-python PYTHON

Each system takes its fastest setting on one half of the prompts, and is reported on the other.
"""

import argparse
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax

import specjax
from benchmarks.peers import systems
from benchmarks.peers.systems import Answer, Job, Run, speed, step_length
from benchmarks.workload import Workload, arguments, machine, print_header, print_row, undisturbed
from specjax.models import Decoder

Result = tuple[float, list[Answer]]
"""New tokens per second of the whole job, prefills included, and its answers."""
Setting = Callable[[], AbstractContextManager[Callable[[Job], Result]]]

TUNING_PROMPTS, CHAIN = 6, 3


def timed(run: Run, job: Job) -> Result:
    started = time.perf_counter()
    answers = run(job)
    return sum(len(a.token_ids) for a in answers) / (time.perf_counter() - started), answers


def our_settings(model: Decoder, drafter: str, batch: int) -> dict[str, dict[str, Setting]]:
    @contextmanager
    def setting(drafter: object, **options: int) -> Iterator[Callable[[Job], Result]]:
        engine = specjax.load(model, drafter, **options)
        run = partial(systems.specjax_answers, engine)
        # Twice, since a program's first launch records its graphs.
        yield lambda job: [undisturbed(engine, partial(timed, run, job)) for _ in range(2)][-1]

    learned = {"default": partial(setting, drafter)}
    if batch == 1:
        learned["with lookup"] = partial(setting, [drafter, "lookup"])
    else:
        chain = specjax.load_drafter(drafter, depth=CHAIN, top_k=1)
        learned[f"chains of {CHAIN}"] = partial(setting, chain, draft_tokens=CHAIN)
    return {"specjax, plain": {"": partial(setting, None)}, "specjax, learned drafter": learned}


def peer_settings(args: argparse.Namespace, dtype: str, job: Job) -> dict[str, dict[str, Setting]]:
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    common = {"model": args.model, "dtype": dtype, "device": device, "batch_size": args.batch}
    # The longest first: a static cache that had to grow would compile again.
    longest = sorted(job.prompts, key=len, reverse=True)
    warm_up = job if job.together else replace(job, prompts=longest[:3])

    @contextmanager
    def setting(**options: object) -> Iterator[Callable[[Job], Result]]:
        with systems.transformers_system(args.peer_python, common | options, warm_up) as run:
            yield partial(timed, run)

    if job.together:  # Its prompt lookup takes no batch.
        sizes = args.batch, args.batch // 2
        found = {"default": {f"{n} at once": partial(setting, batch_size=n) for n in sizes}}
    else:
        lookups = {f"{n} drafts": partial(setting, prompt_lookup_num_tokens=n) for n in (4, 10)}
        found = {"default": {"": setting}, "prompt lookup": lookups}
    # With this cache, `generate` compiles the step on a GPU, into CUDA graphs.
    name = "static cache" + (" and torch.compile" if device == "cuda" else "")
    found[name] = {"": partial(setting, cache_implementation="static")}
    return {f"transformers, {name}": settings for name, settings in found.items()}


def at_its_best(settings: dict[str, Setting], tuning: Job, job: Job) -> tuple[str, Result]:
    with ExitStack() as stack:
        runs = {name: stack.enter_context(setting()) for name, setting in settings.items()}
        best = max(runs, key=lambda name: runs[name](tuning)[0] if len(runs) > 1 else 0)
        return best, runs[best](job)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--peer-python", type=Path, help="without it, only specjax is timed")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--prompts", type=int, default=18, help="that are reported at batch 1")
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    together, model = args.batch > 1, specjax.load_model(args.model)

    def half(first: int, count: int) -> Job:
        workload = Workload(args.model, args.files, slice(first, None, 2))
        prompts = workload.mixed(args.batch if together else count)
        # The peer answers a batch in the order of length.
        return Job(
            sorted(prompts, key=len) if together else prompts, args.tokens, together=together
        )

    tuning, job = half(0, TUNING_PROMPTS), half(1, args.prompts)
    ours = our_settings(model, args.draft_model, args.batch)
    peers = peer_settings(args, model.dtype.name, job) if args.peer_python else {}
    title = f"{args.model} on {machine()}, batch {args.batch}, {len(job.prompts)} prompts"
    columns = ["System", "Setting", "Tokens/s with prefill", "Same tokens"]
    columns += [] if together else ["Tokens/s", "Tokens/step"]
    print_header(f"{title}, up to {args.tokens} new tokens", columns)
    rates, first = {}, None
    for name, settings in (ours | peers).items():
        try:
            best, (rates[name], answers) = at_its_best(settings, tuning, job)
        except Exception as error:
            traceback.print_exc()
            print_row(name, f"fails ({type(error).__name__})")
            continue
        first = first or answers
        same = sum(a.token_ids == b.token_ids for a, b in zip(answers, first))
        decoding = () if together else (speed(answers), step_length(answers))
        print_row(name, best, rates[name], f"{same}/{len(answers)}", *decoding)
    if failed := (ours | peers).keys() - rates:
        raise SystemExit(f"No figure for: {'; '.join(failed)}")
    if peers:
        ratio = max(map(rates.get, ours)) / max(map(rates.get, peers))
        print(f"\nThe fastest of specjax is {ratio:.2f} times the fastest of transformers.")


if __name__ == "__main__":
    main()
