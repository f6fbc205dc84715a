"""Hub names, against a stand-in for the hub's client and a cache in a temporary folder."""

import shutil
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from specjax.checkpoints import Checkpoint, load_model
from tests.models.cases import assert_same_weights, golden_model
from tests.support import TARGETS

CASE, NAME, COMMIT = "llama_sharded_bf16", "someone/model", "a" * 40


class Hub:
    """Serves one golden case into the cache's layout, or fails with `error`."""

    def __init__(self, cache):
        self.repository = cache / "models--someone--model"
        self.snapshot = self.repository / "snapshots" / COMMIT
        self.error = None

    def download(self, name, revision, allow_patterns):
        if self.error:
            raise self.error
        assert name == NAME and revision in (None, COMMIT)
        self.snapshot.mkdir(parents=True, exist_ok=True)
        (self.repository / "refs").mkdir(exist_ok=True)
        (self.repository / "refs/main").write_text(COMMIT)
        for path in (TARGETS / CASE).iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copyfile(path, self.snapshot / path.name)
        return str(self.snapshot)

    def download_file(self, name, file, revision):
        if not (Path(self.download(name, revision, [file])) / file).exists():
            absent = self.repository / ".no_exist" / COMMIT
            absent.mkdir(parents=True, exist_ok=True)
            (absent / file).touch()
            raise errors.EntryNotFoundError(file)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.download_file)
    return hub


@pytest.mark.filterwarnings("error:.*is loaded without")
def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    load_model(NAME, random_weights=True)
    assert not list(hub.snapshot.glob("*.safetensors"))
    load_model(NAME)
    assert not (hub.snapshot / "expected.safetensors").exists()
    hub.error = ConnectionError("no network")
    assert_same_weights(load_model(NAME, dtype="float32"), golden_model(CASE))


def test_a_cache_without_the_settings_is_completed_or_warned_of(hub):
    settings = load_model(NAME).info.generation_config
    (hub.snapshot / "generation_config.json").unlink()
    hub.error = ConnectionError("no network")
    with pytest.warns(UserWarning, match="loaded without generation_config.json:"):
        assert load_model(NAME).info.generation_config == {}
    hub.error = None
    assert load_model(NAME).info.generation_config == settings != {}


def test_an_interrupted_download_is_completed(hub):
    load_model(NAME)
    for name in ("model-00002-of-00003.safetensors", "model.safetensors.index.json"):
        (hub.snapshot / name).unlink()
    assert_same_weights(load_model(NAME, dtype="float32"), golden_model(CASE))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "is gated.*hf auth login"),
        (errors.RepositoryNotFoundError, "check the spelling"),
        (errors.LocalEntryNotFoundError, "check the network and HF_HUB_OFFLINE"),
        (ConnectionError, "pass a local folder"),
    ],
)
def test_each_failure_says_what_to_do(hub, kind, message):
    hub.error = kind.__new__(kind)  # The constructors differ between releases.
    with pytest.raises(ValueError, match=f"{NAME} .*{message}"):
        load_model(NAME)


@pytest.mark.parametrize("name", ["./absent", "~/absent/model", "a/b/c", "a b", "a/b--c", "", None])
def test_what_cannot_be_a_hub_name_is_refused_without_the_network(hub, name):
    hub.error = AssertionError("asked the hub")
    with pytest.raises(ValueError, match=r"pass a (folder or a )?hub name"):
        Checkpoint(name)
