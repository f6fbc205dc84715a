"""`train`: from a config to an exported and measured drafter."""

import dataclasses
import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from specjax.checkpoints import Checkpoint, load_model
from specjax.checkpoints.files import CONFIG, WEIGHTS
from specjax.decoding import load
from specjax.drafters import load_drafter
from specjax.drafters.learned import DrafterConfig, DraftNetwork, save_network, serve_command
from specjax.models import Decoder
from specjax.models.decoder import EMBEDDING
from specjax.models.replicas import count_replicas
from specjax.models.sharding import (
    auto_mesh,
    axes_size,
    create_mesh,
    model_axes,
    use_mesh,
)
from specjax.report import say
from specjax.sampling import SamplingParams
from specjax.training.config import TrainConfig, read_config
from specjax.training.data import prepare_corpus
from specjax.training.hosts import is_leader, wait_for_all
from specjax.training.identity import Digests, Identity
from specjax.training.loop import Loop
from specjax.training.networks import plan_network
from specjax.training.objectives import Objective, create_objective
from specjax.training.optimizer import create_optimizer, create_schedule
from specjax.training.packing import Corpus
from specjax.training.run_folder import RunFolder
from specjax.training.storage import AnyPath, absolute, copy, in_bucket
from specjax.training.trainer import Trainer

_MEASURED_PROMPTS, _MEASURED_TOKENS = 16, 128


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """A finished run. `specjax.load(target, drafter=result.output)` uses its drafter."""

    output: AnyPath
    """A `pathlib.Path`. For `gs://` an `etils.epath.Path`, from which to copy the drafter."""
    steps: int
    metrics: dict[str, float]
    """The last evaluation, on held-out rows if the data could spare any."""
    tokens_per_step: float
    """What the engine reached with one greedy chain on some of those rows' prompts."""


def train(
    config: TrainConfig | Mapping[str, Any] | str | os.PathLike[str], *, mesh: Mesh | None = None
) -> TrainResult:
    """Trains a drafter, or resumes its training, and exports it to the config's `output`.

    Args:
        config: A YAML file, a mapping of the same keys, or a `TrainConfig`. The keys `target`,
            `drafter`, `data`, `steps` and `output` suffice.
        mesh: Devices to train on, in place of the config's `mesh`.

    Raises:
        ValueError: For a bad setting or row, or an `output` that holds something else or
            cannot be written.
        FloatingPointError: If the loss stops being finite. The last checkpoint stays.
    """
    config = read_config(config)
    if config.distributed and not jax.distributed.is_initialized():
        jax.distributed.initialize()
    mesh = auto_mesh(mesh or create_mesh(config.mesh))
    batch_size = _batch_size(config, mesh)
    folder, checkpoint = RunFolder(config.output), Checkpoint(config.target)
    digests, default_dtype = Digests.of(config, checkpoint), _default_dtype(checkpoint)
    dtype = config.dtype or default_dtype
    resolved = {"batch_size": batch_size, "dtype": dtype}
    if config.drafter.start_from:
        # Loaded weights order their rows by the devices of the model axis.
        resolved["mesh.model"] = axes_size(mesh, model_axes(mesh))
    with folder.claim(config, Identity(config, digests, resolved), default_dtype):
        if earlier := folder.result_without_checkpoint(config.steps):
            say(f"{config.output} already holds this run's drafter.")
            return TrainResult(config.output, **earlier)
        target = load_model(
            checkpoint, dtype=dtype, mesh=mesh, generation_config=config.generation_config
        )
        create_network = plan_network(config, target)
        corpus = prepare_corpus(config, digests, target, folder.check_held)
        with use_mesh(target.mesh):
            network, metrics = _fit(
                config, folder, create_network(corpus), target, corpus, batch_size
            )
            _export(network, target, folder)
        drafter = network.config
        del network
        with _drafter_on_disk(config.output) as export:
            tokens_per_step = _measure(export, target, corpus, drafter.chain_length)
        result = {"steps": config.steps, "metrics": metrics, "tokens_per_step": tokens_per_step}
        folder.note_finished(result)
    _say_how_to_use(config, drafter, tokens_per_step, bool(corpus.held_out))
    return TrainResult(config.output, config.steps, metrics, tokens_per_step)


def _export(network: DraftNetwork, target: Decoder, folder: RunFolder) -> None:
    with tempfile.TemporaryDirectory() as export:
        save_network(network, target, export)
        if is_leader():
            folder.publish(Path(export))
    wait_for_all("exported", folder.path)


@contextmanager
def _drafter_on_disk(output: AnyPath) -> Iterator[Path]:
    if not in_bucket(output):
        yield output
        return
    with tempfile.TemporaryDirectory() as local:
        for name in (CONFIG, WEIGHTS):
            copy(output / name, Path(local, name))
        yield Path(local)


def _say_how_to_use(
    config: TrainConfig, drafter: DrafterConfig, tokens_per_step: float, held_out: bool
) -> None:
    depth, folder = drafter.chain_length, str(absolute(config.output))
    prompts = "held-out prompts" if held_out else "its training prompts, which overstates it"
    speed = f"{tokens_per_step:.2f} tokens per step with chains of {depth}"
    say(f"The engine makes {speed}, on {prompts}.")
    if in_bucket(config.output):
        files, folder = [f"{folder}/{name}" for name in (CONFIG, WEIGHTS)], config.output.name
        fetch = shlex.join(["gcloud", "storage", "cp", *files, f"{folder}/"])
        say(f"Fetch it: mkdir {shlex.quote(folder)} && {fetch}")
    say(f"Use it:   specjax.load({config.target!r}, drafter={folder!r})")
    if command := serve_command(drafter, config.target, folder):
        say(f"Serve it: {command}")


def _fit(
    config: TrainConfig,
    folder: RunFolder,
    network: DraftNetwork,
    target: Decoder,
    corpus: Corpus,
    batch_size: int,
) -> tuple[DraftNetwork, dict[str, float]]:
    epochs = config.steps * batch_size / corpus.epoch_length
    say(f"{corpus}; {config.steps:,} steps of {batch_size} make {epochs:.3g} epochs.")
    # A host holds only its own part of the states, and one epoch has no use for them.
    reuses = jax.process_count() == 1 and config.steps * batch_size > corpus.num_packs
    schedule = create_schedule(config.optimizer, config.steps, target.config.hidden_size)
    objective = create_objective(config.loss, network.config)
    _check_learnable(objective, corpus)
    trainer = Trainer(
        network,
        target,
        corpus,
        objective,
        create_optimizer(config.optimizer, schedule, target.dtype),
        batch_size,
        reuse_bytes=int(config.reuse_gib * 2**30) if reuses else 0,
    )
    metrics = Loop(config, folder, trainer, corpus, schedule).run()
    return trainer.network, metrics


def _check_learnable(objective: Objective, corpus: Corpus) -> None:
    rng = np.random.default_rng(0)
    sequences = (corpus.read(corpus.pack_at(index)) for index in range(corpus.epoch_length))
    if not any(objective.choose_slots(sequence, rng).mask.any() for sequence in sequences):
        raise ValueError(
            "the data leaves this drafter nothing to learn; it needs answers of two or more tokens"
        )


def _default_dtype(checkpoint: Checkpoint) -> str:
    stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    if not stored and EMBEDDING in checkpoint.tensors:
        stored = checkpoint.tensors[EMBEDDING].dtype.name
    # Gradients underflow in float16, which is also what a T4 would load for bfloat16.
    return "bfloat16" if stored == "float16" else stored or "float32"


def _batch_size(config: TrainConfig, mesh: Mesh | None) -> int:
    replicas = count_replicas(mesh)
    if config.batch_size and config.batch_size % replicas:
        raise ValueError(
            f"batch_size is {config.batch_size}; it must be a multiple of the mesh's {replicas} "
            "data replicas"
        )
    return config.batch_size or replicas


def _measure(output: Path, target: Decoder, corpus: Corpus, depth: int) -> float:
    """Tokens per step of the exported files, loaded as a user would load them."""
    members = [member for pack in corpus.evaluation_packs() for member in pack]
    chosen = members[:: -(-len(members) // _MEASURED_PROMPTS)]
    prompts, params = [], []
    for token_ids, loss_mask in (corpus.document(*member) for member in chosen):
        prompts.append(token_ids[: max(1, loss_mask.argmax())].tolist())
        new_tokens = min(_MEASURED_TOKENS, len(token_ids) - len(prompts[-1]))
        params.append(SamplingParams(temperature=0, max_new_tokens=new_tokens))
    drafter = load_drafter(output, depth=depth, top_k=1)
    engine = load(target, drafter, draft_tokens=depth, batch_size=len(prompts))
    lengths = [n for c in engine.generate(prompts, params=params) for n in c.stats.accepted_lengths]
    return sum(lengths) / max(len(lengths), 1)
