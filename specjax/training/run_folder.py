"""A run's `output` folder: whose it is, its checkpoints and its metrics."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import filelock
import jax
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from specjax.checkpoints.files import replacing

FORMAT_VERSION = 1
"""Of everything in the folder but the exported drafter, which has its layout's own."""

_RECORD, _LOCK, _CHECKPOINTS, _METRICS = "run.json", "run.lock", "checkpoints", "metrics.jsonl"


def is_leader() -> bool:
    """Of several processes that share a folder, only the first writes plain files."""
    return jax.process_index() == 0


def wait_for_all(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


@contextmanager
def claim(folder: Path, identity: Mapping[str, Any]) -> Iterator[None]:
    """Holds `folder` for the run that `identity` describes, unless it is another's."""
    identity = json.loads(json.dumps(identity))
    _check_owner(folder, identity)
    wait_for_all("checked")
    with _locked(folder) if is_leader() else nullcontext():
        if is_leader():
            record = {"format_version": FORMAT_VERSION, "run": identity}
            _replace_text(folder / _RECORD, json.dumps(record, indent=2) + "\n")
        yield


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"output {folder} is in use by a run that is still going") from None
    except OSError as error:
        raise ValueError(f"cannot write to output {folder}: {error.strerror}") from None
    with lock:
        yield


def _check_owner(folder: Path, identity: Mapping[str, Any]) -> None:
    advice = "choose a new or empty folder"
    if folder.is_file():
        raise ValueError(f"output {folder} is a file; {advice}")
    names = {path.name for path in folder.glob("*")} - {_LOCK, f"{_RECORD}.partial"}
    if not names:
        return
    try:
        record = json.loads((folder / _RECORD).read_bytes())
        version, earlier = record["format_version"], record["run"]
    except (OSError, ValueError, KeyError, TypeError):
        raise ValueError(f"output {folder} holds other files ({min(names)}); {advice}") from None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"output {folder} is in format {version}, and this specjax reads format "
            f"{FORMAT_VERSION}; go on with the version that wrote it, or {advice}"
        )
    # An attempt that saved no weights, say for a typo, leaves the folder to the next one.
    has_weights = "config.json" in names or any(folder.glob(f"{_CHECKPOINTS}/*[0-9]"))
    changed = [key for key, value in identity.items() if earlier.get(key) != value]
    if has_weights and changed:
        key = changed[0]
        raise ValueError(
            f"output {folder} holds another run: its `{key}` is {earlier.get(key)}, not "
            f"{identity[key]}. Restore that to resume it, or {advice}"
        )


class Checkpoints:
    """The newest training state. A save runs in the background and appears whole or not at all."""

    def __init__(self, folder: Path) -> None:
        directory = (folder / _CHECKPOINTS).resolve()
        if is_leader():
            for interrupted in directory.glob("*.orbax-checkpoint-tmp*"):
                shutil.rmtree(interrupted)
        wait_for_all("cleaned")
        self._manager = ocp.CheckpointManager(
            directory, options=ocp.CheckpointManagerOptions(max_to_keep=1)
        )

    @property
    def step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: PyTree) -> None:
        if step != self.step:
            self._manager.save(step, args=ocp.args.StandardSave(_named_leaves(state)), force=True)

    def restore(self, like: PyTree) -> PyTree:
        """The saved state in the shardings of `like`, which may be on another mesh."""
        named = _named_leaves(like)
        restored = self._manager.restore(self.step, args=ocp.args.StandardRestore(named))
        return jax.tree.unflatten(jax.tree.structure(like), [restored[name] for name in named])

    def close(self) -> None:
        """Waits for the save in progress."""
        self._manager.close()


def _named_leaves(state: PyTree) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }


class MetricsLog:
    """One JSON object a line. Lines from steps that a resumed run repeats are dropped."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._path = folder / _METRICS
        if is_leader() and self._path.exists():
            # A kill can leave half a line at the end.
            whole = self._path.read_text().split("\n")[:-1]
            kept = [line + "\n" for line in whole if json.loads(line)["step"] <= first_step]
            _replace_text(self._path, "".join(kept))

    def write(self, step: int, split: str, values: Mapping[str, float]) -> None:
        if is_leader():
            with self._path.open("a") as file:
                print(json.dumps({"step": step, "split": split, **values}), file=file)


def _replace_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text)
