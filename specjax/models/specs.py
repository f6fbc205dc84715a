"""Descriptions of weights, which stand in a module until it is given arrays.

A layer's constructor allocates nothing. It returns a *blueprint*: the module with a `WeightSpec`
in the place of each array. `specjax.models.weights` fills a blueprint from a checkpoint, at
random or abstractly, so names, shapes and sharding are each stated once.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
from jax.sharding import Mesh, PartitionSpec

from specjax.models.sharding import Axes, axes_size, split_axes


@dataclass(frozen=True)
class WeightSpec:
    """One array of a module: one or more checkpoint tensors, joined along their first axis."""

    parts: tuple[tuple[str, tuple[int, ...]], ...]
    """The name and shape of each tensor."""
    axes: tuple[str | None, ...] = ()
    """The logical name of each axis of a tensor, from `sharding.RULES`; none replicates it."""
    units: int = 0
    """If set, a split axis consists of so many pieces, such as heads, that each stay whole."""
    sections: tuple[int, ...] = ()
    """The rows of each projection, where a tensor holds several."""
    experts: int = 0
    """If set, the array stacks this many, and the names have `{}` for the expert's number."""
    form: Literal["array", "matrix", "unquantized_matrix"] = "array"
    """A matrix is the weight of a product, and may be packed for its device."""
    init: Literal["normal", "ones", "zeros"] = "normal"
    dtype: str | None = None
    """The stored type, if it is not the model's."""

    @classmethod
    def of(cls, name: str, *shape: int, **options: Any) -> "WeightSpec":
        """The spec of a single tensor."""
        return cls(((name, shape),), **options)

    @property
    def part_rows(self) -> tuple[int, ...]:
        return tuple(shape[0] for _, shape in self.parts)

    @property
    def section_rows(self) -> tuple[int, ...]:
        return self.sections or self.part_rows

    @property
    def shape(self) -> tuple[int, ...]:
        joined = (sum(self.part_rows), *self.parts[0][1][1:])
        return (self.experts, *joined) if self.experts else joined

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """The name and shape of every checkpoint tensor, in the array's order."""
        if not self.experts:
            yield from self.parts
        for expert in range(self.experts):
            yield from ((name.format(expert), shape) for name, shape in self.parts)

    def cut(self, tensors: Sequence[Any]) -> list[Any]:
        """The sections of these tensors."""
        if not self.sections:
            return list(tensors)
        pieces, index, start = [], 0, 0
        for rows in self.sections:
            pieces.append(tensors[index][start : start + rows])
            start += rows
            if start == len(tensors[index]):
                index, start = index + 1, 0
        return pieces

    def partition(self, mesh: Mesh | None) -> PartitionSpec:
        if self.experts:
            return PartitionSpec(split_axes(mesh, "experts", self.experts))
        return PartitionSpec(*(self._split(mesh, axis) for axis in range(len(self.axes))))

    def interleaving(self, mesh: Mesh | None) -> int:
        """Into how many runs each section is cut, so that every device holds its share of each."""
        if self.experts or len(self.section_rows) == 1 or not self.axes:
            return 1
        return axes_size(mesh, self._split(mesh, 0))

    def _split(self, mesh: Mesh | None, axis: int) -> Axes | None:
        units = self.units or math.gcd(*(shape[axis] for _, shape in self.parts))
        return split_axes(mesh, self.axes[axis], units)


def weight_specs(blueprint: Any) -> list[WeightSpec]:
    return [leaf for leaf in jax.tree.leaves(blueprint) if isinstance(leaf, WeightSpec)]


def tensor_shapes(blueprint: Any) -> dict[str, tuple[int, ...]]:
    """The tensors that a checkpoint of this module holds."""
    return {name: shape for spec in weight_specs(blueprint) for name, shape in spec.tensors()}
