"""Expressions as SymPy's, built node by node: no text is ever evaluated."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy

from ude.models.graph import Graph, GraphBuilder
from ude.models.source import Place
from ude.models.syntax import COMPARISONS, parse

_TESTS = dict(zip(COMPARISONS, ("Lt", "Le", "Gt", "Ge", "Eq", "Ne"), strict=True))
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv},
    **{
        "^": operator.pow,
        "neg": operator.neg,
        "abs": sympy.Abs,
        "min": sympy.Min,
        "max": sympy.Max,
    },
    "expm1": lambda x: sympy.exp(x) - 1,
    "log1p": lambda x: sympy.log(1 + x),
    "sigmoid": lambda x: 1 / (1 + sympy.exp(-x)),
    "softplus": lambda x: sympy.log(1 + sympy.exp(x)),
    "where": lambda test, a, b: sympy.Piecewise((a, _holds(test)), (b, True)),
}


def _holds(value: Any) -> Any:
    if isinstance(value, sympy.Piecewise) and [pair[0] for pair in value.args] == [1, 0]:
        return value.args[0][1]
    return sympy.Ne(value, 0)


def number(value: float) -> sympy.Expr:
    return (
        sympy.Integer(int(value))
        if value.is_integer() and abs(value) < 1e15
        else sympy.Float(value)
    )


def expressions(
    graph: Graph,
    roots: Sequence[int],
    values: Mapping[str, Any],
    networks: Mapping[str, Callable[[list[Any]], list[Any]]] | None = None,
) -> list[sympy.Expr]:
    """A name that is not in `values` becomes a symbol."""
    found: dict[int, Any] = {}
    for index in graph.needed(roots):
        op, args, value = graph.nodes[index]
        xs = [found[a] for a in args]
        if op == "number":
            found[index] = number(float(value or 0))
        elif not args:
            name = "t" if op == "time" else str(value)
            found[index] = values[name] if name in values else sympy.Symbol(name)
        elif op in ("network", "output"):
            found[index] = (networks or {})[str(value)](xs) if op == "network" else xs[0][value]
        elif op in _TESTS:
            found[index] = sympy.Piecewise((1, getattr(sympy, _TESTS[op])(*xs)), (0, True))
        else:
            found[index] = (_FUNCTIONS.get(op) or getattr(sympy, op))(*xs)
    return [found[root] for root in roots]


def graph_of(texts: Sequence[str], inputs: Sequence[str] = ()) -> tuple[Graph, list[int]]:
    """Every name is a parameter, but for the `inputs`, which are states."""
    parsed = [parse(text, Place("a formula"), "the formula") for text in texts]
    names = (name for expression in parsed for name in expression.names)
    builder = GraphBuilder(
        dict.fromkeys(names, "parameter") | dict.fromkeys(inputs, "state"), {}, {}
    )
    roots = [builder.add(expression) for expression in parsed]
    return builder.graph(), roots
