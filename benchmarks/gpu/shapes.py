"""The shapes of published models, for random weights on a machine without the hub.

python -m benchmarks.gpu.shapes FOLDER  # Writes a config for each.
"""

import json
import sys
from pathlib import Path

_COMMON = {"dtype": "bfloat16", "num_attention_heads": 32, "head_dim": 128}
_QWEN3 = _COMMON | {"vocab_size": 151936, "max_position_embeddings": 40960, "rope_theta": 1e6}
_QWEN3_5 = {"dtype": "bfloat16", "vocab_size": 248320, "max_position_embeddings": 262144}
_QWEN3_5 |= {"rope_theta": 1e7, "mtp_num_hidden_layers": 1, "num_attention_heads": 16}
_GEMMA4 = {"dtype": "bfloat16", "model_type": "gemma4_text", "final_logit_softcapping": 30.0}
_LARGE_GEMMA4 = _GEMMA4 | {"sliding_window": 1024, "attention_k_eq_v": True}
_LARGE_GEMMA4 |= {"hidden_size_per_layer_input": 0, "max_position_embeddings": 262144}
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
    "Qwen3-0.6B": _QWEN3
    | {
        "model_type": "qwen3",
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "Qwen3.5-0.8B": _QWEN3_5
    | {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    "Qwen3.5-9B": _QWEN3_5
    | {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_key_value_heads": 4,
    },
    "Qwen3.5-35B-A3B": _QWEN3_5
    | {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 40,
        "hidden_size": 2048,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "Gemma-4-E2B": _GEMMA4
    | {
        "num_hidden_layers": 35,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
    },
    "Gemma-4-26B-A4B": _LARGE_GEMMA4
    | {
        "num_hidden_layers": 30,
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "Gemma-4-31B": _LARGE_GEMMA4
    | {
        "num_hidden_layers": 60,
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
    },
    "gpt-oss-20b": {
        "dtype": "bfloat16",
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "num_hidden_layers": 24,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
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
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


def write_configs(folder: Path, toy: bool = False) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, shape in SHAPES.items():
        (folder / f"{name}.json").write_text(json.dumps(shape | (TOY if toy else {})))


if __name__ == "__main__":
    write_configs(Path(sys.argv[1]))
