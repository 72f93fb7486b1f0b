"""Gives SBML's events their meaning with ude's, which act one by one, the first that is due.

One of ude's takes its values as it acts, and lapses if an earlier one makes its test false. Where
that could matter, an event of SBML becomes two: one takes notes, ahead of all that act.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ude.formats import formulas as f
from ude.formats.formulas import Formula, reach
from ude.models.events import Written
from ude.models.graph import GraphBuilder
from ude.models.syntax import Expression, parse

_NUMBER = r"(\d[\d.]*(?:e[-+]\d+)?)"
_CLOCK = re.compile(rf"t (?:>=?|==) {_NUMBER}|{_NUMBER} (?:<=?|==) t")
_MOMENT = f.number(1e-30)  # float32 holds it too


class Event(NamedTuple):
    when: Expression
    values: dict[str, Expression]
    eager: bool
    persistent: bool
    early: bool
    """Whether its values are those from when it was triggered."""


def sharp(op: str, a: Formula, b: Formula) -> Formula:
    """A comparison whose sides may rest at equality. Its margin must not be zero there."""
    if op in ("==", "!="):
        apart = f.number(-1 if op == "==" else 1)
    else:
        apart = f.binary("-", *((a, b) if op[0] == ">" else (b, a)))
    level = f.number(1 if op in ("==", "<=", ">=") else -1)
    return f.binary(">", f.written("where", f.binary("==", a, b), level, apart), f.number(0))


def later_than(time: Formula) -> Formula:
    """A solve reads t > 0 as true from its start, and so would never see it turn true."""
    if not re.fullmatch(_NUMBER, time.text):
        time = f.binary("+", time, _MOMENT)
    return f.binary(">", f.TIME, _MOMENT if time.text == "0" else time)


def check_trigger(when: Expression, definitions: Mapping[str, Expression]) -> None:
    """ude takes `t == 5` for `t >= 5`, which is the same only if it is the whole test."""
    names = reach(when.names, definitions)
    used = {name: definitions[name] for name in names if name in definitions}
    builder = GraphBuilder(dict.fromkeys(names, "parameter"), {}, used)
    test, graph = builder.add(when), builder.graph()
    for op, args, _ in (graph.nodes[i] for i in graph.needed([test]) if i != test):
        if op in ("==", "!=") and any(graph.nodes[a].op == "time" for a in args):
            cause = "has a test of the time for equality as one part, which is not supported."
            raise when.place.error(f"{when.role} {cause}", "Use >=, and an event for each time.")


def in_turn(
    events: Mapping[str, Event],
    definitions: Mapping[str, Expression],
    rates: Mapping[str, Expression],
    amounts: Mapping[str, tuple[str, str]],
) -> tuple[dict[str, Written], set[str], dict[str, Expression]]:
    """ude's events, the eager ones among them, and a zero for each state that holds a note."""
    noting: dict[str, Written] = {}
    acting: dict[str, Written] = {}
    eager: set[str] = set()
    for name, event in events.items():
        rivals = (each for other, each in acting.items() if _may_meet(event, events[other]))
        disturbed = {state for each in rivals for state in each.sets}
        when, sets, notes = event.when, {}, {}
        for target, value in event.values.items():
            if event.early and not disturbed.isdisjoint(reach(value.names, definitions)):
                notes[note := f"{name}.new.{target}"] = value
                value = _like(value, f.symbol(note).text)
            if target in amounts:  # SBML converts with the size from before the event
                target, home = amounts[target]
                value = _like(value, f"({value.text})*{f.symbol(home).text}")
            sets[target] = value
        threatened = not disturbed.isdisjoint(reach(when.names, definitions))
        if event.persistent if threatened else _may_stall(when, sets, definitions, rates):
            due = f"{name}.due"
            notes[due], sets[due] = _like(when, "1"), _like(when, "0")
            when = _like(when, f"{f.symbol(due).text} > 0.5")
        noting |= {f"{name}.trigger": Written(event.when, notes)} if notes else {}
        acting[name] = Written(when, sets)
        eager |= {name, f"{name}.trigger"} if event.eager else set()
    zeros = {note: _like(each.when, "0") for each in noting.values() for note in each.sets}
    return noting | acting, eager & {*noting, *acting}, zeros


def _like(expression: Expression, text: str) -> Expression:
    return parse(text, expression.place, expression.role)


def _may_stall(
    when: Expression,
    sets: Mapping[str, Expression],
    definitions: Mapping[str, Expression],
    rates: Mapping[str, Expression],
) -> bool:
    """Whether the event could leave `x >= 1` resting at 1, where ude's own would fire again."""
    watched = reach(when.names, definitions)
    causes = reach([n for state in watched & rates.keys() for n in rates[state].names], definitions)
    bounds = re.split(r"[ ()]", when.text)
    leaves = any(sets[state].text not in bounds for state in watched & sets.keys())
    return bool({"<=", ">="}.intersection(bounds) and causes & sets.keys() and not leaves)


def _may_meet(a: Event, b: Event) -> bool:
    """Only events at two different times that are written as numbers surely never fire together."""
    first, second = (_CLOCK.fullmatch(each.when.text) for each in (a, b))
    if not (first and second):
        return True
    return float(first[1] or first[2]) == float(second[1] or second[2])
