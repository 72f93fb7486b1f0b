"""Moves what a model computes from its parameters alone out of the solve.

A table that is made inside the model, as by `jnp.linspace`, then becomes one that is looked up.
A draw from a fixed key, such as the vector of a trace estimator, becomes a parameter.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from ude.core.jaxprs import all_equations, narrowed, reached
from ude.kernel.indexing import LONGEST_CHOICE

Given = tuple[Any, int | None]
"""A parameter's value, and its axis over the trajectories."""

_MAY_LOOK_UP = ("dynamic_slice", "gather", "scan", "while", "cond")
_ARRANGING = ("broadcast_in_dim", "convert_element_type", "reshape", "rev", "slice", "squeeze")


def computed_tables(closed: Any) -> list[Any]:
    """Those variables of a field's jaxpr."""
    jaxpr = closed.jaxpr
    if not any(eqn.primitive.name in _MAY_LOOK_UP for eqn in jaxpr.eqns):
        return []
    moving, given = reached(jaxpr, jaxpr.invars[:3]), reached(jaxpr, jaxpr.invars[3:])
    makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
    fixed = (given - moving) & makers.keys()

    def source(var: Any) -> Any:
        while var in fixed and makers[var].primitive.name in _ARRANGING:
            var = makers[var].invars[0]
        return var

    needed, found = {v for v in jaxpr.outvars if isinstance(v, core.Var)}, {}
    for eqn in reversed(jaxpr.eqns):
        if any(var in needed and var not in found for var in eqn.outvars):
            operands = [v for v in eqn.invars if isinstance(v, core.Var)]
            needed.update(operands)
            for var in map(source, operands if eqn.primitive.name in _MAY_LOOK_UP else ()):
                if var in fixed and var.aval.size > LONGEST_CHOICE and var.aval.dtype.kind == "f":
                    found[var] = None
    return list(found)


def fixed_draws(closed: Any) -> list[Any]:
    """The variables through which such draws meet the time or the state."""
    jaxpr = closed.jaxpr
    draws = [var for eqn in jaxpr.eqns if _is_random(eqn) for var in eqn.outvars]
    if not draws:
        return []
    moving = reached(jaxpr, jaxpr.invars[:3])
    fixed = reached(jaxpr, draws) - moving
    read = (var for eqn in jaxpr.eqns if moving.intersection(eqn.outvars) for var in eqn.invars)
    met = (var for var in (*read, *jaxpr.outvars) if isinstance(var, core.Var) and var in fixed)
    return [var for var in met if not jnp.issubdtype(var.aval.dtype, jax.dtypes.extended)]  # pyright: ignore[reportAttributeAccessIssue]


def _is_random(eqn: Any) -> bool:
    inner = (x for jaxpr in core.jaxprs_in_params(eqn.params) for x in all_equations(jaxpr))
    return any(x.primitive.name.startswith(("random_", "threefry")) for x in (eqn, *inner))


def value_of(closed: Any, var: Any, params: Sequence[Given]) -> Given:
    """Of a variable that depends on neither the time nor the state."""
    part, used = narrowed(closed, [var], closed.jaxpr.invars[3:])
    dtypes = [aval.dtype for aval in part.in_avals]
    values = [jnp.asarray(params[i][0], dtype) for i, dtype in zip(used, dtypes, strict=True)]
    axes, function = tuple(params[i][1] for i in used), core.jaxpr_as_fun(part)
    if 0 in axes:
        return jax.vmap(function, axes)(*values)[0], 0
    return function(*values)[0], None


def hoisted(closed: Any, tables: Sequence[Any]) -> Any:
    """The jaxpr, with these variables as its last inputs."""
    jaxpr, inputs = closed.jaxpr, {var: core.Var(var.aval) for var in tables}

    def renamed(atoms: Sequence[Any]) -> list[Any]:
        return [inputs.get(v, v) if isinstance(v, core.Var) else v for v in atoms]

    eqns = [eqn.replace(invars=renamed(eqn.invars)) for eqn in jaxpr.eqns]
    invars, outvars = [*jaxpr.invars, *inputs.values()], renamed(jaxpr.outvars)
    changed = jaxpr.replace(invars=invars, outvars=outvars, eqns=eqns)
    return core.ClosedJaxpr(changed, closed.consts)
