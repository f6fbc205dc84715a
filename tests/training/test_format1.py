"""Folders that the first release wrote; `format1/make.py` says how."""

import json
import shutil

import numpy as np
import pytest

from specjax.checkpoints import Checkpoint, load_model
from specjax.training import data, train
from specjax.training.identity import Digests
from tests.support import ROOT
from tests.training.format1.make import HERE, config
from tests.training.test_runs import contents, losses, read_rows, train_only


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    shutil.unpack_archive(HERE / "runs.zip", tmp_path)
    return tmp_path


def test_answers_that_a_lone_seed_sampled_go_on_as_they_began(runs):
    settings = config(runs / "answering")
    digests = Digests.of(settings, Checkpoint(settings.target))
    target = load_model(settings.target)
    data.prepare_corpus(settings, digests, target)
    [ours], [theirs] = (
        runs.glob(f"{run}/data/*/answers.jsonl") for run in ("answering", "unbroken")
    )
    assert sorted(read_rows(ours), key=str) == sorted(read_rows(theirs), key=str)

    # From now on they belong to this target's content, and in a new folder that seed is greedy.
    stores, params = data._plan(settings, settings.data[0], digests.data[0], "other", target, 32)
    assert stores.answers.parent != ours.parent and params.temperature == 0


def test_training_resumes_and_then_knows_its_target_by_content(runs):
    with pytest.raises(ValueError, match="its `dtype` is float32, not bfloat16"):
        train(config(runs / "training", dtype="bfloat16"))
    output = train_only(config(runs / "training"))
    ours, theirs = ([loss for *_, loss in losses(out)] for out in (output, runs / "unbroken"))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    assert len(list(output.glob("data/*"))) == 1
    record = json.loads((output / "run.json").read_text())
    assert record["format_version"] == 2 and record["run"]["target"].startswith("sha256:")


def test_a_finished_run_without_checkpoints_is_refused(runs):
    shutil.rmtree(runs / "training/checkpoints")
    (runs / "training/model.safetensors").write_bytes(b"finished")
    before = contents(runs)
    with pytest.raises(ValueError, match="finished run without its last checkpoint"):
        train(config(runs / "training"))
    assert contents(runs) == before
