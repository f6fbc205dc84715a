"""Small models, contexts and views of proposals that the drafters' tests share."""

import functools
import json
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file, save_file

import specjax
from specjax.drafters import DraftContext
from specjax.sampling import SamplingBatch, SamplingParams, TokenHistory
from tests.support import TARGETS

LLAMA = TARGETS / "llama"
VOCAB = 160
SETTINGS = {
    "greedy": {"temperature": 0},
    "seeded": {"temperature": 0.9, "seed": 3},
    "penalized": {"temperature": 0.8, "seed": 4, "top_p": 0.9, "frequency_penalty": 0.7},
}


@functools.cache
def target():
    return specjax.load_model(LLAMA)


@functools.cache
def plain():
    return engine(None)


def engine(drafter, **options):
    return specjax.load(target(), drafter, **{"batch_size": 1, "max_length": 256} | options)


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB, length).tolist()


def generate_exactly(speculative, prompts, new_tokens=40, **sampling):
    """The completions, once they are known to be those of plain decoding."""
    sampling |= {"max_new_tokens": new_tokens, "ignore_eos": True}
    found, expected = (each.generate(prompts, **sampling) for each in (speculative, plain()))
    assert [c.token_ids for c in found] == [c.token_ids for c in expected]
    return found


def write_variant(folder, vocab_size=VOCAB, **config):
    """The target with its vocabulary cut or padded. Padding rows would win any argmax."""
    tensors = load_file(LLAMA / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = np.concatenate([tensors[name], 50 * tensors[name]])[:vocab_size]
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((LLAMA / "config.json").read_text()) | config | {"vocab_size": vocab_size}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def context_of(rows, max_drafts, vocab_size=VOCAB, **sampling):
    """A context for drafters that need neither weights nor pages."""
    lengths = jnp.array([len(row) for row in rows])
    tokens = jnp.array([row + [0] * (32 - len(row)) for row in rows])
    params = SamplingParams(**sampling).resolve({}, vocab_size)
    settings = SamplingBatch.for_request(params, prompt_length=1, max_length=999)
    return DraftContext(
        target=SimpleNamespace(config=SimpleNamespace(vocab_size=vocab_size)),
        history=TokenHistory(tokens, lengths, lengths),
        sampling=SamplingBatch.stack([settings] * len(rows)),
        page_table=jnp.zeros((len(rows), 1), jnp.int32),
        seats=jnp.arange(len(rows)),
        cached_lengths=lengths - 1,
        max_drafts=jnp.broadcast_to(jnp.array(max_drafts), lengths.shape),
        max_depth=jnp.full(lengths.shape, 99),
    )


def paths_of(proposals, row=0):
    """Each node's tokens from the root on, mapped to its value, in the proposals' order."""
    ids, parents, values = (
        np.asarray(array)[row, : int(proposals.proposal_lens[row])].tolist()
        for array in (proposals.proposal_token_ids, proposals.parent_slots(), proposals.values)
    )
    paths = [()]
    for token, parent in zip(ids, parents):
        paths.append((*paths[parent], token))
    assert len(set(paths)) == len(paths)
    return dict(zip(paths[1:], values))
