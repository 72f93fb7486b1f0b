"""Order a function's nodes into scalar statements and as few loops as possible."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ude.kernel.graph import Node
from ude.kernel.operations import OPERATIONS

_NEEDS_WHOLE = ("pick", "matvec", "outer_to", "gather", "loop")  # These read a finished vector.
GIVEN = ("const", "name", "load", "table")
"""Nodes that need no statement."""


class Block(NamedTuple):
    width: int
    """1 for statements outside any loop."""
    nodes: list[Node]


def needed(roots: Iterable[Node], given: Collection[Node] = ()) -> list[Node]:
    """The nodes behind `roots`, in order. It does not look behind those that are `given`."""
    found, stack = set(), list(roots)
    while stack:
        node = stack.pop()
        if node not in found:
            found.add(node)
            stack.extend(() if node in given else node.args)
    return sorted(found, key=lambda node: node.index)


def rough_quotients(roots: Iterable[Node]) -> set[Node]:
    """The divisions by a parameter that may be done as products with its reciprocal.

    That can change the last bit, and `K / K - 1` must be zero. So a quotient may only be scaled on
    its way to one of `roots`, an exponential or a tanh, and never added, compared or rounded.
    """
    nodes, exact = needed(roots), set()
    for node in reversed(nodes):
        scales = node.op in ("neg", "abs", "mul", "div") and node not in exact
        if not scales and node.op not in ("exp", "expm1", "tanh"):
            exact.update(node.args)
    return {
        node
        for node in nodes
        if node.op == "div" and node not in exact
        if node.args[1].op == "load" and node.args[1].width == 1
    }


def loop_width(node: Node) -> int:
    """The length of the loop in which a node is computed."""
    if node.op == "sum":
        return node.args[0].width
    return node.width if node.op in OPERATIONS or node.op in ("add_to", "put") else 1


def blocks(nodes: list[Node], *, short_chains: bool) -> list[Block]:
    """Each round has its statements, then one loop for each width. Other operands are at hand.

    With `short_chains`, a costly function starts a new loop. A CPU overlaps the iterations of a
    loop only if each is a short chain of dependent instructions.
    """
    rounds: dict[Node, int] = {}
    grouped: dict[tuple[int, int], list[Node]] = defaultdict(list)
    for node in nodes:
        waits = node.op in _NEEDS_WHOLE or (short_chains and is_costly(node))
        rounds[node] = max(
            (
                rounds[arg] + (arg.op == "sum" or (waits and loop_width(arg) > 1))
                for arg in node.args
                if arg in rounds
            ),
            default=0,
        )
        grouped[rounds[node], loop_width(node)].append(node)
    return [Block(width, members) for (_, width), members in sorted(grouped.items())]


def is_costly(node: Node) -> bool:
    """Whether an element takes longer to compute than to store and read again."""
    return node.op not in ("sum", "loop") and cost(node) >= 8 * node.width


def cost(node: Node) -> int:
    """Roughly, in machine instructions."""
    if node.op == "matvec":
        return node.width * node.args[0].width
    if node.op == "outer_to":
        return node.args[0].width * node.args[1].width
    if node.op == "gather":
        return node.width
    if node.op == "loop":
        return 4 * sum(map(cost, node.data.body))
    if node.op in ("look_up", "add_at", "result"):
        return 8
    if node.op in GIVEN:
        return 0
    return loop_width(node) * (OPERATIONS[node.op].cost if node.op in OPERATIONS else 1)
