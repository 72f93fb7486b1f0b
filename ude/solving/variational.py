"""The variational equation: a model and its tangent, as one model with twice the states.

A solve's second derivative is the first derivative of that one's, and so on to every order.
"""

import functools
from collections.abc import Callable
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ude.core.errors import UdeError
from ude.core.jaxprs import function_of
from ude.core.problem import Field, Operands, Plan
from ude.solving.choice import replanned
from ude.solving.closure_conversion import derived
from ude.solving.time_slopes import Solve
from ude.switching import holding
from ude.switching.kinds import Kind
from ude.switching.sites import Policy


def _refuse(what: str) -> UdeError:
    return UdeError(
        f"A solve {what} has first derivatives only. For curvature, use the Gauss-Newton matrix "
        "J.T @ J from jax.jacfwd, or finite differences of jax.grad."
    )


@jax.custom_jvp
def _unmoved(x: Array) -> Array:
    return x


@_unmoved.defjvp
def _(primals: tuple, tangents: tuple) -> tuple:
    raise _refuse("whose rates jump where a state or a parameter says")


@functools.lru_cache(maxsize=64)
def _doubled(field: Field, moving: tuple[bool, ...], kinks: bool) -> Field:
    """Its row ends in the row's tangent, and its parameters in theirs, for those that move."""
    time, y, row, *params = field.inputs
    size, width = field.size, row.shape[0]
    # A kink is written as a test. In the tangent's rates it is a jump, which a solve then finds.
    policy = Policy(kinks=kinks, edges=False, forward=True, activations_bend=True)

    def choose(kind: Kind, x: Array) -> Array:
        if kind.jumps:
            _unmoved(x)
        return kind.natural(x)

    def rates(time: Array, y: Array, row: Array, *given: Array) -> Array:
        def model(*operands: Array) -> Array:
            return holding.evaluate(field.jaxpr, [time, *operands], choose, policy)[0]

        operands = [y[:size], row[:width], *given[: len(params)]]
        places = list(compress(range(len(operands)), (True, *moving)))
        tangents = [y[size:], *[row[width:]] * moving[0], *given[len(params) :]]
        function = function_of(places, model, operands)
        return jnp.concatenate(jax.jvp(function, [operands[i] for i in places], tangents))

    y, row = (jax.ShapeDtypeStruct((n,), field.dtype) for n in (2 * size, width * (1 + moving[0])))
    specs = (time, y, row, *params, *compress(params, moving[1:]))
    mass = tuple(map(tuple, np.kron(np.eye(2), field.mass).tolist())) if field.mass else ()
    return derived((field, moving, kinks), rates, specs, field.rules, mass)


def tangent_by(solve: Solve, plan: Plan, moving: Operands[bool]) -> Callable[..., Array]:
    """One trajectory's tangent, as a function of its operands and then of those that move."""
    if plan.events or plan.slopes or moving.stops:
        raise _refuse("with events, or with times that move a jump,")
    if plan.field.lags:
        raise _refuse("with a delay")
    plan = replanned(plan, _doubled(plan.field, (moving.rows, *moving.params), not plan.fixed))
    count = len(moving.flat())

    def tangent(*operands: Array) -> Float[Array, "t d"]:
        problem, given = Operands.of(operands[:count]), iter(operands[count:])
        pairs = zip(problem.flat(), moving.flat(), strict=True)
        slopes = Operands.of([next(given) if m else jnp.zeros_like(x) for x, m in pairs])
        both = problem._replace(
            y0=jnp.append(problem.y0, slopes.y0),
            jumps=jnp.hstack([problem.jumps, slopes.jumps]),
            rows=jnp.hstack([problem.rows, *[slopes.rows] * moving.rows]),
            atol=jnp.tile(problem.atol, 2),
            params=(*problem.params, *compress(slopes.params, moving.params)),
        )
        return solve(plan, both)[0].ys[:, len(problem.y0) :]

    return tangent
