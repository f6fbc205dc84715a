"""The chunked form and the CPU's kernel against the recurrence, token by token in float64."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specjax.attention import RaggedBatch
from specjax.attention.layer_state import AcceptedPath, commit
from specjax.recurrent import DeltaNetConfig, DeltaNetWeights, RecurrentState, mix_sequences
from specjax.recurrent.trial import exercise
from tests.support import needs_mosaic

CONFIG = DeltaNetConfig(2, 6, key_dim=16, value_dim=32, conv_taps=4, eps=1e-6)
WIDTH, CHANNELS = sum(CONFIG.widths), sum(CONFIG.conv_widths)
ROWS, NODES, TOKENS = 3, 12, 256
BACK_ENDS = ["xla", pytest.param("cpu", id="on_a_cpu")]

_random = np.random.default_rng(0)
WEIGHTS = DeltaNetWeights(
    _random.normal(0, 0.6, (CHANNELS, 1, 4)).astype(np.float32),
    np.log(np.float32([1e-4, 1e-3, 0.01, 0.1, 1, 12])),
    *(_random.normal(0.5, 0.5, size).astype(np.float32) for size in (6, 32)),
)


def silu(x):
    return x / (1 + np.exp(-x))


def recurrence(joined):
    """The outputs along one text."""
    mixed, z, b, a = np.split(joined.astype(float), np.cumsum([CHANNELS, 192, 6]), axis=1)
    padded = np.pad(mixed, ((3, 0), (0, 0)))
    mixed = silu(sum(padded[tap:][: len(mixed)] * WEIGHTS.conv[:, 0, tap] for tap in range(4)))
    q, k = (mixed[:, start : start + 32].reshape(-1, 2, 16).repeat(3, 1) for start in (0, 32))
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    decay = np.exp(-np.exp(WEIGHTS.log_rate) * np.logaddexp(0, a + WEIGHTS.step_bias))
    state, outputs = np.zeros((6, 16, 32)), np.zeros((len(joined), 6, 32))
    for t, v in enumerate(mixed[:, 64:].reshape(-1, 6, 32)):
        state *= decay[t, :, None, None]
        update = (v - np.einsum("hk,hkv->hv", k[t], state)) / (1 + np.exp(-b[t, :, None]))
        state += k[t, :, :, None] * update[:, None]
        outputs[t] = np.einsum("hk,hkv->hv", q[t] / 4, state)
    outputs *= WEIGHTS.norm_scale / np.sqrt((outputs**2).mean(-1, keepdims=True) + 1e-6)
    return outputs.reshape(-1, 192) * silu(z)


def draw(seed, tokens):
    return np.random.default_rng(seed).standard_normal((tokens, WIDTH), np.float32)


def empty_state(back_end, dtype="float32"):
    state = jax.jit(partial(RecurrentState.create, 6, CONFIG, dtype, implementation=back_end))()
    assert type(state).__name__ == {"xla": "RecurrentState", "cpu": "CpuState"}[back_end]
    return state


@jax.jit
def read_and_commit(state, joined, lengths, trunks, sees, slots, accepted):
    """Each row reads a trunk and then its tree, and keeps the path to the node `accepted`."""
    sizes = sees.any(-1).sum(-1)
    batch = RaggedBatch.causal(trunks + sizes, lengths, jnp.zeros((ROWS, 1)), len(joined))
    nodes = batch.slots - (lengths + trunks)[batch.rows]
    batch = batch.with_tree(lengths + trunks, batch.positions, sees[batch.rows, nodes])
    batch = replace(batch, state_slots=slots)
    mixed, state = state.read(WEIGHTS, joined.astype(state.dtype), batch)
    on_path = sees[jnp.arange(ROWS), accepted] & (accepted >= 0)[:, None]
    path = jnp.argsort(~on_path, stable=True), on_path.sum(-1)
    return mixed, commit([state], AcceptedPath(batch, lengths + trunks, *path, False))[0]


class Texts:
    """Rows that are read through a state, whose every output is kept beside its own path."""

    def __init__(self, back_end, dtype="float32"):
        self.state, self.texts = empty_state(back_end, dtype), [draw(0, 0)] * ROWS
        self.slots = np.arange(ROWS)

    def step(self, rows, inputs, slots=None):
        """A row is a trunk's length, its nodes' parents (-1 for the trunk) and the accepted one."""
        sees, paths, start = np.zeros((ROWS, NODES, NODES), bool), [], 0
        lengths = np.array([len(text) for text in self.texts])
        for row, (trunk, parents, accepted) in enumerate(rows):
            text = np.concatenate([self.texts[row], inputs[start : start + trunk]])
            nodes = inputs[start + trunk :][:NODES]
            paths.append((text, slice(start, start + trunk)))
            for node, parent in enumerate(parents):
                sees[row, node] = (np.arange(NODES) == node) | (sees[row, parent] & (parent >= 0))
                place = start + trunk + node
                paths.append((np.r_[text, nodes[sees[row, node]]], slice(place, place + 1)))
            self.texts[row] = np.r_[text, nodes[sees[row, accepted] & (accepted >= 0)]]
            start += trunk + len(parents)
        trunks, _, accepted = zip(*rows)
        targets = self.slots if slots is None else slots
        arrays = lengths, np.array(trunks), sees, np.c_[self.slots, targets], np.array(accepted)
        mixed, self.state = read_and_commit(self.state, inputs, *arrays)
        self.slots, mixed = targets, np.asarray(mixed, np.float32)
        assert not mixed[start:].any()
        return [(text, mixed[place]) for text, place in paths if place.stop > place.start]


@st.composite
def rows(draw, longest):
    trunk = draw(st.integers(1, longest) | st.just(1))
    parents = [draw(st.integers(-1, node - 1)) for node in range(draw(st.integers(0, NODES)))]
    return trunk, parents, draw(st.integers(-1, len(parents) - 1))


steps = st.tuples(rows(150), rows(3) | st.just((0, [], -1)), rows(65))


@pytest.mark.parametrize("back_end", BACK_ENDS)
@settings(max_examples=25)
@given(st.lists(steps, min_size=2, max_size=3))
def test_trunks_trees_and_commits_equal_the_recurrence(back_end, steps):
    texts = Texts(back_end)
    for seed, step in enumerate(steps):
        for text, found in texts.step(step, draw(seed, TOKENS + NODES)):
            np.testing.assert_allclose(found, recurrence(text)[-len(found) :], atol=3e-4)


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_rows_fork_from_a_slot_that_stays_as_it_is(back_end):
    texts, idle = Texts(back_end), (0, [], -1)
    texts.step([(20, [], -1), idle, idle], draw(0, TOKENS + NODES))
    saved = texts.texts[0]
    for seed in (1, 2):
        texts.texts, texts.slots = [saved] * ROWS, np.zeros(ROWS, int)
        rows = [(1, [-1, -1], 1), (5, [], -1), (70, [], -1)]
        for text, found in texts.step(rows, draw(seed, TOKENS + NODES), np.array([3, 5, 1])):
            np.testing.assert_allclose(found, recurrence(text)[-len(found) :], atol=3e-4)


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_a_drafts_nan_reaches_only_its_descendants(back_end):
    texts, inputs, idle = Texts(back_end), draw(0, TOKENS + NODES), (0, [], -1)
    inputs[2] = np.nan
    found = texts.step([(2, [-1, -1, 0, 1], 3), idle, idle], inputs)
    assert [np.isnan(mixed).any() for _, mixed in found] == [False, True, False, True, False]
    [(text, mixed)] = texts.step([(1, [], -1), idle, idle], draw(1, TOKENS + NODES))
    np.testing.assert_allclose(mixed, recurrence(text)[-1:], atol=3e-4)


def test_on_a_cpu_a_tree_gives_the_bits_of_plain_decoding():
    inputs, idle = draw(0, TOKENS + NODES), (0, [], -1)
    tree, plain = Texts("cpu"), Texts("cpu")
    text, node = tree.step([(9, [-1, -1, 0, 1, 3, 2], 4), idle, idle], inputs)[5]
    for token in text:
        [(_, alone)] = plain.step([(1, [], -1), idle, idle], inputs * 0 + token)
    np.testing.assert_array_equal(node, alone)
    np.testing.assert_array_equal(tree.state.matrices[0], plain.state.matrices[0])


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_bfloat16_does_not_drift_over_8000_tokens(back_end):
    texts, idle, outputs = Texts(back_end, "bfloat16"), (0, [], -1), []
    for seed in range(40):
        inputs = draw(seed, TOKENS + NODES).astype(jnp.bfloat16).astype(np.float32)
        outputs.append(texts.step([(197, [-1, -1, 1, 2], 3), idle, idle], inputs)[0][1])
    exact = recurrence(texts.texts[0]).reshape(40, 200, -1)[:, :197]
    errors = np.linalg.norm(outputs - exact, axis=(1, 2)) / np.linalg.norm(exact, axis=(1, 2))
    assert errors.max() < 0.01 and errors[-5:].mean() < 1.5 * errors[:5].mean()


def test_a_repeated_token_stays_exact():
    """Equal keys with a beta near 1 make the triangular system as hard as it gets."""
    text = np.tile(draw(3, 1), (130, 1))
    text[:, -12:-6] = 9
    found = mix_sequences(CONFIG, WEIGHTS, text[None], None, None)[0]
    np.testing.assert_allclose(found, recurrence(text), atol=3e-4)


def test_packed_documents_start_afresh_and_have_gradients():
    lengths, joined = [64, 1, 2, 100, 13], draw(0, 180)
    documents = np.repeat([4, 0, 4, 1, -1], lengths)[None]
    mix = jax.jit(lambda joined: mix_sequences(CONFIG, WEIGHTS, joined[None], documents, None)[0])
    alone = map(recurrence, np.split(joined, np.cumsum(lengths)[:-1]))
    np.testing.assert_allclose(mix(joined), np.concatenate(list(alone)), atol=3e-4)
    gradient = np.asarray(jax.grad(lambda joined: mix(joined)[166].sum())(joined))
    assert np.isfinite(gradient).all()
    assert np.flatnonzero(gradient.any(axis=1)).tolist() == list(range(67, 167))


@needs_mosaic
def test_hoppers_kernel_agrees_with_the_chunked_form():
    from specjax.recurrent.hopper import HopperState

    config = DeltaNetConfig(1, 2, key_dim=64, value_dim=128, conv_taps=4, eps=1e-6)
    assert (
        type(RecurrentState.create(1, config, "float32", implementation="pallas_gpu"))
        is HopperState
    )
    for found, wanted in zip(exercise(HopperState, config), exercise(RecurrentState, config)):
        np.testing.assert_allclose(found, wanted, atol=1e-4)
