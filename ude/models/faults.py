"""Says which part of an expression made a value NaN, and which parts a fit cannot learn from."""

import math
from collections.abc import Iterable

from ude.models.equations import Equations, InitialValue
from ude.models.evaluate import DOMAINS, Evaluation
from ude.models.graph import Graph
from ude.models.parameters import is_parameter
from ude.models.syntax import COMPARISONS
from ude.models.thresholds import jumps, windows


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
    """Warnings about switches that steps cannot land on, and unknowns that get no derivative.

    `y0` is None when nothing is to be estimated.
    """
    system, graph = model.system, model.system.graph
    outputs = [*system.dynamics, *system.observed]
    timed, moving = graph.depends("time"), graph.depends("state", "input", "network")
    notes, hidden = [], set()
    for index in graph.needed(system.rates):
        op, args, _ = graph.nodes[index]
        if op not in (*COMPARISONS, "sign", "floor"):
            continue
        subject = _subject(graph, index)
        if op == "==" and any(graph.nodes[a].op == "time" for a in args):
            notes.append(f"{subject} holds for an instant only, so it has no effect. Use a dose.")
        if moving[index]:
            hidden.add(index)
            if timed[index]:
                notes.append(
                    f"{subject} mixes t with a state or an input, so steps cannot land on its "
                    "switch. If it makes a short pulse, set a shorter fixed step with solver.dt."
                )
    notes += [
        f"{_subject(graph, index)} holds only while a state is within a range, and a step can pass "
        "over a narrow one. If so, set a short fixed step with solver.dt, or use events."
        for index in windows(graph, system.rates)
    ]
    if y0 is None:
        return notes
    notes += [
        f"{_subject(graph, index)} makes a rate jump as a state changes. The fit's derivatives "
        "leave out how that moment moves, so it may miss the optimum. Smooth the switch, as in "
        "sigmoid((x - limit)/width), or let an event set a state that holds the mode."
        for index in jumps(model)
    ]
    starts = [entry for entry in y0 if isinstance(entry, InitialValue)]
    in_starts = {name for s in starts for name in s.graph.uses([s.node], "parameter")}
    used, felt = graph.uses(outputs, "parameter"), _felt(graph, outputs, hidden)
    for name, value in model.parameters.items():
        if is_parameter(value) and name not in in_starts and name not in felt:
            notes.append(
                f"{name} only moves a switch on a state or an input, which gives it no derivative, "
                "so it cannot be estimated. Smooth the switch, as in sigmoid((x - limit)/width)."
                if name in used
                else f"{name} is to be estimated, but no equation or observable uses it."
            )
    return notes


def _subject(graph: Graph, index: int) -> str:
    return f"{graph.origins[index].expression.place}: {graph.origins[index].text}"


def _felt(graph: Graph, outputs: list[int], flat: set[int]) -> set[object]:
    """The parameters that reach `outputs` other than through the nodes in `flat`."""
    found = set(outputs)
    for index in reversed(graph.needed(outputs)):
        if index in found and index not in flat:
            found.update(graph.nodes[index].args)
    return {graph.nodes[i].value for i in found if graph.nodes[i].op == "parameter"}
