"""Writes the adapters beside this file, with peft's logits. Needs torch, transformers and peft."""

from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

HERE = Path(__file__).parent
TABLES = ["embed_tokens", "lm_head"]
PATTERNS = {
    "rank_pattern": {"v_proj": 1, r"^model\.layers\.1\.mlp\.up_proj": 3},
    "alpha_pattern": {"layers.[02].self_attn.v_proj": 9},
}
# The base model, the rows added to its vocabulary, and the adapter's settings. `llama3_rope` ties
# its tables.
CASES = {
    "all_linear": ("llama", 0, {"target_modules": "all-linear"}),
    "patterns": (
        "llama",
        0,
        {"target_modules": ["v_proj", "up_proj"], "use_rslora": True} | PATTERNS,
    ),
    "dora_and_biases": ("qwen2", 0, {"use_dora": True, "bias": "all"}),
    "saved_modules": ("llama", 0, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "tied_embedding": ("llama3_rope", 0, {"target_modules": ["embed_tokens"]}),
    "tied_head": ("llama3_rope", 0, {"target_modules": ["lm_head"]}),
    "tied_saved": ("llama3_rope", 0, {"modules_to_save": ["embed_tokens"]}),
    "tied_resized": ("llama3_rope", 3, {}),
    "kept_tied": ("llama3_rope", 0, {"target_modules": TABLES, "ensure_weight_tying": True}),
    "kept_tied_saved": (
        "llama3_rope",
        0,
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
}


def base_model(name, added):
    model = AutoModelForCausalLM.from_pretrained(HERE.parent / "targets" / name)
    if added:
        model.resize_token_embeddings(model.config.vocab_size + added, mean_resizing=False)
    return model


for case, (base, added, settings) in CASES.items():
    torch.manual_seed(0)
    config = LoraConfig(r=2, lora_alpha=3, task_type="CAUSAL_LM", **settings)
    model = get_peft_model(base_model(base, added), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(HERE / case)
    (HERE / case / "README.md").unlink()
    config.base_model_name_or_path = f"tests/golden/targets/{base}"
    config.save_pretrained(HERE / case)

    model = PeftModel.from_pretrained(base_model(base, added), HERE / case).eval()
    ids = torch.tensor([[5, 17, 99, 3, 42, 159 + added]])
    logits = model(ids).logits[0, -2:].detach().contiguous()
    save_file({"input_ids": ids, "last_logits": logits}, HERE / case / "expected.safetensors")
