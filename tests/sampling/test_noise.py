import jax
import numpy as np
import pytest

from specjax.sampling import SamplingBatch, add_noise, gumbel_noise, sample_tokens
from tests.sampling.cases import assert_follows, many, settings

SAMPLED = settings(64, temperature=1)


def quantiles(noise, bins):
    return np.minimum(np.exp(-np.exp(-np.asarray(noise, float))) * bins, bins - 1).astype(int)


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["keys", "positions", "tokens"])
def test_noise_is_gumbel_and_independent_between_neighbours(axis):
    noise = gumbel_noise(
        many(SAMPLED, 100), np.arange(100)[None, :, None], np.arange(100)[None, None]
    )
    cells = np.moveaxis(quantiles(noise, 16), axis, 0)
    assert_follows((cells[::2] * 16 + cells[1::2]).ravel(), np.full(256, 1 / 256))
    # The far tail decides whether rare tokens are ever drawn.
    assert_follows(np.ravel(noise > 9).astype(int), [np.exp(-np.exp(-9)), -np.expm1(-np.exp(-9))])


def test_plain_sampling_follows_the_distribution():
    probs = np.append(np.arange(1, 64) ** -1.5, 0)
    probs /= probs.sum()
    with np.errstate(divide="ignore"):
        logits = np.broadcast_to(np.log(probs), (200, 200, 64))
    tokens = jax.jit(sample_tokens)(logits, many(SAMPLED, 200), np.arange(200)[None])
    assert_follows(tokens.ravel(), probs)


def test_noise_at_a_few_tokens_is_the_whole_vocabularys():
    sampling = SamplingBatch.stack([SAMPLED, settings(64)])
    whole = jax.jit(add_noise)(np.zeros((2, 1, 64)), sampling, np.array([[5], [5]]))[:, 0]
    few = gumbel_noise(sampling, np.array([[5]]), np.array([[63, 2]]))
    np.testing.assert_array_equal(few, whole[:, [63, 2]])
    assert whole[0].all() and not whole[1].any()


def test_sampled_drafts_get_new_noise_at_each_step_unless_it_is_shared():
    sampling = SamplingBatch.stack([SAMPLED, settings(64, seed=1, temperature=1)])
    rekey = jax.jit(SamplingBatch.for_sampled_drafts)
    keys = [sampling.key] + [rekey(sampling, np.full(2, length)).key for length in (3, 4)]
    assert [len({tuple(key[row].tolist()) for key in keys}) for row in (0, 1)] == [3, 1]
