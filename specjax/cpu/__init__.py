"""The Numba runtime of the CPU kernels. Only its submodules import Numba.

Weights are stored in *panels*: `PANEL` output columns side by side, one 32-bit
word each, for one step after another along the inputs. A word holds 4 int8, 2 bf16 or 1 float32.
"""

import os
import sys

import jax.numpy as jnp
from jax.typing import DTypeLike

LANES = 16  # Floats in a vector. LLVM splits it where registers are narrower.
PANEL = 2 * LANES
CHUNK = 256  # Inputs multiplied at a time: so much of a panel stays in the L1 cache.

# A panel's array type tells the kernels what its words hold.
WORD_TYPES = {"int8": "int32", "bfloat16": "uint32", "float32": "float32"}


def objection(dtype: DTypeLike, *, quantized: bool = False) -> str | None:
    """Why the kernels cannot run on this host with activations of `dtype`, or None."""
    from specjax.cpu import trust  # It reads the sizes above.

    if os.name != "posix" or sys.byteorder != "little":
        return "it needs a little-endian POSIX system"
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float32):
        return f"it takes bfloat16 or float32, and found {jnp.dtype(dtype).name}"
    return trust.failure(jnp.dtype(dtype), quantized)


def has_kernels(dtype: DTypeLike, *, quantized: bool = False) -> bool:
    return objection(dtype, quantized=quantized) is None
