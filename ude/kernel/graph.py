"""The IR: a graph of operations on scalars and on *wide* vectors, such as a hidden layer.

A wide node becomes one loop on the CPU, and is spread over a trajectory's threads on the GPU.
Besides the elementwise operations, where a scalar operand is broadcast, a node is one of:

    const, name   a number; a C expression, such as `y[2]`, or a pointer to a vector
    buffer        packed parameters, only ever read through `load` and `matvec`
    load          a scalar or a strided vector from a buffer
    pack, pick    scalars into a vector, and one element out of it
    gather        runs of elements from several sources, as one vector; only in a field
    table         numbers, only ever read through `gather`
    sum           the sum of one vector, or of the product of two
    matvec        a matrix in a buffer, times a vector
    outer         a sum of outer products, only ever added to a gradient
    scattered     an array with values added at computed places, likewise
    look_up       the entry of a buffer or a table at a computed index
    loop          a `while_loop`. `carried` is a value inside it, and `result` one after it
    add_at        adds a value to a gradient, at a computed index
    add_to        adds a value, or the product of two, to a gradient
    outer_to      adds an outer product to a gradient
    put           stores a scalar or a vector
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ude.kernel.operations import OPERATIONS


class Unsupported(Exception):
    """The fused engine cannot run this model. The message says why."""


@dataclass(frozen=True, eq=False)
class Node:
    index: int
    op: str
    args: tuple["Node", ...]
    width: int
    data: Any

    @property
    def is_mask(self) -> bool:
        return self.op in OPERATIONS and OPERATIONS[self.op].gives_mask

    def equals(self, value: float) -> bool:
        return self.op == "const" and self.value == value

    @property
    def value(self) -> float:
        return float.fromhex(str(self.data))

    def __repr__(self) -> str:
        return f"<{self.op} {self.index}>"


class Loop(NamedTuple):
    """A `loop` node's operands are the first values, the first test, and all else that it reads."""

    carried: tuple[Node, ...]
    following: tuple[Node, ...]
    """The next values, and then whether to go on."""
    body: tuple[Node, ...]
    """The nodes behind those that depend on what is carried."""


class Graph:
    """Builds nodes, each once. Constants fold, and products fuse with the sums that use them.

    Fusing here, with the compilers' own fusing off, makes every kernel of one model round alike,
    so that a backward kernel retraces the forward kernel's steps exactly.
    """

    def __init__(self, limit: int | None = None, fuses: bool = True) -> None:
        self.nodes: list[Node] = []
        self.operands: set[Node] = set()
        """The nodes that another one reads."""
        self._known: dict[Hashable, Node] = {}
        self._limit, self._fuses = limit, fuses

    def node(self, op: str, *args: Node, width: int = 1, data: Hashable = None) -> Node:
        key = (op, args, width, data)
        if key not in self._known:
            if len(self.nodes) == self._limit:
                raise Unsupported(f"the model unrolls to more than {self._limit:,} operations")
            self._known[key] = Node(len(self.nodes), op, args, width, data)
            self.nodes.append(self._known[key])
            self.operands.update(args)
        return self._known[key]

    def const(self, value: float) -> Node:
        return self.node("const", data=float(value).hex())

    def real(self, node: Node) -> Node:
        return self.op("select", node, self.const(1), self.const(0)) if node.is_mask else node

    def mask(self, node: Node) -> Node:
        if node.op == "select" and node.args[1].equals(1) and node.args[2].equals(0):
            return node.args[0]
        return node if node.is_mask or node.op == "const" else self.op("ne", node, self.const(0))

    def op(self, op: str, *operands: Node | float) -> Node:
        """An elementwise operation."""
        info = OPERATIONS[op]
        nodes = (x if isinstance(x, Node) else self.const(x) for x in operands)
        args = [self.mask(x) if i < info.takes_masks else self.real(x) for i, x in enumerate(nodes)]
        if info.fold and all(x.op == "const" for x in args):
            with np.errstate(all="ignore"):
                return self.const(info.fold(*(x.value for x in args)))
        return self._simplify(op, *args) or self.node(op, *args, width=max(x.width for x in args))

    def _simplify(
        self, op: str, a: Node, b: Node | None = None, c: Node | None = None, *_: Node
    ) -> Node | None:
        if b is None:
            if op == "neg" and a.op == "neg":
                return a.args[0]
            return a if op == "keep" and a.op in ("const", "load") else None
        if short := self._through_tanh(op, a, b, c):
            return short
        if c is not None:
            if op == "select" and a.op == "const":
                return b if a.value else c
            return b if op == "select" and b is c else None
        if op in ("add", "mul", "and", "or", "xor") and a.op == "const":
            a, b = b, a
        if op in ("and", "or", "xor") and b.op == "const":
            true, false = {"and": (a, b), "or": (b, a), "xor": (self.op("not", a), a)}[op]
            return true if b.value else false
        if op in ("mul", "div", "pow") and b.equals(1):
            return a
        if (op == "mul" and b.equals(0)) or (op == "div" and a.equals(0)):
            return self.const(0)
        if op in ("add", "sub"):
            return self._sum(op, a, b)
        return None

    def _through_tanh(self, op: str, a: Node, b: Node, c: Node | None) -> Node | None:
        """JAX multiplies by 1 + tanh and by 1 - tanh, in either order. One factor does for both."""
        if op == "mul" and a.op == "fma" and a.args[0] is a.args[2]:
            x, tanh, less = *a.args[:2], b
        elif op == "fma" and a is c and a.op == "mul":
            x, less, tanh = *a.args, b
        else:
            return None
        if tanh.op == "tanh" and less.op == "sub" and less.args == (self.const(1), tanh):
            return self.op("mul", x, self.op("fma", self.op("neg", tanh), tanh, 1))
        return None

    def _sum(self, op: str, a: Node, b: Node) -> Node | None:
        if b.equals(0):
            return a
        if a.equals(0):
            return self.op("neg", b)
        if not self._fuses:
            return None
        width = max(a.width, b.width)
        if b.op == "mul" and b.width == width:
            left = b.args[0] if op == "add" else self.op("neg", b.args[0])
            return self.op("fma", left, b.args[1], a)
        if a.op == "mul" and a.width == width:
            return self.op("fma", *a.args, b if op == "add" else self.op("neg", b))
        if op == "add" and b.op == "load" and width > 1 and _is_product_chain(a):
            return self.op("fma", *a.args[:2], self.op("add", a.args[2], b))  # a layer's bias
        return None

    def pick(self, vector: Node, index: int) -> Node:
        if vector.op == "pack":
            return vector.args[index]
        if vector.op == "load":
            buffer, offset, stride = vector.data
            return self.node("load", data=(buffer, offset + index * stride, 0))
        return self.node("pick", self.real(vector), data=index)

    def sum(self, vector: Node) -> Node:
        product = vector.op == "mul" and all(x.width > 1 for x in vector.args)
        return self.node("sum", *(vector.args if product else [self.real(vector)]))


def _is_product_chain(node: Node) -> bool:
    for _ in range(16):
        if node.op != "fma":
            break
        node = node.args[2]
        if node.op == "mul":
            return True
    return False
