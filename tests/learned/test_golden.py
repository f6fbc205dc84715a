"""The networks give the numbers that the upstream packages compute."""

import numpy as np
import pytest

from tests.learned.cases import (
    BLOCK_CASES,
    EAGLE3_CASES,
    ZLAB_CASES,
    assert_close,
    block_outputs,
    documents,
    golden,
    unrolled_logits,
)


def packed_documents(case):
    expected, settings = case.expected, case.settings
    assert case.network.config.taps == tuple(settings["taps"])
    return documents(
        expected["input_ids"],
        expected["target_features"],
        len(settings["taps"]),
        expected["document_lengths"],
        settings.get("padding", 0),
    )


@pytest.mark.parametrize("name", EAGLE3_CASES)
def test_eagle3_logits_at_every_step(name):
    case = golden(name)
    logits = unrolled_logits(
        case.network, case.target, packed_documents(case), case.settings["ttt_steps"]
    )
    ends = np.cumsum(case.expected["document_lengths"])
    rows = np.delete(np.arange(ends[-1]), ends - 1)
    matched = case.expected["row_in_document"]
    assert_close(np.asarray(logits)[:, rows][matched], case.expected["logits"][matched])
    assert np.isfinite(logits).all()


@pytest.mark.parametrize("name", BLOCK_CASES)
def test_blocks_at_training_anchors(name):
    case = golden(name)
    expected, matched = case.expected, case.expected["slot_mask"].astype(bool)
    outputs = block_outputs(case.network, case.target, packed_documents(case), expected["anchors"])
    for key in outputs.keys() & expected.keys():
        assert_close(np.asarray(outputs[key])[matched], expected[key][matched])
    if "candidate_ids" in expected:
        ids = expected["candidate_ids"]
        logits = np.take_along_axis(np.asarray(outputs["logits"]), ids, axis=-1)
        scores = case.network.selector_scores(outputs["hidden"], outputs["previous"], ids, logits)
        assert_close(np.asarray(scores)[matched], expected["candidate_scores"][matched])


@pytest.mark.parametrize("name", ZLAB_CASES)
def test_blocks_of_each_decoding_round(name):
    case = golden(name)
    expected, config = case.expected, case.network.config
    assert config.taps == tuple(case.settings["taps"])
    docs = documents(expected["output_ids"], expected["target_features"], len(config.taps))
    outputs = block_outputs(case.network, case.target, docs, expected["anchors"])
    whole = expected["block_lengths"] == config.block_size
    for key in ("hidden", "logits"):
        assert_close(np.asarray(outputs[key])[whole, 1:], expected[key][whole])
