"""A step that drafts and verifies, at the shapes of Qwen3-8B and its drafters, for an H100."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from specjax.checkpoints import abstract_model
from specjax.drafters.learned import DrafterConfig, load_learned
from specjax.drafters.learned.layouts import read_config
from specjax.drafters.learned.loading import NETWORKS
from specjax.models import abstract_weights
from tests.decoding.offline import lower_step
from tests.h100.harness import compile_for_h100
from tests.h100.test_decode_step import CACHE_BYTES, CHAT, check_step, published, slow
from tests.support import shared_file


def draft_and_verify(mesh, target_config, drafter_config, shape, options):
    model = abstract_model(target_config, mesh=mesh)
    size = drafter_config.draft_vocab_size
    token_ids = jax.ShapeDtypeStruct((size,), jnp.int32)
    blueprint = NETWORKS[drafter_config.kind](
        drafter_config, token_ids if drafter_config.has_reduced_vocabulary else None
    )
    drafter = load_learned(abstract_weights(blueprint, model.placement), **shape)
    return lower_step(model, drafter, cache_bytes=CACHE_BYTES, sampling=CHAT, **options)


def drafter_for(kind, layers):
    """The published drafter where there is one, with its taps moved into a shortened target."""
    target = abstract_model(published("Qwen3-8B", None)).config
    if kind in ("eagle3", "dflash"):
        path = shared_file(f"configs/SpecForge-Qwen3-8B-{kind}.json")
        config = read_config(json.loads(path.read_text()), target, None)
    else:
        config = DrafterConfig.for_target(target, kind)
    return config if layers is None else replace(config, taps=tuple(range(len(config.taps))))


@pytest.mark.parametrize(
    ("kind", "shape", "options", "layers"),
    [
        ("eagle3", {}, {}, 2),
        ("dflash", {}, {}, 4),
        slow("eagle3", {}, {"kind": "prefill", "rows": 4}, 2),
        slow("eagle3", {"depth": 5, "top_k": 1}, {"draft_tokens": 5}, None),
        slow("dflash", {}, {"draft_tokens": 15}, None),
        slow("multi_layer_eagle", {}, {}, 4),
        slow("dspark", {}, {}, 8),
        slow("dflash2", {}, {}, 8),
    ],
)
def test_one_program_without_the_host_or_a_copy_of_a_cache(kind, shape, options, layers):
    target, drafter = published("Qwen3-8B", layers), drafter_for(kind, layers)
    report = compile_for_h100(draft_and_verify, target, drafter, shape, options)
    check_step(report, temporary_mib=400)
    assert "callback" not in report.hlo
