"""Writes expected.safetensors for the checkpoints beside this file. Needs torch and transformers.

A case is a folder with a config.json and a generation_config.json. Its weights and prompts are
drawn if it has no weights, and are otherwise kept.
"""

import argparse
import copy
import json
import re
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

HERE = Path(__file__).parent
EXPECTED = "expected.safetensors"
LENGTH = 24
MARGIN, ROUTER_GAP, ROUNDING = 0.01, 1e-3, 2.5e-5
WITH_MTP = {"qwen3_5", "qwen3_5_moe", "qwen3_next"}
# The published checkpoints store experts one by one, except in these families.
STACKED = {"qwen3_5_moe", "gemma4", "gpt_oss"}
# From the names of transformers' modules to those of the published tensors.
RENAMES = {
    "gemma3": {
        r"^model\.language_model": "language_model.model",
        r"^model\.vision_tower(\.vision_model)?": "vision_tower.vision_model",
        r"^model\.": "",
    },
    "gemma4_unified": {
        r"embed_vision\.(?=patch_|pos_)": "vision_embedder.",
        r"multimodal_embedder\.": "",
    },
}


class Mtp(nn.Module):
    """Qwen's multi-token prediction module, which transformers leaves out, from its classes."""

    def __init__(self, decoder):
        super().__init__()
        config = copy.deepcopy(decoder.config)
        config.layer_types = ["full_attention"]
        width, norm = config.hidden_size, type(decoder.norm)
        self.pre_fc_norm_embedding = norm(width, config.rms_norm_eps)
        self.pre_fc_norm_hidden = norm(width, config.rms_norm_eps)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([type(decoder.layers[0])(config, 0)])
        self.norm = norm(width, config.rms_norm_eps)
        self.rotary = decoder.rotary_emb

    def forward(self, embeddings, states):
        """Causal attention over all the rows, of which row t has position t."""
        pair = [self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)]
        x = self.fc(torch.cat(pair, -1))
        length = x.shape[1]
        angles = self.rotary(x, torch.arange(length)[None])
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        return self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=mask))


def random_like(name, initial, family):
    """A value that matters to the output. Norms scatter around their neutral `initial` value."""
    noise = torch.randn(initial.shape)
    if name.endswith("token_ordering"):
        return torch.randperm(len(initial))
    if name.endswith("A_log"):  # Heads forget in anything from one token to a hundred.
        return torch.linspace(-4.5, 0.5, len(initial))[torch.randperm(len(initial))] + 0.2 * noise
    if name.endswith("layer_scalar"):
        return 0.6 + 0.3 * torch.rand(1)
    if name.endswith("sinks"):
        return 1.5 + noise
    if name.endswith("bias"):
        return 0.3 * noise
    if "embed_tokens" in name or "lm_head" in name:
        return 0.2 * noise
    if re.search(r"(model|mtp)\.norm\.", name):  # Mixed signs keep tied models from repeating.
        return 1.7 * noise
    if "q_norm" in name and family.startswith("gemma4"):  # Its attention has no other scale.
        return 0.4 + 0.1 * noise
    if "q_norm" in name and family.startswith("gemma3"):  # Diffuse attention gives dull text.
        return 0.7 + 0.3 * noise
    if initial.ndim <= 1:
        return initial + 0.3 * noise
    inputs = initial.shape[1 if family == "gpt_oss" else -1]
    return 1.1 * noise / inputs**0.5


def separate_experts(tensors):
    """Replaces each stack of experts by views of its parts."""
    separate = {}
    for name, tensor in tensors.items():
        stem, _, kind = name.rpartition(".")
        if not stem.endswith(".experts"):
            separate[name] = tensor
            continue
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for index, expert in enumerate(tensor):
            for part, weight in zip(parts, expert.chunk(len(parts))):
                separate[f"{stem}.{index}.{part}.weight"] = weight
    return separate


def model_class(config):
    return getattr(transformers, config.architectures[0])


def draw_weights(folder):
    """Saves random weights for the folder's config, under the names of published checkpoints."""
    config = transformers.AutoConfig.from_pretrained(folder)
    family, dtype = config.model_type, config.dtype or torch.float32
    model = model_class(config)(config)
    initial = model.state_dict()
    if config.tie_word_embeddings:
        del initial["lm_head.weight"]
    if family not in STACKED:
        initial = separate_experts(initial)
    if family in WITH_MTP:
        initial |= separate_experts(Mtp(model.get_decoder()).state_dict(prefix="mtp."))
    if family == "gemma4":  # Layers that share a cache may store projections which nothing reads.
        text = copy.deepcopy(config.text_config)
        text.num_kv_shared_layers = 0
        for index, layer in enumerate(model.get_decoder().layers):
            prefix = f"model.language_model.layers.{index}.self_attn."
            initial |= type(layer.self_attn)(text, index).state_dict(prefix=prefix)

    tensors = {}
    for name, tensor in initial.items():
        value = random_like(name, tensor, family)
        for pattern, replacement in RENAMES.get(family, {}).items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = value.to(dtype) if value.is_floating_point() else value

    if "sharded" not in folder.name:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    files = {
        name: f"model-{3 * index // len(tensors) + 1:05}-of-00003.safetensors"
        for index, name in enumerate(tensors)
    }
    for file in set(files.values()):
        shard = {name: tensors[name] for name in files if files[name] == file}
        save_file(shard, folder / file, {"format": "pt"})
    size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def load(folder):
    model, report = model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model


def smallest_gap(scores, rank=1):
    """How close the best `rank` scores of any row come to the next one."""
    best = scores.topk(rank + 1).values
    return (best[..., -2] - best[..., -1]).min().item()


def watch_routers(model):
    """Returns a list to which every later call of a router adds its smallest logit gap."""
    gaps = []

    def record(router, _, output):
        scores, _, chosen = output
        logits = scores.log() if "Gemma" in type(router).__name__ else scores
        gaps.append(smallest_gap(logits, chosen.shape[-1]))

    for module in model.modules():
        if type(module).__name__.endswith(("Router", "Gate")):
            module.register_forward_hook(record)
    return gaps


def read(model, ids):
    """The logits and the hidden states of one pass without a cache."""
    decoder, states = model.get_decoder(), []
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0].clone()))
        for module in [*decoder.layers, decoder.norm]
    ]
    logits = model(ids, use_cache=False).logits
    for hook in hooks:
        hook.remove()
    final = decoder.norm(states[-1])
    return {"logits": logits, "hidden_states": torch.stack(states), "final_hidden": final}


def expectations(model, prompts):
    """The contents of expected.safetensors, and the reason if they would make a poor test."""
    gaps, ids = watch_routers(model), prompts
    for _ in range(LENGTH):
        logits = model(ids, use_cache=False).logits
        ids = torch.cat([ids, logits[:, -1:].argmax(-1)], 1)
    model(ids, use_cache=False)  # For the routes of the last token.
    greedy, margin = ids[:, LENGTH:], smallest_gap(logits)
    flaws = {
        "two logits nearly tie": margin <= MARGIN,
        "two experts nearly tie": any(gap <= ROUTER_GAP for gap in gaps),
        "the text ends": torch.isin(
            greedy, torch.tensor(model.generation_config.eos_token_id)
        ).any(),
    }
    expected = read(model, prompts) | {
        "input_ids": prompts.int(),
        "greedy": greedy.int(),
        "greedy_margin": torch.tensor([margin]),
    }
    return expected, [flaw for flaw, found in flaws.items() if found]


def draw_case(folder, first_seed):
    for seed in range(first_seed, first_seed + 1000):
        torch.manual_seed(seed)
        draw_weights(folder)
        prompts = torch.randint(3, 160, (2, LENGTH))
        expected, flaws = expectations(load(folder), prompts)
        if flaws or any(len(row.unique()) < 12 for row in expected["greedy"]):
            continue
        # Some draws amplify rounding errors beyond the tests' tolerance.
        precise = read(load(folder).double(), prompts)
        if all((value - expected[name]).abs().max() < ROUNDING for name, value in precise.items()):
            return prompts
    raise SystemExit(f"{folder.name}: no seed gives a clear and varied text")


def make(folder, fresh, seed):
    if fresh or not any(folder.glob("model*.safetensors")):
        prompts = draw_case(folder, seed)
    else:
        prompts = load_file(folder / EXPECTED)["input_ids"].long()
    model = load(folder)
    expected, flaws = expectations(model, prompts)
    assert not flaws, flaws
    mask = torch.ones_like(prompts)
    cached = model.generate(prompts, attention_mask=mask, max_new_tokens=LENGTH, do_sample=False)
    assert cached[:, LENGTH:].tolist() == expected["greedy"].tolist()
    save_file({name: value.contiguous() for name, value in expected.items()}, folder / EXPECTED)
    margin, spread = expected["greedy_margin"].item(), expected["logits"].std()
    print(f"{folder.name}: margin {margin:.3f}, standard deviation of the logits {spread:.1f}")


def main(make, here, cases):
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument("--out", type=Path, default=here, help="work on copies in this folder")
    parser.add_argument("--fresh", action="store_true", help="replace the weights too")
    parser.add_argument("--seed", type=int, default=0, help="the first seed to try")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(cases):
        parser.error(f"cannot make {', '.join(sorted(unknown))}; the cases are {', '.join(cases)}")
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for case in args.cases or cases:
        folder = args.out / case
        folder.mkdir(parents=True, exist_ok=True)
        if (here / case).exists() and not folder.samefile(here / case):
            shutil.copytree(here / case, folder, dirs_exist_ok=True)
        make(folder, args.fresh, args.seed)


if __name__ == "__main__":
    names = {path.parent.name for path in HERE.glob("*/config.json")}
    main(make, HERE, sorted(names - {"hunyuan_cla"}))  # transformers lacks that architecture.
