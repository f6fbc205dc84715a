"""Sampling settings, the logits pipeline, and the rules that verify drafts."""

from specjax.sampling.batch import SamplingBatch, SamplingNeeds, TokenHistory
from specjax.sampling.noise import add_noise, gumbel_noise, sample_tokens
from specjax.sampling.params import SamplingParams
from specjax.sampling.pipeline import process_logits, token_logprobs
from specjax.sampling.rejection import block_sample, rejection_sample, verify_chain
from specjax.sampling.scores import score_logits
from specjax.sampling.selection import argmax, top_candidates
from specjax.sampling.verification import Rule, Verdict, verify

__all__ = [
    "Rule",
    "SamplingBatch",
    "SamplingNeeds",
    "SamplingParams",
    "TokenHistory",
    "Verdict",
    "add_noise",
    "argmax",
    "block_sample",
    "gumbel_noise",
    "process_logits",
    "rejection_sample",
    "sample_tokens",
    "score_logits",
    "token_logprobs",
    "top_candidates",
    "verify",
    "verify_chain",
]
