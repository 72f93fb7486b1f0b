"""Rewrites a model with delays as one that reads pieces of its past from the end of its row.

A kernel keeps every step's interpolant, and hands over the one that holds each earlier time. The
model evaluates it, so its derivatives include those of the delays. What jumps in the past, at the
start or at a dose, is written as a switch, on which steps land.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array

from ude.core.delays import DEGREE, delay_p, piece_size
from ude.core.errors import InputError
from ude.core.jaxprs import all_equations, narrowed, reached, user_line
from ude.core.problem import Field
from ude.solving import hoisting
from ude.solving.closure_conversion import derived
from ude.solving.schedule import Timeline
from ude.solving.state import is_traced
from ude.solving.trace import Tracing
from ude.switching.hybrid import without_limits


def with_delays(field: Field, line: Timeline, trace: Tracing) -> tuple[Field, Timeline]:
    """The timeline gets the delays. With doses, their times and totals join the parameters."""
    if not (eqns := _checked(field, trace.has_breaks)):
        return field, line
    if not is_traced(line.saves) and np.any(line.saves[..., -1] < 0):
        raise InputError("A delay needs time to run forward, but ts falls.")
    given = list(zip(trace.params, trace.axes, strict=True))
    values = [hoisting.value_of(field.jaxpr, eqn.invars[1], given)[0] for eqn in eqns]
    for eqn, value in zip(eqns, values, strict=True):
        if not is_traced(value) and not np.all(np.asarray(value) >= 0):
            raise _error(eqn, f"is {np.min(value):g}, but it must be zero or more")
    lags = jnp.stack(jnp.broadcast_arrays(*values), axis=-1).astype(field.dtype)
    count = 0
    if line.doses:
        times, totals = _accumulated(*line.doses[:2])
        trace.params += [times, totals]
        trace.axes += [0 if times.ndim > 1 else None] * 2
        count = times.shape[-1]
    return _recalling(field, trace.has_breaks, count), line._replace(lags=lags)


def _error(eqn: Any, cause: str) -> InputError:
    return InputError(f"{user_line(eqn) or 'In the model'}: the delay {cause}.")


def _checked(field: Field, has_breaks: bool) -> list[Any]:
    jaxpr = field.jaxpr.jaxpr
    eqns = [eqn for eqn in jaxpr.eqns if eqn.primitive is delay_p]
    for eqn in all_equations(jaxpr):
        if eqn.primitive is delay_p and not any(eqn is each for each in eqns):
            raise _error(eqn, "is taken inside a loop, a branch or a custom rule. Take it before")
    if not eqns:
        return []
    reads = (eqn for eqn in jaxpr.eqns if any(v is jaxpr.invars[2] for v in eqn.invars))
    inputs = [e.outvars[0] for e in reads if e.params["start_indices"][0] >= 2 * has_breaks]
    moving, driven = reached(jaxpr, jaxpr.invars[:3]), reached(jaxpr, inputs)
    delayed = reached(jaxpr, (eqn.outvars[0] for eqn in eqns))
    for eqn in eqns:
        x, tau, *past = (v if isinstance(v, core.Var) else None for v in eqn.invars)
        if tau in moving or eqn.invars[1].aval.ndim:
            raise _error(eqn, "must be one number that does not change with the time or the state")
        if not driven.isdisjoint((x, *past)):
            raise _error(
                eqn, "is of an input. Shift that input's times, or delay a state that it drives"
            )
        if not delayed.isdisjoint((x, *past)):
            raise _error(eqn, "is of another delay. Take one, of their sum")
    return eqns


@jax.jit
def _accumulated(times: Array, amounts: Array) -> tuple[Array, Array]:
    """The doses' times in order, and what has been given before the first and after each."""
    order = jnp.argsort(times, axis=-1)
    totals = jnp.cumsum(jnp.take_along_axis(amounts, order[..., None], axis=-2), axis=-2)
    none = jnp.zeros_like(totals[..., :1, :])
    return jnp.take_along_axis(times, order, -1), jnp.concatenate([none, totals], axis=-2)


@functools.lru_cache(maxsize=64)
def _recalling(field: Field, has_breaks: bool, doses: int) -> Field:
    eqns, closed, size = _checked(field, has_breaks), field.jaxpr, field.size
    inputs, given = closed.jaxpr.invars, field.inputs[2].shape[0]
    present = hoisting.hoisted(closed, [eqn.outvars[0] for eqn in eqns])

    def value(atom: Any, point: Sequence[Array], jaxpr: Any = closed) -> Array:
        part, used = narrowed(jaxpr, [atom], jaxpr.jaxpr.invars)
        return core.jaxpr_as_fun(part)(*(point[i] for i in used))[0]

    def rates(time: Array, y: Array, row: Array, *params: Array) -> Array:
        now, values = [time, y, row[:given], *params][: len(inputs)], []
        pieces = row[given + len(eqns) :].reshape(len(eqns), -1)
        for eqn, piece in zip(eqns, pieces, strict=True):
            x, tau, *past = eqn.invars
            lag = value(tau, now).astype(time.dtype)
            start, pace = jax.lax.stop_gradient(piece[:2])
            share = (time - lag - start) * pace
            terms = piece[2:].reshape(DEGREE + 1, size)[::-1]
            state = functools.reduce(lambda total, term: total * share + term, terms)
            if doses:
                times, totals = params[-2:]
                held = jnp.where(pace > 0, jnp.searchsorted(times, start, "right"), 0)
                state += totals[jnp.searchsorted(times, time - lag, "right")] - totals[held]
            free = without_limits(now[2]) if has_breaks else now[2]
            then = [time - lag, jnp.where(lag > 0, state, y), free, *now[3:]]
            found = value(x, then)
            values.append(jnp.where(time < lag, value(past[0], then), found) if past else found)
        return value(present.jaxpr.outvars[0], [*now, *values], present)

    shapes = [
        (given + len(eqns) * (1 + piece_size(size)),),
        *[(doses,), (doses + 1, size)] * (doses > 0),
    ]
    row, *more = (jax.ShapeDtypeStruct(shape, field.dtype) for shape in shapes)
    specs = (*field.inputs[:2], row, *field.inputs[3:], *more)
    return derived((field, "delays", has_breaks, doses), rates, specs, field.rules, lags=len(eqns))
