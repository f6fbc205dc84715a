"""Damaged entries in JAX's compilation cache."""

import os
import subprocess
import sys

from specjax.runtime import jax_cache
from specjax.runtime.jax_cache import remove_damaged_entries

SCRIPT = """
import jax, numpy as np
for size in range(4):
    jax.jit(jax.numpy.sin).lower(np.ones(size)).compile()
"""


def test_only_damaged_entries_go_and_none_is_read_twice(tmp_path, monkeypatch):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_COMPILATION_CACHE_MAX_SIZE": "1000000",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | settings, check=True)
    remove_damaged_entries(tmp_path)
    whole, cut, empty, zeroed = tmp_path.glob("*-cache")
    cut.write_bytes(cut.read_bytes()[:-9])
    empty.write_bytes(b"")
    zeroed.write_bytes(bytes(zeroed.stat().st_size))
    os.utime(cut, (0, 0))  # As a copy that keeps times leaves it.
    remove_damaged_entries(tmp_path)
    assert list(tmp_path.glob("*-cache")) == [whole]

    monkeypatch.setattr(jax_cache, "_is_damaged", lambda entry: True)
    remove_damaged_entries(tmp_path)
    assert whole.exists()
