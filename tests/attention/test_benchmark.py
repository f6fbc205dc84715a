import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_the_benchmark_runs_at_toy_size():
    command = [sys.executable, "-m", "benchmarks.attention", "--toy"]
    table = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert table.count("| specjax |") == 3
    assert "fails" not in table
