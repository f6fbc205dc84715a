"""Whole runs on the tiny golden target."""

import json
import os
import shutil
import signal
import subprocess
import sys

import filelock
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import specjax
from specjax.checkpoints import Checkpoint
from specjax.training import read_config, run, teacher, train
from specjax.training.identity import Digests, Identity
from specjax.training.metrics_log import read_metrics
from specjax.training.trainer import Trainer
from tests.support import DRAFTERS, ROOT
from tests.training import bucket

TARGET = str(DRAFTERS / "targets/qwen3")
PROMPTS = np.random.default_rng(0).integers(0, 95, (4, 6)).tolist()
BLOCKS = {"num_layers": 1, "block_size": 4}
KINDS = {
    "eagle3": {"draft_vocab_size": 80},
    "multi_layer_eagle": {},
    "dflash": BLOCKS,
    "dspark": BLOCKS | {"block_size": 3, "markov_rank": 16},
    "dflash2": BLOCKS | {"selector_rank": 16},
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    answers = specjax.load(TARGET, drafter=None).generate(PROMPTS, max_new_tokens=26)
    rows = [
        {"input_ids": prompt + answer.token_ids, "loss_mask": [0] * 6 + [1] * 26}
        for prompt, answer in zip(PROMPTS, answers)
    ]
    return write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)


@pytest.mark.parametrize(
    "kind",
    [k if k == "dspark" else pytest.param(k, marks=pytest.mark.slow) for k in KINDS],
)
def test_an_overfitted_drafter_is_accepted_in_decoding(kind, data, tmp_path, capsys):
    drafter = {"kind": kind, **KINDS[kind]}
    result = train(
        {"target": TARGET, "drafter": drafter, "data": [data], "steps": 600, "output": tmp_path}
    )
    assert result.tokens_per_step >= 2.5
    assert result.metrics["eal"] >= 2.5
    assert ("vllm serve" in capsys.readouterr().err) == (kind != "multi_layer_eagle")


def short_run(data, output, /, **changes):
    return {
        "target": TARGET,
        "drafter": {"kind": "dflash", **BLOCKS},
        "data": [data],
        "steps": 12,
        "output": str(output),
        "sequence_length": 32,
        "batch_size": 2,
        "loss": {"max_anchors": 8},
        "save_every": 4,
        "eval_every": 4,
        "held_out": 0.25,
    } | changes


def train_only(config):
    """Leaves out the closing measurement, whose compilation takes longer than these runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "_measure", lambda *_: 1.0)
        return train(config).output


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    return train_only(short_run(data, tmp_path_factory.mktemp("unbroken")))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "run.lock")
    return {path: path.read_bytes() for path in files}


def losses(output):
    return [(row["step"], row["split"], row["loss"]) for row in read_rows(output / "metrics.jsonl")]


KILLED_WHILE_SAVING = """
import json, os, signal, sys
import tests.conftest
from specjax.training import train

def kill_before_commit(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("checkpoints/8"):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_before_commit)
train(json.loads(sys.argv[1]))
"""


def test_killed_and_terminated_runs_resume_to_the_same_weights(data, unbroken, tmp_path):
    config = short_run(data, tmp_path)
    child = subprocess.run(
        [sys.executable, "-c", KILLED_WHILE_SAVING, json.dumps(config)], cwd=ROOT
    )
    assert child.returncode == -signal.SIGKILL
    assert (tmp_path / "checkpoints/4").exists() and not (tmp_path / "checkpoints/8").exists()

    update = Trainer.update
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(
            Trainer, "update", lambda t: os.kill(os.getpid(), signal.SIGTERM) or update(t)
        )
        train(config)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["5"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    # Recomputing the target's states must give what reusing them gave.
    train_only(config | {"reuse_gib": 0})
    np.testing.assert_equal(*(load_file(out / "model.safetensors") for out in (tmp_path, unbroken)))
    assert losses(tmp_path) == losses(unbroken)


KILLED_IN_A_BUCKET = """
import json, os, signal, sys
import pytest
import tests.conftest
from specjax.training import train
from tests.training import bucket

def kill_before_commit(event, arguments):
    if event == "open" and str(arguments[0]).endswith("checkpoints/8/commit_success.txt"):
        if "w" in arguments[1]:
            os.kill(os.getpid(), signal.SIGKILL)

bucket.serve(sys.argv[2], pytest.MonkeyPatch())
sys.addaudithook(kill_before_commit)
train(json.loads(sys.argv[1]))
"""


def test_a_run_in_a_bucket_is_killed_and_resumes(data, unbroken, tmp_path, monkeypatch, capsys):
    config, folder = short_run(data, "gs://bucket/run"), bucket.serve(tmp_path, monkeypatch) / "run"
    command = [sys.executable, "-c", KILLED_IN_A_BUCKET, json.dumps(config), tmp_path]
    assert subprocess.run(command, cwd=ROOT).returncode == -signal.SIGKILL
    assert (folder / "checkpoints/8").exists()

    measured = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        run, "_measure", lambda out, *_: measured.append(load_file(out / "model.safetensors")) or 1
    )
    assert str(train(config).output) == "gs://bucket/run"
    assert "Resuming from step 4" in capsys.readouterr().err
    for weights in (load_file(folder / "model.safetensors"), *measured):
        np.testing.assert_equal(weights, load_file(unbroken / "model.safetensors"))
    assert losses(folder) == losses(unbroken)
    assert read_metrics("gs://bucket/run") == read_rows(folder / "metrics.jsonl")
    assert os.listdir(folder / "checkpoints") == ["12"] and os.listdir() == ["bucket"]


def test_a_mesh_gives_the_single_devices_loss_and_weights(data, unbroken, tmp_path):
    train_only(short_run(data, tmp_path, mesh={"data": 2, "model": 2}))
    ours, single = ([loss for *_, loss in losses(out)] for out in (tmp_path, unbroken))
    np.testing.assert_allclose(ours, single, rtol=1e-4)
    ours, single = (load_file(out / "model.safetensors") for out in (tmp_path, unbroken))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), ours, single)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eagle3", "dspark"])
def test_the_recipes_kinds_train_on_a_mesh_and_resume_on_another(kind, data, tmp_path):
    drafter = {"kind": kind, **KINDS[kind], "draft_vocab_size": 80}
    constant = {"drafter": drafter, "optimizer": {"schedule": "constant", "warmup": 0}}
    single = train_only(short_run(data, tmp_path / "single", **constant))
    for steps, mesh in ((8, {"data": 2, "model": 2}), (12, {"data": 2})):
        spread = train_only(short_run(data, tmp_path / "mesh", **constant, steps=steps, mesh=mesh))
    np.testing.assert_allclose(*([row[2] for row in losses(out)] for out in (spread, single)), 1e-3)


@pytest.mark.parametrize("name", ["adamw", pytest.param("muon", marks=pytest.mark.slow)])
def test_bfloat16_follows_float32(name, data, unbroken, tmp_path):
    train_only(short_run(data, tmp_path, dtype="bfloat16", optimizer={"name": name}))
    narrow, wide = (
        [row[2] for row in losses(out) if row[1] == "train"] for out in (tmp_path, unbroken)
    )
    assert narrow[0] == pytest.approx(wide[0], rel=0.03)
    assert narrow[-1] < narrow[0]


def test_a_run_goes_on_with_a_lower_rate_but_not_with_another_batch(data, unbroken, tmp_path):
    copy = shutil.copytree(unbroken, tmp_path / "copy")
    assert train_only(short_run(data, copy, optimizer={"learning_rate": 1e-5})) == copy
    with pytest.raises(ValueError, match="`batch_size` is 2, not 4"):
        train(short_run(data, copy, batch_size=None, mesh={"data": 4}))


def test_answers_too_short_for_a_block_are_refused(tmp_path):
    rows = [{"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]}]
    with pytest.raises(ValueError, match="nothing to learn"):
        train(short_run(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run"))


def test_going_on_from_a_published_drafter_until_the_loss_breaks(
    data, unbroken, tmp_path, monkeypatch
):
    update, states, passes = Trainer.update, teacher.target_states, []

    def spoiling_update(trainer):
        norm = update(trainer)
        if len(read_rows(log) if log.exists() else []) == 8:
            trainer.state = jax.tree.map(lambda x: x * np.nan if x.ndim else x, trainer.state)
        return norm

    log = tmp_path / "metrics.jsonl"
    monkeypatch.setattr(Trainer, "update", spoiling_update)
    monkeypatch.setattr(
        teacher, "target_states", lambda *inputs: passes.append(1) or states(*inputs)
    )
    drafter = {"start_from": str(unbroken)}
    with pytest.raises(FloatingPointError, match=r"after 8 steps.*step 4 is kept"):
        train(short_run(data, tmp_path, drafter=drafter))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["4"]
    assert not (tmp_path / "model.safetensors").exists()
    assert losses(tmp_path)[0][2] < losses(unbroken)[0][2]
    assert len(passes) == 4, "the target reads each of the four sequences once"

    edited = shutil.copytree(unbroken, tmp_path / "edited")
    (edited / "config.json").write_text((edited / "config.json").read_text() + " ")
    with pytest.raises(ValueError, match=r"its `drafter` is .*sha256"):
        train(short_run(data, tmp_path, drafter={"start_from": edited}))


def test_metrics_are_logged_for_each_step_and_for_held_out_rows(unbroken):
    rows = read_rows(unbroken / "metrics.jsonl")
    assert [row["step"] for row in rows if row["split"] == "train"] == list(range(1, 13))
    assert [row["step"] for row in rows if row["split"] == "held_out"] == [4, 8, 12]
    assert {"loss", "eal", "tokens_per_second", "learning_rate", "gradient_norm"} <= set(rows[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "another run: its `seed` is 0, not 1"),
        ({"drafter": "eagle3"}, "another run: its `drafter`"),
        ({"steps": 5}, "a run of 12 steps"),
    ],
)
def test_another_run_is_not_overwritten(data, unbroken, changes, message):
    before = contents(unbroken)
    with pytest.raises(ValueError, match=message):
        train(short_run(data, unbroken, **changes))
    assert contents(unbroken) == before


@pytest.mark.parametrize("deleted", [["checkpoints"], ["checkpoints", "config.json", "model.*"]])
@pytest.mark.parametrize("steps", [2, 20])
def test_a_finished_run_without_checkpoints_is_refused(data, unbroken, tmp_path, deleted, steps):
    copy = shutil.copytree(unbroken, tmp_path / "copy", ignore=shutil.ignore_patterns(*deleted))
    before = contents(copy)
    with pytest.raises(ValueError, match="finished run of 12 steps without its last checkpoint"):
        train(short_run(data, copy, steps=steps))
    assert contents(copy) == before


def test_repeating_a_finished_run_changes_nothing(data, unbroken, tmp_path):
    copy = shutil.copytree(unbroken, tmp_path / "copy")
    (copy / "config.json").write_text((copy / "config.json").read_text() + " ")
    before = contents(copy)
    train_only(short_run(data, copy, dtype="float32"))
    assert contents(copy) == before
    shutil.rmtree(copy / "checkpoints")
    before = contents(copy)
    assert train(short_run(data, copy)).metrics["loss"] == losses(unbroken)[-1][2]
    assert contents(copy) == before


def test_a_longer_run_keeps_the_finished_drafter(data, unbroken, tmp_path):
    copy = shutil.copytree(unbroken, tmp_path / "copy")
    moved = shutil.copytree(TARGET, tmp_path / "moved")
    train_only(short_run(data, copy, steps=13, target=moved))
    for name in ("config.json", "model.safetensors"):
        assert (copy / "earlier/1" / name).read_bytes() == (unbroken / name).read_bytes()
    assert (copy / name).read_bytes() != (unbroken / name).read_bytes()
    assert losses(copy)[:-2] == losses(unbroken)

    weights = bytearray((moved / name).read_bytes())
    weights[-4] ^= 1
    (moved / name).write_bytes(weights)
    with pytest.raises(ValueError, match="its `target` had other weights"):
        train(short_run(data, copy, steps=14, target=moved))


@pytest.mark.parametrize("name", ["pytorch_model.bin", "mask_embedding.pt"])
def test_a_drafters_pickled_files_are_part_of_its_content(data, tmp_path, name):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "pytorch_model.bin").touch()
    config = read_config(short_run(data, "out", drafter={"start_from": tmp_path}))
    before = Digests.of(config, Checkpoint(TARGET))
    (tmp_path / name).write_bytes(b"other")
    assert Digests.of(config, Checkpoint(TARGET)).start_from != before.start_from


def test_a_setting_newer_than_the_run_counts_only_if_it_is_changed(data):
    def identity(**changes):
        return Identity(read_config(short_run(data, "out", **changes)), Digests(["a"], "b"), {})

    stored = identity().settings
    del stored["seed"], stored["loss"]["gamma"], stored["data"][0]["regenerate"]
    assert identity().difference(stored) is None
    assert identity(seed=1).difference(stored) == "its `seed` is 0, not 1"


def test_other_files_formats_and_running_runs_are_refused(data, tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(ValueError, match=r"other files \(thesis\.tex\)"):
        train(short_run(data, tmp_path))
    assert os.listdir(tmp_path) == ["thesis.tex"]
    (tmp_path / "run.json").write_text('{"format_version": 99, "run": {}}')
    with pytest.raises(ValueError, match="in format 99"):
        train(short_run(data, tmp_path))
    with (
        filelock.FileLock(tmp_path / "busy/run.lock"),
        pytest.raises(ValueError, match="still going"),
    ):
        train(short_run(data, tmp_path / "busy"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"drafter": {"kind": "dflash", "blok_size": 4}}, "block_size"),
        ({"drafter": {"kind": "dflash", "target": "x"}}, "no option target"),
        ({"drafter": "multi_layer_eagle", "loss": {"ttt_steps": 1}}, "modules untrained"),
        ({"generation": {"temprature": 1}}, "generation: .*'temperature'"),
        ({"data": ["absent.jsonl"]}, r"absent\.jsonl"),
        ({"mesh": {"data": 64}}, "8 devices"),
        ({"mesh": {"data": 4}}, "multiple of the mesh's 4"),
    ],
)
def test_bad_settings_are_refused_before_training(data, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        train(short_run(data, tmp_path, **changes))
