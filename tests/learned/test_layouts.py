"""Published layouts without a golden case, and checkpoints that must be refused."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import specjax
from specjax.checkpoints import Checkpoint, abstract_model
from specjax.drafters.learned import DrafterConfig, is_learned, load_network
from specjax.drafters.learned.layouts import read_config
from tests.learned.cases import (
    assert_close,
    copy_case,
    golden,
    golden_target,
    network_and_target,
    tensors_of,
)
from tests.support import DRAFTERS, TARGETS, shared_file


def assert_same_network(actual, expected, **differences):
    assert vars(actual.config) | {"decoder_fields": None} == (
        vars(expected.config) | {"decoder_fields": None} | differences
    )
    jax.tree.map(np.testing.assert_array_equal, tensors_of(actual), tensors_of(expected))


def flatten(config):
    """Turns a speculators config into a flat one, and returns what was beside the layers."""
    rest = dict(config)
    config.clear()
    config.update(rest.pop("transformer_layer_config"))
    return rest


SINKS = {"mask_token_id": 95, "attention_sink_bias": True}
HEAD_OPTIONS = ("markov_rank", "enable_confidence_head", "confidence_head_with_markov")


def as_deepspec(config, tensors):
    rest = flatten(config)
    config |= {key: rest[key] for key in ("block_size", "mask_token_id", "draft_vocab_size")}
    config |= {key: rest[key] for key in HEAD_OPTIONS} | {"target_layer_ids": [0, 3, 6]}
    config |= {"architectures": ["Qwen3DSparkModel"], "num_target_layers": 8}


def as_specforge(config, tensors):
    rest = flatten(config)
    options = {key: rest[key] for key in ("mask_token_id", *HEAD_OPTIONS)}
    options |= {"projector_type": "dspark", "target_layer_ids": [0, 3, 6]}
    config |= {"dflash_config": options, "block_size": 4, "draft_vocab_size": 64}


@pytest.mark.parametrize(
    ("rewrite", "differences"), [(as_deepspec, {}), (as_specforge, {"window_follows_slot": True})]
)
def test_dspark_in_flat_layouts(rewrite, differences, tmp_path):
    case = golden("dspark_speculators")
    network = load_network(copy_case("dspark_speculators", tmp_path, rewrite), case.target)
    assert_same_network(network, case.network, **differences)


def test_deepspec_builds_every_eagle3_layer_like_the_first(tmp_path):
    def rewrite(config, tensors):
        flatten(config)
        config |= {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [0, 3, 7]}
        config |= {"num_hidden_layers": 2, "layer_types": None, "draft_vocab_size": 64}
        del tensors["input_norm.weight"]
        tensors |= {name.replace("layers.0", "layers.1"): x for name, x in tensors.items()}

    target = golden_target()
    network = load_network(copy_case("eagle3_norms", tmp_path, rewrite), target)
    assert network.layers[1].hidden_norm is not None and network.config.taps == (1, 4, 8)
    # transformers gives the last layer's output after the final norm.
    tapped = jax.random.normal(jax.random.key(0), (3, 2, 32))
    assert_close(np.stack(network.features(target, tapped)), [*tapped[:2], target.norm(tapped[2])])


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["LlamaForCausalLM"]},
        {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}},
        {
            "architectures": ["Eagle3LlamaForCausalLM"],
            "use_qk_norm": True,
            "rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0},
        },
    ],
    ids=["SafeAILab", "SpecForge's own taps", "AngelSlim"],
)
def test_midlayer_layouts(changes, tmp_path):
    case = golden("eagle3_specforge")
    folder = copy_case("eagle3_specforge", tmp_path, lambda config, _: config.update(changes))
    assert_same_network(load_network(folder, case.target), case.network)


def test_weight_names_tell_eagle3_from_a_one_layer_llama(tmp_path):
    def hide(config, tensors):
        config["architectures"] = ["LlamaForCausalLM"]
        del config["draft_vocab_size"]

    def rename(config, tensors):
        hide(config, tensors)
        for name in list(tensors):
            tensors[name.replace("midlayer", "model.layers.0")] = tensors.pop(name)

    assert is_learned(Checkpoint(copy_case("eagle3_specforge", tmp_path / "eagle", hide)))
    assert not is_learned(Checkpoint(copy_case("eagle3_specforge", tmp_path / "llama", rename)))
    assert not is_learned(Checkpoint(TARGETS / "llama"))


def test_a_targets_own_mtp_modules(tmp_path):
    network, target = network_and_target("three_modules")
    renamed = {
        "token_layernorm": "enorm",
        "hidden_layernorm": "hnorm",
        "input_proj": "eh_proj",
        "final_layernorm": "shared_head.norm",
    }
    tensors = load_file(DRAFTERS / "targets/qwen3/model.safetensors")
    for name, tensor in tensors_of(network).items():
        _, module, part, *rest = name.split(".")
        layer = f"model.layers.{8 + int(module)}"
        tensors[".".join([layer, renamed.get(part, part), *rest])] = tensor
        tensors[f"{layer}.shared_head.head.weight"] = tensors["lm_head.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    config = target.info.checkpoint_config | {"num_nextn_predict_layers": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    native = load_network(tmp_path, specjax.load_model(tmp_path))
    jax.tree.map(np.testing.assert_array_equal, tensors_of(native), tensors_of(network))
    assert native.config.normed_last_tap and not native.config.norm_output
    assert (native.config.kind, native.config.depth) == ("multi_layer_eagle", 3)


def test_z_lab_scales_and_caps_its_logits(tmp_path):
    def rewrite(config, tensors):
        config["dflash_config"] |= {"output_multiplier": 0.5, "final_logit_softcapping": 2.0}
        for name in [name for name in tensors if "codebook" in name]:  # Both spellings occur.
            other = name.removesuffix(".weight") if name.endswith("weight") else f"{name}.weight"
            tensors[other] = tensors.pop(name)

    case = golden("dflash2_zlab")
    expected = case.expected
    network = load_network(copy_case("dflash2_zlab", tmp_path, rewrite), case.target)
    logits = network.logits(network.head(case.target), expected["hidden"][0])
    assert_close(logits, 2 * np.tanh(expected["logits"][0] / 4))


def test_the_published_drafters_of_qwen3_8b():
    def read(name):
        return json.loads(shared_file(f"configs/{name}.json").read_text())

    target = abstract_model(read("Qwen3-8B")).config
    eagle3 = read_config(read("SpecForge-Qwen3-8B-eagle3"), target, None)
    assert (eagle3.kind, eagle3.taps, eagle3.draft_vocab_size) == ("eagle3", (2, 18, 33), 32000)
    dflash = read_config(read("SpecForge-Qwen3-8B-dflash"), target, None)
    assert (dflash.kind, dflash.taps, dflash.chain_length) == ("dflash", (2, 10, 18, 26, 34), 15)
    # The published taps are also z-lab's default.
    untapped = read("SpecForge-Qwen3-8B-dflash") | {"dflash_config": {"mask_token_id": 151669}}
    assert read_config(untapped, target, None) == dflash


def test_random_weights_need_only_the_configs(tmp_path):
    folder = copy_case("eagle3_plain", tmp_path, lambda *_: None)
    (folder / "model.safetensors").unlink()
    specjax.load(DRAFTERS / "targets/llama", folder, random_weights=True)
    with pytest.raises(ValueError, match="random_weights=True"):
        specjax.load(golden_target("llama"), folder)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("dflash_zlab", {"hidden_size": 48}, "hidden size is 48, but this target's is 32"),
        ("eagle3_plain", {"target_hidden_size": 64}, "hidden size is 64, but this target's is 32"),
        ("dflash_zlab", {"vocab_size": 100}, "vocabulary size is 100, but this target's is 96"),
        ("dflash_zlab", {"num_target_layers": 36}, "layers is 36, but this target's is 8"),
        ("eagle3_plain", {"eagle_aux_hidden_state_layer_ids": [2, 4, 9]}, r"\(2, 4, 9\).* has 8"),
        ("eagle3_plain", {"eagle_aux_hidden_state_layer_ids": [2, 2, 5]}, "distinct"),
        ("eagle3_plain", {"eagle_aux_hidden_state_layer_ids": [2, 4]}, "fc.weight"),
        ("eagle3_plain", {"speculators_model_type": "peagle"}, "'peagle'; use one of eagle3"),
        ("eagle3_plain", {"transformer_layer_config": 3}, "transformer_layer_config is 3"),
        ("eagle3_plain", {"norm_before_fc": True}, "lacks input_norm.weight"),
        ("eagle3_norms", {"norm_before_fc": False}, "has input_norm.weight"),
        ("eagle3_norms", {"norm_output": "yes"}, "norm_output is 'yes'"),
        ("eagle3_specforge", {"draft_vocab_size": 60}, "needs 60 integers"),
        ("dflash_zlab", {"dflash_config": {}}, "mask_token_id is missing"),
        ("dflash_zlab", {"block_size": 200}, "block_size is 200"),
        ("dflash_zlab", {"projector_type": "domino"}, "projector_type is 'domino'"),
        ("dflash_zlab", {"dflash_config": SINKS}, "attention_sink_bias is True"),
        ("dflash_zlab", {"use_aux_hidden_state": False}, "use_aux_hidden_state is False"),
        ("dflash_zlab", {"dspark_draft_topk": 8}, "dspark_draft_topk"),
        ("dflash2_zlab", {"logit_scale": 2}, "logit_scale is 2"),
        ("eagle3_specforge", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden"),
        ("eagle3_specforge", {"is_causal": False}, "is_causal is False"),
        ("eagle3_specforge", {"num_hidden_layers": 2}, "lacks layers.1"),
        ("dflash_zlab", {"specjax_drafter_version": 2}, "specjax_drafter_version is 2"),
    ],
)
def test_a_misfit_or_damaged_drafter_is_refused_at_load(name, changes, message, tmp_path):
    folder = copy_case(name, tmp_path, lambda config, _: config.update(changes))
    with pytest.raises(ValueError, match=message) as refusal:
        specjax.load(golden(name).target, folder)
    assert str(folder) in str(refusal.value)


def test_a_vocabulary_map_that_leaves_the_vocabulary_is_refused(tmp_path):
    folder = copy_case("eagle3_plain", tmp_path, lambda _, tensors: tensors["d2t"].fill(50))
    with pytest.raises(ValueError, match="ids from 50 to 113"):
        load_network(folder, golden_target("llama"))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("medusa", {}, "use one of eagle3"),
        ("dflash", {"blocksize": 4}, "did you mean block_size"),
        ("eagle3", {"num_layers": 0}, "num_layers is 0"),
        ("eagle3", {"taps": [1, 9]}, "has 8"),
        ("eagle3", {"fc_norm": True, "norm_before_fc": True}, "choose one"),
        ("dspark", {"markov_head_type": "lstm"}, "vanilla, gated, rnn"),
        ("dflash2", {"draft_vocab_size": 64}, "needs all 96"),
        ("dflash2", {"conv_group_size": 5}, "must divide"),
    ],
)
def test_bad_options_of_a_new_drafter(kind, options, message):
    with pytest.raises(ValueError, match=message):
        DrafterConfig.for_target(golden_target().config, kind, **options)


def pickled_case(folder):
    copy_case("eagle3_specforge", folder, lambda *_: None)
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    return tensors


def test_a_pickled_checkpoint_asks_for_the_extra(tmp_path, monkeypatch):
    pickled_case(tmp_path)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ValueError, match=r"specjax\[torch\]"):
        load_network(tmp_path, golden_target("llama"))


class Touches:
    """Creates a file if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickled_checkpoint_gives_its_tensors_and_runs_no_code(tmp_path):
    torch = pytest.importorskip("torch")
    case, path = golden("eagle3_specforge"), tmp_path / "pytorch_model.bin"
    torch.save({name: torch.tensor(x) for name, x in pickled_case(tmp_path).items()}, path)
    assert_same_network(load_network(tmp_path, case.target), case.network)
    torch.save({"fc.weight": Touches(tmp_path / "ran")}, path)
    with pytest.raises(ValueError, match="more than named tensors"):
        load_network(tmp_path, case.target)
    assert not (tmp_path / "ran").exists()
