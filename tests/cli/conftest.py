"""A scripted model, and the command line run in this process."""

import json
import os
import string
import sys
from types import SimpleNamespace

import jax
import pytest

import specjax
from specjax import cli
from specjax.cli import startup
from tests.decoding.bigram import path_table, write_model

DIGITS = list(string.digits.encode())
MARKUP = "\x1b[/]<&$"


def next_letters(tokens, length):
    return tokens[length - 1] + jax.numpy.arange(1, 4)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """The model recites the alphabet, answers its chat template, and samples digits for ever."""
    paths = [string.ascii_lowercase, ">HI 日🙂", f"!{MARKUP}"]
    table = path_table(*(path.encode() for path in paths))
    table[DIGITS] = -30
    table[DIGITS[0] : DIGITS[-1] + 1, DIGITS] = 0
    return write_model(tmp_path_factory.mktemp("bigram"), table)


@pytest.fixture(scope="session")
def engine(folder):
    return specjax.load(folder, next_letters, draft_tokens=3, batch_size=4)


@pytest.fixture
def run(engine, folder, capsys, monkeypatch, tmp_path):
    """Runs a command on the shared engine, and records what it asked `load` for."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=b""):
        loads = []
        if "--input" in arguments and "--model" not in arguments:  # A job reads its files.
            arguments = (*arguments, "--model", folder)
        monkeypatch.setattr(startup, "load", lambda **options: loads.append(options) or engine)
        (tmp_path / "stdin").write_bytes(stdin)
        with (tmp_path / "stdin").open() as file, pytest.raises(SystemExit) as exit:
            monkeypatch.setattr(sys, "stdin", file)
            cli.main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return SimpleNamespace(code=exit.value.code, out=out, err=err, loads=loads)

    return run


@pytest.fixture(scope="session")
def process():
    """The command and the environment of a real process that compiles as the tests do."""
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    return [sys.executable, "-m", "specjax"], environment


def records(text):
    return [json.loads(line) for line in text.splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
