"""The cases of `attention.py`. It imports neither JAX nor torch, since both sides use it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

EAGLE_STEPS = 3
DFLASH_BLOCK = 16
DOCUMENTS = 4


class Case(NamedTuple):
    mask: str
    q_len: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: str

    @property
    def kv_len(self) -> int:
        return self.q_len * {"causal": 1, "EAGLE-3": EAGLE_STEPS, "DFlash": 2}[self.mask]

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads} heads of {self.head_dim}"
        return f"{self.mask}, {self.q_len} x {self.kv_len}, {heads}, {self.dtype}"

    def inputs(self) -> list[np.ndarray]:
        """q, k and v as `[1, S, H, D]`."""
        rng, kv = np.random.default_rng(0), (self.kv_len, self.kv_heads)
        shapes = ((1, *size, self.head_dim) for size in ((self.q_len, self.heads), kv, kv))
        return [rng.standard_normal(shape, np.float32) for shape in shapes]

    def mask_mod(self, array: Callable[[np.ndarray], Any]) -> Callable[..., Any]:
        """The mask, on arrays that `array` makes. Training masks pack several documents."""
        length, rng = self.q_len, np.random.default_rng(0)
        ids = array((np.arange(length) * DOCUMENTS // length).astype(np.int32))
        chosen = rng.choice(length, length // DFLASH_BLOCK, replace=False)
        anchors = array(np.sort(chosen).astype(np.int32))

        def eagle(b: Any, h: Any, q: Any, kv: Any) -> Any:
            return ((kv <= q) & (ids[q] == ids[kv % length])) | (kv % length == q)

        def dflash(b: Any, h: Any, q: Any, kv: Any) -> Any:
            anchor = anchors[q // DFLASH_BLOCK]
            context = (kv < anchor) & (ids[anchor] == ids[kv % length])
            return context | (kv // DFLASH_BLOCK == (q + length) // DFLASH_BLOCK)

        return {"EAGLE-3": eagle, "DFlash": dflash}.get(self.mask, lambda b, h, q, kv: kv <= q)


def cases(size: str) -> list[Case]:
    """For "accelerator", "cpu" or "toy"."""
    masks = ("EAGLE-3", "DFlash")
    if size == "toy":
        return [Case(mask, 128, 2, 1, 64, "bfloat16") for mask in ("causal", *masks)]
    if size == "cpu":
        causal = [Case("causal", 4096, 8, 8, 64, dtype) for dtype in ("float32", "bfloat16")]
        return causal + [Case(mask, 2048, 8, 2, 64, "float32") for mask in masks]
    causal = [Case("causal", length, 32, 8, 128, "bfloat16") for length in (4096, 8192, 16384)]
    return causal + [Case(mask, 8192, 32, 8, 128, "bfloat16") for mask in masks]
