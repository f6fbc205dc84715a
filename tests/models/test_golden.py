"""Every family against the numbers of its reference implementation."""

import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from specjax.attention import RaggedBatch
from specjax.checkpoints import load_model
from tests.models.cases import (
    CASES,
    assert_close,
    config_of,
    expected,
    golden_model,
    write_checkpoint,
)
from tests.support import TARGETS, needs_mosaic

PAGE_TABLE = np.array([[5, 2, 6], [1, 4, 3]], np.int32)


@jax.jit
def read_chunk(model, token_ids, counts, starts, pools):
    batch = RaggedBatch.causal(counts, starts, PAGE_TABLE, len(token_ids))
    normed, tapped, pools = model.forward(token_ids, batch, pools, taps=(1,))
    return model.logits(normed), tapped[0], pools


@pytest.mark.parametrize("case", CASES)
def test_logits_and_hidden_states(case):
    model, wanted = golden_model(case), expected(case)
    logits, hidden = model(wanted["input_ids"], taps=range(model.config.num_layers + 1))
    assert logits.dtype == np.float32
    assert_close(logits, wanted["logits"])
    assert_close(hidden, wanted["hidden_states"])


@pytest.mark.parametrize("case", CASES)
def test_ragged_chunks_over_the_cache(case):
    model, wanted = golden_model(case), expected(case)
    pools = jax.jit(lambda: model.init_cache(7, 8, state_slots=2))()
    shared = {"hunyuan_cla": 2, "gemma4": 2}.get(case, 0)
    assert len(pools) == model.config.num_layers - shared
    starts = np.zeros(2, np.int32)
    for counts in np.int32([[13, 3], [1, 14], [10, 0], [0, 7]]):
        rows = np.repeat([0, 1], counts)
        columns = np.concatenate([np.arange(s, s + n) for s, n in zip(starts, counts)])
        token_ids = np.pad(wanted["input_ids"][rows, columns], (0, 16 - len(rows)))
        logits, hidden, pools = read_chunk(model, token_ids, counts, starts, pools)
        assert_close(np.asarray(logits)[: len(rows)], wanted["logits"][rows, columns])
        assert_close(np.asarray(hidden)[: len(rows)], wanted["hidden_states"][1, rows, columns])
        starts = starts + counts


def test_uneven_experts_and_wider_sharing_agree_with_and_without_a_cache(tmp_path):
    uneven = {"num_experts": [1, 4, 8, 2], "moe_topk": [1, 1, 3, 2], "cla_share_factor": 3}
    widths = {"moe_intermediate_size": [8, 16, 32, 16], "num_shared_expert": [1, 0, 2, 1]}
    folder = write_checkpoint(tmp_path, "hunyuan_cla", **uneven, **widths)
    model, token_ids = load_model(folder, random_weights=True), np.arange(16, dtype=np.int32)
    counts, starts = np.int32([[16, 0], [0, 0]])
    logits, *_ = read_chunk(model, token_ids, counts, starts, model.init_cache(7, 8))
    assert_close(logits, model(token_ids[None])[0])


def test_packed_documents_do_not_see_each_other():
    wanted = expected("mistral")
    token_ids = np.concatenate([wanted["input_ids"][0, :13], wanted["input_ids"][1, :11], [0, 0]])
    positions, documents = np.r_[0:13, 0:11, 0:2], np.repeat([0, 1, -1], [13, 11, 2])
    normed, _ = golden_model("mistral").hidden_states(
        token_ids[None], positions=positions[None], mask=documents[None]
    )
    alone = np.concatenate([wanted["final_hidden"][0, :13], wanted["final_hidden"][1, :11]])
    assert_close(np.asarray(normed)[0, :24], alone)


def test_a_window_applies_only_to_its_layers(tmp_path):
    kinds = ["full_attention", "sliding_attention", "full_attention"]
    options = {"use_sliding_window": True, "sliding_window": 5, "layer_types": kinds}
    model, wanted = load_model(write_checkpoint(tmp_path, "qwen3", **options)), expected("qwen3")
    hidden = np.asarray(model.hidden_states(wanted["input_ids"], taps=(1, 2))[1])
    assert_close(hidden[0], wanted["hidden_states"][1])
    changed = np.abs(hidden[1] - wanted["hidden_states"][2]).max(axis=(0, 2)) > 1e-3
    assert changed.tolist() == [False] * 5 + [True] * 19


@pytest.mark.parametrize(
    ("case", "options", "dtype"),
    [
        ("llama_sharded_bf16", {}, "bfloat16"),
        ("qwen3_yarn", {"dtype": jnp.float16}, "float16"),
        ("hunyuan_v1_moe", {"dtype": "bfloat16", "quantize": "int8"}, "bfloat16"),
    ],
)
def test_narrow_types_stay_near_float32(case, options, dtype):
    model, wanted = load_model(TARGETS / case, **options), expected(case)
    assert model.dtype == dtype
    error = np.abs(np.asarray(model(wanted["input_ids"])) - wanted["logits"])
    # The median, since rounding may send a token to another expert.
    assert 0 < np.median(error) < 0.05 * wanted["logits"].std()


def test_the_model_is_an_nnx_module():
    wanted = expected("llama")
    graph, parameters = nnx.split(golden_model("llama"), nnx.Param)
    logits, _ = nnx.merge(graph, parameters)(wanted["input_ids"], taps=range(4))
    assert_close(logits, wanted["logits"])


@pytest.mark.parametrize(
    ("token_ids", "taps", "message"),
    [
        ([1, 2], (), r"shape \(2,\)"),
        ([[]], (), "pass integers"),
        ([[0.5]], (), "float64"),
        ([[1, 160]], (), "0 to 159"),
        ([[-1]], (), "0 to 159"),
        ([[1]], (4,), "from 0 to 3"),
        ([[1]], 1, "taps is 1"),
    ],
)
def test_bad_calls_are_refused(token_ids, taps, message):
    with pytest.raises(ValueError, match=message):
        golden_model("llama")(token_ids, taps=taps)


@needs_mosaic
@pytest.mark.parametrize("case", ["qwen2", "qwen3"])
def test_a_model_through_hoppers_fused_kernels_matches_xla(case, tmp_path):
    """With biases or QK-norm, at a head size that the kernels take."""
    (tmp_path / "config.json").write_text(json.dumps(config_of(case, head_dim=64)))
    model = load_model(tmp_path, dtype="bfloat16", random_weights=True)
    table = np.array([[1, 0]])

    @partial(jax.jit, static_argnums=1)
    def run(model, implementation):
        cache = model.init_cache(2, implementation=implementation)
        first, _, cache = model.forward(np.arange(5), RaggedBatch.causal([5], [0], table, 5), cache)
        cache = cache[0].move_all(cache, *map(jnp.array, (table, [[3, 4]], [[1, 2]])))
        last, *_ = model.forward(np.arange(1), RaggedBatch.causal([1], [3], table, 1), cache)
        return jnp.concatenate([first, last]).astype("float32")

    np.testing.assert_allclose(run(model, "pallas_gpu"), run(model, "xla"), atol=0.06)
