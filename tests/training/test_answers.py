import json

import pytest

from specjax.checkpoints import load_model
from specjax.training import data, read_config
from tests.support import DRAFTERS


def test_answers_are_generated_once_and_resume_unchanged(tmp_path, monkeypatch):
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
            "output": tmp_path / "run",
            "sequence_length": 16,
            "generation": {"max_new_tokens": 9, "temperature": 1.5},
        }
    )

    def documents():
        [source] = data.prepare_corpus(config, [data.file_digest(path)], target).sources
        return [[part.tolist() for part in source.store[i]] for i in range(len(source.store))]

    first = documents()
    assert [ids[:3] for ids, _ in first] == [[3, 4, last] for last in (0, 0, 1, 1, 2, 2)]
    assert all(mask == [False] * 3 + [True] * 9 for _, mask in first)
    assert len({tuple(ids) for ids, _ in first}) == 6

    # As a kill would leave it: two whole lines and a part of the third.
    [journal] = config.output.glob("data/*/answers.jsonl")
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(lines[:2]) + lines[2][:20])
    journal.with_name("answers.index.npy").unlink()
    assert documents() == first
    assert sorted(journal.read_text().splitlines(keepends=True)) == sorted(lines)

    monkeypatch.setattr(data, "load", lambda *_, **__: pytest.fail("generated twice"))
    assert documents() == first
