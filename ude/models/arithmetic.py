"""Operations whose values follow IEEE arithmetic and whose derivatives are always finite.

A branch that is not taken, or an infinity that cancels as in 1/(1 + K/x) at x = 0, leaves a right
value but multiplies zero by infinity in the chain rule. Here a partial derivative that is not
finite counts as zero. Values are untouched, so a NaN that reaches a result still shows.
"""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array


def _with_partials(function: Callable[..., Array], *partials: Callable[..., Array]) -> Any:
    """Each partial is a function of the result and the arguments."""
    wrapped = jax.custom_jvp(function)

    def rule(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        out, terms = wrapped(*primals), []
        for partial, tangent in zip(partials, tangents, strict=True):
            if not isinstance(tangent, SymbolicZero):
                slope = partial(out, *primals)
                terms.append(jnp.where(jnp.isfinite(slope), slope, 0) * tangent)
        return out, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(out)

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def _named(name: str, function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    """The solver knows a product and a quotient by these names, and so finds `x / abs(x)`."""

    def call(a: Array, b: Array) -> Array:
        return function(a, b)

    call.__name__ = call.__qualname__ = name
    return call


def _reciprocal(x: Array) -> Array:
    return divide(jnp.ones_like(x), x)


# The partials use these same operations, because a stiff method differentiates them again.
multiply = _with_partials(_named("multiply", operator.mul), lambda _, a, b: b, lambda _, a, b: a)
divide = _with_partials(
    _named("divide", operator.truediv),
    lambda _, a, b: _reciprocal(b),
    lambda out, a, b: -multiply(out, _reciprocal(b)),
)
sqrt = _with_partials(lambda x: jnp.sqrt(x), lambda out, _: 0.5 * _reciprocal(out))
exp = _with_partials(lambda x: jnp.exp(x), lambda out, _: out)
log = _with_partials(lambda x: jnp.log(x), lambda _, x: _reciprocal(x))
power = _with_partials(
    lambda x, n: x**n,
    lambda _, x, n: multiply(n, power(x, n - 1)),
    lambda out, x, n: multiply(out, log(x)),
)


def _whole_if_near(x: Array) -> Array:
    """log(1000)/log(10) misses 3 by a rounding, which `floor` would make a whole unit."""
    whole = jnp.floor(x + 0.5)
    return jnp.where(jnp.abs(x - whole) <= 2 * jnp.finfo(x.dtype).eps * jnp.abs(whole), whole, x)


whole_if_near = _with_partials(_whole_if_near, lambda _, x: jnp.ones_like(x))


def gated(smooth: Array, function: Callable[..., Array], *args: Array) -> Array:
    """`function(*args)`, with derivatives of zero where `smooth` is false."""

    def gate(x: Array) -> Array:
        return jnp.where(smooth, x, jax.lax.stop_gradient(x))

    # The outer gate stops forward derivatives, and the inner ones stop reverse derivatives.
    return gate(function(*map(gate, args)))
