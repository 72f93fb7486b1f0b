"""The rule for each operation that can switch: its sites, and its value in their modes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ude.core import marks
from ude.core.jaxprs import (
    apply_equation,
    library_function,
)
from ude.switching import kinds
from ude.switching.kinds import Kind

Choose = Callable[[Kind, Array], Array]
"""Gives the mode of the next site, from its kind and its argument."""

MANY = 8
"""From this many entries, a kink is taken for a layer's activation, or a limiter on a grid."""

ORDERS = {"gt": 1, "ge": 1, "lt": -1, "le": -1, "lt_to": -1, "le_to": -1}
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
    searches: bool = False
    """The tests of a bisection. They are too many to land on, but its derivative is all theirs."""
    has_breaks: bool = False
    forward: bool = False
    """Whether a function with only a reverse-mode rule gets a forward-mode one in its place."""
    blind: bool = False
    """Whether a callback, which has no derivative, counts as constant."""
    activations_bend: bool = False
    """Whether a layer's `where(x > 0, x, ...)` counts as a kink even where it is held."""


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    array: Any
    moving: bool = False
    """Whether it changes continuously along a path."""
    of_state: bool = False
    square: bool = False
    """Whether it is made of squares and constants, so that it can touch zero but not cross it."""
    name: str = ""
    eqn: Any = None
    args: tuple["Value", ...] = ()


def operation(eqn: Any) -> str:
    """Of the operation. JAX's and ude's own functions with derivative rules go by theirs."""
    known = {"relu": "relu", "relu6": "relu6", "divide": "div", "multiply": "mul"}
    return known.get(library_function(eqn) or "") or eqn.primitive.name


def is_real(array: Any) -> bool:
    return jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact)  # pyright: ignore[reportAttributeAccessIssue]


def gate(passes: Array, x: Any) -> Any:
    """`x`, with a derivative of zero where `passes` is false, whatever NaN that one holds."""
    return jnp.where(passes, x, jax.lax.stop_gradient(x)) if is_real(x) else x


class Sites:
    """Decides which sites are held, and asks for their modes."""

    def __init__(self, choose: Choose, policy: Policy) -> None:
        self.choose, self.policy = choose, policy
        self.activations: set[Any] = set()
        self.unfelt: set[Any] = set()
        self.searches: set[Any] = set()

    def skips_search(self, eqn: Any) -> bool:
        needed = self.policy.searches and not self.unfelt.issuperset(eqn.outvars)
        return not needed and not self.searches.isdisjoint(eqn.outvars)

    def holds_kink(self, eqn: Any, *args: Value) -> bool:
        many = math.prod(eqn.outvars[0].aval.shape) >= MANY and any(x.of_state for x in args)
        wanted = self.policy.kinks and (self.policy.layers or not many)
        return wanted and eqn.outvars[0] not in self.unfelt

    def holds_edge(self, x: Value, steep: bool) -> bool:
        runs_dry = self.policy.edges and steep and x.of_state
        return x.moving and not x.square and (runs_dry or self.policy.all_edges)

    def above(self, x: Array, *, strict: bool, jumps: bool) -> Array:
        return self.choose(kinds.threshold(strict, jumps), x)

    def larger(self, a: Any, b: Any, way: int = 1) -> Array:
        gap = a - b if way > 0 else b - a
        first = self.above(gap, strict=False, jumps=False) > 0
        return jnp.where(jnp.isnan(gap), jax.lax.stop_gradient(a + b), jnp.where(first, a, b))


def _squared(name: str, eqn: Any, args: Sequence[Value]) -> Value | None:
    """`x`, if this is `x * x`."""
    twice = name == "mul" and args[0] is args[1]
    power = name == "square" or (name == "integer_pow" and eqn.params["y"] == 2)
    return args[0] if twice or power else None


def is_square(name: str, eqn: Any, args: Sequence[Value]) -> bool:
    if name in ("add", "mul", "div", *_KEEP_SIGN) and all(x.square or not x.moving for x in args):
        return True
    product = name == "dot_general" and args[0] is args[1]
    return product or name == "exp" or _squared(name, eqn, args) is not None


def _compare(sites: Sites, eqn: Any, a: Value, b: Value) -> Array | None:
    name = eqn.primitive.name
    activates = eqn.outvars[0] in sites.activations and np.size(a.array) >= MANY
    if activates and not sites.holds_kink(eqn, a, b):
        return None
    for mark, steep in ((marks.STEEP_EDGE, True), (marks.EDGE, False)):
        if mark in marks.of(eqn) and not sites.holds_edge(a, steep):
            return None
    if not is_real(a.array):  # the bits of a float
        return None
    jumps = not (activates and sites.policy.activations_bend)
    gap = a.array - b.array if ORDERS[name] > 0 else b.array - a.array
    return sites.above(gap, strict=name[1] == "t", jumps=jumps) > 0


def _sign(sites: Sites, eqn: Any, x: Value) -> Array | None:
    if jnp.iscomplexobj(x.array):
        return None
    up, down = (sites.above(way * x.array, strict=True, jumps=True) for way in (1, -1))
    return jnp.where(jnp.isnan(x.array), jnp.nan, up - down)


def _sign_bit(sites: Sites, eqn: Any, bits: Value, places: Value) -> Array | None:
    """As `copysign` and `signbit` read it."""
    last = 8 * eqn.outvars[0].aval.dtype.itemsize - 1
    known = isinstance(places.array, np.ndarray) and np.all(places.array == last)
    if not known or bits.name != "bitcast_convert_type" or not is_real(bits.args[0].array):
        return None
    return -sites.choose(kinds.SIGN_BIT, -bits.args[0].array)


def _angle(sites: Sites, eqn: Any, y: Value, x: Value) -> Array | None:
    """`atan2` jumps by a whole turn across the negative axis."""
    if not y.moving:
        return None
    turns = jnp.signbit(y.array) - sites.choose(kinds.SIGN_BIT, -y.array)
    return jax.lax.atan2(y.array, x.array) + jnp.where(x.array < 0, 2 * math.pi * turns, 0)


def _whole(kind: Kind) -> Callable[..., Array]:
    return lambda sites, eqn, x: jnp.where(jnp.isnan(x.array), jnp.nan, sites.choose(kind, x.array))


def _round(sites: Sites, eqn: Any, x: Value) -> Array:
    kind = kinds.cells(lambda x: apply_equation(eqn, [x])[0], lambda k: (k - 0.5, k + 0.5))
    return _whole(kind)(sites, eqn, x)


def _convert(sites: Sites, eqn: Any, x: Value) -> Array | None:
    cuts = is_real(x.array) and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.integer)
    return sites.choose(kinds.TRUNC, x.array) if cuts else None


def _remainder(sites: Sites, eqn: Any, a: Value, b: Value) -> Array | None:
    if not is_real(a.array):
        return None
    return a.array - b.array * sites.choose(kinds.TRUNC, a.array / b.array)


def _extreme(way: int) -> Callable[..., Array | None]:
    def rule(sites: Sites, eqn: Any, a: Value, b: Value) -> Array | None:
        return sites.larger(a.array, b.array, way) if sites.holds_kink(eqn, a, b) else None

    return rule


def _clamp(sites: Sites, eqn: Any, low: Value, x: Value, high: Value) -> Array | None:
    if not sites.holds_kink(eqn, low, x, high):
        return None
    return sites.larger(sites.larger(x.array, low.array), high.array, -1)


def _abs(sites: Sites, eqn: Any, x: Value) -> Array | None:
    if jnp.iscomplexobj(x.array) or not sites.holds_kink(eqn, x):
        return None
    return (2 * sites.above(x.array, strict=False, jumps=False) - 1) * x.array


def _relu(sites: Sites, eqn: Any, x: Value) -> Array | None:
    if not sites.holds_kink(eqn, x):
        return None
    result = sites.above(x.array, strict=True, jumps=False) * x.array
    return (
        sites.larger(jnp.full_like(result, 6), result, -1) if operation(eqn) == "relu6" else result
    )


def _best(way: int, index: bool) -> Callable[..., Array | None]:
    """`max`, `min`, `argmax` or `argmin` over axes."""

    def rule(sites: Sites, eqn: Any, x: Value) -> Array | None:
        axes, shape = eqn.params["axes"], eqn.outvars[0].aval.shape
        count = math.prod(np.shape(x.array)[axis] for axis in axes)
        if count < 2 or not (index or sites.holds_kink(eqn, x)):
            return None
        rows = jnp.moveaxis(x.array, axes, range(-len(axes), 0)).reshape(*shape, count)
        mode = sites.choose(kinds.largest(index), way * rows)
        picked = kinds.is_chosen(rows, mode) | jnp.isnan(rows)
        return mode if index else jnp.where(picked, rows, 0).sum(-1)

    return rule


def _in_domain(sites: Sites, eqn: Any, x: Value, *exponent: Value) -> Array | None:
    """Past the edge, the piece that is held goes on as its mirror image.

    A root's slope is infinite at zero. There it counts as zero, so that `norm(v) * v` has its true
    derivative at rest.
    """
    name, value = eqn.primitive.name, x.array
    if not x.moving or jnp.iscomplexobj(value):
        return None
    if name == "sqrt" and (root := _squared(x.name, x.eqn, x.args)):
        return jnp.abs(root.array) if (held := _abs(sites, eqn, root)) is None else held
    power = exponent[0].array if exponent else 0.5
    fixed = not isinstance(power, jax.Array)
    if fixed and np.all(np.mod(power, 1) == 0):
        return None
    steep = name == "sqrt" or (name == "pow" and not (fixed and np.all(abs(power - 0.5) > 0.5)))
    low, high = _DOMAINS[name]
    if sites.holds_edge(x, steep):
        for edge, way in [(low, 1)] + [(high, -1)] * (high < math.inf):
            depth = way * (value - edge)
            mode = sites.choose(kinds.DOMAIN, depth)
            mirrored = jnp.where(depth < 0, 2 * edge - value, value)
            kept = jnp.where(mode > 0, mirrored, jnp.where(depth < mode, value, edge))
            value = kept if fixed else jnp.where(power % 1 == 0, value, kept)
    elif not steep and name not in ("asin", "acos", "acosh"):
        return None
    with jax.named_scope(marks.SMOOTH):
        inside = (value > low) & (value < high)
    inside = inside if fixed else inside | (power % 1 == 0)
    operands = [gate(inside, value), *[power if fixed else gate(inside, power)] * len(exponent)]
    return gate(inside, apply_equation(eqn, operands)[0])


def _brief(sites: Sites, eqn: Any, x: Value) -> None:
    narrow = not x.of_state and np.size(x.array) < MANY and not jnp.iscomplexobj(x.array)
    if (
        narrow
        and sites.policy.kinks
        and not (sites.policy.has_breaks and marks.TIMED in marks.of(eqn))
    ):
        sites.choose(kinds.GUIDE, x.array)


def _factors(x: Value) -> list[Value]:
    return [part for each in x.args for part in _factors(each)] if x.name == "mul" else [x]


def _magnitude_of(x: Value) -> Value | None:
    if x.name == "sqrt":
        return _squared(x.args[0].name, x.args[0].eqn, x.args[0].args)
    return x.args[0] if x.name == "abs" and not jnp.iscomplexobj(x.args[0].array) else None


def _alike(a: Value, b: Value, depth: int = 8) -> bool:
    """Whether two values are computed in the same way, but perhaps from other constants."""
    if a is b or not (a.moving or b.moving):
        return np.shape(a.array) == np.shape(b.array)
    if not (depth and a.name and a.name == b.name and len(a.args) == len(b.args)):
        return False
    same = str(a.eqn.params) == str(b.eqn.params)
    return same and all(_alike(*pair, depth - 1) for pair in zip(a.args, b.args, strict=True))


def _quotient(sites: Sites, eqn: Any, above: Value, below: Value) -> Array | None:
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
                sign = 2 * sites.above(x.array, strict=False, jumps=True) - 1
                sign = sign if signed is plain else -sign
                ratio = jnp.where(same, sign, top.array) / jnp.where(same, 1, bottom.array)
                tops.remove(top)
                bottoms.remove(bottom)
                product = math.prod((x.array for x in tops), start=ratio)
                return product / math.prod(x.array for x in bottoms)
    return None


JUMPING = {*ORDERS, "sign", "floor", "ceil", "round", "rem", "argmax", "argmin"}
RULES: dict[str, Callable[..., Array | None]] = {
    **dict.fromkeys(ORDERS, _compare),
    **dict.fromkeys(_DOMAINS, _in_domain),
    **dict.fromkeys(_BRIEF, _brief),
    **{"floor": _whole(kinds.FLOOR), "ceil": _whole(kinds.CEIL), "round": _round},
    **{"sign": _sign, "shift_right_arithmetic": _sign_bit, "div": _quotient, "atan2": _angle},
    **{"convert_element_type": _convert, "rem": _remainder},
    **{"max": _extreme(1), "min": _extreme(-1), "clamp": _clamp, "abs": _abs},
    **{"relu": _relu, "relu6": _relu},
    **{"reduce_max": _best(1, False), "reduce_min": _best(-1, False)},
    **{"argmax": _best(1, True), "argmin": _best(-1, True)},
}
