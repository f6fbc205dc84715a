"""Loading: layouts, rough files, refusals and memory."""

import codecs
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

from specjax import load, models
from specjax.checkpoints import load_model
from tests.models.cases import (
    assert_same_weights,
    config_of,
    fuse_attention,
    fuse_mlps,
    golden_model,
    square_mesh,
    stack_experts,
    tensors_of,
    write_checkpoint,
)
from tests.support import TARGETS

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
KEY = "model.layers.1.self_attn.k_proj.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    return shutil.copytree(TARGETS / "llama_sharded_bf16", tmp_path / "model")


@pytest.mark.parametrize(
    ("case", "rewrite"),
    [
        *((case, stack_experts) for case in ("qwen3_moe", "hunyuan_v1_moe", "hunyuan_cla")),
        *(
            (case, rewrite)
            for case in ("llama", "hunyuan_v1_dense", "hunyuan_v1_moe", "hunyuan_cla")
            for rewrite in (fuse_mlps, fuse_attention)
        ),
    ],
)
def test_other_layouts_give_the_same_model(tmp_path, case, rewrite):
    tensors = rewrite(tensors_of(case))
    assert tensors.keys() != tensors_of(case).keys()
    folder = write_checkpoint(tmp_path, case, tensors)
    model = load_model(folder)
    assert model.config == golden_model(case).config
    assert_same_weights(model, golden_model(case))
    mesh = square_mesh()
    assert_same_weights(load_model(folder, mesh=mesh), load_model(TARGETS / case, mesh=mesh))


def test_a_stored_head_is_used_only_if_it_differs(tmp_path):
    tensors = tensors_of("llama3_rope")
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float32)
    same = write_checkpoint(tmp_path / "a", "llama3_rope", tensors | {HEAD: tensors[EMBEDDING]})
    assert_same_weights(load_model(same), golden_model("llama3_rope"))
    other = write_checkpoint(tmp_path / "b", "llama3_rope", tensors | {HEAD: -tensors[EMBEDDING]})
    model = load_model(other)
    found = models.named_tensors(model.blueprint(), model)
    np.testing.assert_array_equal(found[HEAD], -tensors[EMBEDDING])


def test_multi_token_prediction_modules_are_left_to_the_drafter(tmp_path):
    tensors = tensors_of("llama") | {"model.layers.3.enorm.weight": np.ones(32, np.float32)}
    model = load_model(write_checkpoint(tmp_path, "llama", tensors, num_nextn_predict_layers=1))
    assert_same_weights(model, golden_model("llama"))


def test_generation_settings_and_progress(sharded):
    calls = []
    model = load_model(sharded, progress=lambda *call: calls.append(call))
    settings = json.loads((sharded / "generation_config.json").read_text())
    assert model.info.generation_config == settings
    assert model.info.eos_token_ids == tuple(settings["eos_token_id"])
    assert model.info.tokenizer is None
    total = sum(tensor.nbytes for tensor in tensors_of("llama_sharded_bf16").values())
    assert calls == sorted(calls) and calls[-1] == (total, total)


def test_without_a_stated_type_the_tensors_decide(tmp_path):
    tensors = {name: tensor.astype(np.float16) for name, tensor in tensors_of("llama").items()}
    model = load_model(write_checkpoint(tmp_path, "llama", tensors, dtype=...))
    assert model.dtype == np.float16 and model.info.eos_token_ids == (2,)


def test_byte_order_marks_crlf_a_tilde_and_stray_files(sharded, monkeypatch):
    for path in sharded.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    (sharded / "optimizer.safetensors").write_bytes(b"not part of the model")
    monkeypatch.setenv("HOME", str(sharded.parent))
    assert_same_weights(load_model("~/model", dtype="float32"), golden_model("llama_sharded_bf16"))


def test_the_model_outlives_its_files(tmp_path):
    model = load_model(write_checkpoint(tmp_path, "llama"))
    weights = tmp_path / "model.safetensors"
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    assert_same_weights(model, golden_model("llama"))


def test_random_weights_need_only_a_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_of("hunyuan_cla")))
    with pytest.raises(ValueError, match="random_weights=True"):
        load_model(tmp_path)
    model = load_model(tmp_path, random_weights=True)
    renamed = (tmp_path / "config.json").rename(tmp_path / "large.json")
    assert_same_weights(load_model(renamed, random_weights=True), model)
    tensors = jax.jit(lambda model: models.named_tensors(model.blueprint(), model))(model)
    assert tensors.keys() == tensors_of("hunyuan_cla").keys()
    assert np.std(np.asarray(tensors[EMBEDDING])) == pytest.approx(32**-0.5, rel=0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({KEY: None}, f"lacks {KEY}"),
        ({"model.extra.weight": np.ones(2, np.float32)}, "has model.extra.weight"),
        ({KEY: np.ones((8, 32), np.float32)}, rf"{KEY}.*\(8, 32\).*\(16, 32\)"),
        ({KEY: np.ones((16, 32), np.int8)}, f"{KEY}.*type I8"),
        ({KEY: np.ones((16, 32), np.int32)}, f"{KEY}.*type int32"),
        ({KEY.replace("k_proj", "qkv_proj"): np.ones((64, 32), np.float32)}, "given twice"),
        ({KEY.replace("k_proj", "qkv_proj"): np.ones((60, 32), np.float32)}, "implies 64 rows"),
    ],
)
def test_wrong_tensors_are_refused_by_name(tmp_path, changes, message):
    tensors = {name: t for name, t in (tensors_of("llama") | changes).items() if t is not None}
    with pytest.raises(ValueError, match=message):
        load_model(write_checkpoint(tmp_path, "llama", tensors))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, {}, "already quantized.*awq"),
        ({"model_type": "gpt2"}, {}, "config.json: model_type is 'gpt2'"),
        ({"eos_token_id": "2"}, {}, "eos_token_id"),
        ({}, {"dtype": "int8"}, "dtype is 'int8'; use one of bfloat16"),
        ({}, {"dtype": "bf16"}, "dtype is 'bf16'"),
        ({}, {"quantize": "int4"}, "quantize is 'int4'"),
    ],
)
def test_unsupported_settings_are_refused(tmp_path, changes, options, message):
    with pytest.raises(ValueError, match=message):
        load_model(write_checkpoint(tmp_path, "llama", **changes), **options)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model-00002-of-00003.safetensors", lambda data: data[:-7], "00002-of.*truncated"),
        ("model-00002-of-00003.safetensors", lambda data: b"version https://git-lfs", "damaged"),
        ("model-00003-of-00003.safetensors", None, "00003-of.*missing"),
        ("config.json", None, "has no config.json"),
        ("config.json", lambda data: data[:-9], "config.json is not valid JSON"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
        ("config.json", lambda data: data.decode().encode("utf-16"), "UTF-8"),
        (INDEX, lambda data: b"{}", "needs a weight_map"),
        (INDEX, lambda data: data.replace(b'"model-', b'"../model/model-'), "in that folder"),
    ],
)
def test_damaged_files_are_refused(sharded, name, damage, message):
    path = sharded / name
    data = path.read_bytes()
    path.unlink()
    if damage:
        path.write_bytes(damage(data))
    with pytest.raises(ValueError, match=message):
        load_model(sharded)


def test_an_oversized_config_is_refused(tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(1 << 28)
    with pytest.raises(ValueError, match="the limit is 134,217,728"):
        load_model(tmp_path)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(tmp_path, monkeypatch):
    needed = sum(tensor.nbytes for tensor in tensors_of("llama").values())
    monkeypatch.setattr(models, "free_bytes", lambda device: needed - 1)
    (tmp_path / "config.json").write_text(json.dumps(config_of("llama")))
    with pytest.raises(ValueError, match=f"{needed:,} bytes.*bfloat16.*int8.*mesh"):
        load_model(tmp_path)
    load_model(TARGETS / "llama", quantize="int8")


PEAK_MEMORY = """
import sys
from specjax.checkpoints import load_model

def status(key):
    line = next(line for line in open("/proc/self/status") if line.startswith(key))
    return int(line.split()[1]) * 1024

load_model(sys.argv[1])
before = status("VmRSS")
model = load_model(sys.argv[2])
print(status("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_stays_near_the_weights(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16}
    config = models.ModelConfig.from_dict(config_of("llama", **sizes))
    shapes = models.tensor_shapes(models.Decoder(config, models.Placement("float32")))
    tensors = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    write_checkpoint(tmp_path, "llama", tensors, **sizes)
    command = [sys.executable, "-c", PEAK_MEMORY, TARGETS / "llama", tmp_path]
    peak = int(subprocess.run(command, check=True, capture_output=True).stdout)
    assert peak < 1.5 * sum(tensor.nbytes for tensor in tensors.values())


def test_a_tied_checkpoint_may_store_only_its_head(tmp_path):
    tensors = tensors_of("llama3_rope")
    tensors[HEAD] = tensors.pop(EMBEDDING)
    model = load_model(write_checkpoint(tmp_path, "llama3_rope", tensors))
    assert_same_weights(model, golden_model("llama3_rope"))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (load, {"max_model_len": 9}, "load has no setting 'max_model_len'.*'max_length'"),
        (load, {"max_lenght": 9}, "Did you mean 'max_length'"),
        (load, {"tensor_parallel_size": 2}, "Did you mean 'mesh'"),
        (load, {"max_tokens": 9}, "Pass 'max_new_tokens' to generate"),
        (load, {"trust_remote_code": True}, "Leave it out"),
        (load, {"xyz": 1}, "Use model, drafter"),
        (load, {"attention": "xal"}, "attention is 'xal'.*'xla'"),
        (load, {"dtype": "bf16"}, "dtype is 'bf16'"),
        (load_model, {"torch_dtype": "float32"}, "Did you mean 'dtype'"),
        (load_model, {"max_length": 9}, "Pass 'max_length' to specjax.load"),
        (load_model, {"trainable": True, "quantize": "int8"}, "leave out dtype and quantize"),
    ],
)
def test_wrong_keywords_are_refused_before_the_model_is_looked_for(function, options, message):
    with pytest.raises(ValueError, match=message):
        function("./absent", **options)


def test_gradients_need_a_trainable_model():
    def loss(model):
        return model(np.array([[1, 2, 3]])).var()

    packed = load_model(TARGETS / "llama_sharded_bf16")
    for gradient in (nnx.grad(loss), nnx.jit(nnx.grad(loss)), jax.grad(loss, allow_int=True)):
        with pytest.raises(ValueError, match="trainable=True"):
            gradient(packed)
    model = load_model(TARGETS / "llama_sharded_bf16", trainable=True)
    gradients = jax.tree.leaves(nnx.jit(nnx.grad(loss))(model))
    assert len(gradients) == len(jax.tree.leaves(model))
    assert all(each.dtype == np.float32 and np.any(np.asarray(each)) for each in gradients)
