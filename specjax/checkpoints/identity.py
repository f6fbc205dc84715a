"""Knowing a model by its content, so that work which resumes never mixes two."""

import hashlib
import re
from pathlib import Path

from specjax.checkpoints.files import Checkpoint


def content_digest(checkpoint: Checkpoint, *, weights: bool = True) -> str:
    """Of every file that decides its answers, wherever they are and whatever they are called."""
    digests = " ".join(map(file_digest, checkpoint.content_files(weights=weights)))
    return hashlib.sha256(digests.encode()).hexdigest()


def file_digest(path: Path) -> str:
    blob = path.resolve()
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name  # The hub's cache names a large file by its SHA-256.
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
