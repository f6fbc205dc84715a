import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import SpeculativeProposals, SpeculativeProposer
from specjax.drafters import DrafterOptions, LookupDrafter, StateSizes, as_proposer, load_drafter
from tests.decoding.bigram import constant_table, write_model
from tests.drafters.cases import (
    LLAMA,
    SETTINGS,
    VOCAB,
    context_of,
    engine,
    generate_exactly,
    paths_of,
    plain,
    prompt,
    target,
    write_variant,
)


class Hostile(SpeculativeProposer):
    """Random ids, parents, lengths and values, in and out of range, and more than its budget."""

    def get_spec_proposals(self, state, context, budget):
        keys = jax.random.split(jax.random.key(context.history.lengths.sum()), 4)
        shape = (len(context.seats), budget + 3)
        proposals = SpeculativeProposals(
            jax.random.randint(keys[0], shape, -20, VOCAB + 20),
            proposal_lens=jax.random.randint(keys[1], shape[:1], -2, 3 * budget),
            parents=jax.random.randint(keys[2], shape, -2, 5),
            values=jax.random.choice(keys[3], jnp.array([jnp.nan, jnp.inf, -1, 0, 0.5, 9]), shape),
        )
        return proposals, state


class Oracle(SpeculativeProposer):
    """Reads its drafts off a text, and counts what it is shown."""

    taps = (2, 0)

    def __init__(self, text, cost=0.0):
        self.text, self.cost, self.labels = jnp.array(text), cost, ["a static list"]

    def init_state(self, sizes):
        return {name: jnp.zeros(sizes.rows, jnp.int32) for name in ("asked", "accepted", "taps")}

    def reset_rows(self, state, rows):
        return jax.tree.map(lambda counts: jnp.where(rows, 0, counts), state)

    def get_spec_proposals(self, state, context, budget):
        ids = self.text[context.history.lengths[:, None] + jnp.arange(4)]
        asked = state["asked"].at[context.seats].add(context.max_drafts > 0)
        return SpeculativeProposals(ids), state | {"asked": asked}

    def observe(self, state, context, seen):
        embedded = (seen.tapped[1] == context.target.embed(seen.token_ids)).all(-1)
        return state | {
            "accepted": state["accepted"].at[context.seats].add(seen.accepted.sum(-1)),
            "taps": state["taps"].at[context.seats].add(embedded[seen.kept[0]]),
        }


def member_states(engine):
    runner = engine._scheduler.runner
    engine._scheduler.run(lambda: None)
    state = jax.tree.structure(runner.programs.abstract_state()).unflatten(runner.state)
    return [{k: int(counts[0]) for k, counts in state.drafter.members[i].items()} for i in (0, 2)]


def always_wrong(tokens, length):
    return jnp.zeros(5, jnp.int32)


@pytest.fixture(scope="module")
def text():
    return (
        prompt(6) + plain().generate([prompt(6)], max_new_tokens=240, ignore_eos=True)[0].token_ids
    )


@pytest.fixture(scope="module")
def crowd(text):
    useless = Oracle([VOCAB - 1] * len(text), cost=0.5)
    return engine(
        [useless, Hostile(), Oracle(text, cost=0.4), always_wrong, "lookup"], draft_tokens=4
    )


def test_the_member_that_is_right_gets_the_budget(crowd):
    crowd.reset()
    [completion] = generate_exactly(crowd, [prompt(6)], 236)
    lengths = completion.stats.accepted_lengths
    assert np.mean(lengths[8:-1]) > 4.8
    useless, oracle = member_states(crowd)
    assert oracle["asked"] >= len(lengths) - 1
    assert oracle["accepted"] >= sum(lengths) - len(lengths) - 2
    assert oracle["taps"] >= len(lengths) + 1
    assert useless["accepted"] == 0


def test_a_member_that_is_switched_off_is_not_even_traced():
    class Untraceable(Hostile):
        cost = 0.5

        def get_spec_proposals(self, state, context, budget):
            raise AssertionError("it was asked")

    mixture = as_proposer([Untraceable(), Oracle([3] * 9, cost=0.1), always_wrong])
    assert mixture.line_ups() == [(0, 1, 2), (1, 2), (0, 2), (2,)]
    state, context = mixture.init_state(StateSizes(1, 1, 64)), context_of([[1]], 4)
    proposals, _ = jax.jit(lambda: mixture.only((1, 2)).get_spec_proposals(state, context, 4))()
    assert {(3,), (0,)} <= set(paths_of(proposals))


def test_a_subclass_of_the_lookup_is_asked_like_any_other_member():
    class Sevens(LookupDrafter):
        def get_spec_proposals(self, state, context, budget):
            return SpeculativeProposals(jnp.full((1, 2), 7)), state

    assert (7, 7) in merged_paths([Sevens(), always_wrong])


@pytest.mark.parametrize("name", SETTINGS)
def test_no_mixture_changes_the_output(crowd, name):
    generate_exactly(crowd, [prompt(20, seed=1)], **SETTINGS[name])


def test_no_lone_proposer_changes_the_output():
    hostile = engine(Hostile(), draft_tokens=12)
    for settings in SETTINGS.values():
        generate_exactly(hostile, [prompt(5)], 100, **settings)


def test_a_function_is_batched_and_sinks_where_it_is_wrong(text):
    def propose(tokens, length):
        return jnp.where(tokens[0] == text[0], jnp.array(text)[length + jnp.arange(3)], 0)

    function = engine(propose)
    [right] = generate_exactly(function, [prompt(6)], 21)
    assert right.stats.accepted_lengths == [4] * 5
    function.reset()
    generate_exactly(function, [[1, 1]], 8)
    paths = paths_of(function.propose([[1, 1]]))
    assert list(paths) == [(0,), (0, 0), (0, 0, 0)]
    assert max(paths.values()) < 0.1


def merged_paths(members, **options):
    mixture = as_proposer(members).bind(target(), DrafterOptions(fixed_budget=True, **options))
    context = context_of([[9, 20, 21, 22, 1, 9]], 8)
    state = jax.jit(lambda: mixture.init_state(StateSizes(1, 1, 64)))()
    return paths_of(jax.jit(lambda: mixture.get_spec_proposals(state, context, 8)[0])())


def test_trees_merge_by_union():
    members = [lambda *_: [7, 8], lambda *_: [7, 9, -1], lambda *_: [3]]
    paths = merged_paths(members)
    assert set(paths) == {(7,), (3,), (7, 8), (7, 9)}
    assert paths[7,] > 3 * paths[3,] and paths[7, 8] == paths[7, 9] > 0
    assert {(20,), *paths} <= set(merged_paths([*members, "lookup"]))
    assert list(merged_paths(members, chains=True)) == [(7,), (7, 8)]


@pytest.mark.slow
@pytest.mark.parametrize("verifier", ["block", None])
def test_a_mixture_keeps_the_distribution(tmp_path, verifier):
    p, q = (0.5, 0.3, 0.2), (0.3, 0.1, 0.6)
    big, small = (write_model(tmp_path / str(x[0]), constant_table(x)) for x in (p, q))
    drafters = [load_drafter(small, depth=3, top_k=1), "lookup"]
    mixed = specjax.load(big, drafters, verifier=verifier, draft_tokens=4, batch_size=16)
    completions = mixed.generate([[0]] * 64, temperature=1.0, max_new_tokens=200)
    tokens = np.array([completion.token_ids for completion in completions])
    pairs = np.bincount((3 * tokens[:, ::2] + tokens[:, 1::2]).ravel()) / (tokens.size / 2)
    np.testing.assert_allclose(pairs, np.outer(p, p).ravel(), atol=0.025)


@pytest.mark.slow
def test_a_model_and_the_lookup_draft_together_on_a_mesh(tmp_path):
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])
    drafters = [write_variant(tmp_path), "lookup"]
    sharded = specjax.load(LLAMA, drafters, mesh=mesh, draft_tokens=4, batch_size=2)
    for completion in generate_exactly(sharded, [prompt(70), prompt(5, seed=1)], 60):
        assert completion.stats.tokens_per_step > 3.5


def test_a_proposer_is_a_pytree_whatever_its_leaves():
    oracle = Oracle([1, 2])
    assert [leaf.tolist() for leaf in jax.tree.leaves(oracle)] == [[1, 2]]
    placeholders = jax.tree.map(lambda _: object(), oracle)
    assert jax.tree.structure(placeholders) == jax.tree.structure(oracle)
    assert jax.jit(lambda proposer: proposer)(oracle).labels == ["a static list"]


class Returns(SpeculativeProposer):
    def __init__(self, result):
        self.result = lambda: result

    def get_spec_proposals(self, state, context, budget):
        return self.result()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (SpeculativeProposals(np.ones((1, 2), int)), "return a pair"),
        ((SpeculativeProposals(np.ones(2, int)), ()), r"proposal_token_ids .* shape \(2,\)"),
        ((SpeculativeProposals(np.ones((1, 2))), ()), "must be int32"),
        ((SpeculativeProposals(np.ones((1, 2), int), np.ones((1, 2, 5))), ()), r"\(1, 2, 160\)"),
    ],
)
def test_malformed_proposals_are_refused(result, message):
    mixture, context = as_proposer(Returns(result)), context_of([[1]], 4)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(
            lambda: mixture.get_spec_proposals(mixture.init_state(StateSizes(1, 1, 64)), context, 4)
        )


@pytest.mark.parametrize(
    ("drafter", "message"),
    [
        ([], "a list of one or more"),
        (3, "drafter is 3"),
        (Hostile, "an instance of SpeculativeProposer"),
        ("./look up", "neither 'lookup' nor a checkpoint"),
        (type("Idle", (SpeculativeProposer,), {})(), "Idle has no get_spec_proposals"),
        (Hostile().replace(taps=(4,)), "taps are 0 to 3"),
        (lambda tokens, length: tokens[0], r"int32 of shape \(\)"),
        (lambda tokens, length: tokens[None, :2], r"shape \(1, 2\)"),
        (lambda tokens, length: tokens[:2] / 2, "float32"),
        (lambda tokens, length: None, "returned None"),
        (lambda tokens, length: [1] if length > 2 else [2], "cannot be traced"),
        (lambda tokens, length: tokens[length - 2 : length], "cannot be traced"),
        (lambda tokens: tokens[:2], "cannot be traced"),
    ],
)
def test_bad_drafters_are_refused(drafter, message):
    with pytest.raises(ValueError, match=message):
        engine(drafter)


def test_bad_shapes_are_refused():
    with pytest.raises(ValueError, match="depth is 0"):
        load_drafter("lookup", depth=0)
    with pytest.raises(ValueError, match=r"top_k=2.*need a chain"):
        engine(load_drafter(LLAMA, top_k=2), verifier="rejection")
