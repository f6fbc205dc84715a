"""Where test data lives, and skips for what a lone clone lacks."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from specjax.hardware import HAS_MOSAIC_GPU

ROOT = Path(__file__).parents[1]
TARGETS = ROOT / "tests/golden/targets"
DRAFTERS = ROOT / "tests/golden/drafters"
OWN_DRAFTERS = ROOT / "tests/golden/own_drafters"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

needs_mosaic = pytest.mark.skipif(not HAS_MOSAIC_GPU, reason="needs jax 0.11.2")


def shared_file(name):
    """A file of outside material, kept in a `shared` folder beside the clone."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"outside material is absent: shared/{name}")
    return path


def hub_model(name=SMALL_MODEL):
    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {type(error).__name__}")
