"""The golden drafters with their targets, and the one-pass logits that decoding must repeat."""

import json
from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from specjax.checkpoints import load_model
from specjax.drafters.learned import Documents, DrafterConfig, load_network, random_network
from specjax.models import named_tensors
from tests.support import DRAFTERS

EAGLE3_CASES = ["eagle3_plain", "eagle3_norms", "eagle3_fc_norm", "eagle3_specforge"]
BLOCK_CASES = [
    "dflash_speculators",
    "dflash_speculators_sliding",
    "dspark_speculators",
    "dflash2_speculators",
]
ZLAB_CASES = ["dflash_zlab", "dflash_zlab_sliding", "dflash2_zlab"]


@cache
def golden_target(name="qwen3"):
    return load_model(DRAFTERS / "targets" / name)


@dataclass(frozen=True)
class Case:
    folder: object
    settings: dict
    expected: dict
    target: object
    network: object


@cache
def golden(name):
    settings = json.loads((DRAFTERS / name / "case.json").read_text())
    target = golden_target(settings["target"].removeprefix("targets/"))
    folder = DRAFTERS / name / "draft"
    expected = load_file(DRAFTERS / name / "expected.safetensors")
    return Case(folder, settings, expected, target, load_network(folder, target))


def copy_case(name, folder, change):
    """Writes a golden drafter into `folder`, after `change(config, tensors)` has edited it."""
    source = DRAFTERS / name / "draft"
    config = json.loads((source / "config.json").read_text())
    tensors = load_file(source / "model.safetensors")
    change(config, tensors)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


def documents(token_ids, features, taps, lengths=None, padding=0):
    """One packed row, from features of the shape [tokens, taps * hidden]."""
    lengths = [len(token_ids)] if lengths is None else lengths
    positions = np.concatenate([np.arange(length) for length in lengths])
    document_ids = np.repeat(np.arange(len(lengths)), lengths)
    tapped = np.pad(features, ((0, padding), (0, 0))).reshape(1, len(positions) + padding, taps, -1)
    return Documents(
        token_ids=jnp.asarray(np.pad(token_ids, (0, padding))[None], jnp.int32),
        positions=jnp.asarray(np.pad(positions, (0, padding))[None]),
        document_ids=jnp.asarray(np.pad(document_ids, (0, padding), constant_values=-1)[None]),
        tapped=jnp.asarray(np.moveaxis(tapped, 2, 0)),
    )


@jax.jit(static_argnames="steps")
def unrolled_logits(network, target, docs, steps):
    """[steps, tokens, draft vocabulary] for the first row."""
    return network.logits(network.head(target), network.unroll(target, docs, steps))[:, 0]


@jax.jit
def block_outputs(network, target, docs, anchors):
    """Everything that a block drafter computes for the first row, by its golden name."""
    hidden = network.draft_blocks(target, docs, anchors[None])[0]
    previous = network.previous_tokens(docs.token_ids, anchors[None])[0]
    head = network.head(target)
    outputs = {"hidden": hidden, "previous": previous, "logits": network.logits(head, hidden)}
    if network.config.kind == "dspark":
        outputs["base_logits"] = outputs["logits"]
        outputs["logits"] = network.logits(head, hidden, network.markov_features(hidden, previous))
        outputs["confidence_logits"] = network.confidence_logits(hidden, previous)
    return outputs


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


# Drafters of which no upstream package has saved a case, as options of `DrafterConfig.for_target`.
RANDOM_CASES = {
    "three_modules": {"kind": "multi_layer_eagle"},
    "one_module": {"kind": "multi_layer_eagle", "num_layers": 1, "sliding_window": 5},
    "dspark_gated": {"kind": "dspark", "markov_head_type": "gated"},
    "dspark_rnn": {"kind": "dspark", "markov_head_type": "rnn", "sample_from_anchor": False},
}


@cache
def network_and_target(name):
    if name not in RANDOM_CASES:
        return golden(name).network, golden(name).target
    options, target = RANDOM_CASES[name], golden_target()
    if options["kind"] == "dspark":
        options = options | {"num_layers": 1, "block_size": 4, "markov_rank": 8}
    return random_network(DrafterConfig.for_target(target.config, **options), target), target


def tensors_of(network):
    return jax.device_get(named_tensors(network.blueprint(), network))
