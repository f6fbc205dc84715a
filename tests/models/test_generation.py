"""Generation on a 2 x 2 mesh, within one process and across two."""

import json
import os
import socket
import subprocess
import sys
from itertools import product

import pytest

import specjax
from tests.models.cases import CASES, expected, square_mesh
from tests.support import ROOT, TARGETS

QUICK = {("hunyuan_v1_moe", "itself"), ("qwen3_5", "itself")}
PAIRS = [
    pytest.param(*pair, marks=() if pair in QUICK else pytest.mark.slow)
    for pair in product(CASES, ["lookup", "itself", "plain"])
]


@pytest.mark.parametrize(("case", "drafter"), PAIRS)
def test_greedy_tokens_on_a_mesh(case, drafter):
    model = specjax.load_model(TARGETS / case, dtype="float32", mesh=square_mesh())
    itself = specjax.load_drafter(model, depth=3, top_k=1)
    engine = specjax.load(
        model,
        {"plain": None, "lookup": "lookup", "itself": itself}[drafter],
        draft_tokens=None if drafter == "plain" else 3,
        batch_size=2,
        max_length=64,
    )
    wanted = expected(case)
    completions = engine.generate(wanted["input_ids"].tolist(), temperature=0, max_new_tokens=24)
    assert [completion.token_ids for completion in completions] == wanted["greedy"].tolist()
    if drafter == "itself":
        assert all(completion.stats.steps == 6 for completion in completions)


def test_two_processes_generate_what_one_does():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.models.one_host", address]
    hosts = [
        subprocess.Popen([*command, rank], stdout=subprocess.PIPE, env=environment, cwd=ROOT)
        for rank in "01"
    ]
    try:
        outputs = [host.communicate(timeout=600)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert first == second
    assert first["greedy"] == first["updated"] == expected("hunyuan_cla")["greedy"].tolist()
    assert first["unseeded"] != first["greedy"] != first["negated"]
    assert first["share"] == 0.5
