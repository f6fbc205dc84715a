"""The compiler for absent GPUs, with a skip where the machine lacks it."""

import json

import pytest

from benchmarks import absent_gpus, step_report
from tests.support import shared_file


def need_compiler():
    if missing := absent_gpus.missing_tool():
        pytest.skip(missing)


def compile_for_h100(build, *args, **options):
    need_compiler()
    return absent_gpus.compile_for("h100", build, *args, **options)


def compile_step(step, gpu="h100", layers=2, **mesh_shape):
    """With so many layers, unless that is None."""
    need_compiler()
    return step_report.compile_step(step.with_layers(layers) if layers else step, gpu, mesh_shape)


def published(name):
    return json.loads(shared_file(f"configs/{name}.json").read_text())


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
