"""Calls, threads, cancellations, interrupts and weight updates change no request's tokens."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import specjax
from specjax import SamplingParams
from specjax.decoding.cache_plan import CacheCosts
from tests.decoding.bigram import byte_tokenizer
from tests.decoding.cases import (
    TEXT,
    assert_all_pages_free,
    assert_same,
    load_adaptive,
    runs_alone,
)
from tests.learned.cases import copy_case, golden

MAX_LENGTH, CASE = 2200, "eagle3_norms"
CHANGED = "model.layers.0.self_attn.v_proj.weight"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = shutil.copytree(golden(CASE).target.info.folder, tmp_path_factory.mktemp("a") / "b")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def versions(target):
    weight = load_file(target / "model.safetensors")[CHANGED]
    return [{CHANGED: weight}, {CHANGED: np.ascontiguousarray(weight[::-1])}]


@pytest.fixture(scope="module")
def alone(target, versions):
    run = runs_alone(target, max_length=MAX_LENGTH)

    @cache
    def with_weights(version, span, params):
        run.engine.update_weights(versions[version])
        return run(TEXT[span[0] : span[1]], params)

    return with_weights


@pytest.fixture(scope="module", params=["adaptive, EAGLE-3 and lookup", "few pages, no branches"])
def engine(request, target, tmp_path_factory):
    def lengthen(config, tensors):
        config["transformer_layer_config"]["max_position_embeddings"] = MAX_LENGTH

    options = {"max_length": MAX_LENGTH, "batch_size": 4}
    if request.param.startswith("adaptive"):
        eagle = copy_case(CASE, tmp_path_factory.mktemp("eagle"), lengthen)
        yield load_adaptive(target, [eagle, "lookup"], **options)
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("specjax.hardware.BRANCHING_HARDWARE", ())
        patch.setattr(CacheCosts, "of", lambda *_: CacheCosts(1, 0, 0, 0, frozenset()))
        engine = specjax.load(target, cache_bytes=37, draft_tokens=5, **options)
        # One program then has every stage.
        engine.generate([[1]], **ALL_STAGES | {"n": 4, "seed": 0, "max_new_tokens": 2})
        yield engine


def interrupt(line, function, *arguments, **keywords):
    """Calls `function`, with a Ctrl-C after so many lines of Python."""
    lines = iter(range(line))

    def trace(frame, event, argument):
        if frame.f_code.co_filename.endswith(("threading.py", "futures/_base.py")):
            return None  # There it would leave one of Python's own locks held for good.
        if event == "line" and next(lines, None) is None:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        function(*arguments, **keywords)
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)


ALL_STAGES = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 2}
SPANS = [(0, 3), (0, 70), (0, 200), (5, 135), (0, 2020)]
PARAMS = [
    SamplingParams(max_new_tokens=length, ignore_eos=True, **options)
    for length in (2, 60)
    for options in ({}, {"seed": 1, "top_k": 5}, {"seed": 2, **ALL_STAGES}, {"stop": ["A", "7"]})
]
ACTIONS = ["call", "thread", "submit", "cancel", "pause", "close", "interrupt", "update", "release"]
steps = st.tuples(*map(st.sampled_from, (ACTIONS, SPANS, PARAMS)), st.integers(0, 900))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@settings(max_examples=25)
@example([(action, SPANS[-1], PARAMS[6], 0) for action in ("pause", "update", "submit", "call")])
@given(script=st.lists(steps, min_size=5, max_size=12))
def test_any_interleaving_gives_each_request_its_run_alone(engine, alone, versions, script):
    version, unread = 0, []
    engine.update_weights(versions[version])
    with ThreadPoolExecutor(4) as threads:
        for action, span, params, line in script:
            prompt, expected = TEXT[span[0] : span[1]], alone(version, span, params)
            if action == "call":
                assert_same(engine.generate([prompt], params=params), expected)
            elif action == "thread":
                pairs = threads.submit(list, engine.completions([prompt], params=params))
                unread.append((lambda pairs=pairs: [pairs.result()[0][1]], expected))
            elif action in ("submit", "cancel"):
                future = engine.submit(prompt, params=params)
                if action == "submit" or not future.cancel():
                    unread.append((future.result, expected))
            elif action in ("pause", "close"):
                stream = engine.stream(prompt, params=params)
                first = next(stream, "")
                if action == "pause":
                    unread.append((finisher(stream, first), expected))
                del stream
            elif action == "interrupt":
                interrupt(line, engine.generate, [prompt], params=params)
            elif action == "update":
                engine.update_weights(versions[version := 1 - version])
            else:
                engine.release_cache()
        for read, expected in unread:
            answers = read()
            assert_same(answers, expected)
            assert answers[0].pieces == expected[0].pieces
    # An interrupt within the clean-up may leave a request to run to its end.
    while engine._scheduler.run(engine._scheduler.has_work):
        pass
    assert_all_pages_free(engine)


def finisher(stream, first):
    def finish():
        assert first + "".join(stream) == stream.completion.text
        return [stream.completion]

    return finish


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("method", ["generate", "stream", "submit"])
def test_an_interrupt_at_any_line_harms_no_paused_call(engine, alone, versions, method):
    engine.update_weights(versions[0])
    finish = {"generate": list, "stream": list, "submit": lambda future: future.cancel()}[method]
    for first_line in range(0, 1200, 100):
        paused = engine.completions([TEXT[:70]] * 3, params=[PARAMS[0], PARAMS[5], PARAMS[6]])
        answers = dict([next(paused)])
        for line in range(first_line, first_line + 100, 3):
            interrupt(line, lambda: finish(getattr(engine, method)(TEXT[:3], params=PARAMS[0])))
        answers.update(paused)
        for index, params in enumerate((PARAMS[0], PARAMS[5], PARAMS[6])):
            assert_same([answers[index]], alone(0, (0, 70), params))
