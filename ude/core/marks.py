"""Name scopes with which a config's model tells the solver what its tests are for."""

from typing import Any

SMOOTH = "ude_smooth"
"""Tests and kinks that only keep the arithmetic finite. They are no switches."""

EDGE = "ude_edge"
"""The test `x < low` of a function's domain."""

STEEP_EDGE = "ude_steep_edge"
"""The same for a root or a small power, under which a state can run dry."""

TIMED = "ude_timed"
"""A model that gives breaks around its own brief pulses."""


def of(eqn: Any) -> tuple[str, ...]:
    scopes = str(eqn.source_info.name_stack)
    return tuple(mark for mark in (SMOOTH, EDGE, STEEP_EDGE, TIMED) if mark in scopes)
