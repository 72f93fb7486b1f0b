"""Evaluate a traced function with its switches held, so that it is smooth past their edges.

Every comparison, `sign`, `floor`, `max` or root whose argument moves with the time or the state is
a *site*. At each, the caller is asked for the mode to use. Loops of known length are unrolled and
branches are opened, so that the sites inside them count too. A function with a derivative rule of
its own is taken as smooth, and so is a `while_loop` after its first turns.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array

from ude.core import marks
from ude.core.jaxprs import (
    all_equations,
    apply_equation,
    is_wrapper,
    scan_layout,
    unwrapped,
)
from ude.switching.sites import (
    JUMPING,
    ORDERS,
    RULES,
    Choose,
    Policy,
    Sites,
    Value,
    gate,
    is_real,
    is_square,
    operation,
)

REVERSE_ONLY = "custom_vjp_call"

_LONGEST_LOOP, _WHILE_TURNS = 1024, 16
_CALLS = {"checkpoint": "jaxpr", "remat2": "jaxpr", "jit": "jaxpr", "closed_call": "call_jaxpr"}


def evaluate(closed: Any, inputs: Sequence[Array], choose: Choose, policy: Policy) -> list[Array]:
    """The outputs of a jaxpr whose first two inputs are the time and the state."""
    time, y, *others = inputs
    values = [Value(time, True), Value(y, True, True), *map(Value, others)]
    return [value.array for value in _Walk(choose, policy).run(closed, values)]


def may_have_sites(closed: Any) -> bool:
    names = (*RULES, REVERSE_ONLY)
    return any(operation(eqn) in names or is_wrapper(eqn) for eqn in all_equations(closed))


class _Walk(Sites):
    def run(self, closed: Any, inputs: Sequence[Value]) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known |= zip(jaxpr.constvars, map(Value, getattr(closed, "consts", ())), strict=True)
        self.activations |= _activations(jaxpr)
        self.unfelt |= _unfelt(jaxpr)

        def read(atom: Any) -> Value:
            if isinstance(atom, core.Var):
                return known[atom]
            return Value(np.asarray(atom.val, atom.aval.dtype))

        for eqn in jaxpr.eqns:
            known |= zip(eqn.outvars, self.apply(eqn, [*map(read, eqn.invars)]), strict=True)
        return [*map(read, jaxpr.outvars)]

    def apply(self, eqn: Any, args: list[Value]) -> list[Value]:
        name, moving = operation(eqn), any(x.moving for x in args)
        watched = moving and marks.SMOOTH not in marks.of(eqn)
        if watched and is_wrapper(eqn):
            return self.run(unwrapped(eqn), args)
        opens = (
            (watched or self.policy.forward)
            and name in _STRUCTURE
            and any(map(may_have_sites, _bodies(eqn)))
        )
        if opens and (results := _STRUCTURE[name](self, eqn, args)) is not None:
            return results
        if self.policy.blind and "callback" in name:
            args = [Value(jax.lax.stop_gradient(x.array), x.moving, x.of_state) for x in args]
        rule = RULES.get(name) if watched else None
        held = rule(self, eqn, *args) if rule else None
        apply = _by_transposing if self.policy.forward and name == REVERSE_ONLY else apply_equation
        arrays = apply(eqn, [x.array for x in args]) if held is None else [held]
        stepped = held is not None and name in ("sign", "floor", "ceil", "round")
        of_state, square = any(x.of_state for x in args), is_square(name, eqn, args)
        results = []
        for array, var in zip(arrays, eqn.outvars, strict=True):
            array = array if held is None else jnp.asarray(array, var.aval.dtype)
            moves = moving and not stepped and (is_real(array) or name == "bitcast_convert_type")
            results.append(Value(array, moves, of_state and moves, square, name, eqn, (*args,)))
        return results


def _bodies(eqn: Any) -> list[Any]:
    return list(core.jaxprs_in_params(eqn.params))


def _activations(jaxpr: Any) -> set[Any]:
    """The tests that choose their own operand, as in `where(x > 0, x, 0.01 * x)`."""
    variables = [[v for v in eqn.invars if isinstance(v, core.Var)] for eqn in jaxpr.eqns]
    pairs = list(zip(jaxpr.eqns, variables, strict=True))
    tested = {eqn.outvars[0]: set(used) for eqn, used in pairs if eqn.primitive.name in ORDERS}
    choices = (used for eqn, used in pairs if eqn.primitive.name == "select_n" and used)
    return {used[0] for used in choices if not tested.get(used[0], set()).isdisjoint(used[1:])}


def _unfelt(jaxpr: Any) -> set[Any]:
    """What only reaches a `stop_gradient`, as the maximum that `softmax` subtracts does."""
    felt = {v for v in jaxpr.outvars if isinstance(v, core.Var)}
    for eqn in reversed(jaxpr.eqns):
        if eqn.primitive.name != "stop_gradient" and not felt.isdisjoint(eqn.outvars):
            felt.update(v for v in eqn.invars if isinstance(v, core.Var))
    return {v for eqn in jaxpr.eqns for v in eqn.outvars} - felt


def _call(walk: _Walk, eqn: Any, args: list[Value]) -> list[Value]:
    return walk.run(eqn.params[_CALLS[eqn.primitive.name]], args)


def _cond(walk: _Walk, eqn: Any, args: list[Value]) -> list[Value] | None:
    """Every branch runs. Gates keep the NaN of one that is not taken out of the derivatives."""
    if eqn.params.get("branches_platforms") is not None:
        return None
    index, branches = args[0].array, []
    for i, branch in enumerate(eqn.params["branches"]):
        gated = [dataclasses.replace(x, array=gate(index == i, x.array)) for x in args[1:]]
        branches.append(walk.run(branch, gated))
    choose = functools.partial(jax.lax.select_n, index)
    return [_joined(lambda xs: choose(*xs), cases) for cases in zip(*branches, strict=True)]


def _scan(walk: _Walk, eqn: Any, args: list[Value]) -> list[Value] | None:
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    if not 0 < length <= _LONGEST_LOOP:
        return None
    whole, carried = scan_layout(eqn)
    fixed, carry, rows = args[: whole - carried], args[whole - carried : whole], {}
    for i in range(length)[:: -1 if eqn.params["reverse"] else 1]:
        sliced = [Value(x.array[i], x.moving, x.of_state) for x in args[whole:]]
        results = walk.run(body, [*fixed, *carry, *sliced])
        carry, rows[i] = results[:carried], results[carried:]
    columns = zip(*(rows[i] for i in range(length)), strict=True)
    return [*carry, *(_joined(jnp.stack, column) for column in columns)]


def _while(walk: _Walk, eqn: Any, args: list[Value]) -> list[Value] | None:
    """The first turns are unrolled, and held where they jump. The loop itself does any others."""
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    if eqn.effects or not any(operation(each) in JUMPING for each in all_equations(body)):
        return None
    tests, fixed = (
        eqn.params["cond_nconsts"],
        eqn.params["cond_nconsts"] + eqn.params["body_nconsts"],
    )
    inner, carry = _Walk(walk.choose, walk.policy._replace(kinks=False)), args[fixed:]
    for _ in range(_WHILE_TURNS):
        (goes,) = core.jaxpr_as_fun(test)(*(x.array for x in (*args[:tests], *carry)))
        pairs = zip(inner.run(body, [*args[tests:fixed], *carry]), carry, strict=True)
        carry = [_joined(lambda xs, goes=goes: jnp.where(goes, *xs), pair) for pair in pairs]
    ends = apply_equation(eqn, [x.array for x in (*args[:fixed], *carry)])
    return [Value(end, x.moving, x.of_state) for end, x in zip(ends, carry, strict=True)]


def _by_transposing(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """A `custom_vjp` function, whose forward derivative is the transpose of its own rule.

    A rule that is not linear, such as one that clips, has none. The plain derivative stands in.
    """
    moving = [i for i, x in enumerate(operands) if i >= eqn.params["num_consts"] and is_real(x)]

    def of_moving(apply: Callable[..., list], *new: Array) -> list[Array]:
        given = dict(zip(moving, new, strict=True))
        return list(apply(*(given.get(i, x) for i, x in enumerate(operands))))

    plain = functools.partial(of_moving, core.jaxpr_as_fun(eqn.params["call_jaxpr"]))
    ruled = functools.partial(of_moving, lambda *x: apply_equation(eqn, x))
    primals = [operands[i] for i in moving]

    def slope(primals: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
        results, back = jax.vjp(ruled, *primals)
        return jax.linear_transpose(back, results)(tuple(tangents))[0]

    try:
        jax.eval_shape(slope, primals, primals)
    except (NotImplementedError, AssertionError, TypeError, ValueError):
        return plain(*primals)
    # The values come from the plain function, whose own derivative is never asked for.
    still = jax.lax.stop_gradient(primals)
    changes = slope(still, [x - fixed for x, fixed in zip(primals, still, strict=True)])
    return [x + dx if is_real(x) else x for x, dx in zip(plain(*still), changes, strict=True)]


def _joined(join: Callable[[list[Any]], Array], parts: Sequence[Value]) -> Value:
    array = join([x.array for x in parts])
    return Value(array, any(x.moving for x in parts), any(x.of_state for x in parts))


_STRUCTURE = {**dict.fromkeys(_CALLS, _call), "cond": _cond, "scan": _scan, "while": _while}
