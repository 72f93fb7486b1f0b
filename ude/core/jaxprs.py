"""Small questions about jaxprs."""

import math
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jax.extend import core

CHECKED = "ude_checked"
"""The name scope of a model that reports its own jumps."""

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]) + "/",
)


def live_equations(eqns: Sequence[Any], outvars: Sequence[Any]) -> list[Any]:
    """The equations that an output or a side effect needs."""
    needed = {v for v in outvars if isinstance(v, core.Var)}
    live = []
    for eqn in reversed(eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            live.append(eqn)
            needed.update(v for v in eqn.invars if isinstance(v, core.Var))
    return live[::-1]


def all_equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation, nested ones included."""
    for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from all_equations(inner)


def intermediate_size(jaxpr: Any) -> int:
    """How many numbers one evaluation produces along the way."""
    outputs = (var.aval for eqn in all_equations(jaxpr) for var in eqn.outvars)
    return sum(math.prod(getattr(aval, "shape", ())) for aval in outputs)


def user_line(eqn: Any) -> str | None:
    """The innermost line outside installed libraries that led to an equation."""
    traceback = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        name = frame.file_name
        if not name.startswith((*_LIBRARIES, "<frozen")) and "site-packages" not in name:
            return f"{name}, line {frame.line_num}"
    return None
