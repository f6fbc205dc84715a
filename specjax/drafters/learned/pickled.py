"""Reads `pytorch_model.bin`, the only form in which SafeAILab publishes its drafters."""

from pathlib import Path

import numpy as np


def read_pickled(path: Path) -> dict[str, np.ndarray]:
    """The file's tensors, by torch's reader that refuses to run pickled code."""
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
        stored = torch.load(path, map_location="cpu", weights_only=True)
        return {
            name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
            for name, tensor in stored.items()
        }
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ValueError(
            f"{path} is damaged, or holds more than named tensors ({type(error).__name__});"
            " download it again, or save it as model.safetensors"
        ) from None
