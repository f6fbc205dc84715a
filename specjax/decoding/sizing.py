"""How many rows, pages and tokens an engine gets: what was asked for, or what fits."""

import jax

from specjax.attention import PAGE_SIZE
from specjax.decoding.programs import count_replicas, start_program
from specjax.decoding.replica import Limits
from specjax.decoding.runner import agree
from specjax.decoding.settings import EngineSettings
from specjax.decoding.shapes import MAX_DRAFTS, drafting_shapes
from specjax.decoding.step import State
from specjax.drafters import SpeculativeProposer, StateSizes
from specjax.hardware import hardware
from specjax.models import Decoder, free_bytes
from specjax.models.sharding import axes_size, split_axes, use_mesh


def size_engine(
    model: Decoder, drafter: SpeculativeProposer | None, settings: EngineSettings
) -> tuple[StateSizes, Limits, int | None]:
    """The state's sizes, the requests' limits, and the drafts per row if they are fixed."""
    replicas = count_replicas(model.mesh)
    with use_mesh(model.mesh):
        default_rows = 64 if hardware() == "cpu" else 256
        rows = -(-settings.batch_size // replicas) if settings.batch_size else default_rows
        fixed, most = _draft_counts(drafter, settings.draft_tokens)
        page_bytes, lazy = _page_bytes(model, drafter, settings.attention)
        budget = settings.cache_bytes or _default_cache_bytes(model, lazy)
    scratch = max(most, drafter.scratch_slots(most)) if drafter else 0
    wanted = settings.max_length or model.config.max_length
    if wanted > (model.config.rope.max_length or wanted):
        raise ValueError(
            f"max_length is {wanted}, but the dynamic RoPE of {model.info.name} ends at "
            f"{model.config.rope.max_length} positions; use that many or fewer."
        )
    row_pages = -(-(wanted + scratch) // PAGE_SIZE)
    num_pages = min(budget // replicas // page_bytes, rows * row_pages)
    max_length = min(wanted, num_pages * PAGE_SIZE - scratch)
    if max_length < (settings.max_length or 2):
        pages = row_pages if settings.max_length else -(-(2 + scratch) // PAGE_SIZE)
        source = "cache_bytes is" if settings.cache_bytes else "free memory allows a cache of"
        raise ValueError(
            f"One request needs {pages * page_bytes * replicas:,} bytes of cache, but {source} "
            f"{budget:,}. Raise cache_bytes or lower max_length."
        )
    limits = Limits(max_length, most, scratch, drafter.lookahead if drafter else 1)
    return StateSizes(rows, num_pages, PAGE_SIZE), limits, fixed


def _draft_counts(
    drafter: SpeculativeProposer | None, draft_tokens: int | None
) -> tuple[int | None, int]:
    """The drafts per row if they are fixed, and the most that any step gives a row."""
    if drafter is None:
        return 0, 0
    usable = min(drafter.max_drafts or MAX_DRAFTS, MAX_DRAFTS)
    if draft_tokens is not None:
        return min(draft_tokens, usable), min(draft_tokens, usable)
    return None, max(shape.drafts for shape in drafting_shapes(1, usable))


def _page_bytes(
    model: Decoder, drafter: SpeculativeProposer | None, attention: str | None
) -> tuple[int, bool]:
    """One page's bytes in all caches, and whether memory is only committed when a page is used."""

    def state(pages: int) -> State:
        start = start_program(StateSizes(1, pages, PAGE_SIZE), attention)
        return jax.eval_shape(start, model, drafter, None, ())[0]

    one, two = state(1), state(2)
    sizes = [sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(s)) for s in (one, two)]
    return sizes[1] - sizes[0], one.cache[0].implementation == "cpu"


def _default_cache_bytes(model: Decoder, lazy: bool) -> int:
    mesh = model.mesh
    free = min(map(free_bytes, mesh.local_devices if mesh else jax.local_devices()[:1]))
    if hardware() == "cpu":
        # The host's memory is not the engine's own, unless it can go untouched.
        share = free // 2 if lazy else free // 8
        # Rounded, since programs that are kept on disk serve only a cache of their own size.
        return agree(mesh, 1 << max(share.bit_length() - 1, 0))
    # The rest is left for activations and logits.
    shards = axes_size(mesh, split_axes(mesh, "heads", model.config.num_kv_heads))
    return agree(mesh, int(0.6 * free) * shards * count_replicas(mesh))
