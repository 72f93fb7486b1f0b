"""Launch a solve in its cheapest form first, and again if the result shows that it needs more."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from ude.core.problem import STIFF, Plan, Trail
from ude.core.solution import EventLog
from ude.solving.state import is_traced


def solve(
    launch: Callable[..., tuple], plan: Plan, operands: tuple, *, blind: bool
) -> tuple[PyTree, Trail[Array], EventLog | None]:
    """`operands` begin with y0's leaves. If `blind`, nothing else tells the states' sizes."""
    ys, trail, log, faint = _with_its_method(launch, plan, operands)
    try:
        again = bool(faint)
    except jax.errors.ConcretizationTypeError:
        # Under jit or vmap the result cannot be seen, and scouting every solve would double its
        # cost. So only one that starts from nothing is scouted.
        y0 = operands[0]
        again = blind and not plan.fixed and not is_traced(y0)
        again = again and not any(np.asarray(leaf).any() for leaf in y0)
    if again:
        plan = dataclasses.replace(plan, scouted=True)
        ys, trail, log, _ = _with_its_method(launch, plan, operands)
    return ys, trail, log


def _with_its_method(launch: Callable[..., tuple], plan: Plan, operands: Any) -> tuple:
    if plan.engine == "diffrax" and len(plan.methods) == 2 and not is_traced(operands):
        # An implicit solver is slow to compile, so first see whether it is needed.
        result = launch(plan=dataclasses.replace(plan, probing=True))
        if not is_traced(result[1]) and not (result[1].status == STIFF).any():
            return result
    return launch(plan=plan)
