"""Small questions about jaxprs."""

import itertools
import linecache
import math
import os
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.extend import core

_JAX = str(Path(jax.__file__).parent) + os.sep
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]) + os.sep,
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


def reached(jaxpr: Any, sources: Iterable[Any]) -> set[Any]:
    """The sources, and all variables that are computed from them."""
    found = set(sources)
    for eqn in jaxpr.eqns:
        if any(isinstance(v, core.Var) and v in found for v in eqn.invars):
            found.update(eqn.outvars)
    return found


def narrowed(closed: Any, outvars: Sequence[Any], among: Sequence[Any]) -> tuple[Any, list[int]]:
    """The part of a jaxpr that gives `outvars`, and which of the variables `among` it takes."""
    jaxpr = closed.jaxpr
    eqns = live_equations([eqn for eqn in jaxpr.eqns if not eqn.effects], outvars)
    read = {v for v in (*outvars, *(v for e in eqns for v in e.invars)) if isinstance(v, core.Var)}
    used = [i for i, var in enumerate(among) if var in read]
    info = jaxpr.debug_info.with_unknown_names()
    part = core.Jaxpr(jaxpr.constvars, [among[i] for i in used], outvars, eqns, debug_info=info)
    return core.ClosedJaxpr(part, closed.consts), used


def all_equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation, nested ones included."""
    for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from all_equations(inner)


def is_fragile(jaxpr: Any) -> bool:
    """Whether it may not end, or may raise, away from a path."""
    names = (eqn.primitive.name for eqn in all_equations(jaxpr))
    return any("while" in name or "callback" in name for name in names)


def intermediate_size(jaxpr: Any) -> int:
    """How many numbers one evaluation produces along the way."""
    outputs = (var.aval for eqn in all_equations(jaxpr) for var in eqn.outvars)
    return sum(math.prod(getattr(aval, "shape", ())) for aval in outputs)


def _user_frame(eqn: Any) -> tuple[Any, tuple] | None:
    """The innermost code outside installed libraries that led to an equation, and where in it."""
    traceback = eqn.source_info.traceback
    for code, offset in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        name = code.co_filename
        if not name.startswith((*_LIBRARIES, "<frozen")) and "site-packages" not in name:
            return code, next(itertools.islice(code.co_positions(), offset // 2, None))
    return None


def user_line(eqn: Any) -> str | None:
    frame = _user_frame(eqn)
    return frame and f"{frame[0].co_filename}, line {frame[1][0]}"


def user_call(eqn: Any) -> str:
    """The text of the call on that line, if its source can be read."""
    if (frame := _user_frame(eqn)) is None:
        return ""
    code, (line, last_line, start, end) = frame
    text = linecache.getline(code.co_filename, line).encode()[
        start : end if line == last_line else None
    ]
    return text.decode(errors="replace").strip()[:80]


def library_function(eqn: Any) -> str | None:
    """The name of the function that a call with a derivative rule makes, if it is JAX's or ours."""
    if eqn.primitive.name != "custom_jvp_call":
        return None
    name, _, place = eqn.params["call_jaxpr"].jaxpr.debug_info.func_src_info.partition(" at ")
    return name if place.startswith((_JAX, _LIBRARIES[-1])) else None


def is_wrapper(eqn: Any) -> bool:
    """Whether it stands for plain operations, as some functions do in later versions of JAX."""
    return type(eqn.params.get("_prim")).__name__ in ("SearchSorted", "Einsum")


def unwrapped(eqn: Any) -> Any:
    """Those operations, as a closed jaxpr."""
    specs = (jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in eqn.invars)
    primitive = eqn.params["_prim"]
    return jax.make_jaxpr(lambda *x: primitive.expand(*primitive.in_tree.unflatten(x)))(*specs)


def scan_layout(eqn: Any) -> tuple[int, int]:
    """How many of a scan's operands are not sliced, and how many of those are carried."""
    # What is sliced or stacked has one more axis outside the loop than inside it.
    inner = eqn.params["jaxpr"].jaxpr
    pairs = (
        zip(eqn.invars, inner.invars, strict=True),
        zip(eqn.outvars, inner.outvars, strict=True),
    )
    whole, carried = (sum(a.aval.ndim == b.aval.ndim for a, b in each) for each in pairs)
    return whole, carried


def function_of(
    places: Sequence[int], function: Callable[..., Any], operands: Sequence[Any]
) -> Callable[..., Any]:
    """`function` of the operands at `places` alone. The others stay as they are."""

    def narrowed(*new: Any) -> Any:
        given = dict(zip(places, new, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(operands)))

    return narrowed


def apply_equation(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """One equation's results, on new operands."""
    if not any(core.jaxprs_in_params(eqn.params)):
        results = eqn.primitive.bind(*operands, **eqn.params)
        return list(results) if eqn.primitive.multiple_results else [results]
    invars, outvars = ([core.Var(v.aval) for v in each] for each in (eqn.invars, eqn.outvars))
    info = next(core.jaxprs_in_params(eqn.params)).debug_info.with_unknown_names()
    alone = [eqn.replace(invars=invars, outvars=outvars)]
    jaxpr = core.Jaxpr([], invars, outvars, alone, eqn.effects, info)
    return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, []))(*operands)
