import fcntl
import json
import shutil
import subprocess
import time

import pytest

from specjax.checkpoints import Checkpoint
from specjax.cli import job
from specjax.cli.job_rows import JobRows
from tests.cli.conftest import records, write_rows

SAMPLED = ("--raw", "--seed", 1, "--temperature", 1, "--max-new-tokens", 8)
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
    texts = [
        each.text
        for each in engine.generate(["1"] * 5, seed=1, temperature=1, n=2, max_new_tokens=8)
    ]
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
    "change",
    ["seed", "weights", "template", "max-length", "prompt", "fewer rows", "notes", "the input"],
)
def test_never_touches_a_file_that_is_not_this_jobs(run, output, change, folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    command, source = ["generate", *FILES, *SAMPLED, "--model", model], tmp_path / "in.jsonl"
    run(*command)
    match change:
        case "seed" | "max-length":
            command += [f"--{change}", 2]
        case "weights":
            weights = (model / "model.safetensors").read_bytes()
            (model / "model.safetensors").write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
        case "template":
            (model / "chat_template.jinja").write_text("{{ messages }}")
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
    reasons = {"the input": "are the same file", "max-length": "need --max-length 9 or more"}
    assert reasons.get(change, "is not this job's answer") in result.err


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


def test_a_model_that_has_only_moved_is_the_same(run, output, folder, tmp_path):
    run("generate", *FILES, *SAMPLED)
    moved = shutil.copytree(folder, tmp_path / "elsewhere")
    assert "already holds" in run("generate", *FILES, *SAMPLED, "--model", moved).err


def test_answers_behind_a_slow_row_survive_a_kill(run, engine, output, tmp_path, monkeypatch):
    write_rows(tmp_path / "in.jsonl", [{"prompt": "1", "max_tokens": 150}, *["1"] * 9])
    expected, started = answers(run("generate", "--input", "in.jsonl", *SAMPLED).out), []
    start = JobRows.start

    def without_the_first(self, engine, indices):
        started.append(list(indices))
        for place, answer in start(self, engine, indices):
            if indices[place] == 0 and len(indices) > 1:
                raise OSError("killed")
            yield place, answer

    with monkeypatch.context() as patch:
        patch.setattr(JobRows, "start", without_the_first)
        assert "killed" in run("generate", *FILES, *SAMPLED).err
        with (tmp_path / "out.jsonl.pending").open("a") as file:
            file.write('{"id": 0, "ind')
        assert "Resuming after 9 of 10" in run("generate", *FILES, *SAMPLED).err
    assert started[-1] == [0] and answers(output.read_text()) == expected
    assert not (tmp_path / "out.jsonl.pending").exists()


@pytest.mark.parametrize("damage", [b"\n", b"\0\0\0\n", b"}\n"])
def test_a_damaged_last_line_is_redone_and_another_refused(run, output, damage):
    run("generate", *FILES, *SAMPLED)
    *earlier, last = whole = output.read_bytes().splitlines(keepends=True)
    broken = last[: last.index(b', "text"')] + damage
    output.write_bytes(b"".join([*earlier, broken]))
    assert "Resuming after 4" in run("generate", *FILES, *SAMPLED).err
    assert answers(output.read_text()) == answers(b"".join(whole).decode())
    output.write_bytes(before := b"".join([whole[0][:40] + damage, *whole[1:]]))
    assert "line 1, is damaged" in run("generate", *FILES, *SAMPLED).err
    assert output.read_bytes() == before


def test_a_rows_own_settings_count_and_its_other_fields_come_back(run, engine, tmp_path):
    own = {"temperature": 1.5, "n": 2.0, "max_tokens": 3, "seed": 4}
    body = {"model": "m", "prompt": "a", "max_tokens": 2}
    rows = [
        {"prompt": "1", "label": 7, "text": "mine", "stop": float("nan"), **own},
        {"custom_id": "c", "method": "POST", "url": "/v1/completions", "body": body},
        {"prompt": "q", "chat_template_kwargs": {"opener": "x"}, "messages": float("nan")},
    ]
    write_rows(tmp_path / "in.jsonl", rows[:2])
    result = run("generate", "--input", "in.jsonl", "--raw")
    alone = engine.generate("1", temperature=1.5, n=2, max_new_tokens=3, seed=4)
    assert answers(result.out) == [(0, 0, alone[0].text), (0, 1, alone[1].text), ("c", 0, "bc")]
    first, _, last = records(result.out)
    assert (first["label"], first["input_text"], last["model"]) == (7, "mine", "m")
    assert "not shown to the model: label, text, model." in result.err
    write_rows(tmp_path / "in.jsonl", rows[1:])
    assert answers(run("generate", "--input", "in.jsonl").out) == [("c", 0, "bc"), (1, 0, "yz")]


def test_all_bad_rows_are_listed_or_answered_with_errors(run, output, tmp_path):
    rows = ["x", {"promt": "a"}, "d" * 999, {"prompt": "a", "top_p": 7}, "y"]
    lines = list(map(json.dumps, rows))
    (tmp_path / "in.jsonl").write_text("\n".join([*lines[:4], '{"prompt": "cut', lines[4]]))
    refused = run("generate", *FILES, "--raw")
    assert refused.code == 1 and "4 rows cannot be used" in refused.err and not output.exists()
    assert all(f"in.jsonl, line {line}: " in refused.err for line in (2, 3, 4, 5))

    assert run("generate", *FILES, "--raw", "--keep-going").code == 0
    found = records(output.read_text())
    assert [record.get("text") for record in found] == ["yz", None, None, None, None, "z"]
    assert "line 3: it is too long" in found[2]["error"] and found[1]["promt"] == "a"
    assert "already holds" in run("generate", *FILES, "--raw", "--keep-going").err

    mended = (tmp_path / "in.jsonl").read_text().replace('"promt": "a"', '"prompt": "w"')
    (tmp_path / "in.jsonl").write_text(mended)
    assert run("generate", *FILES, "--raw").code == 0
    again = records(output.read_text())
    assert again[1]["text"] == "xyz" and again[:1] + again[2:] == found[:1] + found[2:]
    assert not (tmp_path / "out.jsonl.pending").exists()


def test_fields_that_the_template_does_not_read_come_back(run):
    row = json.dumps({"prompt": "x", "documents": ["d"], "enable_thinking": False}).encode()
    for options, text in [((), "HI 日🙂"), (("--raw",), "yz")]:
        [record] = records(run("generate", "--input", "-", *options, stdin=row).out)
        assert (record["text"], record["documents"]) == (text, ["d"])


def test_a_model_is_known_by_its_files_before_it_is_loaded(
    run, output, folder, tmp_path, monkeypatch
):
    model, check = shutil.copytree(folder, tmp_path / "model"), JobRows.check

    def overwrite(*arguments):
        (model / "chat_template.jinja").write_text("{{ messages }}")
        check(*arguments)

    monkeypatch.setattr(JobRows, "check", overwrite)
    assert run("generate", *FILES, *SAMPLED, "--model", model).code == 0
    assert "is not this job's" in run("generate", *FILES, *SAMPLED, "--model", model).err


def test_a_limit_that_cut_an_answer_holds_for_the_rest(run, engine, output, tmp_path):
    command = "generate", *FILES, "--raw", "--temperature", 1
    run(*command)
    output.write_text(output.read_text().splitlines(keepends=True)[0])
    assert f"need --max-length {engine.max_length}," in run(*command, "--max-length", 9999).err
    assert run(*command).loads[0]["max_length"] == engine.max_length


def test_a_bucket_is_no_local_folder(run, output, tmp_path):
    assert "a URL" in run("generate", "--input", "in.jsonl", "--output", "gs://b/out.jsonl").err
    assert not (tmp_path / "gs:").exists()


FINGERPRINTS = ["55a1f3f66545", "240f38763c61", "7aa00a721ef6"]
RELEASED_ROWS = [
    {"question": "1", "context": "2", "n": 3},
    {"conversations": [{"from": "Human", "value": "é"}, {"from": "gpt", "value": "no"}]},
    {"instruction": "1", "input": "2", "system": "s"},
    "1",
]


def test_a_job_of_the_first_release_resumes_and_is_told_of_its_lone_seed(
    run, output, folder, tmp_path, monkeypatch
):
    """The fingerprints are those that commit 864a40a computes for these rows and options."""
    monkeypatch.setattr("specjax.cli.job_rows.Checkpoint", lambda *_: Checkpoint(folder))
    write_rows(tmp_path / "in.jsonl", RELEASED_ROWS)
    begun = [
        {"id": index, "index": index, "sample": 0, "fingerprint": mark, "text": "old", "stats": {}}
        for index, mark in enumerate(FINGERPRINTS)
    ]
    before = write_rows(output, begun).read_bytes()
    command = (
        "generate",
        *FILES,
        "--model",
        "a/b",
        "--seed",
        1,
        "--max-new-tokens",
        2,
        "--stop",
        "q",
    )
    assert "Add --temperature 1 to resume" in run(*command).err
    assert "is not this job's answer" in run(*command, "--temperature", 0.5).err
    assert "Resuming after 3 of 4" in run(*command, "--temperature", 1).err
    assert output.read_bytes().startswith(before) and len(records(output.read_text())) == 4
    assert "already holds" in run(*command, "--temperature", 1).err
