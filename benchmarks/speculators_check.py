"""Has speculators load each exported kind, and compares its logits and loss with specjax's.

    python -m benchmarks.speculators_check PYTHON

PYTHON is an interpreter with torch and speculators 0.9.0.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from benchmarks.workload import print_header, print_row
from specjax.checkpoints import load_model
from specjax.drafters.learned import Documents, DrafterConfig, DraftNetwork, save_network
from specjax.models import Decoder
from specjax.training.config import LossSettings
from specjax.training.networks import new_network
from specjax.training.objectives import Batch, Objective, create_objective
from specjax.training.packing import pack
from specjax.training.store import Document
from specjax.training.teacher import TargetStates, Teacher, target_states

TARGET = Path(__file__).parents[1] / "tests/golden/drafters/targets/qwen3"
BLOCKS = {"num_layers": 2, "block_size": 4, "sliding_window": 6}
DRAFTERS = {
    "eagle3": {"draft_vocab_size": 64},
    "multi_layer_eagle": {"num_layers": 1},
    "dflash": BLOCKS,
    "dspark": BLOCKS | {"draft_vocab_size": 64, "markov_rank": 8},
    "dflash2": BLOCKS | {"selector_rank": 8},
}
PROMPT, ANSWER = 6, 14
TOLERANCE = 1e-4


def peer_loss(anchors: int) -> LossSettings:
    """speculators' defaults."""
    return LossSettings(terms={"kl_div": 1}, ttt_step_decay=1, max_anchors=anchors)


def random_batch(objective: Objective, documents: int, prompt: int, answer: int) -> Batch:
    """One packed sequence of random tokens, with a little padding."""
    rng, vocab = np.random.default_rng(0), objective.drafter.decoder.vocab_size
    mask = np.arange(prompt + answer) >= prompt
    rows = [Document(rng.integers(vocab, size=len(mask)), mask) for _ in range(documents)]
    packed = pack(rows, documents * len(mask) + 16)
    slots = objective.choose_slots(packed, rng)
    totals = slots.mask.sum(axis=0, dtype=np.float32)
    return Batch(*jax.tree.map(lambda leaf: leaf[None], (packed, slots)), totals)


def fresh_network(target: Decoder, kind: str, **options: object) -> DraftNetwork:
    config = DrafterConfig.for_target(target.config, kind, **options)
    ids = np.random.default_rng(0).permutation(target.config.vocab_size)[: config.draft_vocab_size]
    return new_network(config, target, 0, np.sort(ids) if config.has_reduced_vocabulary else None)


def export_for_peer(
    folder: Path, network: DraftNetwork, target: Decoder, batch: Batch
) -> TargetStates:
    """Saves the drafter and the batch. speculators wants the last state before its norm."""
    taps = (*network.config.taps, target.config.num_layers)
    tapped, last = target_states(target, batch.packed, taps)
    states = np.asarray(tapped, np.float32)
    anchors = {} if batch.slots.anchors is None else {"anchors": batch.slots.anchors}
    save_network(network, target, folder)
    arrays = batch.packed._asdict() | anchors | {"tapped": states[:-1], "last": states[-1]}
    np.savez(folder / "batch.npz", **arrays)
    return TargetStates(tapped[:-1], last)


def run_peer(python: str, task: str, folders: list[Path]) -> None:
    subprocess.run([python, "-m", "benchmarks.training_peer", task, *folders], check=True)


def shaken(network: DraftNetwork) -> DraftNetwork:
    """Moves every weight well away from its start, so that none goes unnoticed."""
    graph, weights, rest = nnx.split(network, nnx.Param, ...)
    rng = np.random.default_rng(1)
    noisy = jax.tree.map(
        lambda w: np.float32(w + 0.2 * rng.normal(size=w.shape)), jax.device_get(weights)
    )
    return nnx.merge(graph, jax.device_put(noisy), rest)


@jax.jit
def draft_logits(
    network: DraftNetwork, target: Decoder, batch: Batch, tapped: jax.Array
) -> jax.Array:
    """`[steps, tokens, vocabulary]` for chains, `[1, blocks * slots, vocabulary]` for blocks."""
    docs, anchors = Documents(*batch.packed[:3], tapped), batch.slots.anchors
    if anchors is None:
        return network.logits(network.head(target), network.unroll(target, docs, 3))[:, 0]
    hidden, markov = network.draft_blocks(target, docs, anchors), None
    if network.config.markov_rank:
        markov = network.markov_features(hidden, network.previous_tokens(docs.token_ids, anchors))
    return jax.lax.collapse(network.logits(network.head(target), hidden, markov), 1, 3)


def compute(folder: Path, target: Decoder, kind: str) -> tuple[np.ndarray, float]:
    """specjax's logits in the peer's order of rows, with NaN where they mean nothing."""
    network = shaken(fresh_network(target, kind, **DRAFTERS[kind]))
    objective = create_objective(peer_loss(anchors=12), network.config)
    batch = random_batch(objective, documents=2, prompt=PROMPT, answer=ANSWER)
    states = export_for_peer(folder, network, target, batch)
    logits = np.array(draft_logits(network, target, batch, states.tapped))
    if kind == "multi_layer_eagle":
        # speculators' module packs no documents, and its loss takes the data's tokens as labels.
        return logits[:, : PROMPT + ANSWER], np.nan
    teacher = Teacher.of(target, network.draft_token_ids)
    loss, _ = jax.jit(lambda *inputs: objective.loss(*inputs))(network, teacher, batch, states)
    if kind == "eagle3":
        positions = batch.packed.positions[0]
        for step in range(len(logits)):
            logits[step, np.roll(positions, -step - 1) <= step] = np.nan
        logits = logits[:, np.roll(positions, -1) > 0]
    return logits, float(loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    python, target = parser.parse_args().python, load_model(TARGET)
    with tempfile.TemporaryDirectory() as root:
        ours = {Path(root, kind): compute(Path(root, kind), target, kind) for kind in DRAFTERS}
        run_peer(python, "logits", list(ours))
        columns = ["Kind", "Largest logit", "Largest difference", "Loss", "speculators' loss"]
        print_header("Exports in speculators", columns)
        errors = []
        for folder, (logits, loss) in ours.items():
            peer = np.load(folder / "peer.npz")
            theirs = peer["logits"][:, : logits.shape[1]]
            errors.append(np.abs(logits - theirs)[~np.isnan(logits)].max())
            losses = ("" if np.isnan(value) else f"{value:.5f}" for value in (loss, peer["loss"]))
            print_row(folder.name, f"{np.nanmax(logits):.1f}", f"{errors[-1]:.0e}", *losses)
    if not np.max(errors) < TOLERANCE:
        raise SystemExit(f"The logits differ by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
