"""A `while_loop` with reverse derivatives, which JAX's own lacks.

Nothing is stored: each turn that is undone is first reached again from the start. That suits the
few turns of an inner Newton solve.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from ude.core.jaxprs import function_of, narrowed, reached
from ude.core.linear import linear_map

Turn = Callable[[Sequence[Any], Sequence[Any]], Any]
"""Of what is fixed, and what is carried."""


def reversible(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """The results of a `while` equation."""
    tests, fixed = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    closed, goes_on = eqn.params["body_jaxpr"], core.jaxpr_as_fun(eqn.params["cond_jaxpr"])
    # What no turn changes is worked out before, so that only that has a cotangent to carry.
    jaxpr, carry = closed.jaxpr, closed.jaxpr.invars[fixed:]
    changing = reached(jaxpr, carry)
    eqns = [each for each in jaxpr.eqns if not changing.isdisjoint(each.outvars)]
    atoms = (*jaxpr.outvars, *(v for each in eqns for v in each.invars))
    read = [*dict.fromkeys(v for v in atoms if isinstance(v, core.Var) and v not in changing)]
    before, used = narrowed(closed, read, jaxpr.invars[:fixed])
    consts = core.jaxpr_as_fun(before)(*(operands[tests + i] for i in used))
    info = jaxpr.debug_info.with_unknown_names()
    turn = core.Jaxpr([], [*read, *carry], jaxpr.outvars, eqns, debug_info=info)
    body = core.jaxpr_as_fun(core.ClosedJaxpr(turn, []))
    return _loop(
        lambda consts, carry: goes_on(*consts[:tests], *carry)[0],
        lambda consts, carry: body(*consts[tests:], *carry),
        [*jax.lax.stop_gradient(list(operands[:tests])), *consts],
        list(operands[tests + fixed :]),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _loop(test: Turn, body: Turn, consts: list[Any], start: list[Any]) -> list[Any]:
    return jax.lax.while_loop(
        functools.partial(test, consts), functools.partial(body, consts), start
    )


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _derivative(test: Turn, body: Turn, primals: tuple, tangents: tuple) -> tuple:
    (consts, start), given = primals, [*tangents[0], *tangents[1]]
    n, point = len(consts), [*consts, *start]
    floats = [i for i, x in enumerate(start) if _is_float(x)]
    moving = [
        i for i in range(n) if _is_float(consts[i]) and not isinstance(given[i], SymbolicZero)
    ]
    places = [*moving, *(n + i for i in floats)]

    def of_floats(consts: Sequence, carry: Sequence) -> tuple[Callable, list]:
        """A turn, and its floats that move. Its result is the next floats, and all that is next."""

        def turn(*values: Any) -> tuple[list, list]:
            following = body(values[:n], values[n:])
            return [following[i] for i in floats], following

        values = [*consts, *carry]
        return function_of(places, turn, values), [values[i] for i in places]

    def forward(point: Sequence, vector: Sequence) -> list:
        def turn(consts: Sequence, carry: Sequence) -> list:
            function, at = of_floats(consts[:n], carry[:size])
            _, slopes, following = jax.jvp(function, at, [*consts[n:], *carry[size:]], has_aux=True)
            return [*following, *slopes]

        consts, carry = [*point[:n], *vector[: len(moving)]], [*point[n:], *vector[len(moving) :]]
        return _loop(lambda a, b: test(a[:n], b[:size]), turn, consts, carry)[size:]

    def transpose(point: Sequence, cotangent: Sequence) -> list:
        consts, start = point[:n], list(point[n:])

        def after(most: Any) -> tuple[Any, list]:
            return jax.lax.while_loop(
                lambda at: (at[0] < most) & test(consts, at[1]),
                lambda at: (at[0] + 1, body(consts, at[1])),
                (jnp.int32(0), start),
            )

        def undo(left: tuple) -> tuple:
            turns, sums, cotangent = left
            function, at = of_floats(consts, after(turns - 1)[1])
            found = jax.vjp(function, *at, has_aux=True)[1](cotangent)
            return turns - 1, [*map(jnp.add, sums, found)], list(found[len(moving) :])

        first = after(2**24)[0], [jnp.zeros_like(consts[i]) for i in moving], list(cotangent)
        _, sums, cotangent = jax.lax.while_loop(lambda left: left[0] > 0, undo, first)
        return [*sums, *cotangent]

    size, results = len(start), _loop(test, body, consts, start)
    vector = [
        jnp.zeros_like(point[i]) if isinstance(given[i], SymbolicZero) else given[i] for i in places
    ]
    slopes = dict(zip(floats, linear_map(forward, transpose, point, vector), strict=True))
    still = (SymbolicZero(jax.typeof(x).to_tangent_aval()) for x in results)
    return results, [slopes.get(i, zero) for i, zero in enumerate(still)]


_loop.defjvp(_derivative, symbolic_zeros=True)
