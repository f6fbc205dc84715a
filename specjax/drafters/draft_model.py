"""A smaller language model with the target's tokenizer, as a drafter."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax.tree_util import register_dataclass
from jaxtyping import Array, Bool, Float, Int

from specjax.attention import RaggedBatch
from specjax.checkpoints import Checkpoint, load_model
from specjax.drafters.interface import (
    DraftContext,
    DrafterOptions,
    SpeculativeProposer,
    StateSizes,
    TargetPass,
)
from specjax.drafters.trees import (
    Level,
    Prediction,
    TreeShape,
    draft_tree,
    drafter_quantization,
    pass_cost,
)
from specjax.hardware import hardware, repeat
from specjax.models import Decoder
from specjax.models.decoder import Cache
from specjax.recurrent import GrowingTree, RecurrentState
from specjax.structures import SpeculativeProposals

_NEW = -1
_PASSES_PER_CALL = 2  # At least, as a rule, for a drafter that is worth asking.


@register_dataclass
@dataclass(frozen=True)
class DraftModelState:
    """The model's cache, which may lag behind the target's and catches up when drafts are due."""

    cache: Cache
    read: Int[Array, " seats"]
    """How many of its request's tokens the cache holds; -1 until the request's first step."""
    whole: Bool[Array, " pages"]
    """The pages that are read to their end, and so serve any request that shares them."""
    page_size: int = field(metadata={"static": True})


class DraftModel(SpeculativeProposer):
    """Drafts a best-first tree, or a chain with `top_k=1`, in one pass of the model per round."""

    create_cache: Callable[..., Cache]

    def __init__(
        self, model: Checkpoint | Decoder, *, depth: int | None = None, top_k: int | None = None
    ) -> None:
        self.model: Any = model  # Once bound: a Decoder, or None for the target itself.
        self.shape = TreeShape(depth, top_k)
        self.max_drafts = self.shape.max_drafts

    def bind(self, target: Decoder, options: DrafterOptions) -> "DraftModel":
        model, shape = self.model, self.shape
        if model is None or is_target(model, target):
            # The target is never wrong about itself, so there is nothing to branch on.
            model, shape = None, replace(shape, top_k=shape.top_k or 1)
        else:
            model = _load(model, target, options)
        blueprint, price = (model or target).blueprint(), pass_cost(model or target, target)
        shape = shape.bind(options, price)
        return self.replace(
            model=model,
            create_cache=partial(blueprint.init_cache, implementation=options.attention),
            shape=shape,
            max_drafts=shape.max_drafts,
            cost=price * _PASSES_PER_CALL,
        )

    def scratch_slots(self, budget: int) -> int:
        return self.shape.scratch_slots(budget)

    def init_state(self, sizes: StateSizes) -> DraftModelState:
        cache = self.create_cache(sizes.num_pages, sizes.page_size, state_slots=sizes.rows)
        read, whole = jnp.full(sizes.rows, _NEW), jnp.zeros(sizes.num_pages, bool)
        return DraftModelState(cache, read, whole, sizes.page_size)

    def reset_rows(self, state: DraftModelState, rows: Bool[Array, " seats"]) -> DraftModelState:
        return replace(state, read=jnp.where(rows, _NEW, state.read))

    def observe(
        self, state: DraftModelState, context: DraftContext, seen: TargetPass
    ) -> DraftModelState:
        kept = jnp.diff(seen.kept_batch.row_starts)
        state = _start_requests(state, context, context.cached_lengths - kept, kept > 0)
        model = self.model or context.target
        if seen.prompt_top_ids is not None and seen.drafting:
            prompting = (kept > 0) & seen.is_prompt[seen.batch.row_starts[:-1]]
            wanted = prompting & (context.history.lengths <= _limit(model))
            until = jnp.where(wanted, context.cached_lengths, 0)
            state, _ = _catch_up(model, state, context, until, len(seen.token_ids))
        # A recurrent state cannot be cut back to a prefix, so such a model reads each text anew.
        return state if model.config.is_recurrent else _mark_whole_pages(state, context, kept > 0)

    def get_spec_proposals(
        self, state: DraftModelState, context: DraftContext, budget: int
    ) -> tuple[SpeculativeProposals, DraftModelState]:
        model, lengths = self.model or context.target, context.history.lengths
        # The deepest node is never read, so it may lie just past the model's last position.
        context = context.up_to(_limit(model) + 1)
        drafts = context.max_drafts > 0
        state = _start_requests(state, context, context.cached_lengths, drafts)
        until = jnp.where(drafts, lengths, 0)
        state, roots = _catch_up(model, state, context, until, _catch_up_size(len(lengths), budget))
        context = context.up_to(_limit(model) + 1, ready=state.read[context.seats] == lengths)

        def prediction(logits: Float[Array, "B W V"]) -> Prediction:
            return Prediction(logits, confidence=None if self.model else jnp.ones(logits.shape[:2]))

        def predict(cache: Cache, level: Level) -> tuple[Prediction, Cache]:
            batch = level.batch(context.page_table, lengths - 1)
            token_ids = level.pack(level.frontier.token_ids)
            normed, cache = _forward(model, context, token_ids, batch, cache)
            return prediction(level.unpack(model.logits(normed))), cache

        root = prediction(model.logits(roots)[:, None])
        room = len(lengths), max(self.scratch_slots(budget), 1)
        cache = tuple(
            GrowingTree.on(own, *room) if isinstance(own, RecurrentState) else own
            for own in state.cache
        )
        proposals, cache = draft_tree(context, budget, self.shape, root, predict, cache)
        cache = tuple(own.state if isinstance(own, GrowingTree) else own for own in cache)
        return proposals, replace(state, cache=cache)

    def lags(self, state: DraftModelState, context: DraftContext) -> Bool[Array, ""]:
        wanted = context.up_to(_limit(self.model or context.target) + 1).max_drafts > 0
        behind = wanted & (state.read[context.seats] < context.history.lengths)
        return 2 * behind.sum() > wanted.sum()


def is_target(model: Checkpoint | Decoder, target: Decoder) -> bool:
    if isinstance(model, Decoder):
        return model is target
    folder = target.info.folder
    same_folder = folder is not None and model.folder.samefile(folder)
    return same_folder and model.config == target.info.checkpoint_config


def _load(model: Checkpoint | Decoder, target: Decoder, options: DrafterOptions) -> Decoder:
    if isinstance(model, Checkpoint):
        model = load_model(
            model,
            dtype=target.dtype,
            quantize=drafter_quantization(target),
            mesh=target.mesh,
            random_weights=options.random_weights,
            progress=options.progress,
        )
    elif model.mesh != target.mesh:
        raise ValueError(
            f"the drafter {model.info.name} is on the mesh {model.mesh} and the target on"
            f" {target.mesh}; load both with one mesh"
        )
    _check_tokenizers(model, target)
    return model


def _check_tokenizers(model: Decoder, target: Decoder) -> None:
    """Refuses a model whose ids mean other tokens. Extra ids on either side are only padding."""
    pair = f"the drafter {model.info.name} and the target {target.info.name}"
    remedy = "use a drafter with the target's tokenizer, or 'lookup'"
    if model.info.tokenizer and target.info.tokenizer:
        ours, theirs = (
            {index: token for token, index in side.info.tokenizer.vocabulary().items()}
            for side in (model, target)
        )
        shared = ours.keys() & theirs.keys()
        differing = sorted(index for index in shared if ours[index] != theirs[index])
        # Releases of one family rename a few reserved tokens.
        if len(differing) > len(shared) // 500:
            index = differing[0]
            raise ValueError(
                f"{pair} have different tokenizers, of {len(ours)} and {len(theirs)} tokens: id"
                f" {index} is {ours[index]!r} in one and {theirs[index]!r} in the other; {remedy}"
            )
    sizes = model.config.vocab_size, target.config.vocab_size
    if max(sizes) > 2 * min(sizes):
        raise ValueError(
            f"{pair} have vocabularies of {sizes[0]} and {sizes[1]} tokens, which padding does not"
            f" explain; {remedy}"
        )


def _limit(model: Decoder) -> int:
    return min(model.config.max_length, model.config.rope_limit or model.config.max_length)


def _catch_up_size(rows: int, budget: int) -> int:
    """Tokens per pass: what a step commits as a rule. A CPU gains nothing from more at a time."""
    return max(rows * min(budget + 1, 8), 16 if hardware() == "cpu" else 128)


def _forward(
    model: Decoder,
    context: DraftContext,
    token_ids: Int[Array, " T"],
    batch: RaggedBatch,
    cache: Cache,
) -> tuple[Float[Array, "T H"], Cache]:
    known = jnp.where(token_ids < model.config.vocab_size, token_ids, 0)
    batch = replace(batch, state_slots=jnp.stack([context.seats] * 2, axis=1))
    normed, _, cache = model.forward(known, batch, cache)
    return normed, cache


def _catch_up(
    model: Decoder, state: DraftModelState, context: DraftContext, until: Array, size: int
) -> tuple[DraftModelState, Float[Array, "B H"]]:
    """Reads each row up to length `until`, and gives the state at the last token read.

    An accelerator makes one pass, so a row that lags far takes several steps to catch up.
    """

    def read_more(carry: tuple[Cache, Array, Array]) -> tuple[Cache, Array, Array]:
        cache, read, last = carry
        missing = jnp.maximum(until - read, 0)
        # Those that lack least go first, so that one long text keeps no other row from drafting.
        turns = missing * len(missing) + jnp.arange(len(missing))
        counts = jnp.clip(size - (missing * (turns < turns[:, None])).sum(-1), 0, missing)
        batch = RaggedBatch.causal(counts, read, context.page_table, size)
        token_ids = context.history.tokens[batch.rows, batch.slots]
        normed, cache = _forward(model, context, token_ids, batch, cache)
        last = jnp.where(counts[:, None] > 0, normed[batch.row_starts[1:] - 1], last)
        return cache, read + counts, last

    wanted, before = until > 0, state.read[context.seats]
    # The last token is read even if the cache holds it, for its state.
    again = 0 if model.config.is_recurrent else until - 1
    read = jnp.where(wanted, jnp.where(before < until, before, again), 0)
    last = jnp.zeros((len(until), model.config.hidden_size), model.dtype)
    cache, read, last = repeat(
        lambda carry: (carry[1] < until).any(), read_more, (state.cache, read, last), count=1
    )
    read = state.read.at[context.seats].set(jnp.where(wanted, read, before))
    return replace(state, cache=cache, read=read), last


def _page_ends(state: DraftModelState, context: DraftContext) -> Int[Array, " P"]:
    return state.page_size * jnp.arange(1, context.page_table.shape[1] + 1)


def _start_requests(
    state: DraftModelState, context: DraftContext, reused: Int[Array, " B"], live: Array
) -> DraftModelState:
    """Credits each new request with the whole pages among the tokens that it `reused`."""
    ends, read = _page_ends(state, context), state.read[context.seats]
    usable = state.whole[context.page_table] & (ends <= reused[:, None])
    inherited = jnp.where(usable, ends[-1], ends - ends[0]).min(-1)
    read = jnp.where(live & (read == _NEW), inherited, read)
    return replace(state, read=state.read.at[context.seats].set(read))


def _mark_whole_pages(
    state: DraftModelState, context: DraftContext, live: Bool[Array, " B"]
) -> DraftModelState:
    """Notes how far the live rows' pages are read, whatever was noted for earlier holders."""
    ends, read = _page_ends(state, context), state.read[context.seats]
    in_use = live[:, None] & (ends - ends[0] < context.cached_lengths[:, None])
    nowhere = len(state.whole)
    whole = state.whole.at[jnp.where(in_use, context.page_table, nowhere)].set(False, mode="drop")
    done = jnp.where(in_use & (ends <= read[:, None]), context.page_table, nowhere)
    return replace(state, whole=whole.at[done].set(True, mode="drop"))
