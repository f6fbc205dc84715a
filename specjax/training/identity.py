"""What makes two runs the same. Models and data count by their content, wherever they lie."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from specjax.checkpoints import Checkpoint
from specjax.checkpoints.identity import content_digest, file_digest
from specjax.drafters.learned.loading import PICKLED_WEIGHTS
from specjax.training.config import Section, TrainConfig

# These may change when a run resumes. With more `steps`, the schedule stretches, and a run that
# diverged goes on with gentler updates.
_FREE_KEYS: dict[str, Any] = dict.fromkeys(
    ("steps", "output", "eval_every", "save_every", "reuse_gib", "mesh", "distributed"), True
) | {"optimizer": {"learning_rate", "clip"}}


class Digests(NamedTuple):
    """Of a run's inputs."""

    data: list[str]
    target: str
    start_from: str | None = None

    @classmethod
    def of(cls, config: TrainConfig, target: Checkpoint) -> "Digests":
        data = [_data_digest(file.path) for file in config.data]
        start = config.drafter.start_from
        return cls(data, content_digest(target), start and _drafter_digest(Checkpoint(start)))


class Identity:
    """A run's fixed settings, with `resolved` values in place of those that it left open."""

    def __init__(self, config: TrainConfig, digests: Digests, resolved: Mapping[str, Any]) -> None:
        self._config = config
        settings = config.model_dump(mode="json", exclude=_FREE_KEYS) | dict(resolved)
        settings["target"] = f"sha256:{digests.target}"
        settings["drafter"]["start_from"] = digests.start_from and f"sha256:{digests.start_from}"
        for file, digest in zip(settings["data"], digests.data):
            file["path"] = f"sha256:{digest}"
        self.settings: dict[str, Any] = json.loads(json.dumps(settings))

    def difference(self, stored: Mapping[str, Any]) -> str | None:
        """The first way in which a stored run's settings are not these."""
        theirs, ours = (_completed(each, self._config) for each in (stored, self.settings))
        for key, value in ours.items():
            if theirs.get(key) == value:
                continue
            if key == "target" and str(theirs.get(key)).startswith("sha256:"):
                return f"its `target` had other weights or settings than {self._config.target} has"
            return f"its `{key}` is {theirs.get(key)}, not {value}"
        unknown = sorted(theirs.keys() - ours.keys())
        return f"its `{unknown[0]}` is {theirs[unknown[0]]}, which is unknown" if unknown else None


def _completed(stored: Any, section: Any) -> Any:
    """With the default of each setting that is newer than the stored run."""
    if isinstance(section, tuple) and isinstance(stored, list):
        return [_completed(item, section[0]) for item in stored]
    if not isinstance(section, Section) or not isinstance(stored, Mapping):
        return stored
    completed = dict(stored)
    for name, field in type(section).model_fields.items():
        if name in stored:
            completed[name] = _completed(stored[name], getattr(section, name))
        elif not field.is_required():
            completed[name] = to_jsonable_python(field.default)
    return completed


def _data_digest(path: Path) -> str:
    try:
        return file_digest(path)
    except OSError as error:
        raise ValueError(
            f"cannot read the data file {path}: {error.strerror}. "
            "A relative path is looked up beside the config, then in the working folder."
        ) from None


def _drafter_digest(checkpoint: Checkpoint) -> str:
    """A drafter's weights may be pickled."""
    try:
        return content_digest(checkpoint)
    except ValueError:
        checkpoint.fetch(PICKLED_WEIGHTS)
        if not (pickled := checkpoint.folder / PICKLED_WEIGHTS).exists():
            raise
        return content_digest(checkpoint, weights=False) + file_digest(pickled)
