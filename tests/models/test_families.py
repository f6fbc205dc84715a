"""What the families with recurrence, windows or unusual layouts must do like any other."""

import json
import math

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

import specjax
from benchmarks.gpu.shapes import SHAPES
from specjax.checkpoints import load_model, replace_weights
from specjax.drafters.learned import KINDS, DrafterConfig, load_learned, random_network
from specjax.models import Decoder, ModelConfig, Placement, named_tensors, tensor_shapes
from specjax.training import train
from specjax.training.teacher import Teacher
from tests.models.cases import (
    assert_close,
    assert_same_weights,
    config_of,
    expected,
    golden_model,
    square_mesh,
    tensors_of,
    write_checkpoint,
)
from tests.support import TARGETS

slow = pytest.mark.slow
NEW = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "gemma3", "gemma4", "gemma4_moe", "gpt_oss"]


def quick_or_slow(cases, *quick):
    return [case if case in quick else pytest.param(case, marks=slow) for case in cases]


def with_text(case, **changes):
    config = config_of(case)
    return config | (
        {"text_config": config["text_config"] | changes} if "text_config" in config else changes
    )


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("Qwen3.5-35B-A3B", 34.66),
        ("Gemma-4-31B", 30.70),
        ("Gemma-4-26B-A4B", 25.23),
        ("gpt-oss-20b", 20.91),
    ],
)
def test_parameter_counts_at_published_shapes(name, billions):
    shapes = tensor_shapes(Decoder(ModelConfig.from_dict(SHAPES[name]), Placement("bfloat16")))
    assert sum(map(math.prod, shapes.values())) / 1e9 == pytest.approx(billions, abs=0.005)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ("qwen3_5", {"linear_num_value_heads": 5}, "must divide linear_num_value_heads"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 9}, "no full_attention"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 9}, "layer_types has 'sliding"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation is 'gelu'"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters has rope_theta"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 5}, "leaves no full_attention"),
        ("gemma4", {"per_layer_config": {"2": {"sliding_window": 3}}}, "sets sliding_window"),
        ("gpt_oss", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers has 2 entries"),
    ],
)
def test_refusals(case, changes, message):
    with pytest.raises(ValueError, match=message):
        ModelConfig.from_dict(with_text(case, **changes))


@pytest.mark.parametrize("case", quick_or_slow(NEW, "qwen3_5", "gemma4"))
def test_a_teacher_reads_packed_documents_as_if_alone(case):
    model, wanted = golden_model(case), expected(case)
    token_ids = np.concatenate([wanted["input_ids"][0, :13], wanted["input_ids"][1, :11], [0, 0]])
    positions, documents = np.r_[0:13, 0:11, 0:2], np.repeat([0, 1, -1], [13, 11, 2])
    normed, _ = model.hidden_states(
        token_ids[None], positions=positions[None], mask=documents[None]
    )
    alone = np.concatenate([wanted["logits"][0, :13], wanted["logits"][1, :11]])
    assert_close(Teacher.of(model, None).logits(normed)[0, :24], alone)


@pytest.mark.parametrize("case", quick_or_slow(NEW, "qwen3_next", "gpt_oss"))
@pytest.mark.parametrize("on_mesh", [False, True])
def test_new_weights_may_come_as_they_are_stored(case, on_mesh):
    options = {"dtype": "float32", "mesh": square_mesh() if on_mesh else None}
    model = load_model(TARGETS / case, **options)
    random = load_model(TARGETS / case, random_weights=True, **options)
    assert_same_weights(replace_weights(random, tensors_of(case)), model)
    with model.on_devices():
        tensors = jax.jit(lambda model: named_tensors(model.blueprint(), model))(model)
    assert_same_weights(replace_weights(random, tensors), model)


def test_end_tokens_outside_the_text_config_come_first(tmp_path):
    changes = with_text("gemma4", eos_token_id=1) | {"eos_token_id": [1, 106]}
    model = load_model(write_checkpoint(tmp_path, "gemma4", **changes), random_weights=True)
    assert model.info.eos_token_ids == (1, 106)


def test_an_adapter_of_a_multimodal_checkpoint(tmp_path):
    random, merged, factors = np.random.default_rng(0), tensors_of("qwen3_5"), {}
    matrices = [name for name in merged if name.endswith(("q_proj.weight", "in_proj_qkv.weight"))]
    matrices = [name for name in matrices if not name.startswith("mtp.")]
    matrices += [next(name for name, x in merged.items() if ".visual." in name and x.ndim == 2)]
    for name in matrices:
        b, a = (random.normal(0, 0.2, (size, 2)).astype("f4") for size in merged[name].shape)
        stem = f"base_model.model.{name.removesuffix('weight')}"
        factors |= {f"{stem}lora_A.weight": a.T.copy(), f"{stem}lora_B.weight": b}
        merged[name] += b @ a.T
    settings = {"base_model_name_or_path": str(TARGETS / "qwen3_5"), "r": 2, "lora_alpha": 2}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings | {"peft_type": "LORA"}))
    save_file(factors, tmp_path / "adapter_model.safetensors")
    token_ids, engine = expected("qwen3_5")["input_ids"], specjax.load(tmp_path)
    whole = load_model(write_checkpoint(tmp_path / "merged", "qwen3_5", merged))
    assert_close(engine.model(token_ids), whole(token_ids))
    assert len(engine._drafter.members) == 2


@pytest.mark.parametrize("case", quick_or_slow(NEW, "qwen3_5_moe", "gpt_oss"))
def test_every_weight_has_a_gradient(case):
    graph, weights = nnx.split(load_model(TARGETS / case, trainable=True))
    token_ids = expected(case)["input_ids"]
    loss = jax.jit(jax.grad(lambda weights: (nnx.merge(graph, weights)(token_ids) ** 2).mean()))
    for path, gradient in jax.tree.leaves_with_path(loss(weights)):
        assert np.isfinite(gradient).all() and np.any(gradient), path


@pytest.mark.parametrize("case", quick_or_slow(NEW, "qwen3_5", "gemma4"))
@pytest.mark.parametrize("quantize", [None, pytest.param("int8", marks=slow)])
def test_bfloat16_drafts_change_no_token_on_a_cpu(case, quantize):
    model, wanted = load_model(TARGETS / case, dtype="bfloat16", quantize=quantize), expected(case)
    error = np.abs(np.asarray(model(wanted["input_ids"])) - wanted["logits"])
    assert 0 < np.median(error) < 0.08 * wanted["logits"].std()
    settings = {"max_new_tokens": 150, "temperature": 0, "ignore_eos": True}
    plain, drafted = (
        specjax.load(model, "lookup", draft_tokens=count).generate(wanted["input_ids"], **settings)
        for count in (0, 15)
    )
    assert [answer.token_ids for answer in drafted] == [answer.token_ids for answer in plain]
    assert any(drafted[0].from_draft)


@slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", ["qwen3_5_moe", "gemma4", "gpt_oss", "smollm3"])
def test_every_learned_drafter_fits(case, kind):
    model, wanted = golden_model(case), expected(case)
    network = random_network(DrafterConfig.for_target(model.config, kind, num_layers=1), model)
    engine = specjax.load(model, load_learned(network), draft_tokens=20, max_length=999)
    answers = engine.generate(wanted["input_ids"], max_new_tokens=24, temperature=0)
    assert [answer.token_ids for answer in answers] == wanted["greedy"].tolist()


@pytest.mark.parametrize(
    ("case", "drafter"),
    [
        ("qwen3_5", {"start_from": str(TARGETS / "qwen3_5")}),
        pytest.param(
            "qwen3_5_moe", {"kind": "dflash", "num_layers": 1, "block_size": 4}, marks=slow
        ),
        pytest.param("gemma4", {"kind": "eagle3"}, marks=slow),
        pytest.param("gpt_oss", {"kind": "eagle3"}, marks=slow),
    ],
)
def test_a_drafter_learns_such_a_target(case, drafter, tmp_path):
    wanted, data = expected(case), tmp_path / "rows.jsonl"
    texts = np.c_[wanted["input_ids"], wanted["greedy"]].tolist()
    rows = ({"input_ids": text, "loss_mask": [0] * 24 + [1] * 24} for text in texts)
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"data": [str(data)], "steps": 300, "output": tmp_path / "run"}
    result = train({"target": str(TARGETS / case), "drafter": drafter, **settings})
    assert result.tokens_per_step >= 2.5
