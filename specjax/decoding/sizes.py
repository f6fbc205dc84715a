"""An engine's sizes: what was asked for, what fits, and the shapes that steps are compiled for."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args

from specjax.attention import PAGE_SIZE
from specjax.attention.cache import BACK_ENDS
from specjax.attention.paged_xla import BLOCK_SLOTS
from specjax.attention.ragged import MAX_TREE_SLOTS
from specjax.decoding.cache_memory import default_cache_bytes
from specjax.decoding.cache_plan import CacheCosts, Demand
from specjax.drafters import Members, Mixture, StateSizes
from specjax.hardware import branches_are_free, hardware
from specjax.models import Decoder
from specjax.models.replicas import agree, count_replicas
from specjax.sampling import Rule, SamplingNeeds

_SHORTEST_HISTORY = 2048
_FEWEST_BLOCKS = 4
_CPU_CHUNK, _CHUNK = 128, 2048  # A CPU's arithmetic is already saturated by a few tokens.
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
        for name, known in (("verifier", get_args(Rule)), ("attention", tuple(BACK_ENDS))):
            if (value := getattr(self, name)) not in (None, *known):
                raise ValueError(f"{name} is {value!r:.80}; use None or one of {known}.")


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
    counts_blocks: bool = False
    """Whether attention's work is static, so that a step is compiled for its rows' total length."""
    back_ends: frozenset[str] = frozenset()
    cache_bytes: int = 0
    chunk: int = _CPU_CHUNK
    """The most prompt tokens of a step."""
    window_pages: int = 0
    """Of the pool for layers with a window, or 0 if they use the main pool."""
    window_reach: int = 0
    """How many tokens before a row's position stay in that pool."""
    row_window_pages: int = 0
    state_slots: int = 0

    def row_bucket(self, rows: int) -> int:
        return min(_power_of_four(rows), self.rows)

    def width_bucket(self, length: int) -> int:
        """A history width that lasts for the step in flight and the next."""
        length += 2 * (self.max_drafts + 1)
        width = _SHORTEST_HISTORY * _power_of_four(-(-length // _SHORTEST_HISTORY))
        return min(width, self.max_length)

    def lasting_width(self, length: int) -> int:
        """The width that a text must be sure of: any, unless attention would pay for all of it."""
        return self.width_bucket(length) if self.counts_blocks else self.max_length

    def block_bucket(self, rows: int, blocks: int) -> int:
        if not self.counts_blocks:
            return 0
        most = rows * self.blocks_for(self.pages_for(self.max_length))
        return min(1 << (max(blocks, rows, _FEWEST_BLOCKS) - 1).bit_length(), most)

    def blocks_for(self, pages: int) -> int:
        return -(-pages * self.page_size // BLOCK_SLOTS) if self.counts_blocks else 0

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
    blocks: int = 0
    """The most blocks of slots in all rows together, if attention needs that."""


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
    if wanted > (model.config.rope_limit or wanted):
        raise ValueError(
            f"max_length is {wanted}, but the dynamic RoPE of {model.info.name} ends at "
            f"{model.config.rope_limit} positions; use that many or fewer."
        )
    with model.on_devices():
        on_cpu, branches = hardware() == "cpu", branches_are_free()
        most = min(drafter.max_drafts or MAX_TREE_SLOTS, MAX_TREE_SLOTS) if drafter else 0
        if settings.draft_tokens is not None:
            most = min(most, settings.draft_tokens)
        else:
            most, _ = max(tree_sizes(1, most, on_cpu))
        scratch = max(most, drafter.scratch_slots(most)) if drafter else 0
        lookahead = drafter.lookahead if drafter else 1
        reach = (model.config.window or 0) + lookahead
        # With a page for the window's uneven start, and room for drafts or a chunk's uneven end.
        row_window_pages = 1 + _pages(reach + max(scratch + most + 2, PAGE_SIZE - 1))
        demand = Demand(
            rows=-(-(settings.batch_size or 0) // replicas) or (64 if on_cpu else 256),
            row_pages=_pages(wanted + scratch),
            row_window_pages=row_window_pages,
            chunk_pages=_pages(_CPU_CHUNK if on_cpu else _CHUNK),
            least_pages=_pages((settings.max_length or 2) + scratch),
        )
        costs = CacheCosts.of(model, drafter, settings.attention)
        needed = costs.least(demand) * replicas
        budget = settings.cache_bytes or default_cache_bytes(
            model, drafter, "cpu" in costs.back_ends, needed if settings.max_length else 0
        )
    if budget < needed:
        source = "cache_bytes is" if settings.cache_bytes else "free memory allows a cache of"
        raise ValueError(
            f"One request needs {needed:,} bytes of cache, but {source} {budget:,}. "
            "Raise cache_bytes or lower max_length."
        )
    has_xla, plan = "xla" in costs.back_ends, costs.plan(budget // replicas, demand)
    if agree(model.mesh, int(has_xla)) != has_xla:
        raise RuntimeError("The hosts' attention kernels differ; pass attention='xla' on all.")
    return Sizes(
        plan.rows,
        plan.num_pages,
        PAGE_SIZE,
        replicas,
        max_length=min(wanted, plan.num_pages * PAGE_SIZE - scratch),
        max_drafts=most,
        scratch_slots=scratch,
        lookahead=lookahead,
        on_cpu=on_cpu,
        branches=branches,
        counts_blocks=has_xla and not branches,
        back_ends=costs.back_ends,
        cache_bytes=costs.total(plan) * replicas,
        chunk=plan.chunk_pages * PAGE_SIZE,
        window_pages=plan.window_pages,
        window_reach=reach,
        row_window_pages=row_window_pages,
        state_slots=plan.state_slots,
    )


def _pages(slots: int) -> int:
    return -(-slots // PAGE_SIZE)


def _power_of_four(at_least: int) -> int:
    return 4 ** (((at_least - 1).bit_length() + 1) // 2)
