"""A step that drafts and verifies, at the shapes of Qwen3-8B and its drafters, for an H100."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from specjax.attention import PAGE_SIZE
from specjax.checkpoints import abstract_model
from specjax.drafters import DrafterOptions, as_proposer
from specjax.drafters.learned import DrafterConfig, load_learned
from specjax.drafters.learned.layouts import read_config
from specjax.drafters.learned.loading import NETWORKS
from specjax.models import abstract_weights
from tests.decoding.offline import abstract_step
from tests.h100.harness import compile_for_h100
from tests.h100.test_decode_step import GPU_OPTIONS, check_in_place, pool_bytes, published
from tests.support import shared_file


def draft_and_verify(mesh, target_config, drafter_config, shape, drafts):
    model = abstract_model(target_config, mesh=mesh)
    size = drafter_config.draft_vocab_size
    token_ids = jax.ShapeDtypeStruct((size,), jnp.int32)
    blueprint = NETWORKS[drafter_config.kind](
        drafter_config, token_ids if drafter_config.has_reduced_vocabulary else None
    )
    drafter = load_learned(abstract_weights(blueprint, model.placement), **shape)
    proposer = as_proposer(drafter).bind(model, DrafterOptions(fixed_budget=True))
    pages = pool_bytes(target_config) // (PAGE_SIZE * model.config.num_kv_heads * 128 * 2)
    return abstract_step(model, proposer, rows=1, drafts=drafts, pages=pages)


def drafter_for(kind, layers):
    """The published drafter where there is one, with its taps moved into a shortened target."""
    target = abstract_model(published("Qwen3-8B", None)).config
    if kind in ("eagle3", "dflash"):
        path = shared_file(f"configs/SpecForge-Qwen3-8B-{kind}.json")
        config = read_config(json.loads(path.read_text()), target, None)
    else:
        config = DrafterConfig.for_target(target, kind)
    return config if layers is None else replace(config, taps=tuple(range(len(config.taps))))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "shape", "drafts", "layers"),
    [
        slow("eagle3", {}, 31, 2),
        slow("eagle3", {"depth": 5, "top_k": 1}, 5, None),
        slow("dflash", {}, 15, None),
        slow("multi_layer_eagle", {}, 15, 4),
        slow("dspark", {}, 31, 8),
        slow("dflash2", {}, 31, 8),
    ],
)
def test_one_program_without_the_host_or_a_copy_of_a_cache(kind, shape, drafts, layers):
    target, drafter = published("Qwen3-8B", layers), drafter_for(kind, layers)
    report = compile_for_h100(draft_and_verify, target, drafter, shape, drafts, options=GPU_OPTIONS)
    check_in_place(report)
    pools = 2 * (target["num_hidden_layers"] + drafter.decoder.num_layers)
    assert report.aliased_bytes >= 0.99 * pools * pool_bytes(target)
    assert "callback" not in report.hlo
