"""Models that switch, slide, rest or run dry, with no option set. Values are closed forms."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.special import ive

import ude
from ude.solving import primitives

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow("diffrax")]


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


def with_own_rule(kind):
    """The rule is right on both sides of the switch, and knows nothing of it."""

    def rate(y, k, c):
        return jnp.where(y > c, -k, -0.1)

    ruled = kind(rate)
    if kind is jax.custom_jvp:
        ruled.defjvp(lambda x, dx: (rate(*x), jnp.where(x[0] > x[2], -dx[1], 0)))
    else:
        ruled.defvjp(lambda *x: (rate(*x), x[0] > x[2]), lambda above, ct: (0.0, -ct * above, 0.0))
    return valve(ruled)


def staircase(step):
    """y' = -k floor(n y) / n, from 2: the level j / n lasts for 1 / (k j)."""

    def exact(k):
        spent = sum(1 / (k * j) for j in range(8, 20))
        return 0.8 - 0.7 * k * (1 - spent)

    return Case(lambda t, y, k: -k * step(10 * y) / 10, 2.0, [0, 1], 1.0, exact)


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
    "custom_jvp": with_own_rule(jax.custom_jvp),
    "staircase": staircase(jnp.floor),
    "a tiny parameter": CASES["parameter at zero"]._replace(p=1e-12),
}
OTHERS = {
    "heaviside": valve(lambda y, k, c: -0.1 - (k - 0.1) * jnp.heaviside(y - c, 0.5)),
    "both tests": valve(lambda y, k, c: -k * (y > c) - 0.1 * (y <= c)),
    "argmax": valve(lambda y, k, c: jnp.stack([-k, -0.1])[jnp.argmax(jnp.stack([y, c]))]),
    "floor": valve(lambda y, k, c: jnp.where(jnp.floor(y - c) >= 0, -k, -0.1)),
    "integer": valve(lambda y, k, c: jnp.where((y / c).astype(int) > 0, -k, -0.1)),
    "custom_vjp": with_own_rule(jax.custom_vjp),
    "rounded stairs": staircase(lambda x: jnp.round(x - 0.5 + 1e-12)),
    "whole stairs": staircase(lambda x: x.astype(int)),
    "remainder stairs": staircase(lambda x: x - x % 1),
    "angle": area(
        lambda t, w: jnp.arctan2(jnp.sin(w * t), jnp.cos(w * t)),
        1.0,
        lambda w: (4 * w - 2 * np.pi) ** 2 / (2 * w),
        4,
    ),
    "cube root": Case(
        lambda t, y, k: jnp.stack([-k * jnp.cbrt(y[0]), y[0]]),
        np.array([-1.0, 0]),
        [0, 3],
        1.0,
        lambda k: jnp.stack([0, -0.6 / k]),
    ),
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
        assert status == ude.Status.OK and ("dt" in options or steps < 5000)
        np.testing.assert_allclose(y, value, rtol=0, atol=case.tolerance * np.abs(value).max())
        np.testing.assert_allclose(
            found, slopes, rtol=0, atol=case.tolerance * np.abs(slopes).max()
        )


@pytest.mark.promise("diffrax")
@pytest.mark.parametrize("name", CASES)
def test_values_and_both_derivatives(name, engine):
    check(CASES[name], engine, method="tsit5")


@pytest.mark.promise("fused")
@pytest.mark.parametrize("name", KINDRED)
def test_a_switch_however_it_is_written(name, engine):
    check(KINDRED[name], engine, method="tsit5")


@pytest.mark.promise(*(f"fused-{name}" for name in ("wave", "gaussian", "breaking", "stacked")))
@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_other_switches_and_slides(name, engine):
    check(OTHERS[name], engine, method="tsit5")


@pytest.mark.promise("fused-where")
@pytest.mark.slow
@pytest.mark.parametrize("method", ["rodas5p", "dopri8", None])
@pytest.mark.parametrize("name", ["where", "pulse", "dry friction", "parameter at zero"])
def test_every_method_lands_on_a_switch(name, method, engine):
    check(CASES[name], engine, method=method)


@pytest.mark.promise("fused")
def test_a_fixed_step_lands_on_a_switch(engine):
    check(CASES["where"]._replace(tolerance=1e-9), engine, dt=0.3)
    # So many steps are undone from checkpoints, which hold the modes too.
    check(CASES["dry friction"], engine, [jax.jacrev], dt=1e-3)


@pytest.mark.promise("fused")
def test_an_ensemble_slides_and_stops_as_each_of_its_members_does(engine):
    frictions = np.array([0.15, 0.0, 2.0, 0.3])

    def ends(frictions):
        y0s = np.tile([1.0, 0], (4, 1))
        options = {"engine": engine, "method": "tsit5"}
        ys = ude.solve_ensemble(block, y0s, [0, 20], frictions[:, None], **options).ys[:, -1, 0]
        return ys.sum(), ys

    slopes, ys = jax.jit(jax.grad(ends, has_aux=True))(frictions)
    np.testing.assert_allclose(ys, [-0.1, np.cos(20), 1, -0.2], atol=1e-5)
    np.testing.assert_allclose(slopes, [6, 1 - 13 * np.cos(20), 0, -4], atol=1e-4)


@pytest.mark.promise("fused")
def test_a_dose_frees_a_block_and_times_have_derivatives(engine):
    """It stops at t = 1, is kicked at `when`, and stops again. The last save finds it at rest."""

    def travel(p):
        when, kick, early, late = p
        doses = ude.Doses(when[None], kick * np.array([[0, 1.0]]))
        sol = ude.solve(
            lambda t, y, _: jnp.stack([y[1], -jnp.sign(y[1])]),
            np.array([0, 1.0]),
            jnp.stack([0, early, late]),
            doses=doses,
            engine=engine,
            method="tsit5",
        )
        return sol.ys[1:].ravel()

    def exact(p):
        when, kick, early, _ = p
        since = early - when
        return jnp.stack([0.5 + kick * since - since**2 / 2, kick - since, 0.5 + kick**2 / 2, 0])

    p = jnp.array([2.0, 3.0, 3.0, 9.0])
    for jacobian in (jax.jacfwd, jax.jacrev):
        np.testing.assert_allclose(jax.jit(jacobian(travel))(p), jacobian(exact)(p), atol=1e-8)


@pytest.mark.promise("fused", "diffrax-0.1")
@pytest.mark.parametrize(
    ("n", "dtype", "power"),
    [
        (0.1, "float64", lambda y, n: jnp.maximum(y, 0) ** n),
        (0.3, "float32", lambda y, n: y**n),
        (0.5, "float64", lambda y, n: jnp.where(y > 0, jnp.sqrt(abs(y)), 0)),
        (0.7, "float32", lambda y, n: jnp.sign(y) * abs(y) ** n),
    ],
)
def test_a_tank_that_runs_dry_forgets_its_past(n, dtype, power, engine):
    ts = np.arange(9) / 2

    def total(k):
        def model(t, y, k):
            return -k * power(y, n)

        return ude.solve(model, np.ones((), dtype), ts, k, engine=engine, method="tsit5").ys.sum()

    left = np.maximum(1 - (1 - n) * ts, 0)
    for jacobian in (jax.jacfwd, jax.jacrev):
        found = jax.jit(jacobian(total))(1.0)
        assert found == pytest.approx(np.sum(-ts * left ** (n / (1 - n))), rel=1e-3)


@pytest.mark.promise
def test_a_root_at_zero_has_its_true_derivative(engine):
    """A fall from rest, against a drag of c |v| v. Its speed is tanh(sqrt(c) t) / sqrt(c)."""
    case = Case(
        lambda t, v, c: np.array([0, 1.0]) - c * jnp.linalg.norm(v) * v,
        np.zeros(2),
        [0, 2],
        0.5,
        lambda c: jnp.stack([0, jnp.tanh(2 * jnp.sqrt(c)) / jnp.sqrt(c)]),
    )
    check(case, engine, [jax.jacfwd], method="tsit5")
    check(case, engine, [jax.jacrev], method="rodas5p")


@pytest.mark.promise
def test_a_stiff_method_sees_a_spring_at_rest_swing(engine):
    def swing(a):
        return a * jnp.stack([(1 - np.cos(50)) / 25, np.sin(50) / 5])

    def spring(t, y, a):
        return jnp.stack([y[1], a - 25 * y[0]])

    check(Case(spring, np.zeros(2), [0, 10], 0.0, swing), engine, method="rodas5p")


@pytest.mark.promise("diffrax-24")
@pytest.mark.parametrize("others", [1, 24])
def test_a_tiny_state_is_held_to_its_own_size(others, engine):
    def model(t, y, _):
        return jnp.append(-0.01 * y[:-1], 1e-9 * y[0] * jnp.cos(5 * t) - y[-1])

    def end(y0):
        return ude.solve(model, y0, [0, 10], engine=engine, method="tsit5").ys[-1, -1]

    exact = 1e-9 * ((np.exp((5j - 0.01) * 10) - np.exp(-10)) / (5j + 0.99)).real
    found = jax.jit(jax.vmap(end))(np.append(np.ones(others), 0)[None])
    assert found[0] == pytest.approx(exact, rel=1e-4, abs=0)


@pytest.mark.promise("fused")
def test_a_state_of_mere_rounding_errors_does_not_stall_a_solve(engine):
    def model(t, y, k):
        return jnp.stack([k * jnp.cos(t), (y[0] + 0.1) * 3 - 3 * y[0] - 0.3])

    def end(k):
        sol = ude.solve(model, np.array([1.0, 0]), [0, 10], k, engine=engine, method="tsit5")
        return sol.ys[-1, 0], sol

    slope, sol = jax.jit(jax.grad(end, has_aux=True))(1.0)
    assert sol.ok and abs(sol.ys[-1, 1]) < 1e-13
    # Only steps that crawl show noise. The diffrax engine's first is long, so its own barely do.
    assert sol.steps < {"fused": 1000, "diffrax": 200_000}[engine]
    assert slope == pytest.approx(np.sin(10), rel=1e-5)


@pytest.mark.promise("diffrax")
def test_the_saves_before_a_blow_up_keep_their_derivatives(engine):
    def ys(k):
        options = {"engine": engine, "method": "tsit5"}
        return ude.solve(lambda t, y, k: k * y * y, 1.0, [0, 0.5, 2], k, **options).ys

    for jacobian in (jax.jacfwd, jax.jacrev):
        np.testing.assert_allclose(jax.jit(jacobian(ys))(1.0), [0, 2, 0], rtol=1e-5)


@pytest.mark.promise("fused-relu")
@pytest.mark.slow
@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.leaky_relu])
def test_the_gradient_through_kinks_converges_as_a_smooth_one_does(activation, engine):
    net = eqx.nn.MLP(2, 2, 16, 1, activation=activation, key=jax.random.key(0))
    ts, y0 = np.linspace(0, 12, 7), np.array([0.5, 2.0])

    def model(t, y, bias):
        shifted = eqx.tree_at(lambda net: net.layers[0].bias, net, bias)
        return y * jnp.stack([1.3 - y[1], y[0] - 1.8]) + 0.3 * shifted(y - 1.5)

    def loss(bias, rtol):
        options = {"rtol": rtol, "atol": rtol / 100, "engine": engine, "method": "tsit5"}
        return ude.solve(model, y0, ts, bias, **options).ys.sum()

    bias, way = net.layers[0].bias, np.random.default_rng(0).normal(size=16)
    inner, outer = jax.device_get(net.layers)

    def rate(t, y, h):
        hidden = inner.weight @ (y - 1.5) + inner.bias + h * way
        hidden = np.maximum(hidden, 0 if activation is jax.nn.relu else 0.01 * hidden)
        return y * [1.3 - y[1], y[0] - 1.8] + 0.3 * (outer.weight @ hidden + outer.bias)

    ends = [
        solve_ivp(rate, (0, 12), y0, "DOP853", ts, args=(h,), rtol=1e-13, atol=1e-13)
        for h in (1e-4, -1e-4, 2e-4, -2e-4)
    ]
    exact = np.array([8, -8, -1, 1]) @ [end.y.sum() for end in ends] / 12e-4
    gradient = jax.jit(jax.grad(loss))
    finest = gradient(bias, 1e-12)
    assert finest @ way == pytest.approx(exact, rel=2e-5)  # SciPy steps over the kinks
    for rtol in (1e-4, 1e-6, 1e-8):
        assert np.linalg.norm(gradient(bias, rtol) - finest) < 30 * rtol * np.linalg.norm(finest)


def test_bad_times_under_jit_get_a_status():
    @jax.jit
    def status(ts, when):
        doses = ude.Doses(when, np.array([1.0, 0], np.float32))
        return ude.solve(lambda t, y, _: -y, np.float32(1), ts, doses=doses).status

    early, late = np.float32([0, 60]), np.float32([1.7e9, 1.7e9 + 60])
    assert status(early, np.float32([1, -1])) == ude.Status.OK  # a dose of nothing is padding
    assert status(early, np.float32([-1, 1])) == ude.Status.BAD_TIMES
    assert status(late, late) == ude.Status.BAD_TIMES
    with pytest.raises(ude.InputError, match="float32, too coarse"):
        ude.solve(lambda t, y, _: -y, 1.0, late)


def test_a_global_that_only_a_derivative_rule_reads_is_seen(engine):
    slope = [1.0]

    @jax.custom_jvp
    def same(x):
        return x

    same.defjvp(lambda primals, tangents: (primals[0], slope[0] * tangents[0]))

    def model(t, y, k):
        return same(k)

    for slope[0] in (1.0, 3.0):
        found = jax.grad(lambda k: ude.solve(model, 0.0, [0, 2], k, dt=1, engine=engine).ys[-1])
        assert found(1.0) == pytest.approx(2 * slope[0])


def piecewise(xp, t, y, p):
    """Sums of terms that jump on a state, jump in time or bend, over a stable linear part."""
    normals, levels, heights = p[:6].reshape(3, 2), p[6:9], p[9:21].reshape(6, 2)
    gaps = normals @ y - levels
    terms = [
        xp.where(gaps[0] > 0, y[1], 1.0),
        xp.sign(gaps[1]),
        xp.maximum(gaps[2], 0),
        xp.where((t > 3 + p[21]) & (t < 3.5 + p[21]), 1.0, 0.0),
        xp.floor(t / 2 + p[22]),
        xp.abs(y[0] * y[1]),
    ]
    return xp.stack([3 * y[1], -3 * y[0]]) - 0.1 * y + 0.2 * xp.stack(terms) @ heights


@pytest.mark.promise
def test_random_piecewise_models_match_finite_differences_of_scipy(engine):
    rng, y0, ts = np.random.default_rng(0), np.array([2.0, 0]), np.array([0, 2.2, 6])
    ps = rng.uniform(-1, 1, (12, 23)) * np.where((np.arange(23) - 6) // 3 == 0, 0.3, 1)
    ways = rng.normal(size=ps.shape)

    def scipy(p):
        def rate(t, y):
            return piecewise(np, t, y, p)

        options = {"rtol": 1e-12, "atol": 1e-12, "max_step": 0.1}
        return solve_ivp(rate, (0, 6), y0, "DOP853", ts, **options).y.sum()

    def total(p):
        def model(t, y, p):
            return piecewise(jnp, t, y, p)

        return ude.solve(model, y0, ts, p, rtol=1e-9, engine=engine, method="tsit5").ys.sum()

    ends = np.array(
        [[scipy(p + h * w) for h in (1e-5, -1e-5)] for p, w in zip(ps, ways, strict=True)]
    )
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(total)))(ps)
    slopes = jax.jit(jax.vmap(lambda p, way: jax.jvp(total, (p,), (way,))[1]))(ps, ways)
    np.testing.assert_allclose(values, ends.mean(axis=1), atol=1e-6)
    for found in (slopes, np.sum(gradients * ways, axis=1)):
        np.testing.assert_allclose(found, (ends[:, 0] - ends[:, 1]) / 2e-5, rtol=1e-4, atol=1e-4)


UNFUSED = {
    "while_loop": valve(in_a_while_loop),
    "argsort": valve(lambda y, k, c: jnp.stack([-0.1, -k])[jnp.argsort(jnp.stack([c, y]))[1]]),
    "top_k": valve(
        lambda y, k, c: jnp.stack([-0.1, -k])[jax.lax.top_k(jnp.stack([c, y]), 1)[1][0]]
    ),
    "sort": area(
        lambda t, k: jnp.sort(jnp.stack([0, 1 - k * (t - 7), 1 + k * (t - 7)]))[1],
        1e3,
        lambda k: 1 / k,
    ),
}


@pytest.fixture
def four_turns(monkeypatch):
    """A `while_loop` is unrolled less far, so that it compiles sooner."""
    monkeypatch.setattr("ude.switching.holding._WHILE_TURNS", 4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using the slower")
@pytest.mark.parametrize("name", UNFUSED)
def test_a_switch_in_a_model_that_is_not_fused(name, four_turns):
    check(UNFUSED[name], "auto", [jax.jacfwd], method="tsit5")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using the slower")
def test_a_while_loop_that_jumps_for_too_many_turns_fails(four_turns):
    def model(t, y, turns):
        def add(carry):
            return carry[0] + 1, carry[1] + (t > carry[0])

        return jax.lax.while_loop(lambda carry: carry[0] < turns, add, (0.0, 0.0))[1]

    sol = ude.solve_ensemble(model, np.zeros(2), [0, 2], np.array([4.0, 5]), method="tsit5")
    assert sol.status.tolist() == [ude.Status.OK, ude.Status.NOT_FINITE]
    assert sol.ys[0, -1] == pytest.approx(3)


def bisection(y, loop):
    """The root of x^3 + x = y."""

    def halve(_, ends):
        middle = (ends[0] + ends[1]) / 2
        low = middle**3 + middle < y
        return jnp.where(low, middle, ends[0]), jnp.where(low, ends[1], middle)

    return loop(0, 45, halve, (0.0, 10.0))[0]


def unrolled(start, end, body, carry):
    for i in range(start, end):
        carry = body(i, carry)
    return carry


@pytest.mark.promise("fused")
@pytest.mark.parametrize("loop", [jax.lax.fori_loop, unrolled])
def test_a_bisection_is_no_switch(loop, engine):
    """With y = x^3 + x and y' = -k x, the time is (1.5 (1 - x^2) - log x) / k."""
    span, options = 1.125 + np.log(2), {"engine": engine, "method": "tsit5"}
    sol = ude.solve(lambda t, y, _: -bisection(y, loop), 2.0, [0, span], **options)
    assert sol.ys[-1] == pytest.approx(0.625, rel=1e-5) and sol.steps < 30

    def polished(t, y, k):
        x = jax.lax.stop_gradient(bisection(y, loop))
        return -k * (x - (x**3 + x - y) / (3 * x**2 + 1))

    slope = jax.grad(lambda k: ude.solve(polished, 2.0, [0, span], k, **options).ys[-1])(1.0)
    assert slope == pytest.approx(-0.5 * span, rel=1e-5)


@pytest.mark.promise("fused")
def test_a_surrogate_gradient_stands_in_for_the_jump(engine):
    @jax.custom_jvp
    def step(x):
        return 1.0 * (x > 0)

    step.defjvp(lambda x, dx: (step(*x), 3 * dx[0]))

    def area(width):
        def model(t, y, width):
            return step(width - abs(t - 50))

        return ude.solve(model, 0.0, [0, 60], width, engine=engine, method="tsit5").ys[-1]

    np.testing.assert_allclose(jax.value_and_grad(area)(0.01), [0.02, 180], rtol=1e-6)


@pytest.mark.promise("fused")
@pytest.mark.parametrize("clips", [False, True])
def test_a_rule_for_reverse_mode_alone_is_honoured_beside_a_switch(clips, engine):
    @jax.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, ct: (jnp.clip(3 * ct, -9, 9) if clips else 3 * ct,))

    def end(k):
        def model(t, y, k):
            return jnp.where(y > 1, -same(k), -0.1)

        return ude.solve(model, 3.0, [0, 4], k, engine=engine, method="tsit5").ys[-1]

    assert jax.jit(jax.grad(end))(1.0) == pytest.approx(-0.6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using the slower")
def test_a_switch_on_what_a_callback_gives():
    def model(t, y, _):
        level = jax.pure_callback(np.log, y, y, vmap_method="expand_dims")
        return jnp.where(level > 0, -1, -0.1)

    assert ude.solve(model, 3.0, [0, 4], method="tsit5").ys[-1] == pytest.approx(0.8)


@pytest.mark.promise
def test_a_large_state_has_the_gradient_of_its_modes():
    """Its stages lie in scratch memory, and so do the stiff method's matrices."""
    for size, method in ((80, "tsit5"), (16, "rodas5p")):
        wave = np.cos(2 * np.pi * np.arange(size) / size)
        rate = 2 * np.cos(2 * np.pi / size) - 2

        def ring(t, y, k):
            return k * (jnp.roll(y, 1) + jnp.roll(y, -1) - 2 * y)

        def first(ks, wave=wave, method=method):
            y0s = np.tile(wave, (len(ks), 1))
            return ude.solve_ensemble(ring, y0s, [0, 0.5, 1], ks, method=method).ys[:, 1, 0].sum()

        ks = np.linspace(1, 5, 70)
        np.testing.assert_allclose(jax.grad(first)(ks), rate / 2 * np.exp(ks * rate / 2), rtol=1e-3)


@pytest.mark.promise("diffrax")
def test_the_rounding_errors_at_a_tangents_nodes_do_not_stall_a_derivative(engine, monkeypatch):
    monkeypatch.setattr(primitives, "DERIVATIVE_STEPS", 1500)
    wave, rate = np.cos(np.arange(16) * np.pi / 8), 2 * np.cos(np.pi / 8) - 2

    def ring(t, y, k):
        return k * (jnp.roll(y, 1) + jnp.roll(y, -1) - 2 * y)

    def first(ks):
        options = {"engine": engine, "method": "rodas5p", "max_steps": 1500}
        return ude.solve_ensemble(ring, np.tile(wave, (8, 1)), [0, 1], ks, **options).ys[:, 1, 0]

    ks = np.linspace(1, 5, 8)
    slopes = jax.jvp(first, (ks,), (np.ones(8),))[1]
    np.testing.assert_allclose(slopes, rate * np.exp(ks * rate), rtol=1e-5)


def test_the_far_tail_of_a_field_takes_few_steps(engine):
    """Heat spreads from one cell of a ring, as exp(-2t) times Bessel's functions."""

    def ring(t, y, _):
        return jnp.roll(y, 1) + jnp.roll(y, -1) - 2 * y

    sol = ude.solve(ring, np.eye(64)[0], [0, 5], engine=engine, method="tsit5")
    np.testing.assert_allclose(sol.ys[-1, :20], ive(np.arange(20), 10), rtol=1e-4)
    assert sol.steps < 300


@pytest.mark.promise("diffrax", "rodas5p")
@pytest.mark.parametrize(
    ("engine", "method", "dtype", "forced"),
    [
        ("fused", "tsit5", "float32", False),
        ("fused", "tsit5", "float64", True),
        ("fused", "rodas5p", "float64", False),
        ("diffrax", "tsit5", "float64", False),
    ],
)
def test_the_rounding_errors_on_nodal_lines_do_not_stall_a_field(engine, method, dtype, forced):
    x = np.linspace(0, 2 * np.pi, 8 if method == "rodas5p" else 32, endpoint=False)
    wave, rate = np.sin(3 * x)[:, None] * np.cos(2 * x), 2 * np.cos([3 * x[1], 2 * x[1]]).sum() - 4

    def heat(t, u, _):
        return sum(jnp.roll(u, k, axis) for k in (1, -1) for axis in (0, 1)) - 4 * u + forced * wave

    y0 = np.asarray(wave * (not forced), dtype)
    sol = ude.solve(heat, y0, [0, 1], engine=engine, method=method, max_steps=2000)
    exact = wave * (np.expm1(rate) / rate if forced else np.exp(rate))
    np.testing.assert_allclose(sol.ys[1], exact, atol=1e-5 if dtype == "float32" else 1e-7)
