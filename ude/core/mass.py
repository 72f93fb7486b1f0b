"""A singular mass matrix: the constraints that it implies, and how a state is made to meet them.

With `M y' = f`, the left null space of `M` picks the combinations of `f` that must be zero. Its
right null space holds the directions in which a state may be moved to make them so. The index is 1
if that is possible in one way.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, PyTree

from ude.core.jaxprs import function_of

Rows = tuple[tuple[float, ...], ...]
Rates = Callable[[Array, PyTree], Array]
"""It captures no tracer."""
_MOST_TURNS = 200


class Mass(NamedTuple):
    left: Float[np.ndarray, "k d"]
    right: Float[np.ndarray, "d k"]
    inverse: Float[np.ndarray, "d d"]
    """It solves for any `f` that meets the constraints."""


@functools.cache
def mass_of(rows: Rows) -> Mass:
    """Rows and columns are scaled first, so that the rank does not depend on units."""
    matrix = np.array(rows)
    down = 1 / np.where(matrix.any(axis=1), np.abs(matrix).max(axis=1), 1)[:, None]
    across = 1 / np.where(matrix.any(axis=0), np.abs(down * matrix).max(axis=0), 1)
    u, values, v = np.linalg.svd(down * matrix * across)
    rank = int(np.sum(values > 1e-12))
    parts = u[:, rank:].T, v[rank:].T, (v[:rank].T / values[:rank]) @ u[:, :rank].T
    left, right, inverse = (np.where(np.abs(x) > 1e-14, x, 0) for x in parts)
    return Mass(left * down.T, across[:, None] * right, across[:, None] * inverse * down.T)


def times(matrix: np.ndarray, x: Array) -> Array:
    """A zero in the matrix hides a NaN."""
    return jnp.sum(jnp.where(matrix != 0, matrix.astype(x.dtype) * x, 0), axis=1)


def _solved(linear: Callable[..., Array], target: Array) -> Array:
    matrix = jax.vmap(linear, out_axes=1)(np.eye(len(target), dtype=target.dtype))
    return target / matrix[0] if len(target) == 1 else jnp.linalg.solve(matrix, target)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def consistent(rows: Rows, rates: Rates, y: Array, fixed: PyTree) -> Array:
    """The state that meets the constraints of `rates(y, fixed)`, or NaN if none is found."""
    return _newton(mass_of(rows), lambda y: rates(y, fixed), y)


def _implicitly(rows: Rows, rates: Rates, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    mass, y = mass_of(rows), consistent(rows, rates, *primals)
    (values, tree), given = jax.tree.flatten((y, primals[1])), jax.tree.leaves(tangents)
    moving = [i for i, x in enumerate(given) if not isinstance(x, SymbolicZero)]

    def residual(*values: Array) -> Array:
        return times(mass.left, rates(*tree.unflatten(values)))

    def slope(places: list[int], direction: list[Array]) -> Array:
        function = function_of(places, residual, values)
        return jax.jvp(function, [values[i] for i in places], direction)[1]

    miss = slope(moving, [given[i] for i in moving])
    back = times(mass.right, _solved(lambda z: slope([0], [times(mass.right, z)]), miss))
    return y, given[0] - back if 0 in moving else -back


consistent.defjvp(_implicitly, symbolic_zeros=True)


def _newton(mass: Mass, rates: Callable[[Array], Array], guess: Array) -> Array:
    """A step is halved until the residual falls."""
    eps = jnp.finfo(guess.dtype).eps

    def turn(carry: tuple) -> tuple:
        count, _, y, step, least = carry
        trial = y + step
        residual, slope = jax.linearize(lambda y: times(mass.left, rates(y)), trial)
        size = jnp.sum(jnp.abs(residual))
        new = -times(mass.right, _solved(lambda z: slope(times(mass.right, z)), residual))
        new, better = jnp.where(size == 0, 0, new), size < least
        near = jnp.all(jnp.abs(new) <= eps**0.5 * jnp.abs(trial))
        rounded = jnp.all(jnp.abs(new) <= 16 * eps * jnp.max(jnp.abs(trial)))
        done = jnp.where(better, near, rounded)
        # Where the constraints have no slope, any way out will do.
        flat = better & ~jnp.isfinite(new).all()
        aside = times(mass.right, jnp.ones_like(residual)) * (0.1 * jnp.abs(trial) + 1e-3)
        step = jnp.where(flat, aside, jnp.where(better | done, new, step / 2))
        least = jnp.where(flat, jnp.inf, jnp.where(better, size, least))
        return count + 1, done, jnp.where(better | done, trial, y), step, least

    def goes_on(carry: tuple) -> Array:
        return (carry[0] < _MOST_TURNS) & ~carry[1] & jnp.isfinite(carry[2]).all()

    start = (jnp.int32(0), jnp.bool_(False), guess, 0 * guess, jnp.full((), jnp.inf, guess.dtype))
    _, done, y, step, _ = jax.lax.while_loop(goes_on, turn, start)
    return jnp.where(done, y + step, jnp.nan)


def velocity(
    mass: Mass, rates: Callable[[Array, Array], Array], time: Array, y: Array, given: Array
) -> Array:
    """`y'` at a consistent state, where `rates(time, y)` is `given`."""
    _, slope = jax.linearize(lambda time, y: times(mass.left, rates(time, y)), time, y)
    part, one = times(mass.inverse, given), jnp.ones_like(time)
    rest = _solved(lambda z: slope(0 * one, times(mass.right, z)), slope(one, part))
    return part - times(mass.right, rest)
