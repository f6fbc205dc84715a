"""Writes the drafts of the drafters that model families bring along. Needs torch and transformers.

`X_assistant` and `X_mtp` draft for the checkpoint `../targets/X`.
"""

import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

HERE = Path(__file__).parent
TARGETS = HERE.parent / "targets"
CASES = [
    "gemma4_assistant",
    "gemma4_moe_assistant",
    "qwen3_5_mtp",
    "qwen3_5_moe_mtp",
    "qwen3_next_mtp",
]
DRAFTS = 4
targets = SimpleNamespace(**runpy.run_path(str(TARGETS / "make.py")))


def assistant_logits(assistant, target, ids):
    """The first round of transformers' assisted decoding, and the gaps between its clusters."""
    gaps = []
    if assistant.masked_embedding is not None:
        clusters = assistant.config.centroid_intermediate_top_k

        def record_gap(_, inputs, scores):
            gaps.append(targets.smallest_gap(scores, clusters))

        def drop_unscored(_, inputs, logits):  # transformers fills them with the minimum less one.
            return logits.masked_fill(logits == logits.min(), -torch.inf)

        assistant.masked_embedding.centroids.register_forward_hook(record_gap)
        assistant.masked_embedding.register_forward_hook(drop_unscored)

    target.generation_config.max_length = 2 * ids.shape[1]
    assistant.generation_config.num_assistant_tokens = DRAFTS
    generator = SinglePositionMultiTokenCandidateGenerator(
        assistant, target.get_input_embeddings(), target.generation_config
    )
    outputs = target(ids[:, :-1], **generator.model_kwargs_overrides)
    arguments = {"attention_mask": torch.ones_like(ids)}
    _, logits = generator.get_candidates(ids, arguments, outputs, False, n_last_matches=0)
    return logits, gaps


def mtp_logits(checkpoint, target, ids):
    """Row t pairs state t with token t + 1. Each draft adds a row, with the module's last state."""
    mtp = targets.Mtp(target.get_decoder()).eval()
    stored = load_file(checkpoint / "model.safetensors")
    for name, weight in mtp.state_dict(prefix="mtp.").items():
        for part, view in targets.separate_experts({name: weight}).items():
            view.copy_(stored.pop(part))
    assert not any(name.startswith("mtp.") for name in stored)

    gaps, logits = targets.watch_routers(mtp), []
    states, tokens = targets.read(target, ids[:, :-1])["final_hidden"], ids[:, 1:]
    for _ in range(DRAFTS):
        state = mtp(target.get_input_embeddings()(tokens), states)[:, -1:]
        logits.append(target.lm_head(state))
        states = torch.cat([states, state], 1)
        tokens = torch.cat([tokens, logits[-1].argmax(-1)], 1)
    return torch.cat(logits, 1), gaps


def is_clear(logits, gaps):
    routes_are_clear = all(gap > targets.ROUTER_GAP for gap in gaps)
    return routes_are_clear and targets.smallest_gap(logits) > targets.MARGIN


def draw_assistant(folder, target, ids, first_seed):
    precise_target = copy.deepcopy(target).double()
    for seed in range(first_seed, first_seed + 1000):
        torch.manual_seed(seed)
        targets.draw_weights(folder)
        logits, gaps = assistant_logits(targets.load(folder), target, ids)
        precise, _ = assistant_logits(targets.load(folder).double(), precise_target, ids)
        is_stable = torch.allclose(logits.double(), precise, rtol=0, atol=targets.ROUNDING)
        is_varied = all(len(row.unique()) == DRAFTS for row in logits.argmax(-1))
        if is_clear(logits, gaps) and is_stable and is_varied:
            return
    raise SystemExit(f"{folder.name}: no seed gives clear and varied drafts")


def make(folder, fresh, seed):
    name, _, kind = folder.name.rpartition("_")
    target = targets.load(TARGETS / name)
    ids = load_file(TARGETS / name / targets.EXPECTED)["input_ids"].long()
    if kind == "mtp":
        logits, gaps = mtp_logits(TARGETS / name, target, ids)
        remedy = f"draw the target {name} with another --seed"
    else:
        if fresh or not (folder / "model.safetensors").exists():
            draw_assistant(folder, target, ids, seed)
        logits, gaps = assistant_logits(targets.load(folder), target, ids)
        remedy = "pass --fresh"
    assert is_clear(logits, gaps), f"{folder.name} has a near tie: {remedy}"
    expected = {
        "input_ids": ids.int(),
        "draft_ids": logits.argmax(-1).int(),
        "draft_logits": logits,
    }
    save_file(expected, folder / targets.EXPECTED)
    print(f"{folder.name}: margin {targets.smallest_gap(logits):.3f}")


if __name__ == "__main__":
    targets.main(make, HERE, CASES)
