"""The kernels' tests again, compiled for CPUs with fewer features."""

import os
import subprocess
import sys

import pytest

from specjax.cpu.native import target_has
from tests.support import ROOT

EVERYTHING = "not donated and not memory and not refused"
BF16_ONLY = "bfloat16 and (any_shape or norm_residual or dense_attention or tree_node)"


@pytest.mark.skipif(not target_has("avx2"), reason="needs an x86 CPU with AVX2")
@pytest.mark.parametrize(
    ("cpu", "features", "selection"),
    [
        pytest.param("haswell", "+avx2,+fma", BF16_ONLY, id="avx2"),
        pytest.param("haswell", "+avx2,+fma", EVERYTHING, id="avx2-all", marks=pytest.mark.slow),
        pytest.param("generic", "", EVERYTHING, id="128-bit", marks=pytest.mark.slow),
        pytest.param("skylake-avx512", "+avx512f", EVERYTHING, id="avx512", marks=pytest.mark.slow),
    ],
)
def test_kernels_on(cpu, features, selection):
    if "avx512f" in features and not target_has("avx512f"):
        pytest.skip("needs AVX-512")
    files = ["tests/linear/test_products.py", "tests/cpu/test_attention.py"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-xq", "-n0", "-k", selection, *files],
        env=os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
