"""Drafting step by step through the caches gives the logits of the training pass."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from specjax.drafters.learned import multi_layer_proposer
from tests.learned.cases import network_and_target, slow
from tests.learned.replay import DEPTH, Replay


def worst_chain_error(name):
    replay = Replay(*network_and_target(name), top_k=1, budget=DEPTH, temperature=1.0)
    errors = []
    for row, length, chain in replay.rounds():
        assert chain.proposal_lens == DEPTH and chain.parents is None
        for depth, probs in enumerate(chain.proposal_probs):
            logits = replay.one_pass_logits(row, length, chain.proposal_token_ids[:depth])
            assert probs[chain.proposal_token_ids[depth]] > 0
            tiny = 1e-30
            errors.append(np.abs(np.log(probs + tiny) - np.log(softmax(logits) + tiny)).max())
    assert len(errors) == 16 * DEPTH
    return max(errors)


@pytest.mark.parametrize(
    "name",
    [
        *("eagle3_fc_norm", "three_modules", "dflash_speculators_sliding"),
        *("dspark_rnn", "dflash2_speculators"),
        *slow("eagle3_norms", "one_module", "dflash_zlab_sliding"),
        *slow("dspark_speculators", "dspark_gated", "dflash2_zlab"),
    ],
)
def test_a_sampled_chain_reports_the_distributions_of_one_pass(name):
    assert worst_chain_error(name) < 2e-4


def test_multi_layer_eagle_goes_wrong_without_its_repair(monkeypatch):
    last_rows = multi_layer_proposer._last_rows

    def forget(*arguments):
        metadata = last_rows(*arguments)
        return replace(metadata, cached_len=0 * metadata.cached_len)

    monkeypatch.setattr(multi_layer_proposer, "_last_rows", forget)
    assert worst_chain_error("three_modules") > 0.1


@pytest.mark.parametrize(
    "name",
    [
        *("eagle3_norms", "one_module"),
        *slow("dspark_speculators"),
        *slow("eagle3_fc_norm", "three_modules", "dflash_zlab", "dspark_rnn", "dflash2_zlab"),
    ],
)
def test_each_node_of_a_tree_has_the_best_children_for_its_own_path(name):
    replay = Replay(*network_and_target(name), top_k=3, budget=12, temperature=0)
    branches = 0
    for row, length, tree in replay.rounds():
        assert tree.proposal_lens == 12
        paths = [[]]
        for token, parent in zip(tree.proposal_token_ids, tree.parents):
            paths.append([*paths[parent], token])
        for parent in np.unique(tree.parents):
            children = tree.proposal_token_ids[tree.parents == parent]
            ranked = np.argsort(-replay.one_pass_logits(row, length, paths[parent]))
            # DSpark's confidence may value the first choice below the others.
            allowed = 3 if replay.network.config.enable_confidence_head else len(children)
            assert set(children) <= set(ranked[:allowed])
        depths = [len(paths[parent]) for parent in np.unique(tree.parents)]
        branches += len(depths) - len(set(depths))
    assert branches > 10
