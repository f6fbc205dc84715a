"""An engine in a forked child."""

import os
import shutil
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models

from tests.support import ROOT, TARGETS

SCRIPT = """
import os, signal, sys, threading, specjax

def in_child(calls):
    if child := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        return
    signal.alarm(60)
    for call in calls:
        try:
            eval(call)
        except RuntimeError as error:
            assert "forked" in str(error), error
        else:
            raise AssertionError(call)
    print("exiting", file=sys.stderr)
    sys.exit(7)

engine = specjax.load(sys.argv[1], draft_tokens=1)
before = engine.generate([[5]], max_new_tokens=3)
held = threading.Event()
engine._scheduler.send(held.wait)
pending = engine.submit([5], max_new_tokens=3)
in_child([
    "pending.result()",
    "engine.generate([[5]])",
    "next(engine.completions([[5]]))",
    "engine.submit([5])",
    "engine.stream([5])",
    "engine.propose([[5]])",
    "engine.update_weights(engine.model)",
    "engine.reset()",
    "engine.release_cache()",
    "engine.plain()",
    "specjax.load(sys.argv[1])",
    "specjax.load(engine.model)",
    "specjax.load_model(sys.argv[1])",
])
held.set()
assert pending.result()[0].token_ids == before[0].token_ids
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_every_call_raises_and_the_child_exits(tmp_path):
    model = shutil.copytree(TARGETS / "llama", tmp_path / "model")
    Tokenizer(models.BPE({"a": 0}, [])).save(str(model / "tokenizer.json"))
    command = [sys.executable, "-c", SCRIPT, model]
    environment = os.environ | {"XDG_CACHE_HOME": tmp_path, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr.partition("exiting")[2]
