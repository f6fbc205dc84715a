"""speculators' side of `training.py` and `speculators_check.py`, which run it with torch's Python.

    PYTHON -m benchmarks.training_peer logits|time FOLDER...

A folder holds an exported drafter and `batch.npz`, the packed tokens with the target's states.
"""

import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from speculators import SpeculatorModel, SpeculatorModelConfig
from speculators.train.optimizers import build_optimizers

from benchmarks.timing import milliseconds

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DEFAULTS = SimpleNamespace(
    lr=1e-3,
    weight_decay=0.01,
    muon_lr=1e-3,
    muon_momentum=0.95,
    muon_weight_decay=0.1,
    muon_ns_steps=5,
    muon_adjust_lr_fn="match_rms_adamw",
)


def load(folder: Path, attention: str, loss: str = "eager") -> tuple[torch.nn.Module, dict]:
    """The drafter as speculators loads it, and the arguments of its forward pass."""
    config = SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = attention
    model = SpeculatorModel.from_pretrained(folder, config=config).float()
    batch = {name: torch.from_numpy(array) for name, array in np.load(folder / "batch.npz").items()}
    inputs = {
        "input_ids": batch["token_ids"].long(),
        "document_ids": batch["document_ids"].long(),
        "position_ids": batch["positions"].long(),
        "loss_mask": batch["loss_mask"],
        "verifier_last_hidden_states": batch["last"],
        "hidden_states": torch.cat(list(batch["tapped"]), dim=-1),
    }
    if config.speculators_model_type == "eagle3":
        # Its data loader pairs each token with the states of the one before.
        follows = batch["positions"][0] > 0
        inputs["hidden_states"] = inputs["hidden_states"].roll(1, dims=1)
        inputs = {name: tensor[:, follows] for name, tensor in inputs.items()}
    if config.speculators_model_type == "mtp":
        return model, {name: inputs[name] for name in ("input_ids", "hidden_states")}
    settings = model.get_trainer_kwargs(
        loss_fn="kl_div",
        loss_implementation=loss,
        ttt_steps=3,
        ttt_step_loss_decay=1.0,
        max_anchors=batch["anchors"].shape[1] if "anchors" in batch else 0,
    )[0]
    return model, inputs | settings


def save_logits(folder: Path) -> None:
    """Records the logits that reach the loss, at the batch's own anchors."""
    model, inputs = load(folder, "eager")
    if model.config.speculators_model_type == "mtp":
        logits, _, _ = model.requires_grad_(False)(**inputs)
        np.savez(folder / "peer.npz", logits=torch.cat(logits).numpy(), loss=np.nan)
        return
    module, seen = importlib.import_module(type(model).__module__), []
    compute_metrics = module.compute_metrics

    def record(*args: torch.Tensor, **kwargs: torch.Tensor) -> object:
        seen.append((args[0] if args else kwargs["unary_logits"])[0].numpy())
        return compute_metrics(*args, **kwargs)

    def anchors(*_: object) -> tuple[torch.Tensor, torch.Tensor]:
        given = torch.from_numpy(np.load(folder / "batch.npz")["anchors"][0]).long()
        return given, torch.ones_like(given, dtype=torch.bool)

    with (
        mock.patch.object(module, "compute_metrics", record),
        mock.patch("speculators.models.dflash.core.select_anchors", anchors),
        torch.no_grad(),
    ):
        _, loss, _ = model(**inputs)
    np.savez(folder / "peer.npz", logits=np.stack(seen), loss=loss.numpy())


def time_steps(folder: Path) -> None:
    """Its trainer's step. Its defaults, flex attention and the fused loss, need a GPU."""
    kernels = ("simple_flex_attention", "fused") if DEVICE == "cuda" else ("sdpa", "eager")
    model, inputs = load(folder, *kernels)
    inputs |= {name: x.to(DEVICE) for name, x in inputs.items() if torch.is_tensor(x)}
    dtype, optimizer_name = json.loads((folder / "setting.json").read_text())
    for name in ("hidden_states", "verifier_last_hidden_states"):
        inputs[name] = inputs[name].to(getattr(torch, dtype))
    settings = SimpleNamespace(**vars(DEFAULTS), optimizer=optimizer_name)
    optimizers = build_optimizers(model.to(DEVICE).train(), settings)

    def step() -> None:
        with torch.autocast(DEVICE, dtype=torch.bfloat16, enabled=dtype == "bfloat16"):
            _, loss, _ = model(**inputs)
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()

    time = milliseconds(step, lambda _: DEVICE == "cpu" or torch.cuda.synchronize())
    (folder / "peer.json").write_text(json.dumps(time))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        {"logits": save_logits, "time": time_steps}[sys.argv[1]](Path(name))
