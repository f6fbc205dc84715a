"""The config, the choice of back end, and what is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.attention import (
    FlashAttentionConfig,
    PagedCache,
    causal_mask,
    create_block_mask,
    flash_attention,
    flex_attention_forward,
)
from tests.attention.flash_cases import FlashCase, tracing_for

X = np.zeros((2, 16, 4, 64), np.float32)
HALF = X.astype(jnp.bfloat16)


def test_presets_are_hashable_and_differ():
    kind = FlashAttentionConfig
    presets = kind.causal(0.5), kind.bidirectional(0.5), kind.long_sequence(0.5)
    assert [(p.is_causal, p.scale) for p in presets] == [(True, 0.5), (False, 0.5), (True, 0.5)]
    assert len({*presets, kind.causal(0.5)}) == 3


@pytest.mark.parametrize(
    "setting", [{"block_size_m": 0}, {"block_size_n": 1.5}, {"dropout": 1}, {"scale": float("nan")}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        FlashAttentionConfig(**setting)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X[0], X, X), {}, r"q has shape \(16, 4, 64\)"),
        ((X, X[:, :0], X), {}, "k has shape .* non-empty"),
        ((X, X, X[:, :8]), {}, "k and v must have the same shape"),
        ((X[:1], X, X), {}, "same batch size"),
        ((X, X[:, :, :3], X[:, :, :3]), {}, "4 heads must be a multiple"),
        ((X, HALF, HALF), {}, "q has dtype float32, k bfloat16"),
        ((X.astype(np.int32),) * 3, {}, "int32"),
        ((X, X, X, "causal"), {}, "FlashAttentionConfig"),
        ((X, X, X, FlashAttentionConfig(dropout=0.1)), {}, "dropout_key"),
        ((X, X, X), {"mask": np.ones((16, 16), bool)}, "ndarray; use a function"),
        ((X, X, X), {"mask": lambda b, h, q, kv: q - kv}, "one boolean"),
        ((X, X, X), {"implementation": "triton"}, "'triton'.*'xla'"),
        ((X, X, X), {"implementation": "cudnn"}, "NVIDIA"),
        ((X.astype(np.float16),) * 3, {"implementation": "pallas_tpu"}, "found float16"),
        ((X, X, X), {"sinks": np.zeros(3)}, r"shape \(3,\).* 4 floats"),
        ((np.tile(HALF, 8),) * 3, {"implementation": "pallas_tpu"}, "up to 256, and found 512"),
        (
            (X, X, X, FlashAttentionConfig(100)),
            {"implementation": "pallas_tpu"},
            "multiples of 128",
        ),
        (
            (X, X, X, FlashAttentionConfig(2048, 2048)),
            {"implementation": "pallas_tpu"},
            r"up to \(",
        ),
    ],
)
def test_bad_input_is_refused(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        flash_attention(*arguments, **options)


def test_a_mask_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"\(3, 1, 16, 16\).*\(2, 4, 16, 16\)"):
        flash_attention(X, X, X, mask=create_block_mask(causal_mask, 3, None, 16, 16))


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the Hopper kernels need jax 0.11.2")
def test_hopper_names_the_types_and_tilings_that_it_can_run():
    with pytest.raises(ValueError, match="bfloat16 or float16, and found float32"):
        flash_attention(X, X, X, implementation="pallas_gpu")
    with pytest.raises(ValueError, match=r"\(128, 128\).*is \(512, 128\)"):
        flash_attention(HALF, HALF, HALF, FlashAttentionConfig(512), implementation="pallas_gpu")
    with pytest.raises(ValueError, match="pages of 64 slots, and found 16"):
        PagedCache.create(4, 16, 2, 64, jnp.bfloat16, implementation="pallas_gpu")


@pytest.mark.parametrize(
    ("device", "dtype", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", "bfloat16", "pallas_gpu"),
        ("NVIDIA H100 80GB HBM3", "float32", "xla"),
        ("NVIDIA A100-SXM4-80GB", "bfloat16", "xla"),
        ("TPU v4", "float32", "pallas_tpu"),
        ("TPU v4", "float16", "xla"),
    ],
)
def test_the_device_and_the_type_pick_the_cache(device, dtype, expected):
    if expected == "pallas_gpu" and jax.__version_info__ < (0, 11, 2):
        expected = "xla"
    with tracing_for(device):
        cache = jax.eval_shape(lambda: PagedCache.create(4, 64, 2, 64, dtype))
    assert cache.implementation == expected


def test_other_gpus_use_cudnn_for_what_it_can_take(monkeypatch):
    monkeypatch.setattr("specjax.attention.backends.has_cudnn_attention", lambda: True)
    calls = []
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda q, *_, **kw: calls.append(kw) or q)
    causal = FlashAttentionConfig.causal(0.5)
    with tracing_for("NVIDIA A100-SXM4-80GB"):
        jax.eval_shape(lambda x: flash_attention(x, x, x, causal), HALF)
        jax.eval_shape(lambda x: flash_attention(x[:, :4], x, x, causal), HALF)
        jax.eval_shape(lambda x: flash_attention(x, x, x, mask=causal_mask), HALF)
        jax.eval_shape(lambda x: flash_attention(x, x, x, causal), X)
        jax.eval_shape(lambda x: flash_attention(x, x, x, sinks=np.zeros(x.shape[2])), HALF)
    assert calls == [{"implementation": "cudnn", "scale": 0.5, "is_causal": True}]


def test_flex_attention_takes_heads_first_and_returns_tokens_first():
    config = FlashAttentionConfig(scale=0.3)
    case = FlashCase(12, 20, heads=4, kv_heads=2, config=config, mask_mod=causal_mask)
    inputs = (x.swapaxes(1, 2) for x in (case.q, case.k, case.v))
    mask = create_block_mask(causal_mask, None, None, 12, 20)
    out, weights = flex_attention_forward(None, *inputs, mask, scaling=0.3, unused=1)
    assert weights is None
    np.testing.assert_allclose(out, jax.jit(case.dense)(case.q, case.k, case.v), atol=1e-5)
