"""The settings of a training run."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from specjax.drafters.learned.config import KINDS, check_options
from specjax.paths import local_path
from specjax.training.config_file import MaybeThousands, read_yaml
from specjax.training.storage import AnyPath, output_path

LossName = Literal["kl_div", "rkl", "jsd", "ce", "tv", "nla", "lk_hybrid"]


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, found {str(value).lower()}")
    return value


def _whole(value: Any) -> Any:
    is_text = isinstance(value, str)
    if isinstance(value, MaybeThousands) or (is_text and value.strip().endswith(".000")):
        found = value if is_text else f"{value:.3f}"
        raise ValueError(f"{found} is ambiguous; write a whole number without the dot")
    return _not_a_flag(value)


def _path_text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ValueError(f"expected a name or a path, found {value!r:.60}")
    return os.fspath(value)


def _local(value: Any) -> str:
    local_path(text := _path_text(value), "it")
    return os.path.expanduser(text)


def _found(path: Any, info: pydantic.ValidationInfo) -> Any:
    """An input beside the YAML file if there is one, and else the name as it was given."""
    beside = (info.context or Path()) / path
    return type(path)(beside.resolve()) if os.path.exists(beside) else path


def _flags_unquoted(settings: dict[str, Any]) -> dict[str, Any]:
    for key, value in settings.items():
        if isinstance(value, str) and re.fullmatch(r"(?i)\W*(true|false)\W*", value):
            raise ValueError(
                f"{key} is the text {value!r}, which a template takes for neither true nor false; "
                "write the bare word"
            )
    return settings


Whole = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_whole)]
Settings = Annotated[dict[str, Any], BeforeValidator(lambda given: {} if given is None else given)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_a_flag)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_not_a_flag)]
Share = Annotated[float, Field(ge=0, lt=1)]
ModelName = Annotated[str, BeforeValidator(_local), AfterValidator(_found)]


class Section(pydantic.BaseModel):
    """A group of settings that refuses unknown keys."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        given = cls._spelled_out({} if given is None else given)
        if not isinstance(given, Mapping) or cls.model_config.get("extra") == "allow":
            return given
        for key in given:
            if key not in cls.model_fields:
                nearest, known = cls._nearest_key(str(key)), ", ".join(cls.model_fields)
                raise ValueError(f"unknown key {key!r}; did you mean {nearest!r}? (known: {known})")
        return given

    @classmethod
    def _nearest_key(cls, key: str) -> str:
        """Looks in this section and in those right below it."""
        paths = {
            inner: f"{name}.{inner}"
            for name, field in cls.model_fields.items()
            for inner in getattr(field.annotation, "model_fields", ())
        } | {name: name for name in cls.model_fields}
        return paths[difflib.get_close_matches(key, paths, n=1, cutoff=0)[0]]

    @classmethod
    def _spelled_out(cls, given: Any) -> Any:
        """A lone name stands for the section's first key."""
        lone = isinstance(given, str | os.PathLike)
        return {next(iter(cls.model_fields)): given} if lone else given


class DrafterSettings(Section, extra="allow"):
    """A new drafter of some `kind`, with that kind's options, or a published one to go on from."""

    kind: str | None = None
    start_from: ModelName | None = None

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @pydantic.model_validator(mode="after")
    def _check_source(self) -> "DrafterSettings":
        if self.kind is None and self.start_from is None:
            raise ValueError(
                f"needs `kind` ({', '.join(KINDS)}) or `start_from`, "
                f"found only {list(self.options)}"
            )
        if self.start_from and self.options:
            raise ValueError(f"`start_from` fixes the drafter's shape; remove {list(self.options)}")
        if self.kind is not None:
            check_options(self.kind, self.options)
        return self


class DataFile(Section):
    """One JSON Lines file."""

    path: Annotated[Path, BeforeValidator(_local), AfterValidator(_found)]
    weight: Positive = 1.0
    """How often an epoch goes through the file."""
    max_rows: Count | None = None
    """Read only this many rows from its start."""
    answers: Count = 1
    """How many answers the target writes to each prompt."""
    regenerate: bool = False
    """Have the target rewrite the last answer of each conversation."""


class LossSettings(Section):
    """The objective. A kind ignores the keys that belong to other kinds."""

    terms: Annotated[
        dict[LossName, Positive],
        Field(min_length=1),
        BeforeValidator(lambda terms: {terms: 1.0} if isinstance(terms, str) else terms),
    ] = {"ce": 0.1, "tv": 0.9}
    ttt_steps: Count | None = None
    """Steps of the training-time test; by default the drafter's depth."""
    ttt_step_decay: Positive = 0.7
    max_anchors: Count = 512
    slot_weights: Literal["decay", "dpace"] = "decay"
    gamma: Positive = 4.0
    dpace_alpha: Share = 0.5
    confidence_alpha: NonNegative = 1.0
    selector_alpha: NonNegative = 1.0

    @pydantic.model_validator(mode="after")
    def _check_dpace(self) -> "LossSettings":
        if self.slot_weights == "dpace" and list(self.terms) != ["ce"]:
            raise ValueError(f"`slot_weights: dpace` needs `terms: ce`, found {list(self.terms)}")
        return self


class OptimizerSettings(Section):
    """Muon takes the matrices and leaves vectors and look-up tables to AdamW."""

    name: Literal["muon", "adamw"] = "muon"
    learning_rate: Positive | None = None
    """The peak; by default it depends on the optimizer, and is higher for narrower drafters."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: Share = 0.02
    """The share of the steps over which the rate rises."""
    weight_decay: NonNegative = 0.1
    clip: Positive = 1.0
    """The largest global norm of a gradient."""


class TrainConfig(Section):
    """A training run. `docs/training.md` describes every key."""

    target: ModelName
    drafter: DrafterSettings
    data: Annotated[
        tuple[DataFile, ...],
        BeforeValidator(lambda files: files if isinstance(files, list | tuple) else [files]),
    ]
    steps: Count
    output: Annotated[
        AnyPath,
        BeforeValidator(lambda path: output_path(_path_text(path))),
        PlainSerializer(str, when_used="json"),
    ]
    """A `pathlib.Path`, or for `gs://` an `etils.epath.Path`."""

    sequence_length: Annotated[int, Field(ge=8, le=2**20), BeforeValidator(_whole)] = 2048
    batch_size: Count | None = None
    """Packed sequences per update; by default one for each data replica."""
    dtype: Literal["bfloat16", "float32"] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_whole)] = 0
    loss: LossSettings = LossSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    generation: Settings = {}
    generation_config: Settings = {}
    """Sampling settings for the target's answers."""
    chat_template_kwargs: Annotated[Settings, AfterValidator(_flags_unquoted)] = {}
    held_out: Share = 0.02

    eval_every: Count = 200
    save_every: Count = 200
    reuse_gib: NonNegative = 4.0
    """Host memory that may keep the target's hidden states for later epochs."""
    mesh: dict[str, Whole] | None = None
    distributed: bool = False

    @pydantic.field_validator("data")
    @classmethod
    def _check_data(cls, files: tuple[DataFile, ...]) -> tuple[DataFile, ...]:
        if not files:
            raise ValueError("expected at least one JSON Lines file, found none")
        return files


def read_config(source: TrainConfig | Mapping[str, Any] | str | os.PathLike[str]) -> TrainConfig:
    """The checked settings from a YAML file or a mapping of the same keys."""
    if isinstance(source, TrainConfig):
        # `model_copy` checks nothing.
        return source.model_copy(update={"output": output_path(source.output)})
    if isinstance(source, str | os.PathLike):
        path = local_path(source, "the config")
        return _validated(read_yaml(path), str(path), path.parent)
    return _validated(source, "config", Path())


def _validated(settings: Any, name: str, folder: Path) -> TrainConfig:
    if not isinstance(settings, Mapping):
        raise ValueError(
            f"{name}: expected the keys target, drafter, data, steps and output, "
            f"found {settings!r:.60}"
        )
    try:
        return TrainConfig.model_validate(settings, context=folder)
    except pydantic.ValidationError as error:
        raise ValueError(f"{name}: " + "; ".join(map(_describe, error.errors()[:5]))) from None


def _describe(error: Mapping[str, Any]) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"the key {key!r} is missing"
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}".removeprefix(": ")
    return f"{key}: {error['msg']}, found {error['input']!r:.60}"
