"""The shapes of published models, for random weights on a machine without the hub."""

import json
from pathlib import Path

_COMMON = {"dtype": "bfloat16", "num_attention_heads": 32, "head_dim": 128}
_QWEN3 = _COMMON | {"vocab_size": 151936, "max_position_embeddings": 40960, "rope_theta": 1e6}
SHAPES = {
    "Llama-3.1-8B": _COMMON
    | {
        "model_type": "llama",
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "rope_theta": 5e5,
    },
    "Qwen3-8B": _QWEN3
    | {
        "model_type": "qwen3",
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
    },
    "Qwen3-30B-A3B": _QWEN3
    | {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "SmolLM2-135M": _COMMON
    | {
        "model_type": "llama",
        "vocab_size": 49152,
        "max_position_embeddings": 8192,
        "num_hidden_layers": 30,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 64,
        "rope_theta": 1e5,
        "tie_word_embeddings": True,
    },
}
TOY = {
    "vocab_size": 256,
    "max_position_embeddings": 256,
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}


def write_configs(folder: Path, toy: bool) -> None:
    for name, shape in SHAPES.items():
        (folder / f"{name}.json").write_text(json.dumps(shape | (TOY if toy else {})))
