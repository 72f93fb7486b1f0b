"""Says which part of an expression made a value NaN, and which parts a fit cannot learn from."""

import math
from collections.abc import Iterable

import jax

from ude.models.equations import Equations, InitialValue
from ude.models.evaluate import Evaluation
from ude.models.graph import ExpressionGraph
from ude.models.operations import DOMAINS
from ude.models.parameters import is_parameter


def explain(point: Evaluation, outputs: Iterable[int], when: str) -> str | None:
    """The operation behind the first of `outputs` that is not finite, with its place."""
    outputs = list(outputs)
    point(outputs)

    def number(index: int) -> float:
        return float(point.values[index].sum())

    culprits, index = [i for i in outputs if not math.isfinite(number(i))], None
    while culprits:
        index = culprits[0]
        op, args, _ = point.graph.nodes[index]
        if op == "where":
            args = (args[0], args[1] if number(args[0]) else args[2])
        culprits = [a for a in args if not math.isfinite(number(a))]
    if index is None:
        return None
    op, args, _ = point.graph.nodes[index]
    fix = ""
    if op == "/" and number(args[1]) == 0:
        cause = "divides by zero"
    elif op == "/" and point.graph.saturation(index) and number(args[1]) < 0:
        cause, fix = "passes its pole", "Check what takes that state below zero."
    elif op in DOMAINS and (op != "^" or number(args[0]) <= 0):
        cause = f"takes {'a power' if op == '^' else op} of {number(args[0]):.3g}"
        fix = "Check the signs in the equations, or bound the argument, as in max(x, 0)."
    else:
        cause = "overflows"
    expression, start, end = point.graph.origins[index]
    return str(expression.error(f"{cause} {when}.", start, end, fix))


def blind_spots(model: Equations, y0: Iterable[object] | None) -> list[str]:
    """Warnings about tests that have no effect, and unknowns that nothing uses.

    `y0` is None when nothing is to be estimated.
    """
    system, graph = model.system, model.system.graph
    notes = [
        f"{_subject(graph, index)} holds for an instant only, so it has no effect. Use a dose."
        for index in graph.needed(system.rates)
        if graph.nodes[index].op == "=="
        and any(graph.nodes[a].op == "time" for a in graph.nodes[index].args)
    ]
    if y0 is None:
        return notes
    starts = [entry for entry in y0 if isinstance(entry, InitialValue)]
    used = {name for s in starts for name in s.graph.uses([s.node], "parameter")}
    dosing = [node for _, node in system.dosing]
    observed = [*system.observed, *jax.tree.leaves(system.observations)]
    used.update(graph.uses([*system.dynamics, *observed, *dosing], "parameter"))
    return notes + [
        f"{name} is to be estimated, but no equation or observable uses it."
        for name, value in model.parameters.items()
        if is_parameter(value) and name not in used
    ]


def _subject(graph: ExpressionGraph, index: int) -> str:
    return f"{graph.origins[index].expression.place}: {graph.origins[index].text}"
