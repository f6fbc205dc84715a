"""Engines and checks that the scheduler's tests share."""

from unittest import mock

import numpy as np
import pytest

import specjax

PAGE_BYTES = 64 * 3 * 2 * 2 * 8 * 4
TEXT = np.random.default_rng(0).integers(90, size=2400).tolist()


def load_adaptive(*arguments, **options):
    """An engine that treats its tiny model like a real one: it times, adapts and compiles ahead."""
    with mock.patch("specjax.decoding.engine.TINY_MODEL_BYTES", 0):
        return specjax.load(*arguments, **options)


def runs_alone(model, **options):
    engine = specjax.load(model, None, **options)

    def run(prompt, params):
        engine.reset()
        return engine.generate([prompt], params=params)

    run.engine = engine
    return run


def assert_same(answers, expected):
    assert [a.token_ids for a in answers] == [e.token_ids for e in expected]
    for answer, wanted in zip(answers, expected):
        assert answer.finish_reason == wanted.finish_reason
        assert answer.logprobs == pytest.approx(wanted.logprobs, abs=2e-4)
        assert answer.prompt_logprobs == pytest.approx(wanted.prompt_logprobs, abs=2e-4)
        assert answer.top_logprobs == (
            wanted.top_logprobs and [pytest.approx(top, abs=2e-4) for top in wanted.top_logprobs]
        )


def assert_all_pages_free(engine):
    scheduler = engine._scheduler
    assert not scheduler.run(scheduler.has_work)
    ledgers = *scheduler.seating.pools, *scheduler.seating.windows, *scheduler.seating.states
    assert all(ledger.available == ledger.num_pages for ledger in ledgers)
    assert not any(getattr(scheduler.seating, n).any() for n in ("rows", "blocks", "unread"))
