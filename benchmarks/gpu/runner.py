"""Runs parts one after another, each in processes of its own and within a time limit."""

import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

GRACE = 1 / 32  # The share of the limit in which an interrupted part can save its work.
SHOWN_LINES = 25


@dataclass(frozen=True)
class Part:
    name: str
    about: str
    commands: Sequence[str]
    """Each follows `python -m`."""
    toy: str = ""
    """Arguments that follow each command in a toy run."""
    needs: Sequence[Path | str] = ()
    """Files, and the names of packages."""
    environment: Mapping[str, str] = field(default_factory=dict)
    resumes: bool = False
    """Whether a later part finishes its work, so that an overrun is no failure."""


@dataclass(frozen=True)
class Runner:
    """Adds the parts' rows to `results.md` in `output`, and all else they say to `log.txt`."""

    output: Path
    seconds: float
    environment: Mapping[str, str]
    peer_python: str = sys.executable
    toy: bool = False

    def run_all(self, parts: Iterable[Part]) -> bool:
        """Returns whether all went well."""
        rows, fine = [], True
        for part in parts:
            self.say(f"\n## {part.name}: {part.about}\n")
            started, outcome = time.monotonic(), self._run(part)
            fine &= outcome == "ok" or (outcome == "stopped" and part.resumes)
            rows.append(f"| {part.name} | {outcome} | {time.monotonic() - started:.0f} |\n")
            self.say(f"\n{part.name}: {outcome}\n")
        self.say("\n| Part | Outcome | Seconds |\n| --- | --- | --- |\n" + "".join(rows))
        return fine

    def say(self, text: str) -> None:
        print(text, end="", flush=True)
        with (self.output / "results.md").open("a") as results:
            results.write(text)

    def _run(self, part: Part) -> str:
        deadline = time.monotonic() + self.seconds * (1 - GRACE)
        if missing := [str(need) for need in part.needs if not self._has(need)]:
            return f"lacks {', '.join(missing)}"
        outcome = "ok"
        for command in part.commands:
            arguments = shlex.split(f"{command} {part.toy if self.toy else ''}")
            status = self._call(arguments, {**self.environment, **part.environment}, deadline)
            if status is None:
                return "stopped"
            outcome = f"failed with status {status}" if status else outcome
        return outcome

    def _has(self, need: Path | str) -> bool:
        if isinstance(need, Path):
            return need.exists()
        look = f"import importlib.util as u; raise SystemExit(not u.find_spec({need!r}))"
        with suppress(OSError):
            return subprocess.call([self.peer_python, "-c", look]) == 0
        return False

    def _call(self, arguments: list[str], variables: dict[str, str], deadline: float) -> int | None:
        """The exit status, or None if it overran."""
        with (self.output / "log.txt").open("a+", errors="replace") as log:
            print(f"\n$ python -m {shlex.join(arguments)}", file=log, flush=True)
            start = log.tell()
            process = subprocess.Popen(
                [sys.executable, "-u", "-m", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | variables,
                errors="replace",
                process_group=0,
            )
            reader = threading.Thread(target=lambda: list(map(self.say, process.stdout)))
            reader.start()
            try:
                status = _wait(process, deadline - time.monotonic())
            finally:
                self._stop(process)
                reader.join()
                process.stdout.close()
            if status != 0:
                log.seek(start)
                sys.stderr.writelines(log.readlines()[-SHOWN_LINES:])
        return status

    def _stop(self, process: subprocess.Popen) -> None:
        """Ends it with all that it started. On Ctrl-C, pytest reports and training saves."""
        for number in (signal.SIGINT, signal.SIGKILL):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, number)
            _wait(process, self.seconds * GRACE)


def _wait(process: subprocess.Popen, seconds: float) -> int | None:
    with suppress(subprocess.TimeoutExpired):
        return process.wait(seconds)
    return None
