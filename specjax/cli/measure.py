"""`specjax bench`: the table of speed-ups for files of prompts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import jax

from specjax import plots
from specjax.benchmark import bench
from specjax.cli.output import write
from specjax.cli.startup import Session
from specjax.journal import json_line
from specjax.paths import local_path
from specjax.prompts import Row
from specjax.report import progress_bar


def measure(
    session: Session, files: Sequence[str], *, per_task: int | None, as_json: bool, plot: str | None
) -> None:
    rows = [row for file in files for row in session.rows(file)]
    rows = _spread(rows, per_task) if per_task else rows
    image = _new_image(plot) if plot else None
    engine = session.load()
    with progress_bar("Measuring", 2 * len(rows)) as advance:
        options = session.sampling | {"chat_template_kwargs": session.extras}
        result = bench(engine, rows, raw=session.prompting.raw, progress=advance, **options)
    lines = (json_line(asdict(task)) for task in result.values())
    write("".join(lines) if as_json else f"{result}\n")
    if image and jax.process_index() == 0:
        plots.speedups(result).savefig(image, dpi=150)


def _spread(rows: Sequence[Row], count: int) -> list[Row]:
    """At most `count` evenly spaced rows of each task."""
    tasks = defaultdict(list)
    for row in rows:
        tasks[row.task].append(row)
    return [
        members[index]
        for members in tasks.values()
        for index in sorted({(2 * i + 1) * len(members) // (2 * count) for i in range(count)})
    ]


def _new_image(name: str) -> Path:
    """Checks now what would otherwise fail after the whole run."""
    path = local_path(name, "--plot")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ValueError(f"--plot is {name}; name a .png, .svg or .pdf file in an existing folder.")
    plots.pyplot()
    return path
