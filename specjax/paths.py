"""Paths as users give them."""

import os
import re
from pathlib import Path

# pathlib has made one slash of the two in a URL that passed through it.
_URL = re.compile(r"\s*[a-zA-Z][a-zA-Z0-9+.-]+:/")


def is_url(path: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fspath(path)))


def local_path(path: str | os.PathLike[str], name: str) -> Path:
    """Refuses a URL, which would otherwise become a local folder of that name."""
    if is_url(text := os.fspath(path)):
        raise ValueError(f"{name} is {text}, a URL; give a local path, or mount the bucket.")
    local = Path(os.path.expanduser(text))
    # pathlib drops the `./` that tells a folder named `gs:` from a URL.
    return local.absolute() if is_url(local) else local
