"""Hub names, against a stand-in for the hub's client and a cache in a temporary folder."""

import json
import shutil
from fnmatch import fnmatch

import huggingface_hub
import pytest
from huggingface_hub import constants, errors

import specjax
from specjax.checkpoints import Checkpoint, load_model
from tests.decoding.bigram import path_table, write_model
from tests.models.cases import assert_same_weights, golden_model
from tests.support import ROOT, TARGETS

ADAPTERS = ROOT / "tests/golden/adapters"
CASE, NAME, COMMIT = "llama_sharded_bf16", "someone/model", "a" * 40


class Hub:
    """Serves folders into the cache's layout, or fails with `error`."""

    def __init__(self, cache):
        self.cache, self.error, self.requests = cache, None, 0
        self.snapshot = cache / "models--someone--model/snapshots" / COMMIT
        self.commits = {}
        self.publish(NAME, TARGETS / CASE)

    def publish(self, name, folder, revision="main", commit=COMMIT):
        self.commits[name, revision] = self.commits[name, commit] = commit, folder

    def files(self, name, revision):
        self.requests += 1
        if self.error:
            raise self.error
        if (name, revision) not in self.commits:
            raise errors.RevisionNotFoundError.__new__(errors.RevisionNotFoundError)
        folder = self.commits[name, revision][1]
        return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]

    def download(self, name, revision, allow_patterns):
        revision, repository = revision or "main", self.cache / f"models--{name.replace('/', '--')}"
        files = self.files(name, revision)
        commit, folder = self.commits[name, revision]
        snapshot = repository / "snapshots" / commit
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
        for file in files:
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / file, snapshot / file)
        return str(snapshot)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.files)
    return hub


@pytest.fixture
def chat_model(hub, tmp_path):
    folder = write_model(tmp_path / "published", path_table())
    (folder / "generation_config.json").write_text('{"top_k": 3}')
    (folder / "added_tokens.json").write_text('{"<think>": 257}')
    (folder / "chat_template.jinja").write_text("newer")
    hub.publish(NAME, folder)


@pytest.mark.filterwarnings("error:.*is loaded without")
def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    load_model(NAME, random_weights=True)
    assert not list(hub.snapshot.glob("*.safetensors"))
    load_model(NAME)
    assert not (hub.snapshot / "expected.safetensors").exists()
    hub.requests = 0
    assert_same_weights(load_model(NAME, dtype="float32"), golden_model(CASE))
    assert hub.requests == 0


@pytest.mark.parametrize(
    "file",
    ["generation_config.json", "tokenizer_config.json", "added_tokens.json", "chat_template.jinja"],
)
def test_a_cache_that_lacks_a_file_is_completed(hub, chat_model, file):
    files = Checkpoint(NAME).content_files()
    assert hub.snapshot / file in files
    (hub.snapshot / file).unlink()
    assert Checkpoint(NAME).content_files() == files


@pytest.mark.parametrize("file", ["generation_config.json", "tokenizer_config.json"])
def test_without_the_network_an_incomplete_cache_is_refused(hub, chat_model, file):
    hub.download(NAME, None, ["*"])
    (hub.snapshot / file).unlink()
    hub.error = ConnectionError("no network")
    with pytest.raises(ValueError, match=f"may need {file}.*pass the folder"):
        load_model(NAME)
    assert Checkpoint(NAME).tensors, "a learned drafter needs neither file"


def test_a_cache_that_another_library_filled_loads_without_the_network(hub, chat_model):
    hub.download(NAME, None, ["*"])
    hub.error = ConnectionError("no network")
    assert load_model(NAME).info.tokenizer.chat_templates == {"default": "newer"}
    (hub.snapshot / "tokenizer.json").unlink()
    with pytest.warns(UserWarning, match="loaded without tokenizer.json"):
        load_model(NAME)


def test_a_revision_is_pinned(hub):
    load_model(NAME)
    hub.publish(NAME, TARGETS / "llama", "v1.0", "b" * 40)
    assert_same_weights(load_model(NAME, revision="v1.0"), golden_model("llama"))
    hub.error = ConnectionError("no network")
    for name in (f"{NAME}@v1.0", f"{NAME}@{'b' * 40}"):
        assert_same_weights(load_model(name), golden_model("llama"))
    assert specjax.load(NAME, None, revision="v1.0").model.info.name == f"{NAME}@v1.0"
    assert Checkpoint(NAME).folder == hub.snapshot


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        (f"{NAME}@v9", None, "a revision that the hub lacks"),
        (f"{NAME}@", None, "the revision is ''"),
        (f"{NAME}@../x", None, "the revision is '../x'"),
        (NAME, 3, "the revision is 3"),
        (f"{NAME}@v1", "v2", "give only one"),
        (TARGETS / CASE, "v1", "is not on the hub"),
        ("gs://bucket/model", None, "gs://bucket/model, a URL"),
    ],
)
def test_bad_revisions_and_urls_are_refused(hub, name, revision, message):
    with pytest.raises(ValueError, match=message):
        load_model(name, revision=revision)


def test_an_adapter_brings_the_revision_of_its_base_model(hub, tmp_path, monkeypatch):
    folder = shutil.copytree(ADAPTERS / "all_linear", tmp_path / "published")
    config = json.loads((folder / "adapter_config.json").read_text())
    config |= {"base_model_name_or_path": NAME, "revision": "old"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    hub.publish(NAME, TARGETS / "llama", "old", "b" * 40)
    hub.publish("someone/adapter", folder)
    monkeypatch.chdir(ROOT)
    assert_same_weights(load_model("someone/adapter"), load_model(ADAPTERS / "all_linear"))
    hub.requests = 0
    load_model("someone/adapter")
    assert hub.requests == 0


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
