"""Models that switch, slide, rest or run dry, with no option set. Values are closed forms."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import ude

pytestmark = pytest.mark.usefixtures("x64")


class Case(NamedTuple):
    model: Callable
    y0: object
    ts: list
    p: object
    exact: Callable
    """The states at the last time, given `p`."""
    tolerance: float = 1e-4


def valve(choose):
    """y' is -k above the level c, and -0.1 below it."""

    def exact(p):
        return p[1] - 0.1 * (4 - (3 - p[1]) / p[0])

    return Case(lambda t, y, p: choose(y, p[0], p[1]), 3.0, [0, 4], [1.0, 1.0], exact)


def by_sign(sign):
    return valve(lambda y, k, c: -(k + 0.1) / 2 - (k - 0.1) / 2 * sign(y - c))


def in_a_loop(y, k, c):
    return jax.lax.fori_loop(0, 2, lambda i, sum: sum + jnp.where(y > c, -k, -0.1) / 2, 0.0)


def in_a_while_loop(y, k, c):
    def add(carry):
        return carry[0] + 1, carry[1] + jnp.where(y > c, -k, -0.1) / 2

    return jax.lax.while_loop(lambda carry: carry[0] < 2, add, (0, 0.0))[1]


def levels(index):
    def exact(p):
        return 2 * jnp.exp(-p @ np.array([1, 1.5, 0.5, 2]))

    return Case(lambda t, y, p: -p[index(t)] * y, 2.0, [0, 5], [0.05] * 4, exact)


def area(rate, p, exact, end=60, tolerance=1e-4):
    return Case(lambda t, y, p: rate(t, p), 0.0, [0, end], p, exact, tolerance)


def pulse(p):
    return 10 * p[1] * (jnp.exp(-0.1 * (59.9 - p[0])) - jnp.exp(-0.1 * (60 - p[0])))


def forced(a):
    wave = (0.01 * np.cos(200) + 20 * np.sin(200) - 0.01 * np.exp(-0.1)) / 400.0001
    return np.exp(-0.1) + a * wave


def block(t, y, p):
    return jnp.stack([y[1], -y[0] - p[0] * jnp.sign(y[1])])


def stopped_block(p):
    """Each half swing is shorter by twice the friction. From 1, the third ends the motion."""
    return jnp.stack([-(1 - 6 * p[0]), 0.0])


def pulled(p):
    """A block at rest under the force p[0] t breaks away when that reaches the friction p[1]."""
    since = 3 - p[1] / p[0]
    return jnp.stack([p[0] * since**3 / 6, p[0] * since**2 / 2])


def stacked(t, v, p):
    """A block on a belt that slows down, and another on top of it."""
    upper, lower = p[0] * jnp.sign(v[0] - v[1]), p[1] * jnp.sign(v[1] - v[2])
    return jnp.stack([-upper, upper - lower, -p[2]])


STEPS = np.array([1, 2.5, 3])
CASES = {
    "where": valve(lambda y, k, c: jnp.where(y > c, -k, -0.1)),
    "pulse": Case(
        lambda t, y, p: -0.1 * y + jnp.where((p[0] <= t) & (t < p[0] + 0.1), p[1], 0),
        0.0,
        [0, 60],
        [50.0, 10.0],
        pulse,
    ),
    "switch time": area(lambda t, s: jnp.where(t < s, 1.0, 0), 2.0, lambda s: s, 4),
    "equal levels": levels(lambda t: jnp.sum(t >= STEPS)),
    "parameter at zero": Case(
        lambda t, y, a: -0.01 * y + a * jnp.cos(20 * t), 1.0, [0, 10], 0.0, forced
    ),
    "dry friction": Case(block, np.array([1.0, 0]), [0, 20], [0.15], stopped_block),
}
KINDRED = {
    "sign": by_sign(jnp.sign),
    "copysign": by_sign(lambda x: jnp.copysign(1.0, x)),
    "x over abs": valve(lambda y, k, c: -(k + 0.1) / 2 - (k - 0.1) / 2 * (y - c) / abs(y - c)),
    "cond": valve(lambda y, k, c: jax.lax.cond(y > c, lambda: -k, lambda: -0.1)),
    "fori_loop": valve(in_a_loop),
    "checkpoint": valve(jax.checkpoint(lambda y, k, c: jnp.where(y > c, -k, -0.1))),
    "searchsorted": levels(lambda t: jnp.searchsorted(STEPS, t)),
    "a tiny parameter": CASES["parameter at zero"]._replace(p=1e-12),
}
OTHERS = {
    "heaviside": valve(lambda y, k, c: -0.1 - (k - 0.1) * jnp.heaviside(y - c, 0.5)),
    "both tests": valve(lambda y, k, c: -k * (y > c) - 0.1 * (y <= c)),
    "argmax": valve(lambda y, k, c: jnp.stack([-k, -0.1])[jnp.argmax(jnp.stack([y, c]))]),
    "floor": valve(lambda y, k, c: jnp.where(jnp.floor(y - c) >= 0, -k, -0.1)),
    "integer": valve(lambda y, k, c: jnp.where((y / c).astype(int) > 0, -k, -0.1)),
    "root of a square": by_sign(lambda x: x / jnp.sqrt(x**2)),
    "equal times": area(
        lambda t, p: (t > p[0]) + 2.0 * (t > p[1]), [10.0, 10.0], lambda p: 180 - p[0] - 2 * p[1]
    ),
    "pulse train": area(lambda t, p: 1.0 * (t % p[0] < p[1]), [24.0, 0.01], lambda p: 3 * p[1]),
    "window": area(lambda t, w: 1.0 * (abs(t - 50) < w), 1e-3, lambda w: 2 * w),
    "square window": area(lambda t, w: 1.0 * ((t - 50) ** 2 < w), 1e-6, lambda w: 2 * w**0.5),
    "wave tops": area(lambda t, c: 1.0 * (jnp.sin(t) > c), 0.9999, lambda c: 20 * jnp.arccos(c)),
    "tent": area(lambda t, k: jnp.maximum(0, 1 - k * abs(t - 7)), 1e3, lambda k: 1 / k),
    "gaussian": area(lambda t, w: jnp.exp(-(((t - 33) / w) ** 2)), 1e-3, lambda w: w * np.pi**0.5),
    "lagged root": area(
        lambda t, s: jnp.sqrt(jnp.maximum(t - s, 0)), 1.0, lambda s: (2 - s) ** 1.5 / 1.5, 2
    ),
    "interpolation": area(
        lambda t, h: jnp.interp(t, np.array([30, 30.01, 30.02]), jnp.array([0, h, 0])),
        5.0,
        lambda h: 0.01 * h,
    ),
    "a narrow range of a state": Case(
        lambda t, y, w: jnp.stack([1.0, 1.0 * (abs(y[0] - 7) < w)]),
        np.zeros(2),
        [0, 60],
        1e-3,
        lambda w: jnp.stack([60.0, 2 * w]),
    ),
    "equal states": Case(
        lambda t, y, k: jnp.where(y > 1, -k, -0.1),
        np.full(2, 3.0),
        [0, 4],
        [1.0, 1.0],
        lambda k: 1 - 0.1 * (4 - 2 / k),
    ),
    "backward": Case(
        lambda t, y, k: jnp.where(y > 1, -k, -0.1), 0.8, [4, 0], 1.0, lambda k: 1 + 2 * k
    ),
    "a clipped logarithm": Case(
        lambda t, y, k: jnp.stack([-k, jnp.log(jnp.maximum(y[0], 1e-6))]),
        np.array([1.0, 0]),
        [0, 2],
        1.0,
        lambda k: jnp.stack([1 - 2 * k, (1e-6 - 1) / k + (2 - 1 / k) * np.log(1e-6)]),
    ),
    "a tank that refills": Case(
        lambda t, y, k: jnp.where(y > 0, -k, 0) + t / 4,
        0.5,
        [0, 6],
        1.0,
        lambda k: (6 - 4 * k) ** 2 / 8,
    ),
    "breaking away": Case(
        lambda t, y, p: jnp.stack([y[1], p[0] * t - p[1] * jnp.sign(y[1])]),
        np.zeros(2),
        [0, 3],
        [1.0, 2.0],
        pulled,
    ),
    "three-way friction": Case(
        lambda t, y, p: jnp.stack(
            [y[1], -y[0] + jnp.where(y[1] > 0, -p[0], jnp.where(y[1] < 0, p[0], 0))]
        ),
        np.array([1.0, 0]),
        [0, 20],
        [0.15],
        stopped_block,
    ),
    "stacked blocks": Case(
        stacked, np.array([0, 1.0, 2]), [0, 9], [1.0, 3.0, 0.2], lambda p: jnp.full(3, 2 - 9 * p[2])
    ),
    "a curved surface": Case(
        lambda t, y, p: p[0] * jnp.stack([-y[1], y[0]]) + jnp.where(y @ y > p[1] ** 2, -y, y),
        np.array([3.0, 0]),
        [0, 9],
        [1.0, 2.0],
        lambda p: p[1] * jnp.stack([jnp.cos(9 * p[0]), jnp.sin(9 * p[0])]),
    ),
}


def check(case, engine, jacobians=(jax.jacfwd, jax.jacrev), **options):
    def end(p):
        sol = ude.solve(case.model, case.y0, case.ts, p, engine=engine, **options)
        return sol.ys[-1], (sol.ys[-1], sol.status, sol.steps)

    p = jnp.asarray(case.p)
    value, slopes = case.exact(p), jax.jacfwd(case.exact)(p)
    for jacobian in jacobians:
        found, (y, status, steps) = jax.jit(jacobian(end, has_aux=True))(p)
        assert status == ude.Status.OK and steps < 5000
        np.testing.assert_allclose(y, value, rtol=0, atol=case.tolerance * np.abs(value).max())
        np.testing.assert_allclose(
            found, slopes, rtol=0, atol=case.tolerance * np.abs(slopes).max()
        )


@pytest.mark.parametrize("name", CASES | KINDRED | OTHERS)
def test_values_and_both_derivatives(name, engine):
    check((CASES | KINDRED | OTHERS)[name], engine, method="tsit5")
