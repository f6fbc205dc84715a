import json

import pytest

from specjax.checkpoints import load_model
from specjax.training import data, read_config
from specjax.training.identity import Digests
from tests.support import DRAFTERS
from tests.training import bucket


@pytest.mark.parametrize("output", ["bucket", "gs://bucket"])
def test_answers_are_generated_once_and_resume_unchanged(tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    folder = bucket.serve(tmp_path, monkeypatch)
    path = tmp_path / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": [3, 4, last]}) + "\n" for last in range(3)))
    target = load_model(DRAFTERS / "targets/llama")
    engine = data.load(target, drafter=None, max_length=16)
    monkeypatch.setattr(data, "load", lambda *_, **__: engine)
    config = read_config(
        {
            "target": "tiny",
            "drafter": "eagle3",
            "data": [{"path": path, "answers": 2}],
            "steps": 1,
            "output": output,
            "sequence_length": 16,
            "generation": {"max_new_tokens": 9},
        }
    )

    def documents(config=config, digest="tiny"):
        [source] = data.prepare_corpus(config, Digests(["rows"], digest), target).sources
        return [[part.tolist() for part in source.store[i]] for i in range(len(source.store))]

    first = documents()
    assert [ids[:3] for ids, _ in first] == [[3, 4, last] for last in (0, 0, 1, 1, 2, 2)]
    assert all(mask == [False] * 3 + [True] * 9 for _, mask in first)
    assert len({tuple(ids) for ids, _ in first}) == 6

    # Two good lines, among those that a kill or a bad disk leaves.
    [journal] = folder.glob("data/*/answers.jsonl")
    lines = journal.read_text().splitlines(keepends=True)
    damaged = ["\0" * 9 + "\n", lines[0], lines[3].replace("1, ", "", 1), '{"index": 4}\n']
    journal.write_text("".join([lines[0], *damaged, lines[1], lines[2][:20]]))
    journal.with_name("answers.index.npy").unlink()
    assert documents() == first
    assert sorted(journal.read_text().splitlines(keepends=True)) == sorted(lines)

    monkeypatch.setattr(data, "load", lambda *_, **__: pytest.fail("generated twice"))
    at_defaults = config.generation | {"ignore_eos": False, "stop": []}
    assert documents(config.model_copy(update={"generation": at_defaults, "target": "x"})) == first
    with pytest.raises(pytest.fail.Exception):
        documents(digest="other weights")
    assert sorted(journal.read_text().splitlines(keepends=True)) == sorted(lines)
