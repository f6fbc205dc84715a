"""Stopping, limits, streaming and sampling, on a model whose distribution each test writes."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import specjax
from specjax import SamplingParams
from tests.decoding.bigram import EOS, SIZE, constant_table, head, path_table, write_model

DRAFTS = 11


class Oracle(specjax.SpeculativeProposer):
    """Drafts the bigram target's greedy chain, whatever its weights have become."""

    def get_spec_proposals(self, state, context, budget):
        history, target = context.history, context.target
        token = history.tokens[jnp.arange(len(history.lengths)), history.lengths - 1]
        following = target.logits(target.embed(jnp.arange(SIZE))).argmax(-1)
        drafts = [token := following[token] for _ in range(budget)]
        return specjax.SpeculativeProposals(jnp.stack(drafts, 1)), state


def always_two(tokens, length):
    return jnp.full(2, 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("bigram"), path_table())


@pytest.fixture(scope="module", params=[Oracle(), always_two], ids=["perfect", "bad"])
def engine(request, folder):
    engine = specjax.load(folder, request.param, draft_tokens=DRAFTS, batch_size=16)
    engine.perfect = isinstance(request.param, Oracle)
    return engine


def follow(engine, table):
    engine.update_weights({"lm_head.weight": head(table)})


def say(engine, text):
    """Makes the model answer ">" with `text`, in which no byte may occur twice."""
    follow(engine, path_table(f">{text}".encode()))


def test_output_ends_at_an_accepted_end_token(engine):
    follow(engine, path_table([1, 4, 5, EOS, 8, 9]))
    [answer] = engine.generate([[1]])
    assert (answer.token_ids, answer.finish_reason) == ([4, 5, EOS], "stop")
    assert answer.text == "".join(engine.stream([1])) == "\4\5"
    assert answer.stats.accepted_lengths == ([2] if engine.perfect else [1, 1])
    [answer] = engine.generate([[1]], ignore_eos=True, max_new_tokens=5)
    assert (answer.token_ids, answer.finish_reason) == ([4, 5, EOS, 8, 9], "length")
    [answer] = engine.generate([[1]], stop_token_ids=[5])
    assert (answer.token_ids, answer.text) == ([4, 5], "\4")


def test_a_rejected_end_token_ends_nothing(engine):
    follow(engine, path_table([1, 4, 5, 6]))
    [answer] = engine.generate([[1]], stop_token_ids=[2])
    assert answer.token_ids == [4, 5, 6, EOS]


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_drafts_do_not_overshoot_the_token_limit(engine, limit):
    follow(engine, path_table([1, 2, 3, 4, 1]))
    [answer] = engine.generate([[1, 2, 3, 4, 1, 2]], max_new_tokens=limit)
    assert (answer.token_ids, answer.finish_reason) == ([3, 4, 1][:limit], "length")


def test_without_a_limit_a_request_runs_to_max_length(engine):
    follow(engine, path_table([1, 2, 3, 4, 1]))
    for length in (100, 255):
        [answer] = engine.generate([[4] * length])
        assert answer.token_ids == ([1, 2, 3, 4] * 64)[: 256 - length]


def test_min_new_tokens_holds_inside_a_run(engine):
    table = path_table([1, 4, EOS])
    table[4, 4] = -1
    follow(engine, table)
    assert engine.generate([[1]], min_new_tokens=5)[0].token_ids == [4] * 5 + [EOS]


@pytest.mark.parametrize(
    ("text", "stop", "kept", "tokens"),
    [
        ("ab\ncdefghijklm", "\n", "ab", 3),
        ("abcdefg", ["fg", "cde"], "ab", 5),
        ("abcdefg", ["bcx", "gh"], "abcdefg", 8),
        ("a😀b漢c", "漢", "a😀b", 9),
        ("a😀b漢c", "😀b", "a", 6),
        ("abc", "a", "", 1),
    ],
)
def test_stop_strings_cut_text_and_stream(engine, text, stop, kept, tokens):
    say(engine, text)
    [answer] = engine.generate(">", stop=stop, logprobs=0)
    assert (answer.text, answer.finish_reason) == (kept, "stop")
    assert len(answer.token_ids) == len(answer.logprobs) == len(answer.pieces) == tokens
    assert sum(answer.stats.accepted_lengths) == tokens - 1
    assert "".join(answer.pieces) == kept
    stream = engine.stream(">", stop=stop)
    assert "".join(stream) == kept
    assert stream.completion.token_ids == answer.token_ids


def test_streaming_never_splits_a_character(engine):
    say(engine, "é😀漢")
    pieces = list(engine.stream(">"))
    assert "".join(pieces) == "é😀漢"
    assert all(pieces)


def test_chat_uses_the_template_and_its_extras(engine):
    follow(engine, path_table(b">ab", b"?cd"))
    messages = [{"role": "user", "content": "x"}]
    [answer] = engine.chat([messages])
    assert (bytes(answer.prompt_token_ids), answer.text) == (b"user: x\n>", "ab")
    extras = {"chat_template_kwargs": {"opener": "?"}}
    assert engine.chat([messages], **extras)[0].text == "cd"
    assert "".join(engine.stream(messages, **extras)) == "cd"


def test_token_ids_may_be_arrays(engine):
    follow(engine, path_table([1, 4, 5]))
    forms = jnp.array([1, 4]), np.array([[1, 4]]), list(jnp.array([1, 4])), [[1, np.int8(4)]]
    for prompts in forms:
        [answer] = engine.generate(prompts)
        assert (answer.prompt_token_ids, answer.token_ids) == ([1, 4], [5, EOS])


def test_a_fixed_budget_reads_prompts_with_one_program(engine):
    follow(engine, path_table([1, 2, 3, 4, 1]))
    engine.generate([[1], [2]], max_new_tokens=3)
    answers = engine.generate([[1], [2] * 200], max_new_tokens=3)
    assert [answer.stats.compile_seconds for answer in answers] == [0, 0]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Decorated(specjax.SpeculativeProposer):
    drafts: jax.Array

    def get_spec_proposals(self, state, context, budget):
        return specjax.SpeculativeProposals(self.drafts[None]), state


@pytest.mark.parametrize(("drafts", "steps"), [([2, 2], [3]), ([], [1, 1, 1])])
def test_a_proposer_may_be_a_dataclass_and_may_propose_nothing(folder, drafts, steps):
    drafter = Decorated(jnp.array(drafts, jnp.int32))
    engine = specjax.load(folder, drafter, draft_tokens=2, max_length=64.0)
    follow(engine, constant_table([0.1, 0.1, 0.8]))
    assert engine.generate([[1]], max_new_tokens=4)[0].stats.accepted_lengths == steps


def test_statistics(engine):
    say(engine, "abcdefghijklmnop")
    [answer] = engine.generate(">")
    stats = answer.stats
    assert stats.accepted_lengths == ([12, 4] if engine.perfect else [1] * 16)
    assert stats.tokens_per_step == 16 / stats.steps
    assert stats.acceptance_by_position == ([1] * 3 + [0.5] * 8 if engine.perfect else [0, 0])
    assert stats.tokens_per_second == 16 / stats.decode_seconds
    assert sum(answer.from_draft) == 16 - stats.steps


def frequencies(engine, **sampling):
    answers = engine.generate([[1]], n=16, max_new_tokens=200, **sampling)
    tokens = np.array([answer.token_ids for answer in answers])
    return np.bincount(tokens.ravel(), minlength=3) / tokens.size


def test_sampling_follows_the_target(engine):
    follow(engine, constant_table([0.5, 0.3, 0.2]))
    np.testing.assert_allclose(
        frequencies(engine, seed=0, temperature=1), [0.5, 0.3, 0.2], atol=0.03
    )


def test_filters_and_bias_reach_every_slot(engine):
    follow(engine, constant_table([0.7, 0.25, 0.05]))
    assert frequencies(engine, min_p=0.2)[2] == 0
    assert frequencies(engine, temperature=1, logit_bias={2: -100, 0: -100}).tolist() == [0, 1, 0]


def test_penalties_count_every_token_of_a_step(engine):
    follow(engine, constant_table(np.exp([0, -1.2, -9])))
    [answer] = engine.generate([[5]], frequency_penalty=0.5, max_new_tokens=7)
    assert answer.token_ids == [0, 0, 0, 1, 0, 1, 0]


def test_rows_keep_their_own_settings(engine):
    follow(engine, constant_table([0.5, 0.3, 0.2]))
    params = [SamplingParams(temperature=t, seed=1, max_new_tokens=20) for t in (0, 0.7, 1) * 2]
    together = engine.generate([[1]] * 6, params=params)
    assert together == [engine.generate([[1]], params=each)[0] for each in params]
    assert together[0].token_ids == [0] * 20
    repeated = engine.generate([[1]] * 6, seed=1, temperature=1, max_new_tokens=20)
    assert len({tuple(answer.token_ids) for answer in repeated}) == 6
    assert repeated[0] == together[2]
    first, second = (engine.generate([[1]], temperature=1, max_new_tokens=40) for _ in range(2))
    assert first != second


def test_non_finite_logits_raise_and_the_engine_goes_on(engine):
    say(engine, "abc")
    embedding = np.eye(SIZE, dtype=np.float32)
    broken = embedding.copy()
    broken[ord("x")] = np.nan
    engine.update_weights({"model.embed_tokens.weight": broken})
    try:
        with pytest.raises(FloatingPointError, match="prompt 1"):
            engine.generate([">", "x>", ">", ">", ">"])
        assert engine.generate(">")[0].text == "abc"
    finally:
        engine.update_weights({"model.embed_tokens.weight": embedding})


@pytest.mark.parametrize(
    ("prompts", "sampling", "message"),
    [
        ([""], {}, "Prompt 0.*empty"),
        ([[1], []], {}, "Prompt 1.*empty"),
        ([[1] * 256], {}, "256 tokens.*max_length 256"),
        (["x" * 10**6], {}, "1,000,000 characters"),
        ([[1, SIZE]], {}, f"holds {SIZE}.*0 to {SIZE - 1}"),
        ([[-1]], {}, "holds -1"),
        ([[1.5]], {}, "holds 1.5"),
        ([None], {}, "None"),
        (None, {}, "prompts is None"),
        ([[{"role": "user", "content": "x"}]], {}, "Engine.chat"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"params": [SamplingParams()] * 2}, "2 entries for 1 prompts"),
        ([[1]], {"params": {"seed": 1}}, "params is"),
        ([[1]], {"chat_template_kwargs": "{}"}, "chat_template_kwargs is '{}'"),
        ([[1]], {"chat_template_kwargs": {"messages": []}}, "holds 'messages'"),
    ],
)
def test_bad_input_is_refused(engine, prompts, sampling, message):
    with pytest.raises(ValueError, match=message):
        engine.generate(prompts, **sampling)


def test_bad_input_is_refused_before_a_stream_starts(engine):
    with pytest.raises(ValueError, match="empty"):
        engine.stream("")
    with pytest.raises(ValueError, match="n is 2"):
        engine.stream(">", n=2)
    with pytest.raises(ValueError, match="list of messages"):
        engine.chat(["Hello"])
    assert engine.generate([]) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft_tokens": 129}, "draft_tokens is 129.*0 to 128"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"max_length": "long"}, "max_length is 'long'"),
        ({"verifier": "typical"}, "verifier is 'typical'"),
        ({"attention": "flash"}, "'flash'"),
        ({"cache_bytes": 100}, "needs 8,192 bytes.*cache_bytes is 100"),
    ],
)
def test_bad_options_are_refused(folder, options, message):
    with pytest.raises(ValueError, match=message):
        specjax.load(folder, **options)


def test_the_default_cache_follows_free_memory_only_when_that_is_short(folder, monkeypatch):
    def pages(free):
        monkeypatch.setattr("specjax.decoding.cache_memory.total_bytes", lambda device: 4_000_000)
        monkeypatch.setattr("specjax.decoding.cache_memory.free_bytes", lambda device: free)
        return specjax.load(folder)._sizes.num_pages

    assert pages(700_000) < pages(1_500_000) == pages(2_100_000) == pages(4_000_000)
