"""JAX's elementwise primitives, by name, as functions of IR nodes."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.polynomial import chebyshev

from ude.kernel.arrays import Arrays, Cells
from ude.kernel.graph import Graph, Node, Unsupported


class Bits(NamedTuple):
    """Floats that a jaxpr has reinterpreted as integers."""

    floats: Cells


def apply(a: Arrays, eqn: Any, x: Bits | Cells, other: Bits | Cells | None = None, *_: Any) -> Any:
    name, graph = eqn.primitive.name, a.graph
    source, result = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
    if name == "bitcast_convert_type" and source.itemsize == result.itemsize:
        if isinstance(x, Bits) and jnp.issubdtype(result, jnp.floating):
            return x.floats
        if not isinstance(x, Bits) and source == a.dtype and result.kind == "i":
            return Bits(x)
    known = None if other is None or isinstance(other, Bits) else a.values(other)
    if isinstance(x, Bits) and known is not None:
        if name == "and" and (known.astype(a.dtype) == known).all() and (abs(known) < 2**53).all():
            return Bits(a.op("mask_bits", x.floats, a.constant(known)))
        if name == "shift_right_arithmetic" and (known == 8 * source.itemsize - 1).all():

            def sign_bit(x: Node) -> Node:
                negative = graph.op("lt", graph.op("add", x, graph.op("div", 1, x)), 0)
                return graph.op("select", negative, -1, 0)

            return a.map(sign_bit, x.floats)
    raise Unsupported("the model works on the bits of a number")


Rule = Callable[..., Node]
"""`(graph, *operands, **the primitive's parameters) -> result`."""


def _same(name: str) -> Rule:
    return lambda g, *args, **_: g.op(name, *args)


def _integer_pow(g: Graph, x: Node, *, y: int) -> Node:
    if y < 0:
        return g.op("div", 1, _integer_pow(g, x, y=-y))
    if y < 2:
        return x if y else g.const(1)
    half = _integer_pow(g, x, y=y // 2)
    square = g.op("mul", half, half)
    return g.op("mul", square, x) if y % 2 else square


def _pow(g: Graph, x: Node, y: Node) -> Node:
    if y.op == "const" and abs(y.value) <= 8 and y.value.is_integer():
        return _integer_pow(g, x, y=int(y.value))
    if y.op == "const" and 0 < y.value <= 8 and (2 * y.value).is_integer():
        return g.op("mul", _integer_pow(g, x, y=int(y.value)), g.op("sqrt", x))
    return g.op("pow", x, y)


def _sign(g: Graph, x: Node) -> Node:
    return g.op("select", g.op("gt", x, 0), 1, g.op("select", g.op("lt", x, 0), -1, x))


def _round(g: Graph, x: Node, *, rounding_method: Any) -> Node:
    nearest = g.op("rint", x)
    if rounding_method.name == "TO_NEAREST_EVEN":
        return nearest
    tie = g.op("eq", g.op("abs", g.op("sub", nearest, x)), 0.5)
    return g.op("select", tie, g.op("add", g.op("trunc", x), _sign(g, x)), nearest)


def _sinh(g: Graph, x: Node) -> Node:
    e = g.op("expm1", g.op("abs", x))
    ratio = g.op("select", g.op("gt", e, 1e20), 1, g.op("div", e, g.op("add", e, 1)))
    return g.op("mul", g.op("mul", 0.5, _sign(g, x)), g.op("add", e, ratio))


def _cosh(g: Graph, x: Node) -> Node:
    e = g.op("exp", g.op("abs", x))
    return g.op("fma", 0.5, e, g.op("div", 0.5, e))


def select_n(g: Graph, which: Node, *cases: Node) -> Node:
    if len(cases) == 2:
        return g.op("select", which, cases[1], cases[0])
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = g.op("select", g.op("ge", which, i), case, result)
    return result


def _convert(g: Graph, x: Node, *, new_dtype: Any, source: Any, **_: Any) -> Node:
    if jnp.issubdtype(new_dtype, jnp.bool_):
        return g.op("ne", x, 0) if x.op == "const" else g.mask(x)
    rounds = jnp.issubdtype(new_dtype, jnp.integer) and jnp.issubdtype(source, jnp.floating)
    return g.op("trunc", x) if rounds else x


def _polynomial(g: Graph, x: Node, *coefficients: Node, **_: Any) -> Node:
    return functools.reduce(lambda p, c: g.op("add", g.op("mul", p, x), c), coefficients[::-1])


@functools.cache
def _erf_inv_series(degree: int, tail: bool, end: float) -> np.ndarray:
    """Of erfinv(x) / x, as w = -log(1 - x^2) runs up to 6.25, or its root from there to `end`."""
    from scipy.special import erfcinv, erfinv

    def ratio(u: np.ndarray) -> Any:
        w = (2.5 + (u + 1) * (end - 2.5) / 2) ** 2 if tail else 3.125 * (u + 1)
        x = np.sqrt(-np.expm1(-w))
        return np.where(w < 1, erfinv(x), erfcinv(np.exp(-w) / (1 + x))) / x

    return chebyshev.cheb2poly(chebyshev.chebinterpolate(ratio, degree))


def _erf_inv(g: Graph, x: Node, *, double: bool) -> Node:
    """In the variables of Giles (2012)."""
    degree, end = (20, 6.1) if double else (9, 4.1)
    w = g.op("neg", g.op("log", g.op("mul", g.op("sub", 1, x), g.op("add", 1, x))))
    tail, stretch = g.op("gt", w, 6.25), 2 / (end - 2.5)
    far = g.op("fma", g.op("sqrt", w), stretch, -2.5 * stretch - 1)
    u = g.op("select", tail, far, g.op("fma", w, 1 / 3.125, -1))
    pairs = zip(*(_erf_inv_series(degree, each, end) for each in (True, False)), strict=True)
    ratio = _polynomial(g, u, *(g.op("select", tail, *pair) for pair in pairs))
    return g.op("mul", x, g.op("select", g.op("eq", w, math.inf), math.inf, ratio))


_DIRECT = """
    add sub mul div neg abs max min floor ceil rem sqrt atan2 tanh exp expm1 log log1p sin cos
    asin acos atan asinh acosh atanh cbrt erf erfc lt le gt ge eq ne and or xor not
"""

SCALAR_RULES: dict[str, Rule] = {
    **{name: _same(name) for name in _DIRECT.split()},
    "clamp": lambda g, low, x, high: g.op("min", g.op("max", x, low), high),
    "convert_element_type": _convert,
    "cosh": _cosh,
    "erf_inv": _erf_inv,
    "exp2": lambda g, x, **_: g.op("exp", g.op("mul", x, math.log(2))),
    "fmuladd": lambda g, a, b, c, **_: g.op("add", g.op("mul", a, b), c),
    "integer_pow": _integer_pow,
    "is_finite": lambda g, x: g.op("lt", g.op("abs", x), math.inf),
    # In a total order, NaN comes last.
    "le_to": lambda g, a, b: g.op("or", g.op("le", a, b), g.op("ne", b, b)),
    "lt_to": lambda g, a, b: g.op("and", g.op("not", g.op("ge", a, b)), g.op("eq", a, a)),
    "log2": lambda g, x, **_: g.op("div", g.op("log", x), math.log(2)),
    "logistic": lambda g, x, **_: g.op("div", 1, g.op("add", 1, g.op("exp", g.op("neg", x)))),
    "one_minus_square": lambda g, x: g.op("fma", g.op("neg", x), x, 1),
    "polynomial": _polynomial,
    "pow": _pow,
    "round": _round,
    "rsqrt": lambda g, x, **_: g.op("div", 1, g.op("sqrt", x)),
    "select_n": select_n,
    "sign": _sign,
    "sinh": _sinh,
    "square": lambda g, x: g.op("mul", x, x),
    "tan": lambda g, x, **_: g.op("div", g.op("sin", x), g.op("cos", x)),
    "ude_uniform": _same("uniform"),
}
