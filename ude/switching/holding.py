"""Evaluate a traced function with its switches held, so that it is smooth past their edges.

Every comparison, `sign`, `floor`, `max` or root whose argument moves with the time or the state is
a *site*. At each, the caller is asked for the mode to use. Loops of known length are unrolled and
branches are opened, so that the sites inside them count too. A function with a derivative rule of
its own is taken as smooth, and so is a `while_loop` after its first turns.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
    library_function,
    scan_layout,
    unwrapped,
)
from ude.switching import kinds
from ude.switching.kinds import Kind

Choose = Callable[[Kind, Array], Array]
"""Gives the mode of the next site, from its kind and its argument."""

MANY = 8
"""From this many entries, a kink is taken for a layer's activation, or a limiter on a grid."""

REVERSE_ONLY = "custom_vjp_call"

_LONGEST_LOOP, _WHILE_TURNS = 1024, 16
_CALLS = {"checkpoint": "jaxpr", "remat2": "jaxpr", "jit": "jaxpr", "closed_call": "call_jaxpr"}
_ORDERS = {"gt": 1, "ge": 1, "lt": -1, "le": -1, "lt_to": -1, "le_to": -1}
_DOMAINS = {
    **dict.fromkeys(("sqrt", "rsqrt", "pow", "log"), (0.0, math.inf)),
    **dict.fromkeys(("asin", "acos", "atanh"), (-1.0, 1.0)),
    **{"log1p": (-1.0, math.inf), "acosh": (1.0, math.inf)},
}
_BRIEF = ("exp", "tanh", "logistic", "erf", "erfc")
_KEEP_SIGN = ("reduce_sum", "broadcast_in_dim", "reshape", "squeeze", "slice", "sqrt")


class Policy(NamedTuple):
    """Which sites are held. Those at which the rates may jump always are."""

    kinks: bool = True
    layers: bool = True
    """Also the kinks of `MANY` entries. Error control copes with them, but for derivatives."""
    edges: bool = True
    """The edge of a root's domain, where a state can run dry."""
    all_edges: bool = False
    """Of every domain. A piece that is held past its switch may run into one."""
    has_breaks: bool = False
    forward: bool = False
    """Whether a function with only a reverse-mode rule gets a forward-mode one in its place."""
    blind: bool = False
    """Whether a callback, which has no derivative, counts as constant."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Value:
    array: Any
    moving: bool = False
    """Whether it changes continuously along a path."""
    of_state: bool = False
    square: bool = False
    """Whether it is made of squares and constants, so that it can touch zero but not cross it."""
    name: str = ""
    eqn: Any = None
    args: tuple["_Value", ...] = ()


def evaluate(closed: Any, inputs: Sequence[Array], choose: Choose, policy: Policy) -> list[Array]:
    """The outputs of a jaxpr whose first two inputs are the time and the state."""
    time, y, *others = inputs
    values = [_Value(time, True), _Value(y, True, True), *map(_Value, others)]
    return [value.array for value in _Walk(choose, policy).run(closed, values)]


def may_have_sites(closed: Any) -> bool:
    names = (*_RULES, REVERSE_ONLY)
    return any(_name(eqn) in names or is_wrapper(eqn) for eqn in all_equations(closed))


def _name(eqn: Any) -> str:
    """Of the operation. JAX's and ude's own functions with derivative rules go by theirs."""
    known = {"relu": "relu", "relu6": "relu6", "divide": "div", "multiply": "mul"}
    return known.get(library_function(eqn) or "") or eqn.primitive.name


def _is_real(array: Any) -> bool:
    return jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact)  # pyright: ignore[reportAttributeAccessIssue]


def _gate(passes: Array, x: Any) -> Any:
    """`x`, with a derivative of zero where `passes` is false, whatever NaN that one holds."""
    return jnp.where(passes, x, jax.lax.stop_gradient(x)) if _is_real(x) else x


class _Walk:
    def __init__(self, choose: Choose, policy: Policy) -> None:
        self.choose, self.policy = choose, policy
        self.activations: set[Any] = set()
        self.unfelt: set[Any] = set()

    def run(self, closed: Any, inputs: Sequence[_Value]) -> list[_Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known |= zip(jaxpr.constvars, map(_Value, getattr(closed, "consts", ())), strict=True)
        self.activations |= _activations(jaxpr)
        self.unfelt |= _unfelt(jaxpr)

        def read(atom: Any) -> _Value:
            if isinstance(atom, core.Literal):
                return _Value(np.asarray(atom.val, atom.aval.dtype))
            return known[atom]

        for eqn in jaxpr.eqns:
            known |= zip(eqn.outvars, self.apply(eqn, [*map(read, eqn.invars)]), strict=True)
        return [*map(read, jaxpr.outvars)]

    def apply(self, eqn: Any, args: list[_Value]) -> list[_Value]:
        name, moving = _name(eqn), any(x.moving for x in args)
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
            args = [_Value(jax.lax.stop_gradient(x.array), x.moving, x.of_state) for x in args]
        rule = _RULES.get(name) if watched else None
        held = rule(self, eqn, *args) if rule else None
        apply = _by_transposing if self.policy.forward and name == REVERSE_ONLY else apply_equation
        arrays = apply(eqn, [x.array for x in args]) if held is None else [held]
        stepped = held is not None and name in ("sign", "floor", "ceil", "round")
        of_state, square = any(x.of_state for x in args), _is_square(name, eqn, args)
        results = []
        for array, var in zip(arrays, eqn.outvars, strict=True):
            array = array if held is None else jnp.asarray(array, var.aval.dtype)
            moves = moving and not stepped and (_is_real(array) or name == "bitcast_convert_type")
            results.append(_Value(array, moves, of_state and moves, square, name, eqn, (*args,)))
        return results

    def holds_kink(self, eqn: Any, *args: _Value) -> bool:
        many = math.prod(eqn.outvars[0].aval.shape) >= MANY and any(x.of_state for x in args)
        wanted = self.policy.kinks and (self.policy.layers or not many)
        return wanted and eqn.outvars[0] not in self.unfelt

    def holds_edge(self, x: _Value, steep: bool) -> bool:
        runs_dry = self.policy.edges and steep and x.of_state
        return x.moving and not x.square and (runs_dry or self.policy.all_edges)

    def above(self, x: Array, *, strict: bool, jumps: bool) -> Array:
        return self.choose(kinds.threshold(strict, jumps), x)

    def larger(self, a: Any, b: Any, way: int = 1) -> Array:
        gap = a - b if way > 0 else b - a
        first = self.above(gap, strict=False, jumps=False) > 0
        return jnp.where(jnp.isnan(gap), jax.lax.stop_gradient(a + b), jnp.where(first, a, b))


def _bodies(eqn: Any) -> list[Any]:
    return list(core.jaxprs_in_params(eqn.params))


def _activations(jaxpr: Any) -> set[Any]:
    """The tests that choose their own operand, as in `where(x > 0, x, 0.01 * x)`."""
    variables = [[v for v in eqn.invars if isinstance(v, core.Var)] for eqn in jaxpr.eqns]
    pairs = list(zip(jaxpr.eqns, variables, strict=True))
    tested = {eqn.outvars[0]: set(used) for eqn, used in pairs if eqn.primitive.name in _ORDERS}
    choices = (used for eqn, used in pairs if eqn.primitive.name == "select_n" and used)
    return {used[0] for used in choices if not tested.get(used[0], set()).isdisjoint(used[1:])}


def _unfelt(jaxpr: Any) -> set[Any]:
    """What only reaches a `stop_gradient`, as the maximum that `softmax` subtracts does."""
    felt = {v for v in jaxpr.outvars if isinstance(v, core.Var)}
    for eqn in reversed(jaxpr.eqns):
        if eqn.primitive.name != "stop_gradient" and not felt.isdisjoint(eqn.outvars):
            felt.update(v for v in eqn.invars if isinstance(v, core.Var))
    return {v for eqn in jaxpr.eqns for v in eqn.outvars} - felt


def _squared(name: str, eqn: Any, args: Sequence[_Value]) -> _Value | None:
    """`x`, if this is `x * x`."""
    twice = name == "mul" and args[0] is args[1]
    power = name == "square" or (name == "integer_pow" and eqn.params["y"] == 2)
    return args[0] if twice or power else None


def _is_square(name: str, eqn: Any, args: Sequence[_Value]) -> bool:
    if name in ("add", "mul", "div", *_KEEP_SIGN) and all(x.square or not x.moving for x in args):
        return True
    product = name == "dot_general" and args[0] is args[1]
    return product or name == "exp" or _squared(name, eqn, args) is not None


def _call(walk: _Walk, eqn: Any, args: list[_Value]) -> list[_Value]:
    return walk.run(eqn.params[_CALLS[eqn.primitive.name]], args)


def _cond(walk: _Walk, eqn: Any, args: list[_Value]) -> list[_Value] | None:
    """Every branch runs. Gates keep the NaN of one that is not taken out of the derivatives."""
    if eqn.params.get("branches_platforms") is not None:
        return None
    index, branches = args[0].array, []
    for i, branch in enumerate(eqn.params["branches"]):
        gated = [dataclasses.replace(x, array=_gate(index == i, x.array)) for x in args[1:]]
        branches.append(walk.run(branch, gated))
    choose = functools.partial(jax.lax.select_n, index)
    return [_joined(lambda xs: choose(*xs), cases) for cases in zip(*branches, strict=True)]


def _scan(walk: _Walk, eqn: Any, args: list[_Value]) -> list[_Value] | None:
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    if not 0 < length <= _LONGEST_LOOP:
        return None
    whole, carried = scan_layout(eqn)
    fixed, carry, rows = args[: whole - carried], args[whole - carried : whole], {}
    for i in range(length)[:: -1 if eqn.params["reverse"] else 1]:
        sliced = [_Value(x.array[i], x.moving, x.of_state) for x in args[whole:]]
        results = walk.run(body, [*fixed, *carry, *sliced])
        carry, rows[i] = results[:carried], results[carried:]
    columns = zip(*(rows[i] for i in range(length)), strict=True)
    return [*carry, *(_joined(jnp.stack, column) for column in columns)]


def _while(walk: _Walk, eqn: Any, args: list[_Value]) -> list[_Value] | None:
    """The first turns are unrolled, and held where they jump. The loop itself does any others."""
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    if eqn.effects or not any(_name(each) in _JUMPING for each in all_equations(body)):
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
    return [_Value(end, x.moving, x.of_state) for end, x in zip(ends, carry, strict=True)]


def _by_transposing(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """A `custom_vjp` function, whose forward derivative is the transpose of its own rule.

    A rule that is not linear, such as one that clips, has none. The plain derivative stands in.
    """
    moving = [i for i, x in enumerate(operands) if i >= eqn.params["num_consts"] and _is_real(x)]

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
    return [x + dx if _is_real(x) else x for x, dx in zip(plain(*still), changes, strict=True)]


def _joined(join: Callable[[list[Any]], Array], parts: Sequence[_Value]) -> _Value:
    array = join([x.array for x in parts])
    return _Value(array, any(x.moving for x in parts), any(x.of_state for x in parts))


def _compare(walk: _Walk, eqn: Any, a: _Value, b: _Value) -> Array | None:
    name = eqn.primitive.name
    activates = eqn.outvars[0] in walk.activations and np.size(a.array) >= MANY
    if activates and not walk.holds_kink(eqn, a, b):
        return None
    for mark, steep in ((marks.STEEP_EDGE, True), (marks.EDGE, False)):
        if mark in marks.of(eqn) and not walk.holds_edge(a, steep):
            return None
    if not _is_real(a.array):  # the bits of a float
        return None
    gap = a.array - b.array if _ORDERS[name] > 0 else b.array - a.array
    return walk.above(gap, strict=name[1] == "t", jumps=True) > 0


def _sign(walk: _Walk, eqn: Any, x: _Value) -> Array | None:
    if jnp.iscomplexobj(x.array):
        return None
    up, down = (walk.above(way * x.array, strict=True, jumps=True) for way in (1, -1))
    return jnp.where(jnp.isnan(x.array), jnp.nan, up - down)


def _sign_bit(walk: _Walk, eqn: Any, bits: _Value, places: _Value) -> Array | None:
    """As `copysign` and `signbit` read it."""
    last = 8 * eqn.outvars[0].aval.dtype.itemsize - 1
    known = isinstance(places.array, np.ndarray) and np.all(places.array == last)
    if not known or bits.name != "bitcast_convert_type" or not _is_real(bits.args[0].array):
        return None
    kind = kinds.threshold(True, True)._replace(natural=lambda x: jnp.signbit(-x).astype(x.dtype))
    return -walk.choose(kind, -bits.args[0].array)


def _whole(kind: Kind) -> Callable[..., Array]:
    return lambda walk, eqn, x: jnp.where(jnp.isnan(x.array), jnp.nan, walk.choose(kind, x.array))


def _round(walk: _Walk, eqn: Any, x: _Value) -> Array:
    kind = kinds.cells(lambda x: apply_equation(eqn, [x])[0], lambda k: (k - 0.5, k + 0.5))
    return _whole(kind)(walk, eqn, x)


def _convert(walk: _Walk, eqn: Any, x: _Value) -> Array | None:
    cuts = _is_real(x.array) and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.integer)
    return walk.choose(kinds.TRUNC, x.array) if cuts else None


def _remainder(walk: _Walk, eqn: Any, a: _Value, b: _Value) -> Array | None:
    if not _is_real(a.array):
        return None
    return a.array - b.array * walk.choose(kinds.TRUNC, a.array / b.array)


def _extreme(way: int) -> Callable[..., Array | None]:
    def rule(walk: _Walk, eqn: Any, a: _Value, b: _Value) -> Array | None:
        return walk.larger(a.array, b.array, way) if walk.holds_kink(eqn, a, b) else None

    return rule


def _clamp(walk: _Walk, eqn: Any, low: _Value, x: _Value, high: _Value) -> Array | None:
    if not walk.holds_kink(eqn, low, x, high):
        return None
    return walk.larger(walk.larger(x.array, low.array), high.array, -1)


def _abs(walk: _Walk, eqn: Any, x: _Value) -> Array | None:
    if jnp.iscomplexobj(x.array) or not walk.holds_kink(eqn, x):
        return None
    return (2 * walk.above(x.array, strict=False, jumps=False) - 1) * x.array


def _relu(walk: _Walk, eqn: Any, x: _Value) -> Array | None:
    if not walk.holds_kink(eqn, x):
        return None
    result = walk.above(x.array, strict=True, jumps=False) * x.array
    return walk.larger(jnp.full_like(result, 6), result, -1) if _name(eqn) == "relu6" else result


def _best(way: int, index: bool) -> Callable[..., Array | None]:
    """`max`, `min`, `argmax` or `argmin` over axes."""

    def rule(walk: _Walk, eqn: Any, x: _Value) -> Array | None:
        axes, shape = eqn.params["axes"], eqn.outvars[0].aval.shape
        count = math.prod(np.shape(x.array)[axis] for axis in axes)
        if count < 2 or not (index or walk.holds_kink(eqn, x)):
            return None
        rows = jnp.moveaxis(x.array, axes, range(-len(axes), 0)).reshape(*shape, count)
        mode = walk.choose(kinds.largest(index), way * rows)
        picked = kinds.is_chosen(rows, mode) | jnp.isnan(rows)
        return mode if index else jnp.where(picked, rows, 0).sum(-1)

    return rule


def _in_domain(walk: _Walk, eqn: Any, x: _Value, *exponent: _Value) -> Array | None:
    """Past the edge, the piece that is held goes on as its mirror image.

    A root's slope is infinite at zero. There it counts as zero, so that `norm(v) * v` has its true
    derivative at rest.
    """
    name, value = eqn.primitive.name, x.array
    if not x.moving or jnp.iscomplexobj(value):
        return None
    if name == "sqrt" and (root := _squared(x.name, x.eqn, x.args)):
        return jnp.abs(root.array) if (held := _abs(walk, eqn, root)) is None else held
    power = exponent[0].array if exponent else 0.5
    fixed = not isinstance(power, jax.Array)
    if fixed and np.all(np.mod(power, 1) == 0):
        return None
    steep = name == "sqrt" or (name == "pow" and not (fixed and np.all(abs(power - 0.5) > 0.5)))
    (low, high), inside = _DOMAINS[name], jnp.asarray(True)
    if walk.holds_edge(x, steep):
        for edge, way in [(low, 1)] + [(high, -1)] * (high < math.inf):
            depth = way * (value - edge)
            mode = walk.choose(kinds.DOMAIN, depth)
            mirrored = jnp.where(depth < 0, 2 * edge - value, value)
            kept = jnp.where(mode > 0, mirrored, jnp.where(depth < mode, value, edge))
            value = kept if fixed else jnp.where(power % 1 == 0, value, kept)
    elif not steep:
        return None
    if steep or walk.holds_edge(x, steep):
        inside = (value > low) & (value < high)
        inside = inside if fixed else inside | (power % 1 == 0)
    operands = [_gate(inside, value), *[power if fixed else _gate(inside, power)] * len(exponent)]
    return _gate(inside, apply_equation(eqn, operands)[0])


def _brief(walk: _Walk, eqn: Any, x: _Value) -> None:
    narrow = not x.of_state and np.size(x.array) < MANY and not jnp.iscomplexobj(x.array)
    if (
        narrow
        and walk.policy.kinks
        and not (walk.policy.has_breaks and marks.TIMED in marks.of(eqn))
    ):
        walk.choose(kinds.GUIDE, x.array)


def _factors(x: _Value) -> list[_Value]:
    return [part for each in x.args for part in _factors(each)] if x.name == "mul" else [x]


def _magnitude_of(x: _Value) -> _Value | None:
    if x.name == "sqrt":
        return _squared(x.args[0].name, x.args[0].eqn, x.args[0].args)
    return x.args[0] if x.name == "abs" and not jnp.iscomplexobj(x.args[0].array) else None


def _alike(a: _Value, b: _Value, depth: int = 8) -> bool:
    """Whether two values are computed in the same way, but perhaps from other constants."""
    if a is b or not (a.moving or b.moving):
        return np.shape(a.array) == np.shape(b.array)
    if not (depth and a.name and a.name == b.name and len(a.args) == len(b.args)):
        return False
    same = str(a.eqn.params) == str(b.eqn.params)
    return same and all(_alike(*pair, depth - 1) for pair in zip(a.args, b.args, strict=True))


def _quotient(walk: _Walk, eqn: Any, above: _Value, below: _Value) -> Array | None:
    """`x / abs(x)` is a sign. As a quotient it would be all rounding error at its switch."""
    tops, bottoms = _factors(above), _factors(below)
    for top in tops:
        for bottom in bottoms:
            for plain, size in ((top, bottom), (bottom, top)):
                x = _magnitude_of(size)
                signed = plain.args[0] if plain.name == "neg" else plain
                if x is None or not x.moving or not _alike(signed, x):
                    continue
                same = signed.array == x.array
                sign = 2 * walk.above(x.array, strict=False, jumps=True) - 1
                sign = sign if signed is plain else -sign
                ratio = jnp.where(same, sign, top.array) / jnp.where(same, 1, bottom.array)
                tops.remove(top)
                bottoms.remove(bottom)
                product = math.prod((x.array for x in tops), start=ratio)
                return product / math.prod(x.array for x in bottoms)
    return None


_JUMPING = {*_ORDERS, "sign", "floor", "ceil", "round", "rem", "argmax", "argmin"}
_STRUCTURE = {**dict.fromkeys(_CALLS, _call), "cond": _cond, "scan": _scan, "while": _while}
_RULES: dict[str, Callable[..., Array | None]] = {
    **dict.fromkeys(_ORDERS, _compare),
    **dict.fromkeys(_DOMAINS, _in_domain),
    **dict.fromkeys(_BRIEF, _brief),
    **{"floor": _whole(kinds.FLOOR), "ceil": _whole(kinds.CEIL), "round": _round},
    **{"sign": _sign, "shift_right_arithmetic": _sign_bit, "div": _quotient},
    **{"convert_element_type": _convert, "rem": _remainder},
    **{"max": _extreme(1), "min": _extreme(-1), "clamp": _clamp, "abs": _abs},
    **{"relu": _relu, "relu6": _relu},
    **{"reduce_max": _best(1, False), "reduce_min": _best(-1, False)},
    **{"argmax": _best(1, True), "argmin": _best(-1, True)},
}
