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


def check_step(report, gpu="h100", temporary_mib=100):
    """It never waits for the host, gathers no weight, and updates its caches in place."""
    assert report.host_reads == 0 and report.gathered_weight_bytes == 0
    assert report.spilled_bytes == 0 and not report.slowdowns
    assert report.aliased_bytes >= 0.99 * absent_gpus.GPUS[gpu].memory_bytes / 4
    assert report.temporary_bytes < temporary_mib << 20
    assert ".remat" not in report.hlo and not report.captures_control_flow
    assert "callback" not in report.hlo
