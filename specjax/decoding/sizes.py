"""An engine's sizes: what was asked for, what fits, and the shapes that steps are compiled for."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, get_args

import jax

from specjax.attention import PAGE_SIZE
from specjax.attention.ragged import MAX_TREE_SLOTS
from specjax.drafters import Members, Mixture, StateSizes
from specjax.hardware import branches_are_free, hardware
from specjax.models import Decoder, count_bytes, free_bytes, total_bytes
from specjax.models.replicas import agree, count_replicas
from specjax.models.sharding import axes_size, local_devices, split_axes
from specjax.sampling import Rule, SamplingNeeds

_SHORTEST_HISTORY = 2048
_TPU_PAGE_TABLE_ENTRIES = 1 << 17  # Half of the scalar memory, where the kernel keeps the table.
_RANGES = {
    "max_length": (2, None),
    "batch_size": (1, None),
    "cache_bytes": (1, None),
    "draft_tokens": (0, MAX_TREE_SLOTS),
}


@dataclass(frozen=True)
class EngineSettings:
    """None leaves a choice to the engine."""

    max_length: int | None = None
    batch_size: int | None = None
    cache_bytes: int | None = None
    draft_tokens: int | None = None
    verifier: Rule | None = None
    attention: str | None = None

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name)) is None:
                continue
            is_whole = isinstance(value, Integral) or (isinstance(value, float) and value % 1 == 0)
            if not is_whole or isinstance(value, bool) or not least <= value <= (most or value):
                allowed = f"from {least} to {most}" if most else f"of at least {least}"
                raise ValueError(f"{name} is {value!r:.80}; use None or an integer {allowed}.")
            vars(self)[name] = int(value)
        if self.verifier not in (None, *get_args(Rule)):
            raise ValueError(f"verifier is {self.verifier!r}; use None or one of {get_args(Rule)}.")


@dataclass(frozen=True)
class Sizes(StateSizes):
    """The settings with every choice made. `rows` and `num_pages` are those of one replica."""

    replicas: int
    max_length: int
    max_drafts: int
    scratch_slots: int
    """Slots past a row's length that drafts may fill."""
    lookahead: int
    """Tokens past a reused prefix that a drafter's cache of that prefix depends on."""
    on_cpu: bool
    branches: bool
    """Whether steps decide at run time which sampling stages to skip."""

    def row_bucket(self, rows: int) -> int:
        return min(_power_of_four(rows), self.rows)

    def width_bucket(self, length: int) -> int:
        """A history width that lasts for the step in flight and the next."""
        length += 2 * (self.max_drafts + 1)
        width = _SHORTEST_HISTORY * _power_of_four(-(-length // _SHORTEST_HISTORY))
        return min(width, self.max_length)

    def pages_for(self, length: int) -> int:
        """The pages of a text this long, with room for drafts after it."""
        return -(-(length + self.scratch_slots) // self.page_size)


@dataclass(frozen=True)
class StepShape:
    """All that is static in a step, and so names a compiled program."""

    kind: Literal["decode", "prefill", "propose"]
    rows: int
    reads: int
    """The tokens of the rows' own text that fit: one each, or chunks of prompts."""
    width: int
    """How much of each row's history it sees."""
    needs: SamplingNeeds
    members: Members = ()
    """The drafters that are switched on."""
    drafts: int = 0
    """The most of one row."""
    total_drafts: int = 0


def tree_sizes(rows: int, most_drafts: int, on_cpu: bool) -> list[tuple[int, int]]:
    """The drafts, of a row and in all, among which an adaptive budget chooses.

    One size is enough on a CPU, whose kernels skip padding.
    """
    tokens = [max(32, 2 * rows)]
    if not on_cpu:
        tokens.append(max(2 * tokens[0], min(32 * rows, 256)))
    # A row may take several times its even share, since rows differ in what they can use.
    each = [min(most_drafts, n - rows, max(8, 4 * (n - rows) // rows)) for n in tokens]
    return list(dict.fromkeys((k, min(n - rows, rows * k)) for k, n in zip(each, tokens)))


def size_engine(model: Decoder, drafter: Mixture | None, settings: EngineSettings) -> Sizes:
    replicas = count_replicas(model.mesh)
    wanted = settings.max_length or model.config.max_length
    if wanted > (model.config.rope.max_length or wanted):
        raise ValueError(
            f"max_length is {wanted}, but the dynamic RoPE of {model.info.name} ends at "
            f"{model.config.rope.max_length} positions; use that many or fewer."
        )
    with model.on_devices():
        on_cpu, branches = hardware() == "cpu", branches_are_free()
        most = min(drafter.max_drafts or MAX_TREE_SLOTS, MAX_TREE_SLOTS) if drafter else 0
        if settings.draft_tokens is not None:
            most = min(most, settings.draft_tokens)
        else:
            most, _ = max(tree_sizes(1, most, on_cpu))
        scratch = max(most, drafter.scratch_slots(most)) if drafter else 0
        row_pages = -(-(wanted + scratch) // PAGE_SIZE)
        rows = -(-(settings.batch_size or 0) // replicas) or _default_rows(row_pages)
        page_bytes, lazy = _page_bytes(model, drafter, settings.attention)
        budget = settings.cache_bytes or _default_cache_bytes(model, drafter, lazy)
    num_pages = min(budget // replicas // page_bytes, rows * row_pages)
    max_length = min(wanted, num_pages * PAGE_SIZE - scratch)
    if max_length < (settings.max_length or 2):
        pages = row_pages if settings.max_length else -(-(2 + scratch) // PAGE_SIZE)
        source = "cache_bytes is" if settings.cache_bytes else "free memory allows a cache of"
        raise ValueError(
            f"One request needs {pages * page_bytes * replicas:,} bytes of cache, but {source} "
            f"{budget:,}. Raise cache_bytes or lower max_length."
        )
    lookahead = drafter.lookahead if drafter else 1
    limits = max_length, most, scratch, lookahead
    return Sizes(rows, num_pages, PAGE_SIZE, replicas, *limits, on_cpu, branches)


def _default_rows(row_pages: int) -> int:
    if hardware() == "tpu":
        return min(max(_TPU_PAGE_TABLE_ENTRIES // row_pages, 1), 256)
    return 64 if hardware() == "cpu" else 256


def _page_bytes(model: Decoder, drafter: Mixture | None, attention: str | None) -> tuple[int, bool]:
    """One page's bytes in all caches, and whether memory is only committed when a page is used."""

    def caches(pages: int) -> Any:
        own = drafter.init_state(StateSizes(1, pages, PAGE_SIZE)) if drafter else ()
        return model.init_cache(pages, PAGE_SIZE, attention), own

    one, two = jax.eval_shape(lambda: (caches(1), caches(2)))
    return count_bytes(two) - count_bytes(one), one[0][0].implementation == "cpu"


def _default_cache_bytes(model: Decoder, drafter: Mixture | None, lazy: bool) -> int:
    """A share of what the weights leave of the device, halved until it fits the free memory.

    So it seldom changes between runs, and the programs on disk, which serve one size, are found.
    """
    mesh = model.mesh
    devices = local_devices(mesh)
    total, free = (min(map(measure, devices)) for measure in (total_bytes, free_bytes))
    shards = axes_size(mesh, split_axes(mesh, "heads", model.config.num_kv_heads))
    # The rest is for activations and logits, and on a host for other programs.
    share = 0.6 if hardware() != "cpu" else 1 / 3 if lazy else 1 / 8
    budget = int(share * max(total - count_bytes((model, drafter)) // shards, total // 16))
    while budget > 0.8 * max(free, 0):
        budget //= 2
    return agree(mesh, budget * (1 if hardware() == "cpu" else shards * count_replicas(mesh)))


def _power_of_four(at_least: int) -> int:
    return 4 ** (((at_least - 1).bit_length() + 1) // 2)
