import fcntl
import subprocess
import time

import pytest

from specjax.cli import job
from tests.cli.conftest import records, write_rows

SAMPLED = ("--raw", "--seed", 1, "--max-new-tokens", 8)
FILES = ("--input", "in.jsonl", "--output", "out.jsonl")


def answers(text):
    return [(record["id"], record["sample"], record["text"]) for record in records(text)]


@pytest.fixture
def output(tmp_path):
    write_rows(tmp_path / "in.jsonl", [{"id": f"é{i}", "prompt": "1"} for i in range(5)])
    return tmp_path / "out.jsonl"


def test_keeps_order_and_ids_though_rows_finish_out_of_order(run):
    rows = b'{"id": "x", "prompt": "a"}\n"y"\n{"question_id": 7, "turns": ["w"]}\n{"prompt": [120]}'
    result = run("generate", "--input", "-", "--raw", stdin=rows)
    long = "bcdefghijklmnopqrstuvwxyz"
    assert answers(result.out) == [("x", 0, long), (1, 0, "z"), (7, 0, "xyz"), (3, 0, "yz")]
    assert "Answering 4/4" in result.err and "tokens per step" in result.err


def test_resumes_from_any_cut_to_the_answers_of_one_call(run, engine, output, monkeypatch):
    monkeypatch.setattr(job, "REQUESTS_AT_ONCE", 4)
    command = ("generate", *FILES, *SAMPLED, "-n", 2)
    texts = [each.text for each in engine.generate(["1"] * 5, seed=1, n=2, max_new_tokens=8)]
    expected = [(f"é{i // 2}", i % 2, text) for i, text in enumerate(texts)]
    assert run(*command).out == ""
    whole = output.read_bytes()
    ends = [i + 1 for i, byte in enumerate(whole) if byte == ord("\n")]
    for cut in (0, 9, ends[0], ends[1] - 1, ends[1], ends[4] + 90, len(whole) - 1):
        output.write_bytes(whole[:cut])
        assert run(*command).code == 0
        assert answers(output.read_text()) == expected

    finished = run(*command, "--drafter", "none")
    assert (finished.code, finished.loads) == (0, [])
    assert "already holds" in finished.err


@pytest.mark.parametrize(
    "change", ["seed", "model", "max-length", "prompt", "fewer rows", "notes", "the input"]
)
def test_never_touches_a_file_that_is_not_this_jobs(run, output, change, tmp_path):
    command, source = ["generate", *FILES, *SAMPLED], tmp_path / "in.jsonl"
    run(*command)
    match change:
        case "seed" | "model" | "max-length":
            command += [f"--{change}", 2]
        case "prompt":
            source.write_text(source.read_text().replace('"1"', '"2"'))
        case "fewer rows":
            source.write_text(source.read_text().splitlines()[0])
        case "notes":
            output.write_text("my notes")
        case "the input":
            command, output = [*command, "--output", source], source
    before = output.read_bytes()
    result = run(*command)
    assert (result.code, result.loads, output.read_bytes()) == (1, [], before)
    assert "is not this job's answer" in result.err


def test_two_runs_cannot_share_an_output(run, output):
    with output.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "Another run is still writing" in run("generate", *FILES).err
    assert output.exists()


def test_a_bad_prompt_is_named_by_its_line_before_any_answer(run, output, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "REQUESTS_AT_ONCE", 2)
    write_rows(tmp_path / "in.jsonl", ["a", "b", "c", "d" * 999])
    assert "in.jsonl, line 4: it is too long" in run("generate", *FILES).err
    assert not output.exists()


def test_a_killed_process_resumes(run, process, folder, output, tmp_path):
    write_rows(tmp_path / "in.jsonl", ["1"] * 400)
    arguments = ["generate", *FILES, *map(str, SAMPLED), "--model", str(folder)]
    command, environment = process
    plain = ["--drafter", "none", "--batch-size", "1"]
    with subprocess.Popen(command + arguments + plain, env=environment, cwd=tmp_path) as child:
        while child.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.005)
        child.kill()
    assert 0 < output.read_text().count("\n") < 400

    assert "Resuming" in run(*arguments).err
    uninterrupted = run("generate", "--input", "in.jsonl", *SAMPLED)
    assert answers(output.read_text()) == answers(uninterrupted.out)
