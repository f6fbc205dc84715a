import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.drafters import LookupDrafter, StateSizes
from specjax.drafters.lookup import longest_match
from specjax.drafters.recycling import CANDIDATES, CONTEXTS, SPAN, RecyclingTables
from tests.drafters.cases import (
    SETTINGS,
    context_of,
    engine,
    generate_exactly,
    paths_of,
    prompt,
)
from tests.support import shared_file


@pytest.fixture(scope="module")
def shared_engine():
    return engine("lookup", draft_tokens=10)


@pytest.fixture
def lookup(shared_engine):
    shared_engine.reset()
    return shared_engine


def test_vllm_ngram_vectors():
    for case in json.loads(shared_file("golden/vllm_vectors.json").read_text())["ngram"]["cases"]:
        tokens = case["tokens"]
        suffix = np.array([[tokens[::-1][: case["max_n"]]]])
        length, after = jax.jit(longest_match)(context_of([tokens], 1).history, suffix)
        drafts = tokens[after.item() :][: case["k"]] if length.item() >= case["min_n"] else []
        assert drafts == case["expected"]


def test_a_chain_copies_the_longest_match_and_runs_on_through_a_period():
    rows = [[1, 3, 6, 2, 3, 4, 1, 2, 3], [9, 8, 9], [1, 2, 3], [5]]
    drafter, context = LookupDrafter(depth=5, top_k=1), context_of(rows, 5)
    tables = RecyclingTables.create(16)
    proposals, _ = jax.jit(lambda: drafter.get_spec_proposals(tables, context, 8))()
    expected = [[4, 1, 2, 3, 4], [8, 9, 8, 9, 8], [-1] * 5, [-1] * 5]
    assert proposals.proposal_token_ids.tolist() == expected
    assert proposals.parents is None


def test_tables_blend_what_they_see_and_prefer_kept_tokens():
    suffixes = np.tile(np.arange(SPAN), (2, 1))
    probs = np.eye(1, CANDIDATES, dtype=np.float32).repeat(2, axis=0)

    @jax.jit
    def write(tables, first, second):
        ids = probs * jnp.array([[first], [second]])
        tables = tables.write(suffixes, ids.astype(int), probs, np.ones(2, bool), np.arange(2) == 0)
        return tables, tables.read(np.stack([suffixes[0], suffixes[0] + (suffixes[0] > 1)]))

    tables, _ = write(RecyclingTables.create(16), 5, 6)
    _, (ids, probs) = write(tables, 7, 6)
    assert all(set(row[:3].tolist()) == {5, 7, -1} for row in ids[0])
    np.testing.assert_allclose(probs[0].sum(-1), 1, atol=1e-6)
    assert (ids[1, :, 0] >= 0).tolist() == [max(context) < 2 for context in CONTEXTS]


def test_tables_are_bounded():
    state = jax.eval_shape(lambda: LookupDrafter().init_state(StateSizes(256, 10**6, 64)))
    assert 4 * state.entries.size < 32 * 2**20


@pytest.mark.parametrize("name", SETTINGS)
def test_output_is_unchanged_and_recycling_gains(lookup, name):
    [completion] = generate_exactly(lookup, [prompt(150)], 100, **SETTINGS[name])
    assert completion.stats.tokens_per_step > 1.15


def test_repeated_work_speeds_up_until_a_reset(lookup):
    def accepted_lengths():
        return generate_exactly(lookup, [prompt(10)], 100)[0].stats.accepted_lengths

    first, second = accepted_lengths(), accepted_lengths()
    assert len(second) < min(len(first) / 3, 20)
    lookup.reset()
    assert accepted_lengths() == first


def test_propose_shows_a_long_copy(lookup):
    text = prompt(30)
    paths = paths_of(lookup.propose([text + text[:12]]))
    assert len(paths) == 10
    assert tuple(text[12:16]) in paths
