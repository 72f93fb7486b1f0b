"""Events written as expressions: a test that turns true, and the states that it then sets."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ude.models.graph import GraphBuilder
from ude.models.syntax import COMPARISONS, Expression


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

    def margin(index: int) -> int:
        op, args, value = nodes[index]
        if op == "number":
            return builder.node("number", value=1.0 if value else -1.0)
        ops, values = [nodes[a].op for a in args], [nodes[a].value for a in args]
        if op in ("<", "<=", ">", ">="):
            return builder.node("-", *(args if op[0] == ">" else args[::-1]))
        if op == "==" and "time" in ops:
            return builder.node("-", *(args if ops[0] == "time" else args[::-1]))
        # The graph writes `not`, `and` and `or` as tests against zero, and choices.
        if op in ("==", "!=") and values[1] == 0 and ops[0] in (*COMPARISONS, "where"):
            return builder.node("neg", margin(args[0])) if op == "==" else margin(args[0])
        if op == "where" and values[2] == 0:
            return builder.node("min", margin(args[0]), margin(args[1]))
        if op == "where" and values[1] == 1:
            return builder.node("max", margin(args[0]), margin(args[2]))
        fix = "Use <, <=, > or >=, joined by and, or and not, as in h < 0."
        raise when.error("is not a comparison that a path can cross.", 0, len(when.text), fix)

    return margin(test)
