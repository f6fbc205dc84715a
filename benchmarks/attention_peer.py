"""torch's side of `attention.py`, which runs it with torch's Python and reads its JSON."""

import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.attention_cases import Case, cases
from benchmarks.timing import attempt, milliseconds

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def sdpa(case: Case) -> Callable[..., Any]:
    if case.mask == "causal":
        return partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    q, kv = (torch.arange(length, device=DEVICE) for length in (case.q_len, case.kv_len))
    dense = case.mask_mod(partial(torch.tensor, device=DEVICE))(0, 0, q[:, None], kv)
    # Its fused kernel for dense masks takes no grouped heads.
    group = case.heads // case.kv_heads
    return lambda q, *kv: scaled_dot_product_attention(
        q, *(x.repeat_interleave(group, 1) for x in kv), attn_mask=dense
    )


def flex(case: Case) -> Callable[..., Any]:
    mask_mod = case.mask_mod(partial(torch.tensor, device=DEVICE))
    mask = create_block_mask(mask_mod, None, None, case.q_len, case.kv_len, device=DEVICE)
    torch.compiler.reset()
    return partial(torch.compile(flex_attention, dynamic=False), block_mask=mask, enable_gqa=True)


def measure(build: Callable[[Case], Any], case: Case, backward: bool) -> float:
    attention, dtype = build(case), getattr(torch, case.dtype)
    inputs = [
        torch.from_numpy(x).to(DEVICE, dtype).transpose(1, 2).requires_grad_(backward)
        for x in case.inputs()
    ]

    def call() -> Any:
        out = attention(*inputs)
        return torch.autograd.grad(out, inputs, out) if backward else out

    return milliseconds(call, lambda _: DEVICE == "cpu" or torch.cuda.synchronize())


if __name__ == "__main__":
    systems = {"torch SDPA": sdpa, "torch FlexAttention": flex}
    results = {
        str(case): {
            name: [attempt(partial(measure, build, case, backward)) for backward in (False, True)]
            for name, build in systems.items()
        }
        for case in cases(sys.argv[1])
    }
    print(json.dumps(results))
