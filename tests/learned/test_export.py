"""What is saved is what upstream saves, and opens again as the same drafter."""

import json
import os
import shlex
from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from specjax.checkpoints import load_model
from specjax.drafters.learned import (
    KINDS,
    DrafterConfig,
    create_network,
    load_network,
    save_network,
    serve_command,
)
from tests.learned.cases import (
    BLOCK_CASES,
    EAGLE3_CASES,
    RANDOM_CASES,
    ZLAB_CASES,
    assert_close,
    copy_case,
    golden,
    golden_target,
    network_and_target,
    tensors_of,
)
from tests.support import DRAFTERS

OWN_LAYOUT = ["dflash_zlab_sliding", "dflash2_zlab", "three_modules", "one_module"]


def saved(network, target, folder, **options):
    save_network(network, target, folder, **options)
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def wiring(network):
    """The config without the flags that only layers with a window read."""
    config = network.config
    if any(layer.window for layer in config.decoder.layers):
        return config
    return replace(config, sliding_window_non_causal=False, window_follows_slot=False)


@pytest.mark.parametrize("name", [*EAGLE3_CASES, *BLOCK_CASES, *ZLAB_CASES, *RANDOM_CASES])
def test_an_export_opens_as_the_same_drafter(name, tmp_path):
    network, target = network_and_target(name)
    config, _ = saved(network, target, tmp_path)
    assert ("speculators_model_type" in config) != (name in OWN_LAYOUT)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    again = load_network(tmp_path, target)
    assert wiring(again) == wiring(network)
    jax.tree.map(np.testing.assert_array_equal, tensors_of(again), tensors_of(network))
    np.testing.assert_array_equal(again.draft_token_ids, network.draft_token_ids)


@pytest.mark.parametrize("name", [*EAGLE3_CASES[:3], *BLOCK_CASES])
def test_an_export_has_the_tensors_and_fields_that_speculators_wrote(name, tmp_path):
    case = golden(name)
    config, tensors = saved(case.network, case.target, tmp_path)
    jax.tree.map(
        lambda ours, theirs: np.testing.assert_array_equal(ours, theirs, strict=True),
        tensors,
        load_file(case.folder / "model.safetensors"),
    )
    theirs = json.loads((case.folder / "config.json").read_text())
    assert theirs.keys() - config.keys() <= {
        "auto_map",
        "embed_requires_grad",
        "transformers_version",
    }
    layers, their_layers = (c.pop("transformer_layer_config") for c in (config, theirs))
    shared = layers.keys() & their_layers.keys()
    assert {key: layers[key] for key in shared} == {key: their_layers[key] for key in shared}
    assert config["speculators_config"]["verifier"]["name_or_path"] == str(case.target.info.folder)
    for description in (config, theirs):
        del description["speculators_config"]["verifier"]["name_or_path"]
    differing = {key for key in config if config[key] != theirs[key]} - {"target_hidden_size"}
    # vLLM would make full layers causal if this flag were off.
    unwindowed = name in ("dflash_speculators", "dspark_speculators")
    assert differing == ({"sliding_window_non_causal"} if unwindowed else set())


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_drafter_trains_only_its_own_weights_and_is_saved_small(kind, tmp_path):
    target = golden_target()
    reduced = kind not in ("dflash2", "multi_layer_eagle")
    token_ids = np.arange(0, 96, 2) if reduced else None
    options = {"num_layers": 1, "draft_vocab_size": 48 if reduced else None}
    config = DrafterConfig.for_target(target.config, kind, **options)
    create = jax.jit(lambda key: create_network(config, target, key, draft_token_ids=token_ids))
    network = create(jax.random.key(0))
    trained = nnx.state(network, nnx.Param)
    assert not {"lm_head", "embed_tokens", "vocabulary"} & set(trained)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(trained)} == {"float32"}
    if kind == "dflash2":
        kernels = network.layers[0].mlp_conv.kernels(np.ones(32, np.float32))
        np.testing.assert_array_equal(kernels, np.broadcast_to([[1], [0]], (2, 2, 32)))

    save_network(network, target, tmp_path, dtype="bfloat16")
    description = json.loads((tmp_path / "config.json").read_text())
    assert description["dtype"] == "bfloat16" and "speculators_model_type" in description
    again = load_network(tmp_path, target, trainable=True)
    assert again.config.decoder == config.decoder and again.config.taps == config.taps
    assert config.decoder.attention.rope.frequencies[1] == pytest.approx(
        target.config.attention.rope.frequencies[1], rel=1e-6
    )
    rows = tensors_of(target)["lm_head.weight"][:: 1 + reduced]
    head = again.head(target) if again.lm_head else rows
    np.testing.assert_allclose(head, rows, rtol=2**-8)


def test_an_export_from_a_mesh_is_the_same(tmp_path):
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices()[:2])
    target, case = load_model(DRAFTERS / "targets/qwen3", mesh=mesh), golden("dspark_speculators")
    _, tensors = saved(load_network(case.folder, target, trainable=True), target, tmp_path)
    jax.tree.map(
        np.testing.assert_array_equal, tensors, load_file(case.folder / "model.safetensors")
    )


def test_the_command_that_serves_an_export():
    command = shlex.split(serve_command(golden("dflash2_speculators").network.config, "a/b", "c d"))
    assert command[:4] == ["vllm", "serve", "a/b", "--speculative-config"]
    assert json.loads(command[4]) == {
        "model": "c d",
        "method": "dflash",
        "num_speculative_tokens": 3,
    }
    for name in ("three_modules", "dspark_rnn", "dflash_zlab_sliding"):
        assert serve_command(network_and_target(name)[0].config, "a/b", "c") is None


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dflash", {"sample_from_anchor": True}),
        ("dflash2", {"sample_from_anchor": True}),
        ("dspark", {"markov_rank": 0}),
    ],
)
def test_there_is_no_command_that_vllm_refuses(kind, options):
    target = golden_target().config
    assert serve_command(DrafterConfig.for_target(target, kind), "a/b", "c")
    assert serve_command(DrafterConfig.for_target(target, kind, **options), "a/b", "c") is None


@pytest.mark.parametrize("name", ["eagle3_norms", "eagle3_fc_norm"])
def test_an_export_sorts_its_taps_and_their_weights(name, tmp_path):
    def rotate(config, tensors):
        """As specjax 0.1 exported `taps: [5, 2, 4]`."""
        del config["transformers_version"]
        key = "eagle_aux_hidden_state_layer_ids"
        config[key] = np.roll(config[key], 1).tolist()
        for part in tensors.keys() & {"fc.weight", "input_norm.weight"}:
            tensors[part] = np.roll(tensors[part], 32, axis=-1)
        norms = [f"fc_norm.{i}.weight" for i in range(3 * config["fc_norm"])]
        tensors |= {part: tensors[norms[i - 1]] for i, part in enumerate(norms)}

    case = golden(name)
    network = load_network(copy_case(name, tmp_path / "old", rotate), case.target)
    assert network.config.taps == case.network.config.taps
    tapped = jax.random.normal(jax.random.key(0), (3, 2, 32))
    assert_close(network.fuse(case.target, tapped), case.network.fuse(case.target, tapped))
    config, tensors = saved(network, case.target, tmp_path / "new")
    assert tuple(config["eagle_aux_hidden_state_layer_ids"]) == case.network.config.taps
    jax.tree.map(
        np.testing.assert_array_equal, tensors, load_file(case.folder / "model.safetensors")
    )


def test_a_new_drafter_sorts_its_taps_but_reads_them_as_its_checkpoints_do():
    config = DrafterConfig.for_target(golden_target().config, "eagle3", taps=[5, 2, 4])
    assert (config.taps, config.tap_order) == ((2, 4, 5), (5, 2, 4))


def test_an_export_has_the_mode_of_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        save_network(*network_and_target("eagle3_plain"), tmp_path)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o640}


def test_an_export_refuses_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="a URL"):
        save_network(*network_and_target("eagle3_plain"), "gs://bucket/run")
    assert not list(tmp_path.iterdir())


def test_an_export_never_replaces_another_checkpoint(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(ValueError, match="no export"):
        save_network(*network_and_target("three_modules"), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]
