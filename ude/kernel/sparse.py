"""A large stiff model's Jacobian, entry by entry, and the pattern of its LU factors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ude.kernel.arrays import Arrays, Cells
from ude.kernel.graph import Graph, Node
from ude.kernel.schedule import needed


class ScalarArrays(Arrays):
    """Arrays with a node for each element, and no loop."""

    def wide_axis(self, *arrays: Cells) -> None:
        return None

    def outer(self, u: Cells, v: Cells) -> Cells:
        return self.op("mul", u[:, None], v[None])

    def _product(self, a: Cells, b: Cells) -> Cells:
        return self.reduce("add", self.op("mul", a[:, :, None], b[None]), 1, 0)


def coefficients(
    graph: Graph, outputs: Sequence[Node], inputs: Sequence[Node]
) -> list[dict[int, Node]]:
    """For each output, which is linear in the inputs, the factor of each input that it reads.

    This is forward-mode differentiation with sparse tangents.
    """
    zero = graph.const(0)
    found = {node: {j: graph.const(1)} for j, node in enumerate(inputs)}
    for node in needed(outputs):
        if not (linear := [found[x] for x in node.args if x in found]):
            continue
        # A long sum carries most of its terms along unchanged.
        carried = {"add": node.args[:2], "sub": node.args[:1], "fma": node.args[2:]}.get(
            node.op, ()
        )
        kept = max((found[x] for x in carried if x in found), key=len, default={})
        changed = {j for terms in linear if terms is not kept for j in terms}
        changed |= kept.keys() if sum(terms is kept for terms in linear) > 1 else set()
        found[node] = dict(kept)
        for j in sorted(changed):
            a, *rest = (found[x].get(j, zero) if x in found else x for x in node.args)
            if node.op == "fma":
                found[node][j] = graph.op("add", graph.op("mul", a, rest[0]), rest[1])
            else:
                found[node][j] = graph.op(node.op, a, *rest)
    return [{j: x for j, x in found.get(y, {}).items() if not x.equals(0)} for y in outputs]


class LuPattern(NamedTuple):
    """Where the factors of `shift * I - J` are not zero, row by row. See sparse_lu.h."""

    order: list[int]
    """Of the pivots, which all lie on the diagonal."""
    starts: list[int]
    diagonals: list[int]
    """Each row's first entry, and its pivot. The row ends where the next one starts."""
    columns: list[int]
    places: list[int]
    """Of the Jacobian's entries among those of the factors."""


def lu_pattern(jacobian: Sequence[Sequence[int]]) -> LuPattern:
    """`jacobian` lists the columns in each row. The next pivot is always the one that can cause the
    least fill (Markowitz 1957)."""
    size = len(jacobian)
    # Sets of indices, as the bits of integers.
    rows = [sum(1 << j for j in {i, *row}) for i, row in enumerate(jacobian)]
    columns = [0] * size
    for i, row in enumerate(rows):
        for j in _members(row):
            columns[j] |= 1 << i
    left, order = (1 << size) - 1, []

    def fill(i: int) -> int:
        return ((rows[i] & left).bit_count() - 1) * ((columns[i] & left).bit_count() - 1)

    fills = np.array([fill(i) for i in range(size)], float)
    for _ in range(size):
        order.append(pivot := int(fills.argmin()))
        left, fills[pivot] = left ^ 1 << pivot, np.inf
        below, right = columns[pivot] & left, rows[pivot] & left
        for i in _members(below):
            rows[i] |= right
        for j in _members(right):
            columns[j] |= below
        for i in _members(below | right):
            fills[i] = fill(i)

    pattern, rank = LuPattern(order, [0], [], [], []), {i: k for k, i in enumerate(order)}
    for i, row in enumerate(rows):
        entries = sorted(_members(row), key=rank.__getitem__)
        place = {j: pattern.starts[i] + k for k, j in enumerate(entries)}
        pattern.starts.append(pattern.starts[i] + len(entries))
        pattern.diagonals.append(place[i])
        pattern.columns.extend(entries)
        pattern.places.extend(place[j] for j in jacobian[i])
    return pattern


def _members(bits: int) -> Iterator[int]:
    while bits:
        yield (lowest := bits & -bits).bit_length() - 1
        bits ^= lowest
