import json
import os
from pathlib import Path

import pytest
from etils import epath
from etils.epath import backend

from specjax.training import journals, read_config, train
from specjax.training.identity import Digests, Identity
from specjax.training.journals import read_journal, resume_journal
from specjax.training.run_folder import RunFolder
from specjax.training.storage import writing_whole
from tests.training import bucket

SETTINGS = {"target": "absent", "drafter": "eagle3", "data": "absent", "steps": 1}


@pytest.fixture(autouse=True)
def objects(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    return bucket.serve(tmp_path / "cloud", monkeypatch)


@pytest.mark.parametrize("given", ["gs://bucket/run/", Path("gs://bucket/run")])
def test_a_bucket_stays_one(given):
    config = read_config(SETTINGS | {"output": given})
    assert config.output == epath.Path("gs://bucket/run")
    assert read_config(json.loads(config.model_dump_json())) == config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output": "s3://bucket/run"}, "output: cannot use s3://bucket/run"),
        ({"output": "gs://"}, "gs://BUCKET/FOLDER"),
        ({"output": "gs://bucket/run*"}, "gs://BUCKET/FOLDER"),
        ({"output": "gs://theirs/run"}, "cannot use output gs://theirs/run: .*objects.create"),
        ({"output": f"{os.devnull}/run"}, "cannot use output .*/run"),
        ({"data": "gs://bucket/a.jsonl"}, r"data\.0\.path: .*gs://bucket/a.jsonl, a URL"),
        ({"target": "gs://bucket/model"}, "target: .*a URL"),
        ({"drafter": {"start_from": "https://host/drafter"}}, "start_from: .*a URL"),
    ],
)
def test_a_path_that_cannot_be_served_is_refused_before_the_target_is_read(changes, message):
    with pytest.raises(ValueError, match=message):
        train(SETTINGS | {"output": "run"} | changes)
    assert not os.listdir()


def test_a_config_in_a_bucket_and_a_missing_back_end_are_refused(monkeypatch):
    def missing(*_):
        raise ImportError("no gcsfs")

    with pytest.raises(ValueError, match=r"the config is gs://bucket/run\.yaml, a URL"):
        train("gs://bucket/run.yaml")
    monkeypatch.setattr(type(backend.fsspec_backend), "_get_filesystem", missing)
    with pytest.raises(ValueError, match=r"gs://bucket/run: .*pip install gcsfs"):
        train(SETTINGS | {"output": "gs://bucket/run"})


def test_a_run_that_format_1_put_in_a_local_folder_is_not_orphaned():
    (stray := Path("gs:/bucket/run")).mkdir(parents=True)
    (stray / "run.json").touch()
    with pytest.raises(ValueError, match=r"local folder \./gs:/bucket/run"):
        train(SETTINGS | {"output": "gs://bucket/run"})
    local = read_config(read_config(SETTINGS | {"output": "./gs:/bucket/run"}))
    assert local.output == stray.absolute()


def test_a_newer_run_stops_the_older_one():
    config = read_config(SETTINGS | {"output": "gs://bucket/run"})
    claim = config, Identity(config, Digests(["a"], "b"), {}), "float32"
    older, newer = RunFolder(config.output), RunFolder(config.output)
    with older.claim(*claim), newer.claim(*claim):
        newer.check_held()
        with (
            pytest.raises(ValueError, match="taken over"),
            resume_journal(config.output / "log", bool, older.check_held) as journal,
        ):
            journal.append([{"step": 1}])
    assert read_journal(config.output / "log") == []


def test_a_journal_is_readable_after_each_upload_and_ends_as_one_object(objects, monkeypatch):
    monkeypatch.setattr(journals, "UPLOAD_SECONDS", 0)
    path, records = epath.Path("gs://bucket/log.jsonl"), [{"n": n} for n in range(40)]
    with resume_journal(path, bool, lambda: None) as journal:
        for count, record in enumerate(records, 1):
            journal.append([record])
            assert read_journal(path) == records[:count]
        parts = {part: part.read_bytes() for part in objects.glob("*.part")}
    assert len(parts) > 1 and os.listdir(objects) == ["log.jsonl"]

    # As another process would leave it, if killed between joining and removing the parts.
    assert read_journal(path) == records
    for part, content in parts.items():
        part.write_bytes(content)
    with resume_journal(path, lambda record: record["n"] < 37, lambda: None) as journal:
        journal.append([{"n": 99}])
    assert read_journal(path) == [*records[:37], {"n": 99}]


def test_an_interrupted_upload_replaces_nothing():
    (path := epath.Path("gs://bucket/file")).write_bytes(b"whole")
    with pytest.raises(KeyboardInterrupt), writing_whole(path) as file:
        file.write(b"ha")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"whole"
