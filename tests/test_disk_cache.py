"""Programs and cost curves on disk."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax.decoding.programs import Programs
from specjax.runtime import disk_cache
from specjax.runtime.disk_cache import Folder, fingerprint, open_folder
from tests.decoding.cases import load_adaptive
from tests.support import ROOT, TARGETS

SCRIPT = """
import json, sys, jax, specjax
from specjax.decoding.programs import Programs
lowered, lower = [], Programs.lower
Programs.lower = lambda *arguments: lowered.append(1) or lower(*arguments)
settings = dict(jax.config.values)
engine = specjax.load(sys.argv[1], [sys.argv[2], "lookup"], draft_tokens=2)
[answer] = engine.generate([[5, 6, 7]], max_new_tokens=9)
assert jax.config.values == settings
print(json.dumps([len(lowered), answer.token_ids]))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("specjax.decoding.programs.open_folder", lambda: Folder(tmp_path))
    return tmp_path


@pytest.fixture
def lowered(monkeypatch):
    keys, lower = [], Programs.lower
    monkeypatch.setattr(Programs, "lower", lambda *a: keys.append(a[1]) or lower(*a))
    return keys


def test_a_second_process_traces_nothing(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": tmp_path, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command = [sys.executable, "-c", SCRIPT, TARGETS / "llama", TARGETS / "qwen2"]
    cold, warm = (
        json.loads(subprocess.check_output(command, env=environment, cwd=ROOT)) for _ in range(2)
    )
    assert (cold[0], warm) == (3, [0, cold[1]])
    assert (tmp_path / "specjax/programs").stat().st_mode & 0o777 == 0o700


def test_damaged_files_are_made_again_also_beside_jaxs_own_cache(folder, lowered):
    def generate():
        lowered.clear()
        return specjax.load(TARGETS / "llama", None).generate([[5]], max_new_tokens=4), len(lowered)

    expected, programs = generate()
    cut, flipped, swapped = sorted(folder.iterdir())
    swapped.write_bytes(cut.read_bytes())
    cut.write_bytes(cut.read_bytes()[:-9])
    flipped.write_bytes(flipped.read_bytes().replace(b"jax", b"jux"))
    assert generate() == (expected, programs)
    assert generate() == (expected, 0)


def test_a_users_changed_drafter_is_not_mistaken_for_the_old(folder):
    def drafts(token):
        engine = specjax.load(TARGETS / "llama", lambda *_: jnp.full(1, token), draft_tokens=1)
        return engine.propose([[5]]).proposal_token_ids.item(), len(list(folder.iterdir()))

    first, second, third = drafts(3), drafts(4), drafts(3)
    assert (first[0], second[0], third[0]) == (3, 4, 3)
    assert first[1] < second[1] == third[1]


def test_a_cost_curve_is_measured_once(folder, monkeypatch):
    passes = []
    monkeypatch.setattr(
        "specjax.decoding.runner.Runner.time_pass", lambda *a: passes.append(1) or 1
    )
    counts = []
    for _ in range(2):
        engine = load_adaptive(TARGETS / "llama", batch_size=1)
        engine.generate([[5]], max_new_tokens=4)
        engine.reset()
        counts.append(len(passes))
    assert 0 < counts[0] == counts[1]


def test_the_key_covers_what_is_traced_and_no_name(monkeypatch):
    def key(name="llama", **options):
        model = specjax.load_model(TARGETS / name, **options)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), model)
        return fingerprint(jax.tree.flatten(shapes))

    usual = key()
    keys = [usual, key("llama3_rope"), key(dtype="bfloat16"), key(quantize="int8")]
    assert key() == usual
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    keys.append(key())
    monkeypatch.setattr(disk_cache, "_installation", lambda: "other code")
    assert len({*keys, key(), None}) == 7
    assert fingerprint(np.arange(9999)) != fingerprint(np.arange(9999) % 9998)
    assert fingerprint(key) is fingerprint(Programs, pytest.approx) is None


def test_the_least_recently_used_files_go_first(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 2500)
    folder = Folder(tmp_path)
    first, second, third = (letter * 64 for letter in "abc")
    (tmp_path / "notes").write_bytes(bytes(9999))
    for age, key in enumerate([first, second]):
        folder.put(key, bytes(1000))
        os.utime(tmp_path / key, (age, age))
    assert folder.get(first) == bytes(1000)
    folder.put(third, bytes(1000))
    assert sorted(path.name for path in tmp_path.iterdir()) == [first, third, "notes"]
    (tmp_path / first).chmod(0o666)
    assert folder.get(first) is None


def test_code_that_was_upgraded_under_the_process_is_traced(folder, lowered, monkeypatch):
    monkeypatch.setattr(specjax, "IMPORT_TIME", 0)
    for _ in range(2):
        specjax.load(TARGETS / "llama", None).generate([[5]], max_new_tokens=1)
    assert (len(lowered), len(list(folder.iterdir()))) == (6, 3)


def test_a_folder_that_others_can_write_to_or_that_cannot_be_made_is_not_used(tmp_path):
    usual = jax.config.jax_compilation_cache_dir
    try:
        jax.config.update("jax_compilation_cache_dir", str(tmp_path))
        assert open_folder().path == tmp_path / "specjax"
        (tmp_path / "specjax").chmod(0o777)
        assert open_folder() is None
        (tmp_path / "specjax").rmdir()
        (tmp_path / "specjax").touch()
        assert open_folder() is None
    finally:
        jax.config.update("jax_compilation_cache_dir", usual)
