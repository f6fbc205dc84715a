"""A checkpoint's files, from a folder or the Hugging Face hub."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from specjax.checkpoints.tensors import TensorFiles
from specjax.paths import local_path

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MASK_FILE = "mask_embedding.pt"  # Of some block drafters.
SMALL_FILES = [
    CONFIG,
    WEIGHTS_INDEX,
    TOKENIZER,
    GENERATION_CONFIG,
    TOKENIZER_CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    ADAPTER_CONFIG,
    MASK_FILE,
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
MAX_TEXT_BYTES = 128 << 20

_HUB_NAME = re.compile(r"(?!.*(--|\.\.))\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_REVISION = re.compile(r"(?!.*\.\.)\w[\w.+=@/-]*")


def read_text(path: Path) -> str:
    """A config, index, template or tokenizer, with or without a byte-order mark or CRLF."""
    try:
        if (size := path.stat().st_size) > MAX_TEXT_BYTES:
            raise ValueError(f"{path} has {size:,} bytes; the limit is {MAX_TEXT_BYTES:,}")
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} cannot be read as UTF-8 text: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} holds a {type(value).__name__}; it must hold a JSON object")
    return value


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which then takes the place of `path` whole or not at all."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        yield partial
        _sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # Not every file system can sync a folder.
        _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Checkpoint:
    """A hub name with an optional `@revision`, a folder, or the path of a config file.

    Only the small files are fetched at once, and the weights when `tensors` is first read. What
    the hub's cache holds is used without asking the network. For a PEFT adapter, `config` and
    `tensors` are its base model's, which is `base` unless it lies in the adapter's own folder.
    """

    def __init__(
        self, name: str | os.PathLike[str], revision: str | None = None, *, is_base: bool = False
    ) -> None:
        if not isinstance(name, str | os.PathLike) or not os.fspath(name):
            raise ValueError(f"the model is {name!r}; pass a hub name or the path of a folder")
        self.name = os.fspath(name)
        path = local_path(name, "the model")
        self.on_hub = not os.path.exists(path)
        if self.on_hub:
            self.name = _hub_name(name, revision)
            path = _cached_folder(self.name) or _download(self.name, SMALL_FILES)
        elif revision is not None:
            raise ValueError(f"revision is {revision!r}, but {self.name} is not on the hub")
        self.config_path = path / CONFIG if path.is_dir() else path
        self.folder = self.config_path.parent
        if self.config_path.suffix != ".json":
            raise ValueError(f"{path} is a file; pass the folder that holds {CONFIG}")
        self._unknown: list[str] = []
        self.fetch_settings()
        self.adapter_config = self._read_adapter_config(is_base)
        self.base: Checkpoint | None = self._open_base()
        if self.base is not None:
            self.config_path = self.base.config_path
        if not self.config_path.is_file():
            raise ValueError(f"{self.name} has no {CONFIG}; it must be a Hugging Face checkpoint")
        self.config = read_json(self.config_path)

    def __repr__(self) -> str:
        return f"Checkpoint({self.name!r})"

    def _read_adapter_config(self, is_base: bool) -> dict[str, Any] | None:
        if (self.folder / ADAPTER_CONFIG).exists():
            if is_base:
                raise ValueError(f"{self.name} holds an adapter too; merge that one first")
            return read_json(self.folder / ADAPTER_CONFIG)
        if (self.folder / ADAPTER_WEIGHTS).exists():
            raise ValueError(f"{self.name} has {ADAPTER_WEIGHTS} but no {ADAPTER_CONFIG}")
        return None

    def _open_base(self) -> "Checkpoint | None":
        """The model that an adapter names. As in transformers, a local folder's own comes first."""
        if self.adapter_config is None:
            return None
        name = self.adapter_config.get("base_model_name_or_path")
        if self.on_hub:
            is_whole = not name or name == self.name.partition("@")[0]
        else:
            is_whole = any((self.folder / file).exists() for file in (WEIGHTS, WEIGHTS_INDEX))
        if is_whole and self.config_path.is_file():
            return None
        try:
            local = isinstance(name, str) and os.path.exists(name)
            revision = None if local else self.adapter_config.get("revision")
            return Checkpoint(name or "", revision, is_base=True)
        except ValueError as error:
            raise ValueError(
                f"{self.name} is an adapter, and the base_model_name_or_path in its"
                f" {ADAPTER_CONFIG} cannot be used: {error}"
            ) from None

    def adapter_weights(self) -> Path:
        self.fetch(ADAPTER_WEIGHTS)
        if not (self.folder / ADAPTER_WEIGHTS).exists():
            raise ValueError(
                f"{self.name} has {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS}; adapter_model.bin is"
                " not read, so save the adapter as safetensors"
            )
        return self.folder / ADAPTER_WEIGHTS

    def find(self, name: str) -> Path:
        """Where a small file is, or would be. One that an adapter lacks is its base model's."""
        path = self.folder / name
        return path if path.exists() or self.base is None else self.base.folder / name

    def optional_json(self, name: str) -> dict[str, Any]:
        """One of the folder's small files, or an empty dictionary without it."""
        path = self.folder / name
        return read_json(path) if path.exists() else {}

    def fetch(self, *names: str) -> None:
        """Downloads whichever of these files the hub has and the cache lacks."""
        if self.on_hub and not all((self.folder / name).exists() for name in names):
            # The snapshot's folder is named after its commit, so all files are of one revision.
            _download(self.name, [*SMALL_FILES, *names], revision=self.folder.name)

    def fetch_settings(self) -> None:
        """Completes a cache that holds only some of the small files."""
        if self.on_hub:
            self._unknown = _complete_snapshot(self.name, self.folder)

    def check_complete(self) -> None:
        """Without the hub's list of files, looks for those that nearly every target has."""
        usual = [TOKENIZER_CONFIG] if (self.folder / TOKENIZER).exists() else []
        usual += [] if self.base else [GENERATION_CONFIG]
        reason = "not in the hub's cache, and the hub could not be reached"
        if missing := [file for file in usual if file in self._unknown]:
            raise ValueError(
                f"{self.name} may need {' and '.join(missing)}: {reason}. Load it once with the"
                f" network, or pass the folder {self.folder} to take it as it is"
            )
        if self.base is not None:
            self.base.check_complete()
        elif TOKENIZER in self._unknown:
            warnings.warn(f"{self.name} is loaded without {TOKENIZER}: {reason}", stacklevel=2)

    def content_files(self, *, weights: bool = True) -> list[Path]:
        """Every file that decides its answers, fetched if need be, in a fixed order."""
        others = (name for name in SMALL_FILES if name not in (CONFIG, WEIGHTS_INDEX))
        files = [self.config_path, *(p for name in others for p in sorted(self.folder.glob(name)))]
        if self.base is not None:
            files += self.base.content_files(weights=weights)
        elif weights:
            files += self._weight_files()
        if weights and self.adapter_config is not None:
            files.append(self.adapter_weights())
        return list(dict.fromkeys(files))

    def refuse_quantized(self) -> None:
        if quantization := self.config.get("quantization_config"):
            method = quantization.get("quant_method") if isinstance(quantization, dict) else None
            raise ValueError(
                f"{self.name} is already quantized (quantization_config: {method or quantization});"
                " load the unquantized checkpoint, with quantize='int8' if memory is short"
            )

    @cached_property
    def tensors(self) -> Mapping[str, np.ndarray]:
        """The tensors by name, each mapped from its file when it is asked for."""
        return TensorFiles((self.base or self)._weight_files())

    def _weight_files(self) -> list[Path]:
        self.refuse_quantized()
        if self.config.get("transformers_weights") not in (None, WEIGHTS, WEIGHTS_INDEX):
            raise ValueError(
                f"{self.config_path} sets transformers_weights; remove it, and name that file"
                f" {WEIGHTS} or {WEIGHTS_INDEX}"
            )
        if not (self.folder / WEIGHTS_INDEX).exists():
            self.fetch(WEIGHTS)
        if (self.folder / WEIGHTS).exists():
            return [self.folder / WEIGHTS]
        if not (self.folder / WEIGHTS_INDEX).exists():
            raise ValueError(
                f"{self.name} has neither {WEIGHTS} nor {WEIGHTS_INDEX}; save it as safetensors,"
                " or pass random_weights=True to build it from the config alone"
            )
        shards = _shard_names(self.folder / WEIGHTS_INDEX)
        self.fetch(*shards)
        return [self.folder / shard for shard in shards]


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} needs a weight_map from tensor names to file names")
    for shard in weight_map.values():
        if not isinstance(shard, str) or not re.fullmatch(r"[^/\\:*?\[\0]+\.safetensors", shard):
            raise ValueError(
                f"{index} names the shard {shard!r}; it must be a .safetensors file in that folder"
            )
    return sorted(set(weight_map.values()))


def _hub_name(name: str | os.PathLike[str], revision: str | None) -> str:
    """With its revision, if it has one."""
    repository, at, pinned = os.fspath(name).partition("@")
    if not isinstance(name, str) or not _HUB_NAME.fullmatch(repository):
        raise ValueError(f"{os.fspath(name)} does not exist; pass a folder or a hub name")
    if at and revision not in (None, pinned):
        raise ValueError(f"revision is {revision!r}, but the model is {name}; give only one")
    revision = pinned if at else revision
    if revision is None:
        return name
    if not isinstance(revision, str) or not _REVISION.fullmatch(revision):
        raise ValueError(f"the revision is {revision!r}; use a branch, a tag or a commit")
    return f"{repository}@{revision}"


def _cached_folder(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    repository, _, revision = name.partition("@")
    for file in (CONFIG, ADAPTER_CONFIG):
        path = try_to_load_from_cache(repository, file, revision=revision or None)
        if isinstance(path, str):
            return Path(path).parent
    return None


def _complete_snapshot(name: str, folder: Path) -> list[str]:
    """Returns the absent files that the hub may have, if it cannot be asked."""
    # The hub's client notes a file that a commit lacks in this way, and so asks only once.
    marks = folder.parent.parent / ".no_exist" / folder.name
    absent = (file for file in SMALL_FILES if "*" not in file and not (folder / file).exists())
    unknown = [file for file in absent if not (marks / file).exists()]
    if not unknown:
        return []
    listed = _list_files(name.partition("@")[0], folder.name)
    if listed is None:
        return unknown
    wanted = [file for file in listed if any(fnmatch(file, small) for small in SMALL_FILES)]
    if not all((folder / file).exists() for file in wanted):
        _download(name, SMALL_FILES, folder.name)
    if missing := [file for file in wanted if not (folder / file).exists()]:
        raise ValueError(f"{name} lacks {missing[0]} in the hub's cache; check the network")
    with suppress(OSError):  # The cache may be read-only.
        marks.mkdir(parents=True, exist_ok=True)
        for file in set(unknown) - set(listed):
            (marks / file).touch()
    return []


def _list_files(repository: str, commit: str) -> list[str] | None:
    import huggingface_hub as hub

    with suppress(Exception):  # Only newer clients keep the list.
        return [file.path for file in hub.get_cached_repo_tree(repository, revision=commit)]
    with suppress(Exception):  # Each release has its own network errors.
        return hub.list_repo_files(repository, revision=commit)
    return None


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download

    repository, _, pinned = name.partition("@")
    revision = revision or pinned or None
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except errors.RevisionNotFoundError:
        problem = "names a revision that the hub lacks: use a branch, a tag or a commit"
    except errors.GatedRepoError:
        problem = "is gated: ask for access on its hub page, then run `hf auth login`"
    except errors.RepositoryNotFoundError:
        problem = (
            "is neither a folder nor a model on the hub: check the spelling, or run"
            " `hf auth login` if it is private"
        )
    except Exception as error:  # Each release of the hub's client has its own network errors.
        reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        problem = (
            "is not a folder, is not complete in the hub's cache, and could not be downloaded:"
            f" check the network and HF_HUB_OFFLINE, or pass a local folder ({reason})"
        )
    raise ValueError(f"{name} {problem}")
