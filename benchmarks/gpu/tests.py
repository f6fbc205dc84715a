"""Runs pytest with these arguments, with its report on standard error and its counts as a row."""

import sys
from contextlib import redirect_stdout

import pytest

from benchmarks.workload import print_header, print_row

OUTCOMES = ("passed", "failed", "error", "skipped")


class Counts:
    def __init__(self) -> None:
        self.row: list[int] = []

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        self.row = [len(terminalreporter.stats.get(outcome, ())) for outcome in OUTCOMES]


def main() -> None:
    counts = Counts()
    with redirect_stdout(sys.stderr):
        status = pytest.main(["-q", "--tb=short", *sys.argv[1:]], plugins=[counts])
    print_header(f"`pytest {' '.join(sys.argv[1:])}`", [name.title() for name in OUTCOMES])
    print_row(*counts.row)
    raise SystemExit(int(status))


if __name__ == "__main__":
    main()
