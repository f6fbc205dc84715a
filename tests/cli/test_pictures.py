import io
import re

import numpy as np
import pytest

import specjax
from specjax import plots
from specjax.benchmark import BenchResult, TaskResult
from tests.cli.conftest import write_rows


def drawn(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=20)
    return figure.axes[0]


def test_a_completion_shows_its_drafts_and_escapes_its_text(engine):
    letters, markup = engine.generate(["a", "!"], max_new_tokens=9)
    spans = re.findall(r'<span style="(.*?)">(.*?)</span>', letters._repr_html_())
    assert [text for _, text in spans[:5]] == ["b", "cde", "f", "ghi", "j"]
    assert spans[0][0] == spans[2][0] != spans[1][0]
    assert r"\x1b[/]&lt;&amp;$" in markup._repr_html_()


def test_acceptance(engine):
    letters, markup = engine.generate(["a", "!"], max_new_tokens=7)
    axes = drawn(plots.acceptance({"$\\a$": letters, "none": [markup]}))
    assert [list(line.get_ydata()) for line in axes.lines] == [[1, 0.5, 0.5], [0]]
    with pytest.raises(ValueError, match="empty"):
        plots.acceptance([])


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("x", {"x": plots.BLUE, "y": plots.GREEN, "z": plots.GREEN, "<eos>": plots.ORANGE}),
        ([{"role": "user", "content": "Hi"}], {">": plots.BLUE, "H": plots.ORANGE}),
    ],
)
def test_draft_tree_marks_the_accepted_path(engine, prompt, expected):
    to_hex = plots.pyplot().matplotlib.colors.to_hex
    texts = drawn(plots.draft_tree(engine, prompt)).texts
    fills = {text.get_text(): to_hex(text.get_bbox_patch().get_facecolor()) for text in texts}
    assert len(fills) == 5
    assert {token: fill for token, fill in fills.items() if fill != "#ffffff"} == expected


def test_block_mask():
    mask = specjax.create_block_mask(lambda b, h, q, k: q >= k, None, None, 10, 10, block_size=4)
    blocks, pairs = drawn(plots.block_mask(mask)).collections
    assert blocks.get_array().tolist() == [[1, 0, 0], [2, 1, 0], [2, 2, 1]]
    np.testing.assert_array_equal(pairs.get_array(), np.tri(10))


def test_training_curves(tmp_path):
    rows = [{"step": step, "split": "train", "loss": 1 / step} for step in (1, 2)]
    write_rows(tmp_path / "metrics.jsonl", [*rows, {"step": 2, "split": "held_out", "loss": 0.7}])
    lines = drawn(plots.training_curves(tmp_path)).lines
    found = {line.get_label(): list(line.get_ydata()) for line in lines}
    assert found == {"train": [1, 0.5], "held out": [0.7]}


def test_speedups():
    result = BenchResult({"$\\a$": TaskResult("$\\a$", 1, 1, 2.0, 30, 20, 1.5, 1.25)})
    assert [bar.get_width() for bar in drawn(plots.speedups(result)).patches] == [1.5, 1.25]
