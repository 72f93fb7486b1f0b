"""Evaluate a traced function with its switches held, so that it is smooth past their edges.

Every comparison, `sign`, `floor`, `max` or root whose argument moves with the time or the state is
a *site*. At each, the caller is asked for the mode to use. Loops are unrolled, and branches and
functions with derivative rules are opened, so that the sites inside them count too.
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

from ude.core import loops, marks
from ude.core.jaxprs import (
    all_equations,
    apply_equation,
    function_of,
    is_wrapper,
    library_function,
    scan_layout,
    unwrapped,
)
from ude.switching import dataflow, kinds
from ude.switching.dataflow import REWRITES
from ude.switching.kinds import Kind
from ude.switching.sites import (
    MANY,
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

_LONG_LOOP = 1024  # A longer one is unrolled only if it jumps.
_WHILE_TURNS = 32
_CALLS = {"checkpoint": "jaxpr", "remat2": "jaxpr", "jit": "jaxpr"}
_CALLS |= {"closed_call": "call_jaxpr", "eval_jaxpr": "call_jaxpr"}


def evaluate(closed: Any, inputs: Sequence[Array], choose: Choose, policy: Policy) -> list[Array]:
    """The outputs of a jaxpr whose first two inputs are the time and the state."""
    time, y, *others = inputs
    values = [Value(time, True), Value(y, True, True), *map(Value, others)]
    return [value.array for value in _Walk(choose, policy).run(closed, values)]


def may_have_sites(closed: Any) -> bool:
    names = (*RULES, *REWRITES, REVERSE_ONLY, "while")
    return any(operation(eqn) in names or is_wrapper(eqn) for eqn in all_equations(closed))


_roles = functools.lru_cache(maxsize=256)(dataflow.roles)


class _Walk(Sites):
    def run(self, closed: Any, inputs: Sequence[Value]) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known |= zip(jaxpr.constvars, map(Value, getattr(closed, "consts", ())), strict=True)
        activations, unfelt, searches = _roles(jaxpr)
        self.activations |= activations
        self.unfelt |= unfelt
        self.searches |= searches

        def read(atom: Any) -> Value:
            if isinstance(atom, core.Var):
                return known[atom]
            return Value(np.asarray(atom.val, atom.aval.dtype))

        for eqn in jaxpr.eqns:
            known |= zip(eqn.outvars, self.apply(eqn, [*map(read, eqn.invars)]), strict=True)
        return [*map(read, jaxpr.outvars)]

    def apply(self, eqn: Any, args: list[Value]) -> list[Value]:
        name, moving = operation(eqn), any(x.moving for x in args)
        watched = moving and marks.SMOOTH not in marks.of(eqn) and not self.skips_search(eqn)
        if watched and is_wrapper(eqn):
            return self.run(unwrapped(eqn), args)
        if watched and name in REWRITES and (len(args) > 1 or name != "sort" or _few(args[0])):
            rewrite = functools.partial(REWRITES[name], **eqn.params)
            return self.run(jax.make_jaxpr(rewrite)(*(x.array for x in args)), args)
        opens = (
            (watched or (self.policy.forward and not moving))
            and name in _STRUCTURE
            and any(map(may_have_sites, _bodies(eqn)))
        )
        if opens and (results := _STRUCTURE[name](self, eqn, args)) is not None:
            return results
        if self.policy.blind and "callback" in name:
            args = [Value(jax.lax.stop_gradient(x.array), x.moving, x.of_state) for x in args]
        rule = RULES.get(name) if watched else None
        held = rule(self, eqn, *args) if rule else None
        arrays = self.as_written(eqn, args) if held is None else [held]
        stepped = held is not None and name in ("sign", "floor", "ceil", "round")
        of_state, square = any(x.of_state for x in args), is_square(name, eqn, args)
        results = []
        for array, var in zip(arrays, eqn.outvars, strict=True):
            array = array if held is None else jnp.asarray(array, var.aval.dtype)
            moves = moving and not stepped and (is_real(array) or name == "bitcast_convert_type")
            results.append(Value(array, moves, of_state and moves, square, name, eqn, (*args,)))
        return results

    def as_written(self, eqn: Any, args: list[Value]) -> list[Any]:
        operands = [x.array for x in args]
        if self.policy.forward and eqn.primitive.name == REVERSE_ONLY:
            return _by_transposing(eqn, operands)
        if eqn.primitive.name == "while" and not eqn.effects:
            return loops.reversible(eqn, operands)
        return apply_equation(eqn, operands)

    def trial(self, body: Any, args: Sequence[Value]) -> tuple[list[Kind], bool]:
        """The sites that a body would hold, and whether any of its results would move."""
        found, results = [], []

        def choose(kind: Kind, x: Array) -> Array:
            found.append(kind)
            return kind.natural(x)

        jax.eval_shape(lambda: results.extend(_Walk(choose, self.policy).run(body, args)))
        return found, any(x.moving for x in results)

    def jumps_in_a_turn(self, body: Any, args: Sequence[Value], carry: range) -> bool:
        """By a later turn, any float of the carry may have come to move."""
        moving, of_state = any(x.moving for x in args), any(x.of_state for x in args)
        later = [
            Value(x.array, moving, of_state) if i in carry and is_real(x.array) else x
            for i, x in enumerate(args)
        ]
        return any(kind.jumps and kind is not kinds.DOMAIN for kind in self.trial(body, later)[0])


def _few(x: Value) -> bool:
    """Sorted values only bend, so error control can be left with many of them."""
    return np.size(x.array) < 2 * MANY


def _bodies(eqn: Any) -> list[Any]:
    return list(core.jaxprs_in_params(eqn.params))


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
    whole, carried = scan_layout(eqn)
    fixed, carry, rows = args[: whole - carried], args[whole - carried : whole], {}

    def turn(i: int) -> list[Value]:
        return [*fixed, *carry, *(Value(x.array[i], x.moving, x.of_state) for x in args[whole:])]

    places = range(len(fixed), whole)
    if not length or (length > _LONG_LOOP and not walk.jumps_in_a_turn(body, turn(0), places)):
        return None
    for i in range(length)[:: -1 if eqn.params["reverse"] else 1]:
        results = walk.run(body, turn(i))
        carry, rows[i] = results[:carried], results[carried:]
    columns = zip(*(rows[i] for i in range(length)), strict=True)
    return [*carry, *(_joined(jnp.stack, column) for column in columns)]


def _while(walk: _Walk, eqn: Any, args: list[Value]) -> list[Value] | None:
    """A loop that jumps is unrolled. If it needs more turns than that, it gives NaN."""
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    tests = eqn.params["cond_nconsts"]
    fixed = tests + eqn.params["body_nconsts"]
    places = range(fixed - tests, len(args) - tests)
    if eqn.effects or not walk.jumps_in_a_turn(body, args[tests:], places):
        return None
    inner, carry = _Walk(walk.choose, walk.policy._replace(kinks=False)), args[fixed:]

    def goes_on() -> Array:
        return core.jaxpr_as_fun(test)(*(x.array for x in (*args[:tests], *carry)))[0]

    for _ in range(_WHILE_TURNS):
        pairs = zip(inner.run(body, [*args[tests:fixed], *carry]), carry, strict=True)
        choose = functools.partial(jnp.where, goes_on())
        carry = [_joined(lambda xs, choose=choose: choose(*xs), pair) for pair in pairs]
    cut_short = goes_on()
    return [
        _joined(lambda xs: jnp.where(cut_short, jnp.nan, *xs), [x]) if is_real(x.array) else x
        for x in carry
    ]


def _with_own_rule(walk: _Walk, eqn: Any, args: list[Value]) -> list[Value] | None:
    """The values are those of the held function, and the derivative is the user's rule.

    A rule that gives a step function a slope, a surrogate gradient, stands in for its jumps.
    """
    body = eqn.params["call_jaxpr"]
    iterates = any(each.primitive.name == "while" for each in all_equations(body))
    if library_function(eqn) or eqn.effects or iterates:
        return None
    inner = _Walk(walk.choose, walk.policy._replace(searches=False, edges=False, all_edges=False))
    sites, moves = inner.trial(body, args)
    if not sites:
        return None
    if not moves and _has_slope(eqn, args):
        inner.choose = lambda kind, x: walk.choose(kind._replace(jumps=False), x)

    def joined(held: Value, ruled: Array) -> Value:
        if not is_real(ruled):
            return held
        zero = jnp.where(jnp.isfinite(ruled), ruled - jax.lax.stop_gradient(ruled), 0)
        return Value(jax.lax.stop_gradient(held.array) + zero, held.moving, held.of_state)

    return [*map(joined, inner.run(body, args), walk.as_written(eqn, args))]


def _has_slope(eqn: Any, args: list[Value]) -> bool:
    """Whether a function's own rule passes a cotangent back to an argument that moves."""
    places = [i for i, x in enumerate(args) if x.moving and i >= eqn.params["num_consts"]]
    found = []

    def trace(*operands: Any) -> None:
        function = function_of(
            places, lambda *x: [*filter(is_real, apply_equation(eqn, x))], operands
        )
        results, back = jax.vjp(function, *(operands[i] for i in places))
        found.append(dataflow.depends_on_inputs(jax.make_jaxpr(back)(results).jaxpr))

    jax.eval_shape(trace, *(x.array for x in args))
    return found[0]


def _by_transposing(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """A `custom_vjp` function, whose forward derivative is the transpose of its own rule.

    A rule that is not linear, such as one that clips, has none. The plain derivative stands in.
    """
    moving = [i for i, x in enumerate(operands) if i >= eqn.params["num_consts"] and is_real(x)]

    plain = function_of(moving, core.jaxpr_as_fun(eqn.params["call_jaxpr"]), operands)
    ruled = function_of(moving, lambda *x: apply_equation(eqn, x), operands)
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


_STRUCTURE = {
    **dict.fromkeys(_CALLS, _call),
    **dict.fromkeys(("custom_jvp_call", REVERSE_ONLY), _with_own_rule),
    **{"cond": _cond, "scan": _scan, "while": _while},
}
