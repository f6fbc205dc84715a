"""A run's `output` folder: whose it is, and that nothing finished in it is lost."""

import itertools
import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import filelock

from specjax.checkpoints.files import CONFIG, WEIGHTS
from specjax.report import say
from specjax.training import format1, storage
from specjax.training.checkpoints import saved_step
from specjax.training.config import TrainConfig
from specjax.training.hosts import is_leader, wait_for_all
from specjax.training.identity import Identity
from specjax.training.storage import AnyPath, in_bucket, reaching, writing_whole

FORMAT_VERSION = 2
"""Of everything in the folder but the exported drafter, which has its layout's own."""

METRICS = "metrics.jsonl"
_RECORD, _LOCK, _EARLIER = "run.json", "run.lock", "earlier"
_ADVICE = "choose a new or empty folder"


class RunFolder:
    """Making one refuses an `output` that holds other files or cannot be written."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        self._token = uuid.uuid4().hex
        self._record = self._read_record()
        stray = Path(str(path))
        if in_bucket(path) and not self._record and (stray / _RECORD).exists():
            raise ValueError(
                f"output {path} is empty, but an earlier specjax wrote this run to the local "
                f"folder ./{stray}; copy that into the bucket to resume it, or move it away"
            )
        if is_leader():
            storage.check_writable(path)

    @contextmanager
    def claim(self, config: TrainConfig, identity: Identity, default_dtype: str) -> Iterator[None]:
        """Holds the folder for this run, unless that would cost another run's work."""
        with self._locked() if is_leader() and not in_bucket(self.path) else nullcontext():
            self._record = self._read_record()
            self._check_resumable(config, identity, default_dtype)
            wait_for_all("checked", self.path)
            if is_leader() and in_bucket(self.path):
                (self.path / _LOCK).write_text(self._token)
            self._note(format_version=FORMAT_VERSION, run=identity.settings)
            yield

    def check_held(self) -> None:
        """A bucket cannot tell a killed run from a living one, so there the newest run wins."""
        if is_leader() and in_bucket(self.path) and (self.path / _LOCK).read_text() != self._token:
            raise ValueError(f"output {self.path} has been taken over by a newer run")

    def result_without_checkpoint(self, steps: int) -> Mapping[str, Any] | None:
        """What a run of these steps reported, if only its drafter is left."""
        finished = self._record.get("finished", {})
        is_done = finished.get("steps") == steps and (self.path / CONFIG).exists()
        return finished if is_done and saved_step(self.path) != steps else None

    def note_finished(self, result: Mapping[str, Any]) -> None:
        self._note(finished=result)

    def publish(self, export: Path) -> None:
        """Copies a local export into the folder. Another drafter that stood there is kept."""
        self.check_held()
        present = [name for name in (WEIGHTS, CONFIG) if (self.path / name).exists()]
        if WEIGHTS in present and storage.same_bytes(export / WEIGHTS, self.path / WEIGHTS):
            if CONFIG not in present:
                storage.copy(export / CONFIG, self.path / CONFIG)
            return
        if present:
            self.set_aside(*present)
        if CONFIG in present:
            # It comes last, so that it never describes other weights.
            (self.path / CONFIG).unlink()
        for name in (WEIGHTS, CONFIG):
            storage.copy(export / name, self.path / name)

    def set_aside(self, *names: str) -> None:
        """Copies files that are about to be replaced to a new folder under `earlier`."""
        folders = (self.path / _EARLIER / str(number) for number in itertools.count(1))
        folder = next(folder for folder in folders if not folder.exists())
        for name in names:
            storage.copy(self.path / name, folder / name)
        say(f"Kept the earlier {' and '.join(names)} in {folder}.")

    def _note(self, **entries: Any) -> None:
        record = self._record | entries
        if is_leader() and record != self._record:
            self.check_held()
            with writing_whole(self.path / _RECORD) as file:
                file.write(json.dumps(record, indent=2).encode() + b"\n")
        self._record = record

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with reaching(self.path):
            try:
                lock = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
            except filelock.Timeout:
                problem = f"output {self.path} is in use by a run that is still going"
                raise ValueError(problem) from None
        with lock:
            yield

    def _read_record(self) -> dict[str, Any]:
        """Empty for a folder that holds nothing."""
        with reaching(self.path):
            storage.forget_listings(self.path)
            is_file = self.path.is_file()
            names = {path.name for path in self.path.glob("*")}
            text = (self.path / _RECORD).read_bytes() if _RECORD in names else b""
        if is_file:
            raise ValueError(f"output {self.path} is a file; {_ADVICE}")
        # A console makes a bucket's folder as an object of the folder's own name.
        own = {self.path.name} if in_bucket(self.path) else set()
        if not (names := names - own - {_LOCK, storage.PROBE, f"{_RECORD}.partial"}):
            return {}
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            record = None
        match record:
            case {"format_version": 1 | 2, "run": {}} if isinstance(
                record.get("finished", {}), dict
            ):
                return record
            case {"format_version": version} if version not in (1, 2):
                raise ValueError(
                    f"output {self.path} is in format {version}, and this specjax reads up to "
                    f"{FORMAT_VERSION}; go on with the version that wrote it, or {_ADVICE}"
                )
        raise ValueError(f"output {self.path} holds other files ({min(names)}); {_ADVICE}")

    def _check_resumable(self, config: TrainConfig, identity: Identity, default_dtype: str) -> None:
        saved, finished = saved_step(self.path), self._record.get("finished", {}).get("steps")
        has_finished = finished or any((self.path / name).exists() for name in (CONFIG, WEIGHTS))
        if not saved and not has_finished:
            # An attempt that saved no weights, say for a typo, leaves the folder to the next one.
            return
        stored = self._record["run"]
        if self._record["format_version"] == 1:
            stored = format1.upgraded(stored, config, identity.settings, default_dtype)
        if difference := identity.difference(stored):
            raise ValueError(
                f"output {self.path} holds another run: {difference}. Restore that to resume it, "
                f"or {_ADVICE}"
            )
        if saved and saved > config.steps:
            raise ValueError(
                f"output {self.path} holds a run of {saved} steps, and `steps` is "
                f"{config.steps}; raise it, or {_ADVICE}"
            )
        is_behind = not saved or saved < (finished or 0)
        if is_behind and not self.result_without_checkpoint(config.steps):
            length = f" of {finished} steps" if finished else ""
            raise ValueError(
                f"output {self.path} holds a finished run{length} without its last checkpoint, so "
                f"it cannot resume; {_ADVICE}, and name the finished drafter as "
                "`drafter.start_from` to train it further"
            )
