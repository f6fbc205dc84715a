"""Paths as users give them."""

import os
import re
from pathlib import Path

# pathlib has made one slash of the two in a URL that passed through it.
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+:/")


def local_path(path: str | os.PathLike[str], name: str) -> Path:
    """Refuses a URL, which would otherwise become a local folder of that name."""
    if _URL.match(text := os.fspath(path)):
        raise ValueError(f"{name} is {text}, a URL; give a local path, or mount the bucket.")
    return Path(os.path.expanduser(text))
