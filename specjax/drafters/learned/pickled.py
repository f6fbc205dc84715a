"""Reads the files that drafters publish only in torch's format."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

_T = TypeVar("_T")


def read_pickled(path: Path) -> dict[str, np.ndarray]:
    """The tensors of a `pytorch_model.bin`."""

    def convert(stored: Any) -> dict[str, np.ndarray]:
        return {name: _as_array(tensor) for name, tensor in stored.items()}

    return _read(path, convert, "named tensors", ", or save it as model.safetensors")


def read_mask_embedding(path: Path, mask_token_id: int) -> np.ndarray:
    """The vector in a mask file, which is bare or comes with the id that it was trained for."""

    def convert(stored: Any) -> tuple[np.ndarray, int]:
        named = stored if isinstance(stored, dict) else {"embedding": stored}
        return _as_array(named["embedding"]), int(named.get("mask_token_id", mask_token_id))

    vector, stored_id = _read(path, convert, "an embedding and its id")
    if stored_id != mask_token_id:
        raise ValueError(f"{path} has the mask_token_id {stored_id}, its config {mask_token_id}")
    return vector.reshape(-1)


def _read(path: Path, convert: Callable[[Any], _T], content: str, remedy: str = "") -> _T:
    """By torch's reader that refuses to run pickled code."""
    try:
        import torch
    except ImportError:
        raise ValueError(
            f"{path} can only be read with torch; run `pip install 'specjax[torch]'`"
        ) from None
    # Before 2.6, a crafted file could run code despite `weights_only`.
    if torch.__version__ < "2.6":  # torch's version object compares as a version.
        raise ValueError(f"{path} needs torch 2.6 or later to be read safely: {torch.__version__}")
    try:
        return convert(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ValueError(
            f"{path} is damaged, or holds more than {content} ({type(error).__name__});"
            f" download it again{remedy}"
        ) from None


def _as_array(tensor: Any) -> np.ndarray:
    """NumPy has no bfloat16 of its own."""
    return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy(force=True)
