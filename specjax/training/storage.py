"""Files of a run, on a disk or in a bucket. A bucket has no append, lock or memory map."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from etils import epath

from specjax.checkpoints.files import replacing
from specjax.paths import is_url, local_path

AnyPath: TypeAlias = Any
"""A `pathlib.Path`, or in a bucket an `epath.Path`. They share their methods, but no base class."""

PROBE = "run.lock.partial"

# The back end reads the characters that are left out as patterns or as parts of a URL.
_IN_BUCKET = re.compile(r"gs://?([a-z0-9][a-z0-9._-]*(/[^*?#\[\]\n\r]*)?)")


def output_path(path: str | os.PathLike[str]) -> AnyPath:
    """A local path or one in a bucket. Any other URL is refused."""
    if not is_url(text := os.fspath(path)):
        return local_path(text, "output")
    found = _IN_BUCKET.fullmatch(text)
    if not found or ".." in text.split("/"):
        raise ValueError(
            f"cannot use {text}; give a local folder, or gs://BUCKET/FOLDER without * ? # [ ]"
        )
    return epath.Path(f"gs://{found[1]}")


def in_bucket(path: AnyPath) -> bool:
    return not isinstance(path, Path)


def absolute(path: AnyPath) -> AnyPath:
    return path if in_bucket(path) else path.resolve()


@contextmanager
def reaching(folder: AnyPath) -> Iterator[None]:
    """Turns a failure to read or write `folder` into a refusal that names it."""
    # Each back end has errors of its own for missing credentials, rights and networks.
    failures = Exception if in_bucket(folder) else OSError
    try:
        yield
    except failures as error:
        reason = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        if isinstance(error, ImportError):
            reason += "; pip install gcsfs"
        raise ValueError(f"cannot use output {folder}: {reason}") from None


def forget_listings(path: AnyPath) -> None:
    """gcsfs trusts a folder's listing for ever, and would miss what other processes write."""
    if fs := getattr(getattr(path, "_backend", None), "fs", None):
        fs(path).invalidate_cache()


def check_writable(folder: AnyPath) -> None:
    with reaching(folder):
        make_folder(folder)
        (folder / PROBE).write_bytes(b"")
        (folder / PROBE).unlink(missing_ok=True)


def make_folder(folder: AnyPath) -> None:
    # A bucket has no folders, and its back end would create a misspelled bucket.
    if not in_bucket(folder):
        folder.mkdir(parents=True, exist_ok=True)


def size_of(path: AnyPath) -> int:
    return path.stat().length if in_bucket(path) else path.stat().st_size


def remove_folder(folder: AnyPath) -> None:
    if in_bucket(folder):
        folder.rmtree(missing_ok=True)
    else:
        shutil.rmtree(folder)


@contextmanager
def writing_whole(path: AnyPath) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` whole or not at all."""
    make_folder(path.parent)
    if not in_bucket(path):
        with replacing(path) as partial, partial.open("wb") as file:
            yield file
        return
    # An upload that an exception ends is still committed, so it goes by another name.
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        yield file
    partial.replace(path)


def copy(source: AnyPath, destination: AnyPath) -> None:
    with source.open("rb") as file, writing_whole(destination) as other:
        shutil.copyfileobj(file, other)


@contextmanager
def on_disk(path: AnyPath) -> Iterator[Any]:
    """The open file, or a temporary copy of it. A memory map of either stays valid afterwards."""
    with path.open("rb") as file:
        if not in_bucket(path):
            yield file
            return
        with tempfile.TemporaryFile() as local:
            shutil.copyfileobj(file, local)
            local.seek(0)
            yield local


def same_bytes(first: AnyPath, second: AnyPath) -> bool:
    with first.open("rb") as one, second.open("rb") as other:
        while block := one.read(2**22):
            if block != other.read(2**22):
                return False
        return not other.read(1)
