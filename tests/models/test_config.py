"""Reading configs: real ones, the kinds of RoPE, and what is refused."""

import json
import math

import numpy as np
import pytest

from specjax.checkpoints import load_model
from specjax.models import Decoder, ModelConfig, Placement, tensor_shapes
from tests.models.cases import config_of, write_checkpoint
from tests.support import shared_file

PLAIN = 500.0 ** (-np.arange(4) / 4)


def read(case, names=None, **changes):
    return ModelConfig.from_dict(config_of(case, **changes), names)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Llama-3.1-8B-Instruct", 8_030_261_248),
        ("Llama-3.2-1B", 1_235_814_400),
        ("Qwen3-0.6B", 596_049_920),
        ("Qwen3-8B", 8_190_735_360),
        ("Qwen3-30B-A3B", 30_532_122_624),
        ("Hunyuan-A13B-Instruct", 80_393_183_232),
        ("Hy-MT2-7B", 7_504_568_320),
    ],
)
def test_parameter_counts_of_published_models(name, parameters):
    config = ModelConfig.from_dict(json.loads(shared_file(f"configs/{name}.json").read_text()))
    shapes = tensor_shapes(Decoder(config, Placement("bfloat16")))
    assert sum(map(math.prod, shapes.values())) == parameters


def test_both_spellings_give_one_config():
    scaling = {"type": "linear", "factor": 4}
    old = read("llama", rope_parameters=..., rope_theta=500, rope_scaling=scaling)
    new = read("llama", rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0})
    assert old == new and hash(old) == hash(new)
    np.testing.assert_allclose(new.attention.rope.frequencies, PLAIN / 4)


def test_dynamic_rope_without_alpha_ends_at_the_trained_length(tmp_path):
    scaling = {"rope_type": "dynamic", "factor": 2, "rope_theta": 500}
    model = load_model(write_checkpoint(tmp_path, "llama", rope_parameters=scaling))
    np.testing.assert_allclose(model.config.attention.rope.frequencies, PLAIN)
    assert model.config.attention.rope.max_length == 256
    with pytest.raises(ValueError, match="dynamic RoPE ends at 256"):
        model(np.zeros((1, 257), int))
    assert read("hunyuan_cla").attention.rope.max_length is None


@pytest.mark.parametrize(
    ("options", "magnitude"),
    [
        ({"factor": 4}, 0.1 * math.log(4) + 1),
        ({"factor": None, "original_max_position_embeddings": 32}, 0.1 * math.log(8) + 1),
        ({"factor": 4, "attention_factor": 1.5}, 1.5),
        ({"factor": math.e, "mscale": 2, "mscale_all_dim": 1}, 1.2 / 1.1),
    ],
)
def test_yarn_magnitude(options, magnitude):
    rope = read("llama", rope_parameters={"rope_type": "yarn", **options}).attention.rope
    assert rope.magnitude == pytest.approx(magnitude)


@pytest.mark.parametrize(
    ("case", "changes", "windows"),
    [
        ("mistral", {"sliding_window": None}, [None] * 3),
        ("mistral", {"sliding_window": ...}, [4096] * 3),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 7}, [7] * 3),
        (
            "qwen2",
            {
                "use_sliding_window": True,
                "sliding_window": 7,
                "layer_types": ...,
                "max_window_layers": 2,
            },
            [None, None, 7],
        ),
    ],
)
def test_windows(case, changes, windows):
    assert [layer.window for layer in read(case, **changes).layers] == windows


def test_hunyuan_layers_have_their_own_experts():
    config = read(
        "hunyuan_v1_moe",
        num_experts=[1, 4, 8],
        moe_topk=[1, 1, 3],
        intermediate_size=[40, 24, 16],
        moe_intermediate_size=[8, 16, 32],
        num_shared_expert=[1, 0, 2],
    )
    shapes = tensor_shapes(Decoder(config, Placement("float32")))
    assert shapes["model.layers.0.mlp.up_proj.weight"] == (40, 32)
    assert shapes["model.layers.1.mlp.experts.3.up_proj.weight"] == (16, 32)
    assert shapes["model.layers.2.mlp.experts.7.down_proj.weight"] == (32, 32)
    assert shapes["model.layers.2.mlp.shared_mlp.up_proj.weight"] == (32, 32)
    assert "model.layers.1.mlp.shared_mlp.up_proj.weight" not in shapes
    assert [layer.experts.renormalize for layer in config.layers[1:]] == [False, True]


def test_hunyuan_goes_by_its_tensors_where_the_config_is_silent():
    silent = {"use_qk_norm": ..., "use_mixed_mlp_moe": ...}
    names = ["x.key_layernorm.weight", "x.shared_mlp.up_proj.weight"]
    assert read("hunyuan_v1_moe", names, **silent) == read("hunyuan_v1_moe", [])
    bare = read("hunyuan_v1_moe", [], **silent)
    assert bare.attention.qk_norm is None and bare.layers[0].experts.shared_width == 0


def test_followers_of_a_wider_sharing_factor():
    layers = read("hunyuan_cla", cla_share_factor=3).layers
    assert [layer.owns_kv for layer in layers] == [True, False, False, True]


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("llama", {"model_type": "gpt2"}, "'gpt2'; use one of .*llama"),
        ("llama", {"model_type": ...}, "model_type is missing"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "'longrope'"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling is 'yarn'"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"hidden_size": "32"}, "hidden_size is '32'"),
        ("llama", {"num_hidden_layers": 10**9}, "from 1 to 1024"),
        ("llama", {"num_key_value_heads": 3}, "must divide"),
        ("llama", {"head_dim": 7}, "even"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
        ("llama", {"tie_word_embeddings": "false"}, "true or false"),
        ("mistral", {"sliding_window": 0}, "sliding_window is 0"),
        ("qwen3_moe", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5"),
        ("hunyuan_v1_moe", {"moe_topk": [2, 2]}, "needs 3"),
        ("hunyuan_v1_moe", {"moe_topk": 5}, "moe_topk is 5"),
    ],
)
def test_refusals(case, changes, message):
    with pytest.raises(ValueError, match=message):
        read(case, **changes)


@pytest.mark.parametrize("family", ["mistral", "ministral"])
def test_mistral_may_have_windows_in_some_layers(family):
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    config = read("mistral", model_type=family, layer_types=kinds)
    assert [layer.window for layer in config.layers] == [8, None, 8]
    assert [layer.window for layer in read("mistral", model_type=family).layers] == [8, 8, 8]


@pytest.mark.parametrize("case", ["llama3_rope", "qwen3_yarn"])
def test_the_original_length_at_the_top_level_comes_first(case):
    inner = config_of(case)["rope_parameters"] | {"original_max_position_embeddings": 12}
    rope = read(case, original_max_position_embeddings=12).attention.rope
    assert rope == read(case, rope_parameters=inner).attention.rope != read(case).attention.rope


@pytest.mark.parametrize(
    "changes",
    [
        {"is_causal": False},
        {"sliding_window": 8},
        {"layer_types": ["sliding_attention"] * 3, "sliding_window": 8},
        {"attention_chunk_size": 8},
        {"per_layer_config": {"1": {"rms_norm_eps": 1}}},
        {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}},
        {"transformers_weights": "other.safetensors"},
        {"rms_norm_eps": 10**400},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_keys_that_would_change_the_logits_are_refused(tmp_path, changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        load_model(write_checkpoint(tmp_path, "llama", **changes))
