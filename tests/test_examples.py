"""Runs the notebooks and the manual's examples, with a tiny model in the place of each hub name."""

import json
import re
from pathlib import Path

import jax
import pytest
from IPython.core.interactiveshell import InteractiveShell

from tests.decoding.bigram import path_table, write_model
from tests.support import ROOT

EXAMPLE = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def cells(path):
    text = path.read_text()
    if path.suffix == ".md":
        return EXAMPLE.findall(text)
    return ["".join(c["source"]) for c in json.loads(text)["cells"] if c["cell_type"] == "code"]


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    table = path_table(b">Big owl.\n>")
    return write_model(tmp_path_factory.mktemp("tiny"), table)


@pytest.mark.parametrize(
    "path",
    [path for path in (*PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))) if cells(path)],
    ids=lambda path: path.name,
)
def test_examples_run(path, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("specjax.checkpoints.files._cached_folder", lambda name: tiny_model)
    monkeypatch.setattr("specjax.checkpoints.files._download", lambda *_, **__: tiny_model)
    monkeypatch.setattr("specjax.checkpoints.Checkpoint.fetch_settings", lambda self: None)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    shell = InteractiveShell()
    for cell in cells(path):
        result = shell.run_cell(cell)
        result.raise_error()
        # A notebook would hide a failure to draw.
        if hasattr(result.result, "savefig"):
            result.result.savefig("figure.png")
        elif hasattr(result.result, "_repr_html_"):
            assert result.result._repr_html_().startswith("<")
