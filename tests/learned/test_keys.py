"""Each key and file that vLLM reads from a published drafter has the same effect here."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.drafters.learned import load_network, save_network
from specjax.drafters.learned.layouts import read_config
from tests.learned.cases import assert_close, copy_case, golden, tensors_of
from tests.learned.test_layouts import assert_same_network, flatten

TAPS = "eagle_aux_hidden_state_layer_ids"
FULL, SLIDING = "full_attention", "sliding_attention"


def edited(name, dflash=None, **changes):
    case = golden(name)
    config = json.loads((case.folder / "config.json").read_text()) | changes
    if dflash:
        config["dflash_config"] |= dflash
    return read_config(config, case.target.config, None)


def windows(config):
    return [layer.window for layer in config.decoder.layers]


@jax.jit
def block(network, target):
    """A block's hidden states, when it attends to four tokens of context and to itself."""
    tapped = jax.random.normal(jax.random.key(0), (len(network.config.taps), 1, 4, 32))
    context = network.context(target, tapped, jnp.arange(4)[None])

    def attend(layer, q, *own):
        k, v = (jnp.concatenate(parts, axis=1) for parts in zip(context[layer], own))
        return jax.nn.dot_product_attention(q, k, v)

    return network(target, jnp.array([7]), jnp.array([4]), attend)


@pytest.mark.parametrize("name", ["eagle3_plain", "eagle3_norms", "eagle3_fc_norm"])
def test_flat_eagle3_reads_its_flags_as_speculators_does(name, tmp_path):
    def rewrite(config, tensors):
        rest = flatten(config)
        flags = "norm_output", "norm_before_residual", "norm_before_fc", "fc_norm"
        config |= {key: rest[key] for key in (*flags, TAPS, "draft_vocab_size")}
        config["eagle_config"] = {"norm_before_fc": config.pop("norm_before_fc")}

    case = golden(name)
    network = load_network(copy_case(name, tmp_path, rewrite), case.target)
    assert_same_network(network, case.network, depth=7)


def test_flat_eagle3_with_two_layers(tmp_path):
    def rewrite(config, tensors):
        config |= {"num_hidden_layers": 2, "layer_types": [FULL, SLIDING], "sliding_window": 5}
        for name, x in list(tensors.items()):
            if name.startswith("midlayer.") and "hidden_norm" not in name:
                narrow = x[:, :32].copy() if "self_attn" in name else x
                tensors[name.replace("midlayer", "layers.1")] = narrow

    target = golden("eagle3_specforge").target
    network = load_network(copy_case("eagle3_specforge", tmp_path, rewrite), target)
    assert windows(network.config) == [None, 5] and network.layers[1].hidden_norm is None


@pytest.mark.parametrize(
    ("name", "changes", "taps"),
    [
        ("eagle3_specforge", {TAPS: [6, 1, 3], "eagle_config": {TAPS: [0, 1, 2]}}, (1, 3, 6)),
        ("eagle3_specforge", {"eagle_config": {"layer_ids": [1, 3, 6]}}, (1, 3, 6)),
        ("eagle3_specforge", {"eagle_config": {TAPS: []}}, (2, 4, 5)),
        ("eagle3_specforge", {"target_layer_ids": [0, 2, 5]}, (1, 3, 6)),
        ("eagle3_plain", {TAPS: [6, 1, 3]}, (1, 3, 6)),
        ("dflash_zlab", {TAPS: [1, 3, 6]}, (1, 3, 6)),
    ],
)
def test_the_keys_that_name_taps(name, changes, taps):
    config = edited(name, **changes)
    assert (config.taps, config.tap_order) == (taps, ())


@pytest.mark.parametrize(
    ("dflash", "changes", "spans"),
    [
        ({}, {}, [(0, 24), (0, 24)]),
        ({"causal": True}, {}, [(0, 22), (0, 22)]),
        ({"causal": True}, {"is_causal": False}, [(0, 24), (0, 24)]),
        ({"use_swa": True}, {}, [(14, 24), (14, 24)]),
        ({"use_swa": True, "swa_window_size": 5, "causal": True}, {}, [(17, 22), (17, 22)]),
        ({"use_swa": True}, {"layer_types": [SLIDING, FULL]}, [(14, 22), (0, 24)]),
        ({"causal": False}, {"layer_types": [SLIDING, FULL]}, [(14, 24), (0, 24)]),
    ],
)
@pytest.mark.parametrize("architecture", ["DFlashDraftModel", "Qwen3DSparkModel"])
def test_what_the_second_slot_of_a_block_sees(architecture, dflash, changes, spans):
    shape = {"num_hidden_layers": 2, "layer_types": [FULL] * 2, "sliding_window": 8}
    shape |= {"architectures": [architecture], "block_size": 4}
    config = edited("dflash_zlab", dflash, **shape | changes)
    network = type(golden("dflash_zlab").network)(config, None)
    seen = [network.visible_span(window, 20, 1) for window in windows(config)]
    assert [tuple(map(int, span)) for span in seen] == spans


def test_modelopt_names_dflash2_by_its_projector():
    assert edited("dflash2_zlab", {"projector_type": "dflash2"}) == edited("dflash2_zlab")


def test_flags_that_an_old_speculators_checkpoint_lacks_get_vllms_defaults():
    assert edited("eagle3_plain", norm_before_residual=None).norm_before_residual
    assert not edited("dspark_speculators", sample_from_anchor=None).sample_from_anchor
    name = "dflash_speculators_sliding"
    assert edited(name, sliding_window_non_causal=None).sliding_window_non_causal


@pytest.mark.parametrize("name", ["eagle3_specforge", "dflash_zlab"])
def test_logit_scale(name, tmp_path):
    case, hidden = golden(name), jnp.ones((1, 32))
    folder = copy_case(name, tmp_path, lambda config, _: config.update(logit_scale=0.5))
    network = load_network(folder, case.target)
    save_network(network, case.target, tmp_path / "export")
    head = network.head(case.target)
    for scaled in (network, load_network(tmp_path / "export", case.target)):
        assert_close(scaled.logits(head, hidden), case.network.logits(head, hidden) / 2)


def test_interleaved_rope_and_scaled_values(tmp_path):
    def rewrite(config, tensors):
        """The same drafter in those conventions: channel i + 8 of a head moves beside channel i."""
        config["is_neox_style"], config["dflash_config"]["attention_value_scale"] = False, 0.25
        for name, x in tensors.items():
            if name.split(".")[-2] in ("q_proj", "k_proj", "q_norm", "k_norm"):
                heads = x.reshape(-1, 16, *x.shape[1:])[:, [i // 2 + i % 2 * 8 for i in range(16)]]
                tensors[name] = np.ascontiguousarray(heads.reshape(x.shape))
            elif "v_proj" in name:
                tensors[name] = 4 * x

    case = golden("dflash_zlab")
    network = load_network(copy_case("dflash_zlab", tmp_path, rewrite), case.target)
    assert_same_network(network, case.network)


def test_a_mask_embedding_replaces_the_mask_tokens(tmp_path, monkeypatch):
    def use_token_3(config, tensors):
        config["dflash_config"]["mask_token_id"] = 3

    case = golden("dflash_zlab")
    vector = tensors_of(case.target)["model.embed_tokens.weight"][case.network.config.mask_token_id]
    monkeypatch.setattr("specjax.drafters.learned.loading.read_mask_embedding", lambda *_: vector)
    folder = copy_case("dflash_zlab", tmp_path / "published", use_token_3)
    (folder / "mask_embedding.pt").touch()
    save_network(load_network(folder, case.target), case.target, tmp_path / "export")
    network = load_network(tmp_path / "export", case.target)
    assert network.config.mask_token_id == 3
    assert_close(block(network, case.target), block(case.network, case.target))


def test_the_forms_of_a_mask_embedding_file(tmp_path):
    torch = pytest.importorskip("torch")
    case, vector = golden("dflash_zlab"), torch.arange(32, dtype=torch.bfloat16)[None]
    path = copy_case("dflash_zlab", tmp_path, lambda *_: None) / "mask_embedding.pt"
    own_id = case.network.config.mask_token_id
    for stored in (vector, {"embedding": vector, "mask_token_id": own_id}):
        torch.save(stored, path)
        assert_close(tensors_of(load_network(tmp_path, case.target))["mask_embedding"], range(32))
    torch.save({"embedding": vector, "mask_token_id": 3}, path)
    with pytest.raises(ValueError, match="mask_token_id 3"):
        load_network(tmp_path, case.target)
