import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from specjax.checkpoints import load_model
from specjax.drafters.learned import load_network
from specjax.training.chunks import chunked_sum
from specjax.training.config import LossSettings
from specjax.training.losses import LOSSES, Comparison
from specjax.training.objectives import Batch, create_objective
from specjax.training.packing import pack
from specjax.training.store import Document
from specjax.training.teacher import TargetStates, Teacher
from tests.support import DRAFTERS

CHAINS = ["eagle3_plain", "eagle3_norms", "eagle3_fc_norm"]
BLOCKS = [f"{name}_speculators" for name in ("dflash", "dspark", "dflash2")]
BLOCKS.append("dflash_speculators_sliding")
# One compilation checks all seven losses: an error in any would move their weighted sum.
TERMS = dict(zip(LOSSES, [1.0, 0.7, 1.9, 0.4, 1.3, 0.6, 1.1]))


class Case:
    def __init__(self, name):
        self.settings = json.loads((DRAFTERS / name / "case.json").read_text())
        self.expected = expected = load_file(DRAFTERS / name / "expected.safetensors")
        self.target = load_model(DRAFTERS / self.settings["target"])
        self.network = load_network(DRAFTERS / name / "draft", self.target, trainable=True)
        cuts = np.cumsum(expected["document_lengths"])[:-1]
        documents = map(
            Document, *(np.split(expected[k], cuts) for k in ("input_ids", "loss_mask"))
        )
        padding = self.settings["padding"]
        self.packed = pack(list(documents), len(expected["input_ids"]) + padding)
        features, last = (
            np.pad(expected[key], ((0, padding), (0, 0)))
            for key in ("target_features", "target_last_hidden")
        )
        tapped = np.stack(np.split(features, len(self.settings["taps"]), axis=-1))
        self.states = TargetStates(tapped[:, None], self.target.norm(last[None]))

    def loss_function(self, **settings):
        """The loss as a function of the weights, in chunks of a few rows."""
        objective = create_objective(LossSettings(**settings), self.network.config)
        objective = dataclasses.replace(objective, chunk_logits=1600, chunk_chains=7)
        if "anchors" in self.expected:
            anchors = self.expected["anchors"].astype(np.int32)
            slots = objective.slots_at(self.packed, anchors, self.expected["anchor_valid"])
            drafting = self.expected["slot_mask"][:, -slots.mask.shape[1] :]
            np.testing.assert_array_equal(slots.mask, drafting)
        else:
            slots = objective.choose_slots(self.packed, np.random.default_rng(0))
        rows = jax.tree.map(lambda leaf: jnp.asarray(leaf[None]), (self.packed, slots))
        batch = Batch(*rows, slots.mask.sum(axis=0))
        teacher = Teacher.of(self.target, self.network.draft_token_ids)
        graph, weights, rest = nnx.split(self.network, nnx.Param, ...)

        def loss(weights):
            return objective.loss(nnx.merge(graph, weights, rest), teacher, batch, self.states)

        return loss, weights

    def block_settings(self):
        return {
            "gamma": self.settings["gamma"],
            "confidence_alpha": self.settings.get("confidence_head_alpha", 0),
            "selector_alpha": self.settings.get("selector_loss_alpha", 0),
        }

    def check(self, head_loss=0.0, **settings):
        """Compares the loss and checks its gradient. Returns our metrics and upstream's."""
        function, weights = self.loss_function(terms=TERMS, **settings)
        (loss, metrics), gradient = jax.jit(jax.value_and_grad(function, has_aux=True))(weights)
        parts = [w * (self.expected[f"loss.{name}"] - head_loss) for name, w in TERMS.items()]
        assert float(loss) == pytest.approx(sum(parts) + head_loss, abs=1e-4)
        for path, leaf in jax.tree.leaves_with_path(jax.device_get(gradient)):
            assert np.isfinite(leaf).all() and leaf.any(), path
        keys = [key for key in self.expected if key.startswith("metric.")]
        return {key[7:]: (np.asarray(metrics[key[7:]]), self.expected[key]) for key in keys}


@pytest.mark.parametrize("name", CHAINS)
def test_training_time_test_matches_upstream(name):
    case = Case(name)
    steps, decay = case.settings["ttt_steps"], case.settings["ttt_step_loss_decay"]
    for metric, (ours, theirs) in case.check(ttt_steps=steps, ttt_step_decay=decay).items():
        assert ours[0] == theirs[0], metric
        # Upstream's conditional total also counts chains that have run past their answer.
        assert ours[1] <= theirs[1] if metric.startswith("cond") else ours[1] == theirs[1], metric


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_match_upstream(name):
    case = Case(name)
    settings = case.block_settings()
    head_loss = sum(
        settings[f"{head}_alpha"] * case.expected.get(f"{head}_loss", 0)
        for head in ("confidence", "selector")
    )
    for metric, (ours, theirs) in case.check(head_loss, **settings).items():
        np.testing.assert_allclose(ours, theirs, atol=1e-4, err_msg=metric)


@pytest.mark.parametrize("name", ["dspark_speculators", "dflash2_speculators"])
def test_dpace_matches_upstream(name):
    case = Case(name)
    function, weights = case.loss_function(
        terms="ce",
        slot_weights="dpace",
        dpace_alpha=case.settings["dpace_alpha"],
        **case.block_settings(),
    )
    loss, _ = jax.jit(function)(weights)
    assert float(loss) == pytest.approx(case.expected["loss.ce_dpace"], abs=1e-4)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_each_loss_alone_matches_upstream(device, monkeypatch):
    monkeypatch.setattr("specjax.training.losses.hardware", lambda: device)
    expected = load_file(DRAFTERS / "dflash_speculators/expected.safetensors")
    gamma = json.loads((DRAFTERS / "dflash_speculators/case.json").read_text())["gamma"]
    mask, slots = expected["slot_mask"][:, 1:], np.arange(3)
    teacher = expected["target_logits"].take(expected["anchors"][:, None] + slots, 0, mode="clip")
    compute = jax.jit(lambda *logits: {n: f(Comparison(*logits)) for n, f in LOSSES.items()})
    for name, losses in compute(expected["logits"][:, 1:], teacher).items():
        loss = (mask * np.exp(-slots / gamma) * np.asarray(losses)).sum() / mask.sum()
        assert loss == pytest.approx(expected[f"loss.{name}"], abs=1e-4), name


def test_losses_stay_finite_for_extreme_logits():
    logits = jnp.array([[1e4, -1e4, 0.0], [0.0, 0.0, 0.0]])
    function = jax.value_and_grad(lambda z: Comparison(z, -logits).loss(TERMS).sum())
    assert all(np.isfinite(part).all() for part in jax.jit(function)(logits))


@jax.default_matmul_precision("highest")
def test_chunks_give_the_gradient_of_the_whole():
    rng = np.random.default_rng(0)
    weights, rows = rng.normal(size=(3, 5)), rng.normal(size=(2, 11, 3))
    needed = rng.random((2, 11)) < [[0.9], [0.3]]

    def loss(weights, rows, needed):
        values = needed * jax.nn.logsumexp(rows @ weights, axis=-1)
        return values.sum(), values

    def whole_and_chunked(*inputs):
        def scaled(function):
            def total(*inputs):
                value, values = function(*inputs)
                return 3 * value, values

            return jax.value_and_grad(total, (0, 1), has_aux=True)(*inputs)

        return (
            scaled(lambda *inputs: loss(*inputs, needed)),
            scaled(lambda *inputs: chunked_sum(loss, *inputs, needed, needed, 4)),
        )

    for whole, chunked in zip(*map(jax.tree.leaves, jax.jit(whole_and_chunked)(weights, rows))):
        np.testing.assert_allclose(chunked, whole, rtol=1e-5, atol=1e-6)
