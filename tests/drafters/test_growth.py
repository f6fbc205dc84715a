import heapq
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.drafters.calibration import Calibration, Guesses
from specjax.drafters.growth import Children, Growth, grow, spine_of
from specjax.drafters.trees import Prediction, TreeShape, draft_tree, tree_from_depths
from tests.drafters.cases import context_of, paths_of

CHANCES = np.random.default_rng(0).dirichlet([0.4] * 6, 5)[:, :5].astype(np.float32)


def grow_bigrams(context, growth, chances=CHANCES, spine=()):
    spine = [*spine, *[-1] * (growth.width - 1 - len(spine))]
    spine = spine_of(context, jnp.array([spine] * len(context.seats), jnp.int32))

    def expand(rounds, frontier):
        own = jnp.asarray(chances)[frontier.token_ids]
        return Children(jnp.broadcast_to(jnp.arange(5), own.shape), own, None, None), rounds + 1

    return jax.jit(lambda: grow(context, growth, expand, jnp.int32(0), spine=spine))()


def best_paths(root, count):
    heap, best = [(-1.0, ())], {}
    while len(best) <= count:
        value, path = heapq.heappop(heap)
        best[path] = -value
        for token, chance in enumerate(CHANCES[(root, *path)[-1]]):
            heapq.heappush(heap, (value * chance, (*path, token)))
    return {path: value for path, value in best.items() if path}


def test_growth_finds_each_rows_best_nodes():
    proposals, _ = grow_bigrams(context_of([[0], [1, 3], [2]], [12, 12, 0]), Growth(12, 3, 12))
    assert paths_of(proposals, 0) == pytest.approx(best_paths(0, 12))
    assert paths_of(proposals, 1) == pytest.approx(best_paths(3, 12))
    assert not paths_of(proposals, 2)


@pytest.mark.parametrize("spine", [(0, 0), (4, 1), (2,), (1, 7)])
def test_a_spine_however_wrong_leaves_the_best_nodes(spine):
    proposals, _ = grow_bigrams(context_of([[0]], 12), Growth(12, 3, 12), spine=spine)
    assert paths_of(proposals) == pytest.approx(best_paths(0, 12))


def test_one_round_takes_a_whole_spine():
    chances = 0.9 * np.roll(np.eye(5, dtype=np.float32), 1, axis=1)
    proposals, rounds = grow_bigrams(
        context_of([[0]], 6), Growth(6, 6, 1), chances, [1, 2, 3, 4, 0]
    )
    path = (1, 2, 3, 4, 0, 1)
    assert rounds == 1
    assert paths_of(proposals) == pytest.approx({path[:n]: 0.9**n for n in range(1, 7)})


@pytest.mark.parametrize(("chance", "rounds"), [(0.05, 1), (0.5, 3), (1.0, 8)])
def test_growth_stops_when_a_round_no_longer_pays(chance, rounds):
    chances = np.zeros((5, 5), np.float32)
    chances[:, 0] = chance
    growth = Growth(8, 1, 8, price=0.15)
    assert grow_bigrams(context_of([[0]], 8), growth, chances)[1] == rounds


def test_a_given_shape_is_grown_in_full_and_nodes_see_their_ancestors():
    context, shape = context_of([[5, 6], [7]], 14, vocab_size=4), TreeShape(depth=3, top_k=2)
    logits = jnp.array([2.0, 1.9, 0, 0, 9])  # The target lacks the last id.

    def predict(seen, level):
        batch = level.batch(context.page_table, context.history.lengths - 1)
        ancestors = jax.lax.population_count(batch.tree_bits).sum(-1)
        right = batch.visible_until + ancestors - 1 == batch.positions
        seen += (batch.valid & right).sum()
        return Prediction(jnp.broadcast_to(logits, (*level.frontier.valid.shape, 5))), seen

    root = Prediction(jnp.broadcast_to(logits, (2, 1, 5)))
    proposals, seen = jax.jit(lambda: draft_tree(context, 14, shape, root, predict, 0))()
    full = {path for depth in (1, 2, 3) for path in itertools.product((0, 1), repeat=depth)}
    assert set(paths_of(proposals, 0)) == set(paths_of(proposals, 1)) == full
    assert seen == 2 * (2 + 4)


@pytest.mark.parametrize(
    ("top_k", "paths"), [(1, [(30,), (30, 10)]), (None, [(30,), (30, 10), (30, 20)])]
)
def test_parallel_predictions_over_a_reduced_vocabulary(top_k, paths):
    depths = Prediction(jnp.array([[[0, 0, 9.0], [5, 4.5, 0]]]), jnp.array([10, 20, 30]))
    context, shape = context_of([[1]], 3), TreeShape(top_k=top_k)
    proposals = jax.jit(lambda: tree_from_depths(context, 3, shape, depths))()
    assert list(paths_of(proposals)) == paths
    assert (proposals.proposal_probs is None) == (top_k is None)


def test_a_sampled_chain_of_a_smaller_vocabulary_gives_the_other_ids_no_chance():
    context = context_of([[1]], 2, vocab_size=5, temperature=1.0)
    even = Prediction(jnp.zeros((1, 1, 3)))

    def predict(cache, level):
        return even, cache

    proposals, _ = jax.jit(lambda: draft_tree(context, 2, TreeShape(2, 1), even, predict, 0))()
    np.testing.assert_allclose(proposals.proposal_probs, [[[1 / 3] * 3 + [0] * 2] * 2], atol=1e-6)


@jax.jit
def chance_after(prior, hits):
    """Of a guess that was made once a step, with these outcomes."""
    guess = Guesses.classify(
        jnp.full((1, 1), prior), first=True, sampled=jnp.zeros(1, bool), groups=0
    )

    def step(calibration, hit):
        return calibration.learn(guess, jnp.ones((1, 1), bool), hit.reshape(1, 1)), None

    return jax.lax.scan(step, Calibration.create(), hits)[0].chances(guess)[0, 0]


def test_calibration_is_quick_and_ends_at_the_true_rate():
    assert chance_after(0.6, np.zeros(6, bool)) < 0.1
    assert chance_after(0.1, np.ones(6, bool)) > 0.85
    assert chance_after(0.9, np.arange(400) % 4 == 0) == pytest.approx(0.25, abs=0.02)
    assert chance_after(0.6, np.arange(400) >= 200) > 0.7
