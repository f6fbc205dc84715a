"""LoRA adapters, against peft's logits."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from specjax.checkpoints import Checkpoint, load_model
from specjax.checkpoints.identity import content_digest
from tests.decoding.bigram import EOS, SIZE, path_table, write_model
from tests.models.cases import assert_close, assert_same_weights
from tests.support import ROOT, TARGETS

ADAPTERS = ROOT / "tests/golden/adapters"
WEIGHTS = "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(autouse=True)
def beside_the_base_models(monkeypatch):
    monkeypatch.chdir(ROOT)


def copy_adapter(folder, tensors=None, **changes):
    shutil.copytree(ADAPTERS / "all_linear", folder, dirs_exist_ok=True)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    if tensors is not None:
        save_file(tensors, folder / WEIGHTS)
    return folder


@pytest.mark.parametrize("case", sorted(path.parent.name for path in ADAPTERS.glob(f"*/{WEIGHTS}")))
def test_logits_match_peft(case):
    expected = load_file(ADAPTERS / case / "expected.safetensors")
    logits = load_model(ADAPTERS / case)(expected["input_ids"])
    assert_close(np.asarray(logits)[0, -2:], expected["last_logits"])


def test_an_adapter_applies_to_the_weights_beside_it_or_else_to_those_it_names(tmp_path):
    merged = load_model(ADAPTERS / "all_linear")
    beside = shutil.copytree(TARGETS / "llama", tmp_path / "beside")
    assert_same_weights(load_model(copy_adapter(beside, base_model_name_or_path="./x")), merged)
    (copy_adapter(beside) / "model.safetensors").unlink()
    assert_same_weights(load_model(beside), merged)


def test_an_adapters_own_settings_come_before_its_base_models(tmp_path):
    base = write_model(tmp_path / "base", path_table())
    (base / "generation_config.json").write_text('{"top_k": 3}')
    tensors = {"base_model.model.model.norm.weight": np.ones(SIZE, np.float32)}
    folder = copy_adapter(tmp_path / "adapter", tensors, base_model_name_or_path=str(base))
    info = load_model(folder).info
    assert info.generation_config == {"top_k": 3} and info.tokenizer.has_chat_template
    (folder / "tokenizer_config.json").write_text('{"eos_token": "!", "chat_template": "own"}')
    info = load_model(folder).info
    assert info.eos_token_ids == (EOS, ord("!"))
    assert info.tokenizer.chat_templates == {"default": "own"}


def test_the_content_is_that_of_the_adapter_and_its_base_model(tmp_path):
    base = shutil.copytree(TARGETS / "llama", tmp_path / "base")
    folder = copy_adapter(tmp_path / "adapter", base_model_name_or_path=str(base))
    digests = {content_digest(Checkpoint(folder))}
    paths = [base / "model.safetensors", base / "config.json", base / "generation_config.json"]
    for path in (*paths, folder / WEIGHTS, folder / "adapter_config.json"):
        path.write_bytes(path.read_bytes() + b" ")
        digests.add(content_digest(Checkpoint(folder)))
    assert len(digests) == 6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type to 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type to 'SEQ_CLS'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights to 'pissa'.*merge_and_unload"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"a_later_variant": True}, "a_later_variant"),
        ({"r": 4}, "has the rank 4"),
        ({"use_dora": True}, "use_dora is True"),
        ({"lora_alpha": "3"}, "lora_alpha is '3'"),
        ({"modules_to_save": 3}, "modules_to_save is 3"),
        ({"rank_pattern": {"(": 1}}, "the adapter .*missing \\)"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
        ({"base_model_name_or_path": "./absent"}, "base_model_name_or_path.*absent does not exist"),
        ({"base_model_name_or_path": str(ADAPTERS / "patterns")}, "holds an adapter too"),
        ({"base_model_name_or_path": str(TARGETS / "llama3_rope")}, "but its base model has"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        load_model(copy_adapter(tmp_path, **changes))


@pytest.mark.parametrize(
    ("names", "message"),
    [([], "holds no tensors"), (["lora_A.weight"], "has the factors A "), (["ia3_l"], "ia3_l")],
)
def test_no_tensor_is_left_over(tmp_path, names, message):
    tensors = {f"{QUERY}.{name}": np.ones((2, 32), np.float32) for name in names}
    with pytest.raises(ValueError, match=message):
        load_model(copy_adapter(tmp_path, tensors))


@pytest.mark.parametrize("file", [WEIGHTS, "adapter_config.json"])
def test_half_an_adapter_is_refused(tmp_path, file):
    folder = copy_adapter(shutil.copytree(TARGETS / "llama", tmp_path / "model"))
    (folder / file).unlink()
    with pytest.raises(ValueError, match=f"but no {file}"):
        load_model(folder)
