"""Default tolerances, which follow each state's size."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ude.core.problem import Plan, Problem
from ude.core.solution import succeeded
from ude.solving.primitives import solve_one

UNMOVED, FAINT, CLEAR = range(3)
"""How a state that starts at zero shows against its `atol`. Any other state is `CLEAR`."""

_SCOUTS = 8  # each can find a state that is 1e8 times smaller
_SCOUT_STEPS = 50_000  # a state that holds only rounding errors cannot be resolved
_GLANCES = 8
_MOST_UNITS = 24  # more states are taken for a field, whose far tails need no resolving


def default_tolerances(dtype: DTypeLike) -> tuple[float, float]:
    """`rtol` and `atol` for states whose scale is 1 or more."""
    return (1e-6, 1e-8) if np.dtype(dtype) == np.float64 else (1e-4, 1e-6)


def given_sizes(y0: Float[Array, " d"], doses: Float[Array, "k d"]) -> Float[Array, " d"]:
    return jnp.maximum(jnp.abs(y0), jnp.max(jnp.abs(doses), axis=0, initial=0))


def default_atol(sizes: Float[Array, " d"]) -> Float[Array, " d"]:
    """Shrink the default for small states. One of no size follows the smallest other."""
    smallest = jnp.min(jnp.where(sizes > 0, sizes, 1), initial=1)
    sizes = jnp.where(sizes > 0, jnp.minimum(sizes, 1), smallest)
    return jnp.maximum(default_tolerances(sizes.dtype)[1] * sizes, jnp.finfo(sizes.dtype).tiny)


def _peaks(problem: Problem[Array], ys: Array, every: int = 1) -> Float[Array, " d"]:
    ys = jax.lax.stop_gradient(ys)[len(problem.saves) - 1 :: -every, : len(problem.y0)]
    peaks = jnp.where(jnp.isfinite(ys), jnp.abs(ys), 0).max(axis=0)
    return peaks if len(peaks) <= _MOST_UNITS else jnp.full_like(peaks, peaks.max())


def _visibility(peaks: Array, atol: Array, sizes: Array) -> Int[Array, " d"]:
    clear = (sizes > 0) | (atol <= 100 * default_tolerances(atol.dtype)[0] * peaks)
    return jnp.where(clear, CLEAR, jnp.where(peaks > 0, FAINT, UNMOVED)).astype(jnp.int8)


def visibility(problem: Problem[Array], ys: Array, sizes: Array) -> Int[Array, " d"]:
    """Judged from a few saves, which is cheap beside the solve."""
    return _visibility(_peaks(problem, ys, 1 + len(problem.saves) // _GLANCES), problem.atol, sizes)


class _Scout(NamedTuple):
    left: Array
    trial: Array
    proven: Array


def scouted_atol(plan: Plan, problem: Problem[Array], sizes: Array) -> Float[Array, " d"]:
    """Solve, with no derivatives, until `atol` suits the states that start at zero."""
    plan = dataclasses.replace(plan, max_steps=min(plan.max_steps, _SCOUT_STEPS))
    still, sizes = jax.lax.stop_gradient((problem, sizes))

    def again(last: _Scout) -> _Scout:
        # Under vmap, a trajectory that is done is still solved. So it is given no way to go.
        saves = jnp.where(last.left > 0, still.saves, 0)
        ys, trail = solve_one(plan, still._replace(saves=saves, atol=last.trial))
        peaks, ok = _peaks(still, ys), succeeded(trail.status)
        faint = _visibility(peaks, last.trial, sizes) == FAINT
        return _Scout(
            jnp.where(ok & faint.any(), last.left - 1, 0),
            jnp.where(faint, default_atol(peaks), last.trial),
            jnp.where(ok, last.trial, last.proven),
        )

    first = _Scout(jnp.int32(_SCOUTS), still.atol, still.atol)
    return jax.lax.while_loop(lambda last: last.left > 0, again, first).proven
