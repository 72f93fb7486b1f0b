"""Arrays over the IR.

An array is a NumPy array of *cells*, each an integer that names one element of one node. Slices,
transposes and stacks are then plain NumPy, done at compile time. An operation looks for an axis
along which its operands are whole vectors, and builds one wide node for it, not many scalars.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ude.kernel.graph import Graph, Node

Cells = np.ndarray
WIDE = 8
"""The shortest axis that is kept as a loop."""
LAZY = ("buffer", "outer", "scattered")
"""Nodes that stand for a whole array, which is never computed as one vector."""
_BITS = 32
_ELEMENT = (1 << _BITS) - 1


def parts_of(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's node, by its index, and its element of that."""
    return cells >> _BITS, cells & _ELEMENT


class Spike(NamedTuple):
    """A value that is added to an array at `places[which]`, unless that is -1."""

    which: Node
    value: Node
    places: np.ndarray


class Arrays:
    most_products = 100_000
    """In a convolution: far more than a kernel takes, but quick to refuse."""

    def __init__(self, graph: Graph, dtype: np.dtype) -> None:
        self.graph, self.dtype = graph, dtype
        self._scattered: list[tuple[Cells, list[Spike]]] = []
        self._parameter_shapes: set[tuple[int, ...]] = set()

    def cells(self, node: Node, length: int | None = None) -> Cells:
        """A scalar node's cell, or `length` cells of any node."""
        first = np.array(node.index << _BITS, np.int64)
        return first if length is None else first + np.arange(length) * (node.width > 1)

    def from_nodes(self, nodes: list[Node], shape: tuple[int, ...]) -> Cells:
        return np.array([node.index << _BITS for node in nodes], np.int64).reshape(shape)

    def constant(self, values: np.ndarray) -> Cells:
        unique, inverse = np.unique(np.asarray(values, float), return_inverse=True)
        cells = self.from_nodes([self.graph.const(v) for v in unique], unique.shape)
        return np.asarray(cells[inverse]).reshape(np.shape(values))

    def names(self, array: str, length: int) -> Cells:
        """The entries of a C array."""
        nodes = [self.graph.node("name", data=f"{array}[{i}]") for i in range(length)]
        return self.from_nodes(nodes, (length,))

    def state(self, array: str, length: int) -> Cells:
        """A C array that is laid out as the states are."""
        return self.names(array, length)

    def buffer(self, name: str, offset: int, shape: tuple[int, ...]) -> Cells:
        self._parameter_shapes |= {shape, shape[::-1]}
        first = self.cells(self.graph.node("buffer", width=_ELEMENT, data=name)) + offset
        return (first + np.arange(math.prod(shape))).reshape(shape)

    def values(self, cells: Cells) -> np.ndarray | None:
        """The numbers in an array, if they are all known at compile time."""
        nodes = [self.owner(cell) for cell in cells.flat]
        if any(node.op != "const" for node in nodes):
            return None
        return np.array([node.value for node in nodes]).reshape(cells.shape)

    def owner(self, cell: int) -> Node:
        return self.graph.nodes[cell >> _BITS]

    def scalar(self, cell: int) -> Node:
        graph, node, element = self.graph, self.owner(cell), int(cell & _ELEMENT)
        if node.op == "buffer":
            return graph.node("load", data=(node.data, element, 0))
        if node.op == "outer":
            i, j = divmod(element, node.args[1].width)
            pairs = zip(node.args[::2], node.args[1::2], strict=True)
            terms = [graph.op("mul", graph.pick(u, i), graph.pick(v, j)) for u, v in pairs]
            return functools.reduce(functools.partial(graph.op, "add"), terms)
        if node.op == "scattered":
            dense, spikes = self._scattered[node.data]
            total = self.scalar(dense[element])
            for index, value, places in spikes:
                for at in np.flatnonzero(places == element).tolist():
                    total = graph.op(
                        "add", total, graph.op("select", graph.op("eq", index, at), value, 0)
                    )
            return total
        return node if node.width == 1 else graph.pick(node, element)

    def look_up(self, source: str | tuple, offset: int, count: int, index: Node) -> Node:
        """`source` names a buffer, or holds constants as `const` nodes do."""
        return self.graph.node("look_up", index, data=(source, offset, count))

    def scattered(self, array: Cells, spikes: list[Spike]) -> Cells:
        """The array with these added. Their places count through it in order."""
        dense, earlier = self.spikes_of(array)
        self._scattered.append((dense.ravel(), [*earlier, *spikes]))
        node = self.graph.node("scattered", width=array.size, data=len(self._scattered) - 1)
        return self.cells(node, array.size).reshape(array.shape)

    def spikes_of(self, array: Cells) -> tuple[Cells, list[Spike]]:
        """The rest of an array, and the spikes in it."""
        dense, found, (owners, elements) = array.flatten(), [], parts_of(array.ravel())
        for node in (self.graph.nodes[i] for i in (np.unique(owners) if self._scattered else ())):
            here = (
                np.flatnonzero(owners == node.index) if node.op == "scattered" else np.zeros(0, int)
            )
            if 0 < len(here) == len(np.unique(elements[here])):
                (rest, spikes), moved = self._scattered[node.data], np.full(node.width + 1, -1)
                dense[here], moved[elements[here]] = rest[elements[here]], here
                found += [spike._replace(places=moved[spike.places]) for spike in spikes]
        return dense.reshape(array.shape), [x for x in found if x.places.max() >= 0]

    def _whole(self, row: Cells) -> Node | None:
        """The one node that a row of cells is, if there is one. A scalar stands for its copies."""
        node, element, stride = self.owner(row[0]), int(row[0] & _ELEMENT), int(row[1] - row[0])
        if np.any(np.diff(row) != stride):
            return None
        if stride == 0:
            return self.scalar(row[0])
        if self.owner(row[-1]) is not node or node.op == "scattered":
            return None
        if node.op == "buffer":
            return self.graph.node("load", width=len(row), data=(node.data, element, stride))
        if node.op == "outer":
            return self._outer_line(node, element, stride, len(row))
        return node if (element, stride, node.width) == (0, 1, len(row)) else None

    def _outer_line(self, outer: Node, element: int, stride: int, length: int) -> Node | None:
        graph, (n, m) = self.graph, (outer.args[0].width, outer.args[1].width)
        (i, j), pairs = divmod(element, m), zip(outer.args[::2], outer.args[1::2], strict=True)
        if (j, stride, length) == (0, 1, m):
            terms = [graph.op("mul", graph.pick(u, i), v) for u, v in pairs]
        elif (i, stride, length) == (0, m, n):
            terms = [graph.op("mul", u, graph.pick(v, j)) for u, v in pairs]
        else:
            return None
        return functools.reduce(functools.partial(graph.op, "add"), terms)

    def vector(self, row: Cells, *, or_scalar: bool = True) -> Node:
        node = self._whole(row)
        if node is not None and (or_scalar or node.width > 1):
            return node
        return self.pack(row)

    def pack(self, row: Cells) -> Node:
        parts = (self.graph.real(self.scalar(cell)) for cell in row)
        return self.graph.node("pack", *parts, width=len(row))

    def grid_axes(self, *arrays: Cells) -> list[int]:
        """Those that together make up one vector, as they do only in a field."""
        return []

    def wide_axis(self, *arrays: Cells) -> int | None:
        """The axis to keep as a loop: one with a computed vector, else one that needs no `pack`."""
        best, shape = None, arrays[0].shape
        for axis, length in enumerate(shape if all(shape) else ()):
            if length >= WIDE:
                first = tuple(slice(None) if a == axis else 0 for a in range(len(shape)))
                nodes = [self._whole(x[first]) for x in arrays]
                computed = any(n and n.width > 1 and n.op != "load" for n in nodes)
                if computed or all(nodes):
                    best = max(best or (), (computed, length, axis))
        return best[2] if best else None

    def parts(self, *rows: Cells) -> tuple[list[np.ndarray], np.ndarray]:
        """The places of each computed vector that lies whole in one of the rows, and the others."""
        vectors, free = [], np.ones(len(rows[0]), bool)
        for row in rows:
            owners, counts = np.unique(row >> _BITS, return_counts=True)
            for owner in owners[counts >= WIDE]:
                node, places = self.graph.nodes[owner], np.flatnonzero(row >> _BITS == owner)
                places = places[np.argsort(row[places])]
                computed = node.op not in LAZY and node.width == len(places)
                if computed and free[places].all() and self._whole(row[places]) is node:
                    vectors.append(places)
                    free[places] = False
        return vectors, np.flatnonzero(free)

    def map(self, function: Callable[..., Node], *arrays: Cells) -> Cells:
        """Apply an elementwise function of nodes."""
        arrays = np.broadcast_arrays(*arrays)
        shape, axis = arrays[0].shape, self.wide_axis(*arrays)
        if axis is None and len(shape) == 1 and shape[0] >= WIDE:
            vectors, others = self.parts(*arrays)
            if vectors:
                result = np.empty(shape, np.int64)
                for part in (*vectors, others):
                    result[part] = self.map(function, *(x[part] for x in arrays))
                return result
        if axis is None:
            columns = zip(*(x.flat for x in arrays), strict=True)
            return self.from_nodes([function(*map(self.scalar, c)) for c in columns], shape)
        moved = [np.moveaxis(x, axis, -1) for x in arrays]
        result = np.empty(moved[0].shape, np.int64)
        for index in np.ndindex(result.shape[:-1]):
            result[index] = self.cells(
                function(*(self.vector(x[index]) for x in moved)), shape[axis]
            )
        return np.moveaxis(result, -1, axis)

    def op(self, op: str, *arrays: Cells) -> Cells:
        return self.map(functools.partial(self.graph.op, op), *arrays)

    def add(self, a: Cells, b: Cells) -> Cells:
        """Like `op`, but outer products stay whole, and spikes apart."""
        (rest, spikes), (other, more) = self.spikes_of(a), self.spikes_of(b)
        if (spikes or more) and a.shape == b.shape:
            zero = self.cells(self.graph.const(0))
            total, both = np.where(rest == zero, other, rest), (rest != zero) & (other != zero)
            total[both] = self.op("add", rest[both], other[both])
            return self.scattered(total, [*spikes, *more])
        left, right = self.outer_terms(a), self.outer_terms(b)
        if left and right and a.shape == b.shape:
            return self._outer(*left, *right)
        for terms, one, other in ((left, a, b), (right, b, a)):
            if terms and np.all(other == self.cells(self.graph.const(0))):
                return one
        return self.op("add", a, b)

    def outer(self, u: Cells, v: Cells) -> Cells:
        return self._outer(self.vector(u), self.vector(v))

    def _outer(self, *factors: Node) -> Cells:
        shape = (factors[0].width, factors[1].width)
        node = self.graph.node("outer", *factors, width=math.prod(shape))
        return self.cells(node, node.width).reshape(shape)

    def outer_terms(self, matrix: Cells) -> list[Node] | None:
        """`[u1, v1, u2, v2, ...]` if the matrix is exactly the sum of those outer products."""
        if matrix.ndim != 2 or not matrix.size or self.owner(matrix[0, 0]).op != "outer":
            return None
        factors = list(self.owner(matrix[0, 0]).args)
        cells = self._outer(*factors)
        if np.array_equal(matrix, cells):
            return factors
        swapped = [factors[i ^ 1] for i in range(len(factors))]
        return swapped if np.array_equal(matrix, cells.T) else None

    def reduce(self, op: str, array: Cells, axis: int, empty: float) -> Cells:
        rows = np.moveaxis(array, axis, -1)
        if rows.shape[-1] == 0:
            return self.constant(np.full(rows.shape[:-1], empty))
        if op == "add" and self.wide_axis(rows) == rows.ndim - 1:
            lines = rows.reshape(-1, rows.shape[-1])
            return self.from_nodes([self._total(line) for line in lines], rows.shape[:-1])
        parts = [np.asarray(rows[..., i]) for i in range(rows.shape[-1])]
        return functools.reduce(self.add if op == "add" else functools.partial(self.op, op), parts)

    def _total(self, row: Cells) -> Node:
        vector = self.vector(row)
        return (
            self.graph.sum(vector) if vector.width > 1 else self.graph.op("mul", vector, len(row))
        )

    def matmul(self, a: Cells, b: Cells) -> Cells:
        if self._is_weight_gradient(a, b):
            factors = (x for pair in zip(a.T, b, strict=True) for x in pair)
            return self._outer(*(self.graph.real(self.vector(x, or_scalar=False)) for x in factors))
        for matrix, other, flip in ((a, b, False), (b.T, a.T, True)):
            if matrix.size and other.size and (factors := self._factors(matrix)):
                result = self.op("mul", factors[0][:, None], self._product(factors[1][None], other))
                return result.T if flip else result
            used = matrix != self.cells(self.graph.const(0))
            if matrix.size >= WIDE**2 and other.size and 4 * used.sum() <= matrix.size:
                result = self.constant(np.zeros((len(matrix), other.shape[1])))
                for i, k in np.argwhere(used):
                    result[i] = self.op("add", result[i], self.op("mul", matrix[i, [k]], other[k]))
                return result.T if flip else result
        return self._product(a, b)

    def _is_weight_gradient(self, a: Cells, b: Cells) -> bool:
        """Whether a product looks like that of a layer with several inputs, as under `jacfwd`."""
        shape = (len(a), b.shape[1])
        if len(b) < 2 or min(shape) < WIDE or shape not in self._parameter_shapes:
            return False
        sides = [[self.owner(x[0]) for x in side] for side in (a.T, b)]
        if any(node.op in LAZY for side in sides for node in side):
            return False
        return any(
            all(node.width > 1 and self._whole(x) is node for node, x in zip(*pair, strict=True))
            for pair in zip(sides, (a.T, b), strict=True)
        )

    def _factors(self, matrix: Cells) -> tuple[Cells, Cells] | None:
        """`u` and `v`, if the matrix is a block of the outer product of two packed vectors."""
        node, (owners, elements) = self.owner(matrix[0, 0]), parts_of(matrix)
        if node.op != "outer" or np.any(owners != node.index):
            return None
        if [(x.op, x.data[2] if x.op == "load" else 0) for x in node.args] != [("load", 1)] * 2:
            return None
        u, v = (self.buffer(x.data[0], x.data[1], (x.width,)) for x in node.args)
        i, j = np.divmod(elements, len(v))
        for rows, columns in ((u[i], v[j]), (v[j], u[i])):
            if np.all(rows == rows[:, :1]) and np.all(columns == columns[:1]):
                return rows[:, 0], columns[0]
        return None

    def _product(self, a: Cells, b: Cells) -> Cells:
        (n, k), m = a.shape, b.shape[1]
        if k == 1 and min(n, m) >= WIDE:
            u, v = self.vector(a[:, 0]), self.vector(b[0])
            if u.width > 1 and v.width > 1:
                return self._outer(self.graph.real(u), self.graph.real(v))
        for matrix, vectors, flip in ((a, b, False), (b.T, a.T, True)):
            if (place := self.shared_matrix(matrix)) and vectors.size:
                result = np.stack([self._matvec(place, len(matrix), x) for x in vectors.T], axis=1)
                return result.T if flip else result
        return self.reduce("add", self.op("mul", a[:, :, None], b[None]), 1, 0)

    def shared_matrix(self, matrix: Cells) -> tuple[int, int, int] | None:
        """The offset and strides of a wide matrix that lies in the shared buffer."""
        if min(matrix.shape) < WIDE or self.owner(matrix[0, 0]).data != "shared":
            return None
        first = int(matrix[0, 0])
        down, across = int(matrix[1, 0]) - first, int(matrix[0, 1]) - first
        i, j = np.ogrid[: matrix.shape[0], : matrix.shape[1]]
        regular = np.array_equal(matrix, first + down * i + across * j)
        regular &= self.owner(matrix[-1, -1]) is self.owner(first)
        return (first & _ELEMENT, down, across) if regular else None

    def _matvec(self, place: tuple[int, int, int], rows: int, x: Cells) -> Cells:
        if self.vector(x).equals(0):
            return self.constant(np.zeros(rows))
        vector = self.graph.real(self.vector(x, or_scalar=False))
        return self.cells(self.graph.node("matvec", vector, width=rows, data=place), rows)
