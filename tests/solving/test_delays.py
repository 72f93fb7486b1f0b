"""Delay equations. The references are closed forms, and the method of steps around SciPy."""

import contextlib
import math
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import ude

sys.path.insert(0, str(Path(__file__).parents[1] / "kernel"))
from emulated_gpu import emulated_gpu

pytestmark = pytest.mark.usefixtures("x64")
TS = np.array([0, 0.4, 1.7, 3.1, 6.0])


def fundamental(t, k, tau):
    """Of y' = -k y(t - tau), from nothing but a jump of 1 at time 0."""
    return sum(
        (-k) ** n * jnp.maximum(t - n * tau, 0) ** n / math.factorial(n) for n in range(12)
    ) * (t >= 0)


def check(solved, exact, point, tolerance=2e-6):
    np.testing.assert_allclose(solved(point), exact(point), atol=tolerance)
    for derivative in (jax.jacfwd, jax.jacrev):
        np.testing.assert_allclose(
            derivative(solved)(point), jax.jacfwd(exact)(point), atol=10 * tolerance
        )


@pytest.mark.slow("rodas5p", "rk4")
@pytest.mark.promise("rodas5p")
@pytest.mark.parametrize(
    "options", [{}, {"method": "rodas5p"}, {"method": "rk4", "dt": 0.01}], ids=str
)
def test_a_constant_past(options):
    def solved(p):
        k, tau, y0 = p
        return ude.solve(lambda t, y, _: -k * ude.delay(y, tau), y0, TS, rtol=1e-8, **options).ys

    check(solved, lambda p: p[2] * fundamental(TS + p[1], p[0], p[1]), jnp.array([0.9, 0.7, 1.3]))


@pytest.mark.promise
@pytest.mark.parametrize("gpu", [False, True])
def test_a_past_that_jumps_at_the_start_and_at_a_dose(gpu):
    def solved(p):
        k, tau, level, amount, time = p

        def model(t, y, _):
            return -k * ude.delay(y, tau, past=level)

        doses = ude.Doses(jnp.stack([time, 0.0]), jnp.stack([amount, 0.5]))
        return ude.solve(model, 1.0, TS, doses=doses, rtol=1e-8).ys[1:]

    def exact(p):
        k, tau, level, amount, time = p
        jumps = (1.5 - level) * fundamental(TS, k, tau) + amount * fundamental(TS - time, k, tau)
        return (level * fundamental(TS + tau, k, tau) + jumps)[1:]

    with emulated_gpu() if gpu and jax.default_backend() == "cpu" else contextlib.nullcontext():
        check(solved, exact, jnp.array([0.9, 0.7, 0.2, 2.0, 1.15]))


def by_steps(rate, past, y0, taus, ts):
    """`rate(t, y, *the earlier states)`, over one shortest delay at a time."""
    edges, pieces = np.arange(0, ts[-1] + min(taus), min(taus)), []

    def state(t):
        return past(t) if t <= 0 else pieces[min(np.searchsorted(edges, t), len(pieces)) - 1](t)

    for start in edges[:-1]:
        found = solve_ivp(
            lambda t, y: rate(t, y, *(state(t - tau) for tau in taus)),
            (start, start + min(taus)),
            pieces[-1](start) if pieces else y0,
            "DOP853",
            dense_output=True,
            rtol=1e-12,
            atol=1e-12,
        )
        pieces.append(found.sol)
    return np.array([state(t) for t in ts])


def test_mackey_glass_with_a_network_and_each_trajectorys_own_delay():
    net = eqx.nn.MLP(1, 1, 16, 1, jnp.tanh, key=jax.random.key(0))
    ts, taus = np.linspace(10, 60, 6), np.linspace(9, 17, 11)
    hidden, output = jax.device_get(net.layers)

    def solved(bias, taus):
        shifted = eqx.tree_at(lambda net: net.layers[0].bias, net, bias)

        def model(t, y, tau):
            old = ude.delay(y, tau)
            return 0.2 * old / (1 + old**10) - 0.1 * y + 0.1 * shifted(old)

        return ude.solve_ensemble(model, np.full((11, 1), 1.2), ts, taus, t0=0, rtol=1e-8).ys

    def exact(step):
        def rate(t, y, old):
            learned = (
                output.weight @ np.tanh(hidden.weight @ old + hidden.bias + step) + output.bias
            )
            return 0.2 * old / (1 + old**10) - 0.1 * y + 0.1 * learned

        return by_steps(rate, lambda t: np.array([1.2]), [1.2], [taus[9] + step], ts)

    np.testing.assert_allclose(solved(hidden.bias, taus)[9], exact(0), rtol=1e-6)
    by_bias, by_tau = jax.grad(lambda *x: solved(*x)[9].sum(), (0, 1))(hidden.bias, taus)
    assert by_bias.sum() + by_tau.sum() == pytest.approx(
        (exact(1e-5) - exact(-1e-5)).sum() / 2e-5, 1e-5
    )


@pytest.mark.promise
def test_two_delays_of_expressions_with_a_past_in_time():
    def model(t, y, _):
        first = ude.delay(y[0] * y[1] * jnp.cos(t), 0.5, past=jnp.cos(t) ** 2)
        return jnp.stack([-first, ude.delay(y[0], 1.25, past=jnp.cos(t)) - y[1]])

    def rate(t, y, a, b):
        return [-a[0] * a[1] * np.cos(t - 0.5), b[0] - y[1]]

    exact = by_steps(rate, lambda t: np.array([np.cos(t), 1]), [1, 1], [0.5, 1.25], TS)
    np.testing.assert_allclose(ude.solve(model, np.ones(2), TS, rtol=1e-9).ys, exact, atol=1e-7)


@pytest.mark.promise
def test_a_history_grows_past_its_room_and_a_tape_past_its_end():
    """cos(t) solves this, here in 60,000 steps."""

    def solved(amplitude):
        def model(t, y, _):
            return -ude.delay(y, np.pi / 2, past=amplitude * jnp.cos(t))

        return ude.solve(model, amplitude, [0, 60], method="tsit5", dt=1e-3).ys[1]

    np.testing.assert_allclose(jax.value_and_grad(solved)(1.0), np.cos(60), rtol=1e-9)


def test_a_delay_of_zero_is_the_present():
    taus = np.array([0, 0.7])
    sol = ude.solve_ensemble(lambda t, y, tau: -ude.delay(y, tau), np.ones(2), TS, taus)
    np.testing.assert_allclose(sol.ys, [np.exp(-TS), fundamental(TS + 0.7, 1, 0.7)], atol=1e-5)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda t, y, _: ude.delay(y, y), {}, r"test_delays.py, line \d+: .* does not change"),
        (lambda t, y, _: ude.delay(y, -1.0), {}, "is -1, but it must be zero or more"),
        (lambda t, y, _: ude.delay(ude.delay(y, 1.0), 1.0), {}, "of another delay"),
        (lambda t, y, _: jax.lax.cond(y > 0, lambda: ude.delay(y, 1.0), lambda: y), {}, "inside a"),
        (lambda t, y, a: ude.delay(a[1], 1.0), {"inputs": ude.Input([0], [1.0])}, "of an input"),
        (lambda t, y, _: ude.delay(y, 1.0), {"engine": "diffrax"}, "needs the fused engine"),
        (
            lambda t, y, _: y,
            {"events": ude.Event(lambda t, y, _: ude.delay(y, 1.0))},
            "only in the rates",
        ),
    ],
)
def test_what_cannot_be_delayed_is_refused(model, options, message):
    with pytest.raises(ude.InputError, match=message):
        ude.solve(model, 1.0, TS, **options)
