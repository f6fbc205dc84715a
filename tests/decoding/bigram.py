"""A real Llama checkpoint whose logits depend on the last token alone, through a given table."""

import json
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

EOS, SIZE = 256, 288  # The tokens below EOS are bytes.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}{{ opener | default('>') }}{% endif %}"
)


def head(table):
    """The LM head that gives `table[last token]` as logits."""
    return np.ascontiguousarray(np.float32(table).T / np.sqrt(np.float32(SIZE)))


def path_table(*paths):
    """Logits under which each token of a path is followed by the next, and all others by EOS."""
    table = np.full((SIZE, SIZE), -30.0)
    table[:, EOS] = 0
    for path in paths:
        for token, following in pairwise(path):
            table[token] = -30
            table[token, following] = 0
    return table


def constant_table(probabilities):
    """The same distribution over the first tokens, whatever came before."""
    table = np.full((SIZE, SIZE), -1e4)
    table[:, : len(probabilities)] = np.log(np.maximum(probabilities, 1e-300))
    return table


def write_model(folder, table):
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": "llama",
        "vocab_size": SIZE,
        "hidden_size": SIZE,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": 16,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-12,
        "eos_token_id": EOS,
    }
    layer = {f"self_attn.{name}_proj": (16, SIZE) for name in "qkv"} | {
        "self_attn.o_proj": (SIZE, 16),
        "mlp.gate_proj": (16, SIZE),
        "mlp.up_proj": (16, SIZE),
        "mlp.down_proj": (SIZE, 16),
        "input_layernorm": (SIZE,),
        "post_attention_layernorm": (SIZE,),
    }
    tensors = {f"model.layers.0.{k}.weight": np.zeros(v, np.float32) for k, v in layer.items()} | {
        "model.embed_tokens.weight": np.eye(SIZE, dtype=np.float32),
        "model.norm.weight": np.ones(SIZE, np.float32),
        "lm_head.weight": head(table),
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def byte_tokenizer():
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable} | {
        chr(256 + i): byte for i, byte in enumerate(others)
    }
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    return tokenizer
