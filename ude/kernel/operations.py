"""The elementwise operations of the IR: their C text, and how constants fold."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Operation(NamedTuple):
    text: str
    cost: int = 1
    """Roughly, in machine instructions."""
    fold: Callable[..., Any] | None = None
    takes_masks: int = 0
    """How many of its first operands are truth values."""
    gives_mask: bool = False


def _comparison(sign: str, fold: Callable[..., Any]) -> Operation:
    return Operation(f"{{0}} {sign} {{1}}", fold=fold, gives_mask=True)


def _logic(text: str, fold: Callable[..., Any]) -> Operation:
    return Operation(text, fold=fold, takes_masks=2, gives_mask=True)


OPERATIONS = {
    "add": Operation("{0} + {1}", fold=operator.add),
    "sub": Operation("{0} - {1}", fold=operator.sub),
    "mul": Operation("{0} * {1}", fold=operator.mul),
    "div": Operation("m_div({0}, {1})", 6, np.divide),
    "neg": Operation("-{0}", fold=operator.neg),
    "fma": Operation("m_fma({0}, {1}, {2})"),
    "abs": Operation("m_abs({0})", fold=abs),
    "max": Operation("m_max({0}, {1})", 3, np.maximum),
    "min": Operation("m_min({0}, {1})", 3, np.minimum),
    "floor": Operation("m_floor({0})", fold=np.floor),
    "ceil": Operation("m_ceil({0})", fold=np.ceil),
    "trunc": Operation("m_trunc({0})", fold=np.trunc),
    "rint": Operation("m_rint({0})", fold=np.rint),
    "mask_bits": Operation("m_mask_bits({0}, {1})"),
    "rem": Operation("m_fmod({0}, {1})", 40, np.fmod),
    "sqrt": Operation("m_sqrt({0})", 8, np.sqrt),
    "pow": Operation("m_pow({0}, {1})", 50, np.power),
    "atan2": Operation("m_atan2({0}, {1})", 100),
    "uniform": Operation("m_uniform({0}, {1}, {2}, {3}, {4}, {5})", 150),
    "tanh": Operation("m_tanh({0})", 15),
    **{n: Operation(f"m_{n}({{0}})", 20) for n in ("exp", "expm1", "log", "log1p", "sin", "cos")},
    **{
        name: Operation(f"m_{name}({{0}})", 100)
        for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh", "cbrt", "erf", "erfc")
    },
    "lt": _comparison("<", operator.lt),
    "le": _comparison("<=", operator.le),
    "gt": _comparison(">", operator.gt),
    "ge": _comparison(">=", operator.ge),
    "eq": _comparison("==", operator.eq),
    "ne": _comparison("!=", operator.ne),
    "and": _logic("{0} & {1}", np.logical_and),
    "or": _logic("{0} | {1}", np.logical_or),
    "xor": _logic("{0} ^ {1}", np.logical_xor),
    "not": _logic("no({0})", np.logical_not),
    "select": Operation("select({0}, {1}, {2})", takes_masks=1),
    # Zero in the lanes whose step was not accepted, whatever NaN they hold.
    "keep": Operation("keep(live, {0})"),
}
