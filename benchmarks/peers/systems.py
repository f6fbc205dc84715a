"""Each system at one setting: a context manager that gives a function from a job to answers."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import specjax

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Job:
    prompts: list[list[int]]
    tokens: int
    temperature: float = 0.0
    seed: int | None = None
    together: bool = False
    """All prompts at once, rather than one after another."""


@dataclass(frozen=True)
class Answer:
    """`decoded` tokens came in `seconds`, after those that the prefill gave."""

    token_ids: list[int]
    decoded: int
    seconds: float
    steps: int | None = None


Run = Callable[[Job], list[Answer]]


def speed(answers: Sequence[Answer]) -> float:
    return sum(a.decoded for a in answers) / max(sum(a.seconds for a in answers), 1e-9)


def step_length(answers: Sequence[Answer]) -> float:
    return sum(a.decoded for a in answers) / max(sum(a.steps for a in answers), 1)


def specjax_answers(engine: specjax.Engine, job: Job) -> list[Answer]:
    calls = [job.prompts] if job.together else [[prompt] for prompt in job.prompts]
    sampling = {"max_new_tokens": job.tokens, "temperature": job.temperature, "seed": job.seed}
    return [
        Answer(c.token_ids, len(c.token_ids) - 1, c.stats.decode_seconds, c.stats.steps)
        for prompts in calls
        for c in engine.generate(prompts, **sampling)
    ]


@contextmanager
def specjax_system(model: Any, drafter: Any, warm_up: Job) -> Iterator[Run]:
    engine = specjax.load(model, drafter)
    run = partial(specjax_answers, engine)
    run(warm_up)
    engine.reset()
    yield run
    engine.release_cache()


@contextmanager
def llama_cpp_system(server: Path, options: Sequence[Any], warm_up: Job) -> Iterator[Run]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [server, "--host", "127.0.0.1", "--port", port, "-t", os.cpu_count(), *options]
    local, address = build_opener(ProxyHandler({})), f"http://127.0.0.1:{port}"

    def complete(prompt: list[int], job: Job) -> Answer:
        body = {
            "prompt": prompt,
            "n_predict": job.tokens,
            "temperature": job.temperature,
            "seed": job.seed or 0,
            "samplers": ["temperature"] if job.temperature else ["top_k"],
            "top_k": 1,
            "return_tokens": True,
        }
        request = Request(f"{address}/completion", json.dumps(body).encode())
        reply = json.load(local.open(request))
        timings = reply["timings"]
        decoded = timings["predicted_n"] - 1
        steps = decoded - timings.get("draft_n_accepted", 0)
        return Answer(reply["tokens"], decoded, timings["predicted_ms"] / 1000, steps)

    def run(job: Job) -> list[Answer]:
        with ThreadPoolExecutor(len(job.prompts) if job.together else 1) as clients:
            return list(clients.map(lambda prompt: complete(prompt, job), job.prompts))

    with subprocess.Popen([*map(str, command), "--log-disable"]) as process:
        try:
            _wait_until_up(process, lambda: local.open(f"{address}/health"))
            run(warm_up)
            yield run
        finally:
            process.terminate()


def _wait_until_up(process: subprocess.Popen, ask: Callable[[], Any]) -> None:
    for _ in range(600):
        if process.poll() is not None:
            break
        try:
            ask()
            return
        except URLError:
            time.sleep(0.2)
    raise RuntimeError("llama-server did not start")


@contextmanager
def transformers_system(python: Path, options: dict[str, Any], warm_up: Job) -> Iterator[Run]:
    command = [python, HERE / "transformers_worker.py", json.dumps(options)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as worker:

        def run(job: Job) -> list[Answer]:
            print(json.dumps(asdict(job)), file=worker.stdin, flush=True)
            return [Answer(**answer) for answer in json.loads(worker.stdout.readline())]

        run(warm_up)
        yield run
