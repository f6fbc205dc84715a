"""A checkpoint's files, from a folder or the Hugging Face hub."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from specjax.checkpoints.tensors import TensorFiles

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
GENERATION_CONFIG = "generation_config.json"
SMALL_FILES = [
    CONFIG,
    WEIGHTS_INDEX,
    TOKENIZER,
    GENERATION_CONFIG,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
MAX_TEXT_BYTES = 128 << 20

_HUB_NAME = re.compile(r"(?!.*(--|\.\.))\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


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
    yield partial
    partial.replace(path)


class Checkpoint:
    """A hub name, a folder, or the path of a config file.

    Only the small files are fetched at once, and the weights when `tensors` is first read. What
    the hub's cache holds is used without asking the network.
    """

    def __init__(self, name: str | os.PathLike[str]) -> None:
        if not isinstance(name, str | os.PathLike) or not os.fspath(name):
            raise ValueError(f"the model is {name!r}; pass a hub name or the path of a folder")
        self.name = os.fspath(name)
        path = Path(os.path.expanduser(self.name))
        self.on_hub = not os.path.exists(path)
        if self.on_hub:
            if not isinstance(name, str) or not _HUB_NAME.fullmatch(name):
                raise ValueError(f"{self.name} does not exist; pass a folder or a hub name")
            path = _cached_folder(name) or _download(name, SMALL_FILES)
        self.config_path = path / CONFIG if path.is_dir() else path
        self.folder = self.config_path.parent
        if self.config_path.suffix != ".json":
            raise ValueError(f"{path} is a file; pass the folder that holds {CONFIG}")
        if not self.config_path.is_file():
            raise ValueError(f"{self.name} has no {CONFIG}; it must be a Hugging Face checkpoint")
        self.config = read_json(self.config_path)

    def __repr__(self) -> str:
        return f"Checkpoint({self.name!r})"

    def optional_json(self, name: str) -> dict[str, Any]:
        """One of the small files, or an empty dictionary without it."""
        path = self.folder / name
        return read_json(path) if path.exists() else {}

    def fetch(self, *names: str) -> None:
        """Downloads whichever of these files the hub has and the cache lacks."""
        if self.on_hub and not all((self.folder / name).exists() for name in names):
            # The snapshot's folder is named after its commit, so all files are of one revision.
            _download(self.name, [*SMALL_FILES, *names], revision=self.folder.name)

    def fetch_settings(self) -> None:
        """Completes a cache that another library filled with only the config and the weights."""
        absent = [n for n in (TOKENIZER, GENERATION_CONFIG) if not (self.folder / n).exists()]
        if self.on_hub and absent:
            _fetch_unless_known_absent(self.name, absent, revision=self.folder.name)

    def content_files(self, *, weights: bool = True) -> list[Path]:
        """Every file that decides its answers, fetched if need be, in a fixed order."""
        self.fetch_settings()
        others = (name for name in SMALL_FILES if name not in (CONFIG, WEIGHTS_INDEX))
        files = [self.config_path, *(p for name in others for p in sorted(self.folder.glob(name)))]
        if weights and self.tensors is not None:
            single = (self.folder / WEIGHTS).exists()
            names = [WEIGHTS] if single else _shard_names(self.folder / WEIGHTS_INDEX)
            files += [self.folder / name for name in names]
        return files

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
        self.refuse_quantized()
        if not (self.folder / WEIGHTS_INDEX).exists():
            self.fetch(WEIGHTS)
        if (self.folder / WEIGHTS).exists():
            return TensorFiles([self.folder / WEIGHTS])
        if not (self.folder / WEIGHTS_INDEX).exists():
            raise ValueError(
                f"{self.name} has neither {WEIGHTS} nor {WEIGHTS_INDEX}; save it as safetensors,"
                " or pass random_weights=True to build it from the config alone"
            )
        shards = _shard_names(self.folder / WEIGHTS_INDEX)
        self.fetch(*shards)
        return TensorFiles([self.folder / shard for shard in shards])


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


def _cached_folder(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, CONFIG)
    return Path(config).parent if isinstance(config, str) else None


def _fetch_unless_known_absent(name: str, files: list[str], revision: str) -> None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    unknown = [f for f in files if try_to_load_from_cache(name, f, revision=revision) is None]
    if not unknown:
        return
    try:
        _download(name, SMALL_FILES, revision)
        for file in unknown:
            # Asked for by name, a file that the hub lacks is noted in the cache as absent.
            try:
                hf_hub_download(name, file, revision=revision)
            except errors.EntryNotFoundError as error:
                if isinstance(error, errors.LocalEntryNotFoundError):
                    raise
    except (ValueError, OSError):
        warnings.warn(
            f"{name} is loaded without {' and '.join(unknown)}: they are not in the hub's cache,"
            " and the hub could not be reached",
            stacklevel=2,
        )


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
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
