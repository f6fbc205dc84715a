"""How a Hopper kernel over whole sequences reads its schedule and its tables."""

from typing import Any, NamedTuple

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from specjax.attention.hopper import parts
from specjax.attention.hopper.parts import ROWS, Ref
from specjax.attention.pair_rules import Load, Tables, broadcast_index
from specjax.attention.pattern import Schedule, pad_axis


class Sweep(NamedTuple):
    """The tiles of columns that one tile of rows meets, for one batch row and query head."""

    order: Ref
    full: Array
    live: Array
    tables: dict[str, Ref]
    b: Array
    width: int

    @staticmethod
    def of(
        schedule: Schedule, tables: Tables, b: Array, head: Array, tile: Array, width: int
    ) -> "Sweep":
        """Looks the tile up in the kernel's inputs."""
        at = (*broadcast_index(schedule.order.shape, b, head), tile)
        own = {name: x.at[broadcast_index(x.shape, b, head)] for name, x in tables.items()}
        return Sweep(schedule.order.at[at], schedule.full[at], schedule.live[at], own, b, width)

    def sources(self, step: Array, head: Array, **arrays: Ref) -> dict[str, Ref]:
        """What to copy for a step: its part of these arrays, and of the tables by column."""
        columns = self._columns(step)
        vectors = {name: x.at[0, columns] for name, x in self.tables.items() if x.shape[0] == 1}
        return vectors | {name: x.at[self.b, columns, head] for name, x in arrays.items()}

    def loader(self, step: Array, rows: Any, streamed: dict[str, Ref]) -> Load:
        """Reads the tables for a warpgroup's rows at a step, whose buffers are `streamed`."""
        shape = (ROWS, self.width)

        def load(name: str) -> Array:
            table = self.tables[name]
            if table.shape[0] == 1:
                return parts.spread(streamed[name], shape, 1)
            if table.shape[1] == 1:
                return parts.spread(table.at[rows, 0], shape, 0)
            pairs = table.at[rows, self._columns(step)]
            return plgpu.load(pairs, layout=parts.TILE_LAYOUT, optimized=False)

        return load

    def _columns(self, step: Array) -> Any:
        return pl.ds(self.order[step] * self.width, self.width)


def column_buffers(tables: Tables, width: int) -> dict[str, Any]:
    """Shared memory for a step's part of the tables by column.

    Even plain indices come this way: computed ones are hoisted out of the loop, where they take
    so many registers that the kernel spills.
    """
    return {name: plgpu.SMEM((width,), x.dtype) for name, x in tables.items() if x.shape[2] == 1}


def padded(x: Array, block: int) -> Array:
    """`[B, S, H, D]` with whole tiles, and a head size that the tensor cores take."""
    return pad_axis(pad_axis(x, 1, block), 3, parts.HEAD_MULTIPLE)
