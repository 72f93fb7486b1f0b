"""Gives SBML's events their meaning with ude's, which act one by one, the first that is due.

One of ude's takes its values as it acts, and lapses if an earlier one makes its test false. Where
that could matter, an event of SBML becomes two: one takes notes, ahead of all that act.
"""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from ude.formats import formulas as f
from ude.formats.formulas import reach, substituted
from ude.models.events import WrittenEvent
from ude.models.syntax import Expression, parse

_SLOTS = 4
_NUMBER = r"(\d[\d.]*(?:e[-+]\d+)?)"
_CLOCK = re.compile(rf"t (?:>=?|==) {_NUMBER}|{_NUMBER} (?:<=?|==) t")


class SbmlEvent(NamedTuple):
    when: Expression
    values: dict[str, Expression]
    eager: bool
    persistent: bool
    early: bool
    """Whether its values are those from when it was triggered."""
    delay: Expression | None = None


def undelayed(
    events: Mapping[str, SbmlEvent],
) -> tuple[dict[str, SbmlEvent], dict[str, Expression]]:
    """Events with no delays, and a zero for each state that they add.

    A trigger fills the first free *slot* with its time and values, and each slot has an event of
    its own. If none is free, the solve fails.
    """
    filling, acting, zeros = {}, {}, {}
    for name, event in events.items():
        if event.delay is None:
            acting[name] = event
            continue
        like, fills, taken = functools.partial(_like, event.when), {}, ["1"]
        once = not event.persistent or _CLOCK.fullmatch(event.when.text)
        for k in range(1 if once else _SLOTS):
            full, due = f"{name}.waiting.{k}", f"{name}.time.{k}"
            notes = {target: f"{name}.{k}.{target}" for target in event.values if event.early}
            new = {full: "1", due: f"t + ({event.delay.text})"}
            new |= {note: event.values[target].text for target, note in notes.items()}
            is_full = f"{f.symbol(full).text} > 0.5"
            here = f"{' and '.join(taken)} and not ({is_full})"
            fills |= {x: f"where({here}, {text}, {f.symbol(x).text})" for x, text in new.items()}
            taken.append(is_full)
            values = event.values | {x: like(f.symbol(note).text) for x, note in notes.items()}
            when = like(f"{is_full} and t >= {f.symbol(due).text}")
            acting[f"{name}.{k}"] = SbmlEvent(when, values | {full: like("0")}, False, False, False)
            if not event.persistent:
                lapsed = like(f"{is_full} and not ({event.when.text})")
                filling[f"{name}.lapse"] = SbmlEvent(lapsed, {full: like("0")}, False, False, False)
        last = f"{name}.time.0"
        fills[last] += f" + log(not ({' and '.join(taken)}))"
        sets = {state: like(text) for state, text in fills.items()}
        filling[name] = SbmlEvent(event.when, sets, event.eager, False, False)
        zeros |= dict.fromkeys(fills, like("0"))
    return filling | acting, zeros


def in_turn(
    events: Mapping[str, SbmlEvent],
    definitions: Mapping[str, Expression],
    amounts: Mapping[str, tuple[str, str]],
    ruled: Mapping[str, str],
) -> tuple[dict[str, WrittenEvent], set[str], dict[str, Expression]]:
    """ude's events, the eager ones among them, and a zero for each state that holds a note."""
    noting: dict[str, WrittenEvent] = {}
    acting: dict[str, WrittenEvent] = {}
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
        sets |= diluted(sets, ruled, definitions)
        threatened = not disturbed.isdisjoint(reach(when.names, definitions))
        if event.persistent and threatened:
            due = f"{name}.due"
            notes[due], sets[due] = _like(when, "1"), _like(when, "0")
            when = _like(when, f"{f.symbol(due).text} > 0.5")
        noting |= {f"{name}.trigger": WrittenEvent(event.when, notes)} if notes else {}
        acting[name] = WrittenEvent(when, sets)
        eager |= {name, f"{name}.trigger"} if event.eager else set()
    zeros = {note: _like(each.when, "0") for each in noting.values() for note in each.sets}
    return noting | acting, eager & {*noting, *acting}, zeros


def diluted(
    sets: Mapping[str, Expression], ruled: Mapping[str, str], definitions: Mapping[str, Expression]
) -> dict[str, Expression]:
    """New values for the concentrations in `ruled` whose compartments an event's `sets` resize.

    Each keeps its amount, which is its own new value, or else its old one, times the old size.
    """
    resized = {s: home for s, home in ruled.items() if reach([home], definitions) & sets.keys()}
    texts, found = {name: each.text for name, each in sets.items()}, {}
    for species, home in resized.items():
        behind, size = reach([home], definitions), f.symbol(home).text
        cause = sets[min(behind & sets.keys())]
        if circular := behind & resized.keys():
            text = f"this resizes {home}, whose size follows the concentration {min(circular)}."
            raise cause.place.error(text, "Give that species as an amount.")
        after = substituted(_like(cause, size), definitions, texts).text
        value = texts.get(species, f.symbol(species).text)
        found[species] = _like(cause, f"({value})*{size}/({after})")
    return found


def _like(expression: Expression, text: str) -> Expression:
    return parse(text, expression.place, expression.role)


def _may_meet(a: SbmlEvent, b: SbmlEvent) -> bool:
    """Only events at two different times that are written as numbers surely never fire together."""
    first, second = (_CLOCK.fullmatch(each.when.text) for each in (a, b))
    if not (first and second):
        return True
    return float(first[1] or first[2]) == float(second[1] or second[2])
