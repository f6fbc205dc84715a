"""Futures, streams and calls that share one running batch, and what is compiled when."""

import asyncio
import gc
import os
import subprocess
import sys
import threading
import time
import weakref
from concurrent import futures
from itertools import zip_longest
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import SamplingParams, report
from specjax.decoding.budget import CostCurve
from specjax.decoding.programs import TIMED_PASS, Programs
from specjax.decoding.runner import Runner
from tests.decoding.bigram import SIZE, path_table, write_model
from tests.decoding.cases import assert_all_pages_free, load_adaptive

CYCLE = b"abcdefgh"
ENDLESS = 4000


def next_letters(tokens, length):
    return (tokens[length - 1] - CYCLE[0] + jnp.arange(1, 4)) % len(CYCLE) + CYCLE[0]


def recital(length):
    """The answer to "h"."""
    return (CYCLE.decode() * length)[:length]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return specjax.load_model(write_model(tmp_path_factory.mktemp("m"), path_table(CYCLE + b"a")))


@pytest.fixture(scope="module")
def engine(model):
    engine = specjax.load(model, next_letters, draft_tokens=3, batch_size=4, max_length=ENDLESS)
    engine.generate(["h"] * 4, max_new_tokens=2)
    engine.reset()
    return engine


@pytest.fixture
def steps(monkeypatch):
    """Records each launch. Clearing `go` holds the engine, and `delay` slows it."""
    log, launch = SimpleNamespace(shapes=[], rows=[], go=threading.Event(), delay=0), Runner.launch

    def recording(self, shape, weights, rows):
        assert log.go.wait(60)
        time.sleep(log.delay)
        log.shapes.append(shape)
        log.rows.append(int((rows.reads[0] > 0).sum()))
        return launch(self, shape, weights, rows)

    log.go.set()
    monkeypatch.setattr(Runner, "launch", recording)
    yield log
    log.go.set()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_a_future_runs_unread_and_gives_what_generate_would(engine):
    done = threading.Event()
    future = engine.submit("h", n=2, seed=0, max_new_tokens=9)
    future.add_done_callback(lambda _: done.set())
    assert done.wait(60)
    assert future.result() == engine.generate("h", n=2, seed=0, max_new_tokens=9)
    assert not future.cancel()
    [answer] = engine.submit([{"role": "user", "content": "x"}]).result()
    assert bytes(answer.prompt_token_ids) == b"user: x\n>"
    with pytest.raises(ValueError, match="empty"):
        engine.submit("")


def test_callbacks_may_wait_for_the_engine(engine, steps):
    steps.go.clear()
    seconds = [futures.Future() for _ in range(40)]
    for second in seconds:
        engine.submit("h", max_new_tokens=2).add_done_callback(
            lambda _, own=second: own.set_result(engine.submit("a", max_new_tokens=2).result())
        )
    steps.go.set()
    assert {second.result(60)[0].text for second in seconds} == {"bc"}


def test_cancelling_frees_running_and_waiting_requests(engine, steps):
    steps.delay = 0.01
    endless = [engine.submit("h", n=2) for _ in range(3)]
    wait_until(lambda: 4 in steps.rows)
    assert all(future.cancel() for future in endless)
    assert not futures.wait(endless, timeout=0).not_done
    assert_all_pages_free(engine)


def test_an_abandoned_iterator_or_stream_returns_its_pages(engine, steps):
    steps.delay = 0.01
    pairs = engine.completions(
        ["h", "a"], params=[SamplingParams(max_new_tokens=2), SamplingParams()]
    )
    dropped, closed = engine.stream("h"), engine.stream("h")
    assert (next(pairs)[0], next(dropped), next(closed)) == (0, "a", "a")
    closed.close()
    del pairs, dropped
    assert_all_pages_free(engine)
    assert (list(closed), closed.completion) == ([], None)


def test_threads_share_steps(engine, steps):
    steps.go.clear()
    with futures.ThreadPoolExecutor(4) as threads:
        answers = [threads.submit(engine.generate, "h", max_new_tokens=81) for _ in range(4)]
        scheduler = engine._scheduler
        wait_until(lambda: len(scheduler._commands) + len(scheduler.running) == 4)
        steps.go.set()
    assert [answer.result()[0].text for answer in answers] == [recital(81)] * 4
    assert len(steps.shapes) < 30


def test_streams_side_by_side_speculate(engine):
    streams = [engine.stream("h", max_new_tokens=41) for _ in range(2)]
    texts = map("".join, zip(*zip_longest(*streams, fillvalue="")))
    assert list(texts) == [recital(41)] * 2
    assert [stream.completion.stats.accepted_lengths for stream in streams] == [[4] * 10] * 2


def test_streams_and_futures_leave_the_event_loop_free(engine, steps):
    async def read():
        return "".join([piece async for piece in engine.stream("h", max_new_tokens=30)])

    async def main():
        steps.go.clear()
        submitted = asyncio.wrap_future(engine.submit("h", max_new_tokens=30))
        readers, endless = asyncio.gather(read(), read()), engine.stream("h")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(endless), 0.05)
        steps.go.set()
        return [*await readers, (await submitted)[0].text]

    assert asyncio.run(main()) == [recital(30)] * 3
    assert_all_pages_free(engine)


def test_paused_streams_give_up_their_rows_and_go_on_later(engine, steps):
    steps.delay = 0.01
    paused = [engine.stream("h", max_new_tokens=3000) for _ in range(4)]
    assert [next(stream) for stream in paused] == ["a"] * 4
    assert engine.generate("h", max_new_tokens=5)[0].text == recital(5)
    engine.update_weights({})
    engine.reset()
    assert all(stream.completion is None for stream in paused)
    steps.delay = 0
    assert "a" + "".join(paused[0]) == recital(3000)


def test_a_long_call_does_not_keep_a_later_one_waiting(engine, steps):
    steps.delay = 0.005
    long = engine.submit("h", n=400, seed=0, max_new_tokens=20)
    engine.generate("h", max_new_tokens=5)
    assert long.cancel()


def test_a_failing_request_harms_no_other(engine):
    embedding = np.eye(SIZE, dtype=np.float32)
    broken = np.where(np.arange(SIZE)[:, None] == ord("x"), np.nan, embedding)
    engine.update_weights({"model.embed_tokens.weight": broken})
    good, bad = engine.submit("h", max_new_tokens=300), engine.submit("xh", n=2, seed=0)
    stream, pairs = engine.stream("xh"), engine.completions(["xh", "h"], max_new_tokens=9)
    engine.update_weights({"model.embed_tokens.weight": embedding})
    assert next(pairs)[1].text == recital(9)
    for read in (bad.result, stream.__next__, pairs.__next__):
        with pytest.raises(FloatingPointError, match="prompt 0"):
            read()
    assert good.result()[0].text == recital(300)
    assert_all_pages_free(engine)


def test_after_a_device_error_the_waiting_requests_run(engine, steps, monkeypatch):
    steps.go.clear()
    fetch, errors = Runner.fetch, [RuntimeError("the device is lost")]

    def failing(self, outputs):
        if errors:
            raise errors.pop()
        return fetch(self, outputs)

    monkeypatch.setattr(Runner, "fetch", failing)
    answers = [engine.submit("h", max_new_tokens=9) for _ in range(5)]
    steps.go.set()
    assert "device is lost" in str(answers[0].exception(60))
    assert answers[-1].result(60)[0].text == recital(9)


def test_the_next_step_is_launched_before_the_last_is_read(engine, steps, monkeypatch):
    engine.reset()
    steps.rows.clear()
    launched, fetch = [], Runner.fetch
    monkeypatch.setattr(Runner, "fetch", lambda *a: launched.append(len(steps.rows)) or fetch(*a))
    engine.generate("h", max_new_tokens=13)
    assert launched[:4] == [2, 3, 4, 5]


def test_release_cache_keeps_what_the_drafter_learned(model):
    engine = specjax.load(model, draft_tokens=7)

    def steps_taken():
        return engine.generate("h", max_new_tokens=8)[0].stats.steps

    first = steps_taken()
    runner = engine._scheduler.runner
    engine.release_cache()
    state = jax.tree.structure(runner.programs.abstract_state()).unflatten(runner.state)
    assert len(jax.tree.leaves(state)) == len(jax.tree.leaves(state.drafter)) > 0
    assert steps_taken() == 1 < first
    engine.reset()
    assert steps_taken() == first


def test_a_dropped_engine_finishes_its_work_and_frees_everything(model):
    engine = specjax.load(model, None)
    scheduler, future = weakref.ref(engine._scheduler), engine.submit("h", max_new_tokens=5)
    del engine
    assert future.result(120)[0].text == recital(5)
    del future
    wait_until(lambda: gc.collect() is None or scheduler() is None)


def test_old_weights_are_freed_with_their_last_request(engine):
    engine.update_weights({"model.norm.weight": np.ones(SIZE, np.float32)})
    old = weakref.ref(engine.model.norm.weight.get_value())
    stream = engine.stream("h", max_new_tokens=5)
    engine.update_weights({"model.norm.weight": np.ones(SIZE, np.float32)})
    assert "".join(stream) == recital(5)
    wait_until(lambda: gc.collect() is None or old() is None)


def test_a_long_call_shows_progress_only_in_a_terminal(engine, steps, monkeypatch, capsys):
    steps.delay = 0.1
    monkeypatch.setattr(report, "_QUIET_SECONDS", 0)
    engine.generate(["h"] * 2, max_new_tokens=20)
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    engine.generate(["h"] * 2, max_new_tokens=20)
    shown = capsys.readouterr().err
    assert "Generating: 0 of 2 answers" in shown and shown.endswith("  \r")


class Counting(specjax.SpeculativeProposer):
    """Drafts rightly, and counts the tokens that it is shown."""

    max_drafts = 3

    def init_state(self, sizes):
        return jnp.int32(0)

    def observe(self, state, context, seen):
        return state + seen.kept_batch.valid.sum()

    def get_spec_proposals(self, state, context, budget):
        drafts = jax.vmap(next_letters)(context.history.tokens, context.history.lengths)
        return specjax.SpeculativeProposals(drafts), state


@pytest.fixture(scope="module")
def adaptive(model):
    return load_adaptive(model, Counting(), batch_size=4, max_length=ENDLESS)


@pytest.fixture
def compiler(monkeypatch):
    """Records each program that is begun. Clearing `go` holds back all that begin from then on."""
    log, build = SimpleNamespace(keys=[], go=threading.Event()), Programs._load_or_compile

    def gated(self, key):
        log.keys.append(key)
        assert log.go.wait(120)
        return build(self, key)

    log.go.set()
    monkeypatch.setattr(Programs, "_load_or_compile", gated)
    yield log
    log.go.set()


def test_no_answer_waits_for_a_better_program_a_longer_text_or_a_newcomer(adaptive, compiler):
    assert adaptive.generate("h", max_new_tokens=1)[0].stats.compile_seconds > 0
    assert [key.kind for key in compiler.keys if not isinstance(key, str)][:1] == ["prefill"]
    compiler.go.clear()
    stream = adaptive.stream("h" * 2000, max_new_tokens=200)
    newcomer = adaptive.submit("h", max_new_tokens=3, logprobs=40)
    assert "".join(stream) == recital(200)
    assert not newcomer.done()
    compiler.go.set()
    assert len(newcomer.result(120)[0].top_logprobs[0]) == 40


def test_timing_passes_teach_the_drafter_nothing(model):
    engine = load_adaptive(model, Counting(), batch_size=1)
    engine.generate("h" * 5, max_new_tokens=6)
    runner = engine._scheduler.runner
    state = engine._scheduler.run(lambda: runner.state, settled=True)
    assert TIMED_PASS in runner.programs.ready
    state = jax.tree.structure(runner.programs.abstract_state()).unflatten(state)
    assert state.drafter.members[0] == 5 + 5


def test_prefills_leave_drafting_on_and_a_draining_batch_moves_down(adaptive, steps, monkeypatch):
    # The tiny model's timings are noise, which must not decide here.
    adaptive.generate("h", max_new_tokens=9)
    adaptive.reset()
    adaptive._scheduler.budget.set_curve(CostCurve({1: 1}))
    monkeypatch.setattr("specjax.decoding.budget.Budget.record", lambda *_: None)
    params = [SamplingParams(max_new_tokens=n) for n in (401, *[2] * 12)]
    prompts = [f"{index}" * 100 + "h" for index in range(13)]
    for _ in range(4):  # Each round's programs are ready for the next.
        adaptive.reset()
        steps.shapes.clear()
        long, *_ = adaptive.generate(prompts, params=params)
    assert sum(shape.kind == "prefill" for shape in steps.shapes) > 10
    assert long.stats.accepted_lengths == [4] * 100
    assert (steps.shapes[0].rows, steps.shapes[-1].rows) == (4, 1)


def test_a_drafter_that_cannot_be_traced_fails_in_the_background_too(model):
    class Broken(specjax.SpeculativeProposer):
        def get_spec_proposals(self, state, context, budget):
            return "drafts"

    engine = load_adaptive(model, Broken(), batch_size=1)
    with pytest.raises(ValueError, match="return a pair"):
        for _ in range(2):
            engine.generate("h", max_new_tokens=50)
            engine.reset()


def test_a_program_that_the_device_refuses_fails_only_who_needs_it(model, monkeypatch):
    build = Programs._load_or_compile

    def refusing(self, key):
        if not isinstance(key, str) and (
            key.kind == "decode" or key.rows > 1 or key.needs.top > 20
        ):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
        return build(self, key)

    monkeypatch.setattr(Programs, "_load_or_compile", refusing)
    engine = load_adaptive(model, None, batch_size=4)
    engine.generate("h", max_new_tokens=3)
    wide, usual = engine.submit("h", logprobs=40), engine.submit("h", max_new_tokens=200, n=2)
    assert "RESOURCE_EXHAUSTED" in str(wide.exception(120))
    assert [answer.text for answer in usual.result(120)] == [recital(200)] * 2


def test_a_newcomer_waits_for_a_program_that_fits_the_busiest_replica(model, steps):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])
    engine = specjax.load(model.info.folder, None, mesh=mesh, batch_size=8)
    engine.generate("h", max_new_tokens=1, logprobs=40)  # This program has one row a replica.
    params = [SamplingParams(max_new_tokens=n) for n in (150, 2, 150, 2)]
    engine.generate(list("abcd"), max_new_tokens=1)
    engine.reset()
    steps.delay = 0.01
    pairs = engine.completions(list("hgfe"), params=params)
    assert {next(pairs)[0], next(pairs)[0]} == {1, 3}
    assert engine.generate("h", max_new_tokens=3, logprobs=40)[0].text == recital(3)
    assert dict(pairs)[0].text == recital(150)


SERVER = """
import sys, threading, time, specjax
engine = specjax.load(sys.argv[1], None)
unread = engine.stream("h")

def serve():
    time.sleep(1)
    print(engine.submit("h", max_new_tokens=3, logprobs=40).result()[0].text)

threading.Thread(target=serve).start()
"""


def test_a_script_may_end_with_a_stream_unread_and_a_thread_still_calling(model, tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": tmp_path, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command = [sys.executable, "-c", SERVER, model.info.folder]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "abc\n", "")
