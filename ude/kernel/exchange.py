"""Write the statements in which a GPU's threads pass vectors to one another.

Each trajectory has a row of the *exchange*, to which its threads post whole vectors. After a
barrier, a `gather` reads that row, and the block multiplies all rows by a matrix or adds up their
outer products. Statements wait until one's result is needed, so that many share their barriers.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ude.kernel.graph import Node
from ude.kernel.layout import padded
from ude.kernel.target import Target


class Product(NamedTuple):
    node: Node
    source: int
    result: int
    """Both are places in a row."""


class Exchange:
    def __init__(
        self,
        target: Target,
        lines: list[str],
        array: Callable[[Node], str],
        matrix: Callable[[Node], str],
        backward: bool,
    ) -> None:
        """It adds to `lines`. `array` and `matrix` give a node's vector and matrix in C++."""
        self.target, self.lines, self.array, self.matrix = target, lines, array, matrix
        self.live = "live" if backward else "true"
        self.posted: dict[Node, int] = {}
        self.low, self.high = 0, target.exchange
        """Posted vectors lie below the first, and the results that are awaited from the second."""
        self.in_use = True
        """Whether another of the trajectory's threads may still be reading a free place."""
        self.awaited: set[Node] = set()
        self.reads: list[str] = []
        self.outers: list[str] = []
        self.products: list[Product] = []

    def holds(self, *lengths: int) -> bool:
        return sum(map(padded, lengths)) <= self.target.exchange

    def read(self, node: Node, source: Node, statement: Callable[[str], str]) -> None:
        """A part of `node`, which `statement` reads from a pointer to `source`."""
        (place,) = self._post([source])
        self.reads.append(statement(f"(row(w.scratch) + {place})"))
        self.awaited.add(node)

    def multiply(self, node: Node) -> None:
        (place,) = self._post(node.args, padded(node.width))
        self.high -= padded(node.width)
        self.products.append(Product(node, place, self.high))
        self.awaited.add(node)

    def add_outer(self, node: Node, sums: str) -> None:
        left, right = self._post(node.args)
        self.outers.append(f"{sums}.add(w.scratch, {left}, {right});")

    def _post(self, vectors: Iterable[Node], spare: int = 0) -> list[int]:
        # In a backward function every post is zero in the lanes that are not live.
        given = {x: x.args[0] if x.op == "keep" else x for x in vectors}
        new = {x for x in given.values() if x not in self.posted}
        if self.low + sum(padded(x.width) for x in new) + spare > self.high:
            self.finish()
            if self.low + sum(padded(x.width) for x in new) + spare > self.high:
                self.forget()
        for vector, key in given.items():
            if key not in self.posted:
                self.lines += ["meet();"] * self.in_use
                array, place = self.array(vector), f"row(w.scratch) + {self.low}"
                self.lines.append(f"post<{vector.width}>({place}, {array}, {self.live});")
                self.posted[key], self.in_use = self.low, False
                self.low += padded(key.width)
        assert self.low + spare <= self.high, "target.py sizes the exchange"
        return [self.posted[given[x]] for x in vectors]

    def forget(self) -> None:
        """Frees the whole row, for new posts or for a loop."""
        self.finish()
        self.posted, self.low, self.in_use = {}, 0, True

    def finish(self) -> None:
        """Writes the statements that wait."""
        if not (self.products or self.outers):
            self.lines += ["meet();", *self.reads] if self.reads else []
        else:
            self.lines += ["settle();", *self._products(), *self.outers, *self.reads, "settle();"]
            for node, _, place in self.products:
                fetch = f"fetch<{node.width}, 1>({self.array(node)}, row(w.scratch) + {place});"
                self.lines.append(fetch)
            self.in_use = bool(self.products)
        self.reads, self.outers, self.products, self.awaited = [], [], [], set()
        self.high = self.target.exchange

    def _products(self) -> Iterable[str]:
        """A value and its tangent share the reading of a matrix."""
        by_matrix: dict[str, list[Product]] = defaultdict(list)
        for product in self.products:
            by_matrix[self.matrix(product.node)].append(product)
        for matrix, products in by_matrix.items():
            for pair in (products[i : i + 2] for i in range(0, len(products), 2)):
                places = ", ".join(f"{{{x.source}, {x.result}}}" for x in pair)
                yield f"multiply<{len(pair)}>(w.scratch, {matrix}, {{{places}}});"
