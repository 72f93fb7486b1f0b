"""Where a value for each guard lies in a kernel's arrays. A layer's guards stay one wide vector."""

import numpy as np

from ude.kernel.arrays import Arrays, Cells
from ude.kernel.graph import Node


class GuardLayout:
    """Every such array has `GUARDS` entries in each thread: the scalars, then the vectors."""

    def __init__(self, arrays: Arrays, vectors: list[np.ndarray], scalars: np.ndarray) -> None:
        """Both hold the indices of guards."""
        self.arrays, self.vectors, self.scalars = arrays, vectors, scalars
        self.count = len(scalars) + sum(map(len, vectors))

    def _offset(self, vectors: int) -> str:
        widths = (f"PER({len(part)})" for part in self.vectors[:vectors])
        return " + ".join([str(len(self.scalars)), *widths])

    @property
    def size(self) -> str:
        """As a C expression."""
        return self._offset(len(self.vectors))

    def read(self, pointer: str) -> Cells:
        a, cells = self.arrays, np.zeros(self.count, np.int64)
        cells[self.scalars] = a.names(f"({pointer})", len(self.scalars))
        for i, part in enumerate(self.vectors):
            node = a.graph.node("name", width=len(part), data=f"({pointer} + {self._offset(i)})")
            cells[part] = a.cells(node, len(part))
        return cells

    def write(self, pointer: str, cells: Cells) -> list[Node]:
        a = self.arrays
        values = [(a.scalar(cell), 1, i) for i, cell in enumerate(cells[self.scalars])]
        values += [
            (a.vector(cells[p]), len(p), self._offset(i)) for i, p in enumerate(self.vectors)
        ]
        return [
            a.graph.node("put", a.graph.real(value), width=width, data=f"({pointer} + {offset})")
            for value, width, offset in values
        ]
