"""How a cache's memory is divided among pages, the pages of windows, and recurrent states."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax

from specjax.attention import PAGE_SIZE, is_paged
from specjax.drafters import Mixture, StateSizes
from specjax.models import Decoder, count_bytes
from specjax.recurrent import RecurrentState

_LEAST_CHUNK_PAGES = 2
_EFFICIENT_CHUNK_PAGES = 8  # Past the 300 tokens at which arithmetic bounds an H100's products.
_SAVED_STATES = 4  # At least: a conversation's start, and the two ends of its last turn.


class Demand(NamedTuple):
    """What an engine would have if memory were no limit."""

    rows: int
    row_pages: int
    row_window_pages: int
    chunk_pages: int
    least_pages: int
    """Of a row. If a length was asked for, that comes before all else."""


class CachePlan(NamedTuple):
    """Of one replica. Without `window_pages`, layers with a window use the main pool."""

    rows: int
    num_pages: int
    window_pages: int
    state_slots: int
    chunk_pages: int


@dataclass(frozen=True)
class CacheCosts:
    """The bytes of one unit in all caches, and their attention back ends."""

    page: int
    window_page: int
    state_slot: int
    row: int
    """A draft model's recurrent state."""
    back_ends: frozenset[str]

    @classmethod
    def of(cls, model: Decoder, drafter: Mixture | None, attention: str | None) -> Self:
        def caches(pages: int) -> Any:
            own = drafter.init_state(StateSizes(1, pages, PAGE_SIZE)) if drafter else ()
            return model.init_cache(pages, PAGE_SIZE, attention, window_pages=pages), own

        def bytes_of(is_kind: Any, tree: Any) -> int:
            return count_bytes(list(filter(is_kind, jax.tree.leaves(tree, is_leaf=is_kind))))

        def slides(node: Any) -> bool:
            return is_paged(node) and node.slides

        one, two = jax.eval_shape(lambda: (caches(1), caches(2)))
        window_page = bytes_of(slides, two) - bytes_of(slides, one)
        paged = filter(is_paged, jax.tree.leaves(one, is_leaf=is_paged))
        slot, row = (bytes_of(lambda node: isinstance(node, RecurrentState), own) for own in one)
        page = count_bytes(two) - count_bytes(one) - window_page
        return cls(page, window_page, slot, row, frozenset(cache.implementation for cache in paged))

    def total(self, plan: CachePlan) -> int:
        pages = (
            plan.num_pages * self.page + (plan.window_pages or plan.num_pages) * self.window_page
        )
        return pages + plan.state_slots * self.state_slot + plan.rows * self.row

    def least(self, demand: Demand) -> int:
        """The bytes that one request needs."""
        window = min(demand.row_window_pages + _LEAST_CHUNK_PAGES, demand.least_pages)
        return self.total(CachePlan(1, demand.least_pages, window, 2, 0))

    def plan(self, budget: int, demand: Demand) -> CachePlan:
        rows, slots = self._count_states(budget, demand)
        budget -= slots * self.state_slot + rows * self.row
        pairs, most = max(budget, 0) // (self.page + self.window_page), rows * demand.row_pages
        least = demand.row_window_pages + _LEAST_CHUNK_PAGES
        if not self.window_page or min(pairs, demand.row_pages) < least:
            return CachePlan(rows, min(pairs, most), 0, slots, demand.chunk_pages)
        # Short texts need a page of each kind, and one long text many of the main pool's.
        for_one = max(
            min(demand.row_pages * self.page, budget // 2), demand.least_pages * self.page
        )
        # With few rows, a whole chunk would be most of the pool.
        wanted = rows * demand.row_window_pages
        chunk_pages = min(demand.chunk_pages, max(wanted // 2, _EFFICIENT_CHUNK_PAGES))
        wanted += chunk_pages
        window_pages = max(min(wanted, pairs, (budget - for_one) // self.window_page), least)
        budget -= window_pages * self.window_page
        chunk_pages = min(chunk_pages, window_pages - demand.row_window_pages)
        num_pages = min(budget // self.page, most) if self.page else most
        return CachePlan(rows, num_pages, window_pages, slots, chunk_pages)

    def _count_states(self, budget: int, demand: Demand) -> tuple[int, int]:
        """Rows and slots, within half of the memory. A fifth of the slots are for saving."""
        if not (each := self.state_slot + self.row):
            return demand.rows, 0
        room = min(budget // 2, budget - self.least(demand) + each + self.state_slot)
        rows = min(demand.rows, (room - self.state_slot) // (each + self.state_slot // 4))
        rows = max(rows, 1)
        if not self.state_slot:
            return rows, 0
        saved = min((room - rows * each) // self.state_slot, max(_SAVED_STATES, rows // 4))
        return rows, rows + max(saved, 1)
