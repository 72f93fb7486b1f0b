"""Arrays over a grid, which stay loops however many points they have.

The state is one vector. An operation loops over the *grid axes* of its operands, along which they
run through a computed vector, and is unrolled over the others, such as a pointwise network's hidden
units. A slice, a shift or a join becomes a `gather`, which copies runs of elements.
"""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from ude.kernel.arrays import LAZY, WIDE, Arrays, Cells, parts_of
from ude.kernel.graph import Graph, Node

Run = tuple[int, int, int, int]
"""Its first place in the result, its first element in the source, its length and its stride."""
_FEWEST_TABULATED = 32


class FieldArrays(Arrays):
    most_products = 2**25

    def __init__(self, graph: Graph, dtype: np.dtype) -> None:
        super().__init__(graph, dtype)
        self._gathered: dict[bytes, Node] = {}

    def state(self, array: str, length: int) -> Cells:
        return self.cells(self.graph.node("name", width=length, data=array), length)

    def pack(self, row: Cells) -> Node:
        if (key := row.tobytes()) not in self._gathered:
            self._gathered[key] = self.gather(row)
        return self._gathered[key]

    def gather(self, row: Cells, into: str | None = None) -> Node:
        """A vector of these cells: a new one, or the C array `into`."""
        sources, runs = [], []
        for source, places, elements in self._sources(row):
            sources.append(self.graph.real(source))
            runs.append(tuple(_runs(places, elements)))
        return self.graph.node("gather", *sources, width=len(row), data=(into, tuple(runs)))

    def _sources(self, row: Cells) -> Iterator[tuple[Node, np.ndarray, np.ndarray]]:
        graph, (owners, elements) = self.graph, parts_of(row)
        order = np.argsort(owners, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
        constants = [places for places in groups if self.owner(int(row[places[0]])).op == "const"]
        tabulated = len(constants) > 2
        if tabulated:
            places = np.sort(np.concatenate(constants))
            values = tuple(self.owner(cell).data for cell in row[places])
            yield (
                graph.node("table", width=len(places), data=values),
                places,
                np.arange(len(places)),
            )
        for places in groups:
            node, taken = self.owner(int(row[places[0]])), elements[places]
            low, high = int(taken.min()), int(taken.max())
            if node.op in ("outer", "scattered"):
                yield from (
                    (self.scalar(int(row[i])), np.array([i]), np.zeros(1, int)) for i in places
                )
            elif node.op == "buffer":
                place = node.data, low, int(high > low)
                yield graph.node("load", width=high - low + 1, data=place), places, taken - low
            elif node.op != "const" or not tabulated:
                yield node, places, taken

    def grid_axes(self, *arrays: Cells) -> list[int]:
        """Those along which most neighbours lie in one computed vector, the slowest first."""
        strides: dict[int, float] = {}
        for array in arrays:
            owners = parts_of(array)[0]
            for axis in (a for a, n in enumerate(array.shape) if n > 1 and a not in strides):
                steps = np.diff(array, axis=axis)
                along = (steps != 0) & (np.diff(owners, axis=axis) == 0)
                if along.any() and 2 * np.count_nonzero(along) >= along.size:
                    first = np.unravel_index(along.argmax(), along.shape)
                    if self.owner(int(array[first])).op not in LAZY:
                        strides[axis] = abs(int(steps[first]))
        axes = sorted(strides, key=lambda axis: (-strides[axis], axis))
        return axes if math.prod(arrays[0].shape[axis] for axis in axes) >= WIDE else []

    def _table_axes(self, *arrays: Cells) -> list[int]:
        """All, if many constants meet a parameter, as when `arange` makes the grid's points."""
        if arrays[0].size < _FEWEST_TABULATED:
            return []
        nodes = [[self.owner(cell) for cell in np.unique(x)[:_FEWEST_TABULATED]] for x in arrays]
        known = [all(node.op == "const" for node in each) for each in nodes]
        many = any(
            k and len(each) == _FEWEST_TABULATED for k, each in zip(known, nodes, strict=True)
        )
        return list(range(arrays[0].ndim)) if many and not all(known) else []

    def wide_axis(self, *arrays: Cells) -> int | None:
        long = [axis for axis in self.grid_axes(*arrays) if arrays[0].shape[axis] >= WIDE]
        return long[-1] if long else super().wide_axis(*arrays)

    def map(self, function: Callable[..., Node], *arrays: Cells) -> Cells:
        arrays = np.broadcast_arrays(*arrays)
        if not (axes := self.grid_axes(*arrays) or self._table_axes(*arrays)):
            return super().map(function, *arrays)
        last = range(-len(axes), 0)
        moved = [np.moveaxis(x, axes, last) for x in arrays]
        length = math.prod(moved[0].shape[-len(axes) :])
        lines = zip(*(x.reshape(-1, length) for x in moved), strict=True)
        result = [self.cells(function(*map(self.vector, rows)), length) for rows in lines]
        return np.moveaxis(np.reshape(result, moved[0].shape), last, axes)

    def reduce(self, op: str, array: Cells, axis: int, empty: float) -> Cells:
        axes = self.grid_axes(array)
        if axis not in axes or (axes == [axis] and op == "add"):
            return super().reduce(op, array, axis, empty)
        rows = np.moveaxis(array, axis, 0)
        while half := len(rows) // 2:
            pairs = self.op(op, rows[:half], rows[half : 2 * half])
            rows = np.concatenate([pairs, rows[2 * half :]])
        return np.asarray(rows[0])

    def _product(self, a: Cells, b: Cells) -> Cells:
        """The loop is over the longest side that lies on the grid."""
        (n, k), m, left, right = a.shape, b.shape[1], self.grid_axes(a), self.grid_axes(b)
        rows, columns = n * (0 in left), m * (1 in right)
        inner = k * (1 in left or 0 in right)
        if max(rows, columns) > max(inner, WIDE - 1) and not (k == 1 and rows and columns):
            terms = (self.op("mul", a[:, [i]], b[[i]]) for i in range(k))
            return functools.reduce(functools.partial(self.op, "add"), terms)
        if inner < WIDE or self.shared_matrix(a) or self.shared_matrix(b.T):
            return super()._product(a, b)
        us, vs = ([self.vector(x, or_scalar=False) for x in side] for side in (a, b.T))
        sums = [self.graph.sum(self.graph.op("mul", u, v)) for u in us for v in vs]
        return self.from_nodes(sums, (n, m))


def _runs(places: np.ndarray, elements: np.ndarray) -> Iterator[Run]:
    strides = np.diff(elements, append=0)
    apart = np.diff(places, append=-1) != 1
    # A run goes on for as long as its first stride does.
    ends = np.flatnonzero(apart | (np.diff(strides, prepend=strides[0]) != 0))
    first = 0
    while first < len(places):
        last = first if apart[first] else ends[ends.searchsorted(first, "right")]
        stride = int(strides[first]) if last > first else 0
        yield int(places[first]), int(elements[first]), int(last - first + 1), stride
        first = last + 1
