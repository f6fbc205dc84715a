"""The pytrees that pass between proposing, scoring and verifying, with vLLM's field names."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from jaxtyping import Array, ArrayLike, Bool, Float, Int

PAD = -1


def as_python(value: Any) -> Any:
    """NumPy and JAX values as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _shape(value: Any) -> Any:
    return getattr(value, "shape", value)


@register_dataclass
@dataclass(frozen=True, repr=False)
class SpeculativeProposals:
    """Each row's draft tokens: a chain, or a tree if `parents` is given.

    Attributes:
        proposal_token_ids: The drafts, padded with -1.
        proposal_probs: The whole distribution that each draft was sampled from, padded with 0.
            `None` for drafts that were chosen rather than sampled.
        proposal_lens: Drafts per row. If left out, the ids before the first padding are counted.
        no_proposals: A static flag for a batch known to hold no draft.
        parents: The slot that each draft follows: 0 is the row's last committed token (the root),
            and `i + 1` is draft `i`. Parents come before their children. `None` means a chain.
        values: The chance that each draft is accepted, its whole path included, if known.
        notes: Any pytree that the drafter wants back when it observes the target's pass.
    """

    proposal_token_ids: Int[Array, "batch drafts"]
    proposal_probs: Float[Array, "batch drafts vocab"] | None = None
    proposal_lens: Int[Array, " batch"] = None  # type: ignore[assignment]
    no_proposals: bool = field(default=False, metadata={"static": True})
    parents: Int[Array, "batch drafts"] | None = None
    values: Float[Array, "batch drafts"] | None = None
    notes: Any = None

    def __post_init__(self) -> None:
        ids = self.proposal_token_ids
        if self.proposal_lens is None and isinstance(ids, jax.Array | np.ndarray):
            lens = jnp.cumprod(ids >= 0, axis=-1).sum(-1, dtype=jnp.int32)
            object.__setattr__(self, "proposal_lens", lens)

    def __repr__(self) -> str:
        parents = "" if self.parents is None else f", parents={self.parents}"
        return (
            f"SpeculativeProposals(proposal_token_ids={self.proposal_token_ids}, "
            f"proposal_probs={_shape(self.proposal_probs)}, proposal_lens={self.proposal_lens}"
            f"{parents})"
        )

    def valid(self) -> Bool[Array, "batch drafts"]:
        """Which entries are drafts rather than padding."""
        return jnp.arange(self.proposal_token_ids.shape[-1]) < self.proposal_lens[..., None]

    def well_formed(self, vocab_size: int) -> Bool[Array, "batch drafts"]:
        """Which drafts are tokens of the vocabulary, and follow the root or an earlier draft."""
        ids, parents = self.proposal_token_ids, self.parent_slots()
        has_parent = (parents >= 0) & (parents <= jnp.arange(ids.shape[-1]))
        return self.valid() & has_parent & (ids >= 0) & (ids < vocab_size)

    def parent_slots(self) -> Int[Array, "batch drafts"]:
        """`parents`, spelled out for a chain too."""
        if self.parents is not None:
            return self.parents
        shape = self.proposal_token_ids.shape
        return jnp.broadcast_to(jnp.arange(shape[-1], dtype=jnp.int32), shape)

    def ancestors(self) -> Bool[Array, "batch drafts drafts"]:
        """Whether draft `j` lies on the path to draft `i`, itself included, at `[b, i, j]`."""
        shape = self.proposal_token_ids.shape
        nodes = jnp.arange(shape[-1])
        if self.parents is None:
            return jnp.broadcast_to(nodes[:, None] >= nodes, (*shape, shape[-1]))
        is_parent = (self.parents[..., None] == nodes + 1) & (nodes[:, None] > nodes)
        reach = is_parent | (nodes[:, None] == nodes)
        # Each squaring doubles the length of the paths covered.
        for _ in range(max(shape[-1] - 2, 0).bit_length()):
            counts = reach.astype(jnp.float32)
            reach = counts @ counts > 0
        return reach

    def paths(self) -> Int[Array, "batch slots drafts"]:
        """The drafts between the root and each slot, with -1 for the others."""
        paths = jnp.where(self.ancestors(), self.proposal_token_ids[:, None, :], PAD)
        return jnp.pad(paths, ((0, 0), (1, 0), (0, 0)), constant_values=PAD)

    def depths(self) -> Int[Array, "batch drafts"]:
        """Each draft's distance from the root: 1 for the root's children."""
        return self.ancestors().sum(-1, dtype=jnp.int32)

    def select(
        self, keep: Bool[Array, "batch drafts"], size: int | None = None
    ) -> tuple["SpeculativeProposals", Int[Array, "batch size"]]:
        """The first `size` kept drafts, moved to the front, and the old index of each.

        `keep` must hold the ancestors of every draft that it holds. Padding has old index 0.
        """
        size = keep.shape[-1] if size is None else size
        keep = keep & self.valid()
        new_slots = jnp.where(keep, jnp.cumsum(keep, axis=-1, dtype=jnp.int32), 0)
        moves = new_slots[..., None, :] == jnp.arange(1, size + 1)[:, None]
        old = jnp.sum(moves * jnp.arange(keep.shape[-1]), axis=-1, dtype=jnp.int32)
        filled = moves.any(-1)

        def take(array: Any, fill: int) -> Any:
            if array is None:
                return None
            tail = (..., *[None] * (array.ndim - keep.ndim))
            taken = jnp.take_along_axis(array, old[tail], axis=keep.ndim - 1, mode="fill")
            return jnp.where(filled[tail], taken, fill)

        parents = None
        if self.parents is not None:
            with_root = jnp.insert(new_slots, 0, 0, axis=-1)
            parents = jnp.take_along_axis(with_root, take(self.parents, 0), axis=-1)
        selected = SpeculativeProposals(
            proposal_token_ids=take(self.proposal_token_ids, PAD),
            proposal_probs=take(self.proposal_probs, 0),
            proposal_lens=filled.sum(-1, dtype=jnp.int32),
            parents=parents,
            values=take(self.values, 0),
        )
        return selected, old


@register_dataclass
@dataclass(frozen=True)
class SpecDecodeMetadata:
    """Where drafts and their logits sit in a flat batch of tokens.

    A request's last `d + 1` tokens are its root and its `d` drafts, and only they get logits.

    Attributes:
        draft_token_ids: All drafts, request after request.
        num_draft_tokens: `d` for each request. A list is turned into an array.
        cu_num_draft_tokens: The inclusive running sum of `d`.
        cu_num_sampled_tokens: The same of `d + 1`.
        target_logits_indices: Each request's first `d` rows of the gathered logits.
        bonus_logits_indices: Each request's last row of the gathered logits.
        logits_indices: The flat positions of the tokens that get logits.
        max_spec_len: A static bound on `d`; the largest `d` if left out.
    """

    draft_token_ids: Int[Array, " drafts"]
    num_draft_tokens: Int[Array, " batch"]
    cu_num_draft_tokens: Int[Array, " batch"]
    cu_num_sampled_tokens: Int[Array, " batch"]
    target_logits_indices: Int[Array, " drafts"]
    bonus_logits_indices: Int[Array, " batch"]
    logits_indices: Int[Array, " logits"]
    max_spec_len: int = field(default=None, metadata={"static": True})  # type: ignore[assignment]

    def __post_init__(self) -> None:
        counts = self.num_draft_tokens
        if self.max_spec_len is None:
            object.__setattr__(self, "max_spec_len", int(np.max(counts, initial=0)))
            object.__setattr__(self, "num_draft_tokens", jnp.asarray(counts, jnp.int32))

    @classmethod
    def from_counts(
        cls,
        cu_num_scheduled_tokens: ArrayLike | Sequence[int],
        num_draft_tokens: ArrayLike | Sequence[int],
        input_ids: ArrayLike | Sequence[int],
        *,
        max_spec_len: int | None = None,
        num_logits: int | None = None,
    ) -> Self:
        """Index a flat batch. It can be traced if the two static sizes are given.

        Room to spare in `num_logits` is padding: indices there are 0 and draft ids -1.
        """
        if max_spec_len is None:
            max_spec_len = int(np.max(num_draft_tokens, initial=0))
        if num_logits is None:
            num_logits = int(np.sum(num_draft_tokens)) + np.size(num_draft_tokens)
        ends = jnp.asarray(cu_num_scheduled_tokens, jnp.int32)
        counts = jnp.asarray(num_draft_tokens, jnp.int32)
        cu_drafts, cu_sampled = jnp.cumsum(counts), jnp.cumsum(counts + 1)
        logits_indices, _ = _runs_ending_at(ends, cu_sampled, num_logits)
        targets, is_draft = _runs_ending_at(cu_sampled - 1, cu_drafts, num_logits - counts.size)
        drafts = jnp.asarray(input_ids, jnp.int32)[logits_indices[targets + 1]]
        return cls(
            draft_token_ids=jnp.where(is_draft, drafts, PAD),
            num_draft_tokens=counts,
            cu_num_draft_tokens=cu_drafts,
            cu_num_sampled_tokens=cu_sampled,
            target_logits_indices=targets,
            bonus_logits_indices=cu_sampled - 1,
            logits_indices=logits_indices,
            max_spec_len=max_spec_len,
        )

    @classmethod
    def from_drafts(cls, draft_token_ids: Sequence[Sequence[int]]) -> Self:
        """The metadata of a batch that only decodes, from each request's list of drafts."""
        if not all(np.ndim(drafts) == 1 for drafts in draft_token_ids):
            raise ValueError(
                f"draft_token_ids is {draft_token_ids!r:.80}; pass a list of ids for each request."
            )
        counts = np.array([len(drafts) for drafts in draft_token_ids], np.int32)
        input_ids = [token for drafts in draft_token_ids for token in (0, *drafts)]
        return cls.from_counts(np.cumsum(counts + 1), counts, input_ids)

    @classmethod
    def make_dummy(cls, draft_token_ids: Sequence[Sequence[int]], device: Any = None) -> Self:
        """Like `from_drafts`, with the three index arrays all zero."""
        real = cls.from_drafts(draft_token_ids)
        indices = ("target_logits_indices", "bonus_logits_indices", "logits_indices")
        zeros: dict[str, Any] = {name: jnp.zeros_like(getattr(real, name)) for name in indices}
        return jax.device_put(replace(real, **zeros), device)

    def root_logits_indices(self) -> Int[Array, " batch"]:
        """Each request's first row of the gathered logits. Slot `i` is `i` rows further on."""
        return self.cu_num_sampled_tokens - self.num_draft_tokens - 1


def _runs_ending_at(
    ends: Int[Array, " batch"], cu_lengths: Int[Array, " batch"], size: int
) -> tuple[Int[Array, " size"], Bool[Array, " size"]]:
    """Runs of consecutive indices side by side, padded with 0, and which entries are real."""
    flat = jnp.arange(size, dtype=jnp.int32)
    run = jnp.searchsorted(cu_lengths, flat, side="right", method="scan_unrolled")
    real = run < cu_lengths.size
    # A request with no token in this pass still gets a row, which must be in range.
    return jnp.where(real, jnp.maximum(flat + (ends - cu_lengths)[run], 0), 0), real


@register_dataclass
@dataclass(frozen=True, repr=False)
class SpeculativeScores:
    """What the target makes of the proposals. Slot 0 follows the root, and `i + 1` draft `i`.

    Attributes:
        probs: The distribution that plain decoding would sample at each slot, padded with 0.
        logprobs: Its logarithm, padded with -inf.
        token_ids: One sample of it, padded with -1.
        hidden_states: The target's last hidden state at each slot, if asked for.
        prompt_logprobs: Scores of the prompt tokens in this pass, if asked for.
        logits: The target's unprocessed logits, flat and in the order of `metadata`. Verification
            reads only these, so that under `jit` the padded views cost nothing unless used.
        metadata: Where each request's slots sit in `logits`.
    """

    probs: Float[Array, "batch slots vocab"]
    logprobs: Float[Array, "batch slots vocab"]
    token_ids: Int[Array, "batch slots"]
    hidden_states: Float[Array, "batch slots hidden"] | None = None
    prompt_logprobs: Any = None
    logits: Float[Array, "logits vocab"] | None = None
    metadata: SpecDecodeMetadata | None = None

    def __repr__(self) -> str:
        return f"SpeculativeScores(probs={_shape(self.probs)}, token_ids={_shape(self.token_ids)})"


@register_dataclass
@dataclass(frozen=True)
class MultiLayerEagleMetadata:
    """The last tokens of each request that a multi-layer EAGLE drafter reads again next step."""

    cached_len: Int[Array, " batch"] | None = None
    cached_token_ids: Int[Array, "batch layers"] | None = None
    cached_hidden_states: Float[Array, "batch layers hidden"] | None = None
    cached_slot_mappings: Int[Array, "batch layers"] | None = None
    cached_positions: Int[Array, "batch layers"] | None = None

    @classmethod
    def make_dummy(cls, layer_num: int, hidden_size: int, device: Any = None) -> Self:
        """All zeros, for one request."""

        def zeros(*shape: int, dtype: Any = jnp.int32) -> Array:
            return jnp.zeros((1, *shape), dtype, device=device)

        return cls(
            cached_len=zeros(),
            cached_token_ids=zeros(layer_num),
            cached_hidden_states=zeros(layer_num, hidden_size, dtype=jnp.float32),
            cached_slot_mappings=zeros(layer_num),
            cached_positions=zeros(layer_num),
        )
