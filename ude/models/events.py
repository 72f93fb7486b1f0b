"""Events written as expressions: a test that turns true, and the states that it then sets."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ude.models.graph import GraphBuilder
from ude.models.syntax import COMPARISONS, Expression

_BARELY_FALSE = -1e-37  # float32 holds it too


class Written(NamedTuple):
    when: Expression
    sets: Mapping[str, Expression]
    stop: bool = False

    @property
    def expressions(self) -> list[Expression]:
        return [self.when, *self.sets.values()]


class Trigger(NamedTuple):
    """An event, as nodes of a graph."""

    test: int
    margin: int
    """It rises through zero where the test turns true."""
    after: tuple[int, ...]
    """Each state's value afterwards."""
    stop: bool


def add_event(builder: GraphBuilder, states: Sequence[str], event: Written) -> Trigger:
    new = {state: builder.add(expression) for state, expression in event.sets.items()}
    test = builder.add(event.when)
    after = (new[s] if s in new else builder.node("state", value=s) for s in states)
    return Trigger(test, _margin(builder, test, event.when), tuple(after), event.stop)


def _margin(builder: GraphBuilder, test: int, when: Expression) -> int:
    nodes = builder.graph().nodes

    def margin(index: int, negated: bool) -> int:
        op, args, value = nodes[index]
        if op == "number":
            return builder.node("number", value=1.0 if bool(value) != negated else -1.0)
        ops, values = [nodes[a].op for a in args], [nodes[a].value for a in args]
        if op in ("<", "<=", ">", ">="):
            gap = builder.node("-", *(args if (op[0] == ">") != negated else args[::-1]))
            if op.endswith("=") != negated:
                return gap
            # `flag > 0` is false while flag rests at 0, so the margin must be below zero there.
            zero, below = (builder.node("number", value=x) for x in (0.0, _BARELY_FALSE))
            return builder.node("where", builder.node("==", gap, zero), below, gap)
        if op == "==" and "time" in ops:
            return builder.node("-", *(args if (ops[0] == "time") != negated else args[::-1]))
        # The graph writes `not`, `and` and `or` as tests against zero, and choices.
        if op in ("==", "!=") and values[1] == 0 and ops[0] in (*COMPARISONS, "where"):
            return margin(args[0], negated != (op == "=="))
        if op == "where" and (values[2] == 0 or values[1] == 1):
            both = values[2] == 0
            parts = (margin(a, negated) for a in (args[0], args[1 if both else 2]))
            return builder.node("min" if both != negated else "max", *parts)
        fix = "Use <, <=, > or >=, joined by and, or and not, as in h < 0."
        raise when.error("is not a comparison that a path can cross.", 0, len(when.text), fix)

    return margin(test, False)
