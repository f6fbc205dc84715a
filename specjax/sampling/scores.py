"""The target's distribution at every slot of a batch of proposals."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax.sampling.batch import SamplingBatch, TokenHistory
from specjax.sampling.noise import sample_tokens
from specjax.sampling.pipeline import process_logits
from specjax.structures import PAD, SpecDecodeMetadata, SpeculativeProposals, SpeculativeScores


def score_logits(
    logits: Float[Array, "logits vocab"],
    metadata: SpecDecodeMetadata,
    proposals: SpeculativeProposals,
    sampling: SamplingBatch,
    history: TokenHistory,
) -> SpeculativeScores:
    """Scores from the flat logits of a target pass. Under `jit`, unread views cost nothing."""
    slots = jnp.arange(proposals.proposal_token_ids.shape[1] + 1)
    real = slots <= proposals.proposal_lens[:, None]
    padded = logits[metadata.root_logits_indices()[:, None] + jnp.where(real, slots, 0)]
    paths = proposals.paths()
    processed = process_logits(padded, sampling, history, paths)
    positions = history.lengths[:, None] + (paths >= 0).sum(-1)
    logprobs = jnp.where(real[..., None], jax.nn.log_softmax(processed), -jnp.inf)
    return SpeculativeScores(
        probs=jnp.exp(logprobs),
        logprobs=logprobs,
        token_ids=jnp.where(real, sample_tokens(processed, sampling, positions), PAD),
        logits=logits,
        metadata=metadata,
    )
