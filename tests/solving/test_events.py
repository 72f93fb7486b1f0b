import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import ude
from ude import Event

pytestmark = [
    pytest.mark.usefixtures("x64"),
    pytest.mark.promise("fused", "diffrax-jacrev"),
    pytest.mark.slow("diffrax"),
]
TS = np.array([0, 1, 2.5, 2.5, 5.0])


@pytest.fixture(autouse=True)
def on_each_engine(engine, monkeypatch):
    for name in ("solve", "solve_ensemble"):
        monkeypatch.setattr(ude, name, functools.partial(getattr(ude, name), engine=engine))


def fall(t, y, p):
    return jnp.stack([y[1], -p[0]])


BOUNCE = Event(lambda t, y, p: y[0], lambda t, y, p: y.at[1].multiply(-p[1]))


def balls(points, ts=TS, **options):
    """Each point holds gravity, restitution and the height of the drop."""
    y0s = points[:, 2:] * np.array([1, 0])
    return ude.solve_ensemble(
        fall, y0s, ts, points[:, :2], events=BOUNCE, method="tsit5", **options
    )


def exact_ball(point):
    """The first three impacts, and the heights at TS."""
    g, e, height = point
    speeds = jnp.sqrt(2 * g * height) * e ** jnp.arange(20)
    impacts = jnp.cumsum(2 * speeds / g) - speeds[0] / g
    last = jnp.searchsorted(impacts, TS)
    since = TS - (impacts - 2 * speeds / g)[last]
    return jnp.concatenate([impacts[:3], speeds[last] * since - g * since**2 / 2])


POINTS = np.array([[9.81, 0.8, 4.0], [9.81, 0.9, 2.5], [20.0, 0.95, 1.0]])


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_a_bouncing_ball_and_its_derivatives_match_the_closed_form(jacobian):
    def outputs(points):
        sol = balls(points)
        return jnp.concatenate([sol.events.ts[:, :3], sol.ys[..., 0]], axis=1)

    def with_slopes(function):
        return jax.jit(jacobian(lambda points: (function(points),) * 2, has_aux=True))(POINTS)

    for found, exact in zip(*map(with_slopes, (outputs, jax.vmap(exact_ball))), strict=True):
        np.testing.assert_allclose(found, exact, rtol=0, atol=1e-8)


def test_a_ball_that_comes_to_rest_gets_a_status_and_never_falls_through():
    sol = balls(np.array([[9.81, 0.5, 1.0], [9.81, 0.0, 1.0], [9.81, 1.0, 1.0]]))
    assert list(sol.status) == [ude.Status.EVENT_LIMIT, ude.Status.EVENT_LIMIT, ude.Status.OK]
    first = np.sqrt(2 / 9.81)
    np.testing.assert_allclose(sol.events.ts[:2, -1], [3 * first, first], rtol=1e-5)
    assert np.isnan(sol.ys[:2, 2:]).all()
    assert list(sol.events.count) == [256, 256, 6]
    np.testing.assert_allclose(sol.events.ys[2, :6, 1], -9.81 * first)
    assert np.isnan(sol.events.ts[2, 6:]).all()


def test_a_stop_holds_the_state_and_has_derivatives():
    def run(p):
        k, level, t0 = p
        half = Event(lambda t, y, k: y - level, direction="down", stop=True)
        sol = ude.solve(
            lambda t, y, k: -k * y,
            2.0,
            [1, 4, 9],
            k,
            t0=t0,
            events=half,
            method="tsit5",
            rtol=1e-10,
        )
        return jnp.append(sol.ys, sol.events.ts), sol

    def exact(p):
        k, level, t0 = p
        return jnp.stack([2 * jnp.exp(-k * (1 - t0)), level, level, t0 + jnp.log(2 / level) / k])

    p = jnp.array([0.5, 0.7, 0.25])
    slopes, sol = jax.jacfwd(run, has_aux=True)(p)
    assert sol.status is ude.Status.STOPPED
    assert sol.ok
    np.testing.assert_allclose(np.append(sol.ys, sol.events.ts), exact(p), rtol=1e-7)
    np.testing.assert_allclose(slopes, jax.jacfwd(exact)(p), atol=1e-6)


def test_crossings_that_error_control_cannot_see_are_found():
    events = [
        Event(lambda t, y, _: jnp.sin(20 * t) - 0.9, direction="up"),
        Event(lambda t, y, _: y - 12.4999, direction="both"),  # grazes the top of a parabola
        Event(lambda t, y, _: t - 7, lambda t, y, _: y + 1),
        Event(lambda t, y, _: t - 7, lambda t, y, _: y / 2),
    ]
    sol = ude.solve(lambda t, y, _: 5 - t, 0.0, [0, 7, 10], events=events)
    ts, index = sol.events.ts, sol.events.index
    np.testing.assert_allclose(ts[index == 0], (np.arcsin(0.9) + 2 * np.pi * np.arange(32)) / 20)
    np.testing.assert_allclose(ts[index == 1], 5 + np.sqrt(2e-4) * np.array([-1, 1]))
    # A save at an event's own time comes before the reset, and the resets run as listed.
    np.testing.assert_allclose(sol.ys, [0, 10.5, 11.5 / 2 - 10.5])


def test_a_dose_can_fire_an_event_which_can_fire_another():
    def run(p):
        when, amount, k = p
        events = [
            Event(lambda t, y, a: y[1] - 1, lambda t, y, a: y.at[2].add(t * a[1])),
            Event(
                lambda t, y, a: y[0] - 3,
                lambda t, y, a: y * np.array([0.5, 1, 1]) + np.array([0, 2, 0]),
                direction="up",
            ),
        ]
        sol = ude.solve(
            lambda t, y, a: np.array([-1, 0, 0]) * a[0] * y,
            np.array([1.0, 0, 0]),
            [0, 3],
            k,
            inputs=ude.Input([-2, -1, 0, 4], [9, 9, 0, 8.0], "linear"),
            doses=ude.Doses(when[None], amount * np.eye(3)[:1]),
            events=events,
            method="tsit5",
            rtol=1e-10,
        )
        return jnp.append(sol.ys[-1], sol.events.ts[:2]), sol.events.index[:3]

    def exact(p):
        when, amount, k = p
        y = (jnp.exp(-k * when) + amount) / 2 * jnp.exp(-k * (3 - when))
        return jnp.stack([y, 2, 2 * when**2, when, when])

    p = jnp.array([1.2, 4.0, 0.4])
    slopes, index = jax.jacrev(run, has_aux=True)(p)
    assert list(index) == [1, 0, -1]
    np.testing.assert_allclose(slopes, jax.jacrev(exact)(p), atol=1e-7)


def test_a_stiff_system_hands_over_and_matches_scipy():
    def model(t, y, _):
        return jnp.stack([-1e5 * (y[0] - jnp.cos(t) * y[1]), -0.1 * y[0]])

    def scipy_event(t, y):
        return y[0] + 0.5

    sol = ude.solve(model, np.array([1.0, 1]), [0, 9], events=Event(lambda t, y, _: y[0] + 0.5))
    expected = solve_ivp(
        lambda t, y: [-1e5 * (y[0] - np.cos(t) * y[1]), -0.1 * y[0]],
        (0, 9), [1, 1], "Radau", events=scipy_event, rtol=1e-10, atol=1e-12,
    ).t_events[0]  # fmt: skip
    assert sol.stiff
    np.testing.assert_allclose(sol.events.ts[: sol.events.count], expected, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"dt": 0.05}, {"method": "dopri8"}])
def test_float32_falling_times_and_either_direction(options):
    # A particle at unit speed between walls at -1 and 1, which one condition stands for.
    wall = Event(lambda t, y, _: y[0] ** 2 - 1, lambda t, y, _: y.at[1].multiply(-1))
    ts, y0s = np.array([[0, 200.5], [0, -200.5], [0, 0]]), np.tile(np.float32([0, 1]), (3, 1))
    sol = ude.solve_ensemble(lambda t, y, _: y[::-1].at[1].set(0), y0s, ts, events=wall, **options)
    assert list(sol.events.count) == [100, 100, 0]
    np.testing.assert_allclose(
        sol.events.ts[:2, :100], np.outer([1, -1], np.arange(1, 200, 2)), 1e-4
    )
    np.testing.assert_allclose(sol.ys[:, -1, 0], [0.5, -0.5, 0], atol=1e-2)


def test_a_network_gets_its_gradient_through_a_thermostat_and_a_stop():
    def total(weights):
        def model(t, y, _):
            return {
                "heat": 3 * y["on"] - y["heat"] + jnp.tanh(weights * y["heat"]).sum(),
                "on": 0.0,
            }

        events = [
            Event(lambda t, y, _: y["heat"] - 2, lambda t, y, _: y | {"on": 0.0}, direction="up"),
            Event(lambda t, y, _: y["heat"] - 1, lambda t, y, _: y | {"on": 1.0}, direction="down"),
            Event(lambda t, y, _: t + jnp.sqrt(y["heat"]) - 6 - weights[0], stop=True),
        ]
        y0s = {"heat": np.array([0.0, 1.5, np.nan]), "on": np.ones(3)}
        doses = ude.Doses([9.0], {"heat": np.array([5.0]), "on": 0.0}, seen_from=[0])
        sol = ude.solve_ensemble(
            model,
            y0s,
            [0, 2, 9],
            events=events,
            doses=doses,
            method="tsit5",
            rtol=1e-11,
            atol=1e-11,
        )
        return jnp.nansum(sol.ys["heat"]) + jnp.nansum(sol.events.ts), sol

    weights, run = jnp.array([0.1, -0.2]), jax.jit(jax.value_and_grad(total, has_aux=True))
    (_, sol), gradient = run(weights)
    assert list(sol.status) == [ude.Status.STOPPED] * 2 + [ude.Status.NOT_FINITE]
    assert (sol.ys["heat"][:2, -1] <= 2).all()
    differences = [
        (run(weights + h)[0][0] - run(weights - h)[0][0]) / 2e-5 for h in 1e-5 * np.eye(2)
    ]
    np.testing.assert_allclose(gradient, differences, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"events": Event(lambda t, y, _: y[0] > 1)}, "write y - 1 in place of y > 1"),
        (
            {"events": [BOUNCE, Event(lambda t, y, _: y)]},
            r"events\[1\] gives float64 values of shape \(2,\)",
        ),
        ({"events": lambda t, y, _: y[0]}, "Use ude.Event"),
        (
            {"events": Event(BOUNCE.condition, lambda t, y, _: y[:1])},
            "The reset of events has shape",
        ),
        ({"events": Event(BOUNCE.condition, direction="dwon")}, 'Did you mean "down"'),
        ({"events": BOUNCE, "max_events": 0}, "max_events must be"),
    ],
)
def test_bad_events_are_refused(options, message):
    with pytest.raises(ude.InputError, match=message):
        ude.solve(fall, np.array([1.0, 0]), [0, 1], np.ones(2), **options)
