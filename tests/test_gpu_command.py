"""The runner of `python -m benchmarks.gpu`."""

import subprocess
import sys
import time

import psutil
import pytest

from benchmarks.gpu.runner import Part, Runner
from tests.support import ROOT

SCRIPTS = {
    "speaks": "import sys; print('| row', *sys.argv[1:], '|')",
    "breaks": "raise ValueError('the cause')",
    # It and its child are deaf to Ctrl-C.
    "hangs": "import signal, subprocess, time; signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
    "print('| child', subprocess.Popen(['sleep', '60']).pid, '|'); time.sleep(60)",
}


@pytest.fixture
def run(tmp_path):
    for name, text in SCRIPTS.items():
        (tmp_path / f"{name}.py").write_text(text)

    def run(*parts, seconds=60):
        fine = Runner(tmp_path, seconds, {"PYTHONPATH": str(tmp_path)}).run_all(parts)
        return fine, (tmp_path / "results.md").read_text()

    return run


def command(*arguments):
    line = [sys.executable, "-m", "benchmarks.gpu", *map(str, arguments)]
    return subprocess.run(line, cwd=ROOT, capture_output=True, text=True)


def test_parts_run_in_order(run):
    fine, results = run(Part("b", "", ["speaks 1", "speaks 2"]), Part("a", "", ["speaks 3"]))
    assert fine
    assert results.index("| row 1 |") < results.index("| row 2 |") < results.index("| row 3 |")


@pytest.mark.parametrize(
    "part, outcome",
    [
        (Part("bad", "", ["breaks", "speaks"]), "failed with status 1"),
        (Part("bad", "", ["speaks"], needs=[ROOT / "absent"]), f"lacks {ROOT / 'absent'}"),
        (Part("bad", "", ["speaks"], needs=["json", "no_such_package"]), "lacks no_such_package"),
    ],
    ids=["error", "file", "package"],
)
def test_the_rest_go_on_after_a_failure(run, capsys, part, outcome):
    fine, results = run(part, Part("good", "", ["speaks last"]))
    assert not fine and f"| bad | {outcome} |" in results
    assert "| row last |" in results and "| good | ok |" in results
    assert ("the cause" in capsys.readouterr().err) == ("breaks" in part.commands)


@pytest.mark.parametrize("resumes", [False, True])
def test_an_overrun_is_stopped_whole_and_keeps_its_rows(run, resumes):
    started = time.monotonic()
    fine, results = run(Part("slow", "", ["hangs", "speaks"], resumes=resumes), seconds=2)
    assert time.monotonic() - started < 10
    assert fine == resumes and "| slow | stopped |" in results and "| row" not in results
    child = int(results.split("| child ")[1].split()[0])

    def is_alive():
        processes = psutil.process_iter(["status"])
        return any(p.pid == child and p.info["status"] != "zombie" for p in processes)

    while is_alive() and time.monotonic() - started < 15:  # A signal takes a moment to arrive.
        time.sleep(0.05)
    assert not is_alive()


def test_an_unknown_part_is_refused():
    done = command("steps", "stpes")
    assert done.returncode == 2 and "no part 'stpes'" in done.stderr


def test_a_toy_part_runs_after_one_that_lacks_its_drafter(tmp_path):
    done = command("--toy", "--work", tmp_path, "eagle-1", "empty-condition")
    assert done.returncode == 1 and "| eagle-1 | lacks " in done.stdout
    assert "| computed | [200] |" in done.stdout and "| empty-condition | ok |" in done.stdout
