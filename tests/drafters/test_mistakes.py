"""A drafter's wrong name or malformed drafts are explained."""

from types import SimpleNamespace

import jax.numpy as jnp
import pytest

import specjax
from specjax import SpeculativeProposals
from specjax.drafters.records import has_malformed
from tests.support import TARGETS


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        *((name, "name for that is 'lookup'") for name in ("ngram", "prompt_lookup", "lokup")),
        *((name, "whose config tells its kind") for name in ("EAGLE3", "dflash", "draft_model")),
        *((name, "not supported") for name in ("eagle", "medusa")),
        ("nextn", "modules is 'mtp'"),
        ("none", "pass None"),
        ("my-run", "owner/name"),
    ],
)
def test_a_method_name_is_refused_before_anything_loads(name, advice, monkeypatch):
    monkeypatch.setattr("specjax.drafters.loading.Checkpoint", None)
    with pytest.raises(ValueError, match=advice):
        specjax.load("/no/such/target", drafter=name)


def test_a_folder_may_have_a_methods_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "eagle3").symlink_to(TARGETS / "llama")
    assert isinstance(specjax.load_drafter("eagle3"), specjax.SpeculativeProposer)


class RootIsMinusOne(specjax.SpeculativeProposer):
    def get_spec_proposals(self, state, context, budget):
        rows = len(context.seats), 1
        ids, parents = (jnp.tile(jnp.array(row), rows) for row in ([5, 6, 7, 8], [-1, -1, 0, 1]))
        return SpeculativeProposals(ids, parents=parents), state


def test_dropped_drafts_are_reported_once(caplog):
    engine = specjax.load(TARGETS / "llama", RootIsMinusOne(), draft_tokens=4)
    engine.generate([[1, 2, 3]], max_new_tokens=8, ignore_eos=True)
    assert caplog.text.count("malformed drafts") == 1
    proposals = engine.propose([[1, 2, 3]])
    assert proposals.proposal_token_ids.tolist() == [[7, -1, -1, -1]] and proposals.notes is None
    assert repr(proposals).endswith("proposal_lens=[1], parents=[[0 0 0 0]])")
    assert caplog.text.count("malformed drafts") == 1


@pytest.mark.parametrize(
    ("ids", "parents", "lens", "expected"),
    [
        ([5, 6, -1], [0, 0, -1], None, False),
        ([5, 6, 7], None, [1], False),
        ([5, 96, 7], None, None, True),
        ([5, -1, 7], None, None, True),
        ([5, 6, 7], [0, 2, 0], None, True),
    ],
)
def test_what_counts_as_malformed(ids, parents, lens, expected):
    target = SimpleNamespace(config=SimpleNamespace(vocab_size=96))
    context = SimpleNamespace(target=target, max_drafts=jnp.array([3]))
    proposals = SpeculativeProposals(
        jnp.array([ids]), None, lens and jnp.array(lens), parents=parents and jnp.array([parents])
    )
    assert has_malformed(proposals, context) == expected
