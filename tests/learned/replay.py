"""Plays a scripted run to a proposer, and gives what one pass over the whole text says instead."""

import jax
import jax.numpy as jnp
import numpy as np

from specjax.attention import RaggedBatch
from specjax.drafters import DraftContext, DrafterOptions, StateSizes, TargetPass
from specjax.drafters.learned import BLOCK_KINDS, load_learned
from specjax.sampling import SamplingBatch, SamplingParams, TokenHistory
from tests.learned.cases import block_outputs, documents, unrolled_logits

ROWS, LENGTH, PAGE_SIZE, PAGES, PASS_SIZE = 3, 36, 4, 14, 24
DEPTH = 3
SHARED = 12
PROMPT_LENGTHS = np.array([11, 4, 14])
# The tokens that each row commits in each pass. Row 0 prefills in chunks, and row 2 starts late on
# row 0's pages. A decoding row that commits fewer than four has had drafts rejected.
COMMITS = np.array([[7, 4, 0], [4, 1, 0], [4, 0, 0], [1, 3, 6], [2, 1, 1], [1, 4, 4], [3, 2, 1]])
REUSED = np.array([0, 0, 8])
SEATS = np.array([3, 0, 1])


class Replay:
    """The target's states are random, since a drafter only reads them."""

    def __init__(self, network, target, top_k, budget, temperature):
        self.network, self.target, self.budget = network, target, budget
        proposer = load_learned(network, depth=DEPTH, top_k=top_k)
        self.proposer = proposer.bind(target, DrafterOptions(attention="xla"))
        random = np.random.default_rng(0)
        self.tokens = random.integers(0, 95, (ROWS, LENGTH), np.int32)
        width = len(network.config.taps) * target.config.hidden_size
        self.features = random.standard_normal((ROWS, LENGTH, width), np.float32)
        for array in (self.tokens, self.features):
            array[2, :SHARED] = array[0, :SHARED]
        self.page_table = random.permutation(ROWS * PAGES).reshape(ROWS, PAGES).astype(np.int32)
        self.page_table[2, :2] = self.page_table[0, :2]
        params = SamplingParams(temperature=temperature).resolve({}, 96, ())
        request = SamplingBatch.for_request(params, prompt_length=1, max_length=LENGTH)
        self.sampling = SamplingBatch.stack([request] * ROWS)

    def rounds(self):
        """Each drafting row's number, its length and its proposals, after every pass."""
        sizes = StateSizes(ROWS + 1, ROWS * PAGES, PAGE_SIZE)
        state = jax.jit(lambda: self.proposer.init_state(sizes))()
        # Traced anew for each replay, since a test may have changed the proposer's code.
        advance = jax.jit(lambda *arguments: _advance(*arguments, self.budget))
        cached = REUSED
        for counts in COMMITS:
            starts, cached = cached, cached + counts
            lengths = np.maximum(cached + 1, PROMPT_LENGTHS)
            drafts = (lengths == cached + 1) & (counts > 0)
            context = self._context(cached, lengths, drafts)
            states = [rows[a:b] for rows, a, b in zip(self.features, starts, cached)]
            flat = np.pad(np.concatenate(states), ((0, PASS_SIZE - counts.sum()), (0, 0)))
            tapped = flat.reshape(PASS_SIZE, len(self.proposer.taps), -1).swapaxes(0, 1)
            proposals, state = advance(self.proposer, state, context, tapped, counts)
            proposals = jax.device_get(proposals)
            assert not proposals.proposal_lens[~drafts].any()
            for row in np.flatnonzero(drafts):
                yield row, lengths[row], jax.tree.map(lambda x, row=row: x[row], proposals)

    def one_pass_logits(self, row, length, path):
        """Over the target's vocabulary, for the token after the row's text and `path`."""
        tokens = np.pad([*self.tokens[row, :length], *path], (0, LENGTH - length - len(path)))
        docs = documents(tokens, self.features[row], len(self.network.config.taps))
        logits, ids = next_logits(self.network, self.target, docs, length, len(path))
        full = np.full(self.target.config.vocab_size, -np.inf, np.float32)
        full[slice(None) if ids is None else np.asarray(ids)] = logits
        return full

    def _context(self, cached, lengths, drafts):
        known = np.where(np.arange(LENGTH) < lengths[:, None], self.tokens, 0)
        return DraftContext(
            target=self.target,
            history=TokenHistory(known, lengths, PROMPT_LENGTHS),
            sampling=self.sampling,
            page_table=self.page_table,
            seats=SEATS,
            cached_lengths=cached,
            max_drafts=drafts * self.budget,
            max_depth=LENGTH - lengths,
        )


def next_logits(network, target, docs, length, depth):
    """The logits of the draft after `depth` others, by the training pass, and their token ids."""
    config = network.config
    if config.kind not in BLOCK_KINDS:
        logits = np.asarray(unrolled_logits(network, target, docs, DEPTH))
        return logits[depth, length - 2], network.draft_token_ids
    outputs = block_outputs(network, target, docs, np.array([length - 1]))
    slot = {name: np.asarray(x)[0, config.first_draft_slot + depth] for name, x in outputs.items()}
    if config.kind != "dflash2":
        return slot["logits"], network.draft_token_ids
    ids = np.argsort(-slot["logits"])[: config.selector_top_k]
    return network.selector_scores(slot["hidden"], slot["previous"], ids, slot["logits"][ids]), ids


def _advance(proposer, state, context, tapped, counts, budget):
    starts = context.cached_lengths - counts
    batch = RaggedBatch.causal(counts, starts, context.page_table, PASS_SIZE)
    unread = dict.fromkeys(TargetPass.__dataclass_fields__)
    # The engine's pass holds the kept tokens in other places.
    known = {"tapped": tapped[:, ::-1], "kept": jnp.arange(PASS_SIZE)[::-1], "kept_batch": batch}
    state = proposer.observe(state, context, TargetPass(**unread | known))
    return proposer.get_spec_proposals(state, context, budget)
