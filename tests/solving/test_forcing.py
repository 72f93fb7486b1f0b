"""Inputs, doses and break points, against closed forms."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import CubicSpline

import ude

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.slow("diffrax")
def test_a_short_pulse_and_the_gradient_of_its_times(engine):
    def end(p):
        def model(t, y, p):
            return -0.1 * y + jnp.where((p[1] <= t) & (t < p[2]), p[0], 0)

        options = {"engine": engine, "method": "tsit5", "rtol": 1e-9}
        return ude.solve(model, 0.0, [0, 60], p, breaks=jnp.append(p[1:], np.inf), **options).ys[-1]

    def exact(p):
        return 10 * p[0] * (jnp.exp(-0.1 * (60 - p[2])) - jnp.exp(-0.1 * (60 - p[1])))

    p = jnp.array([10, 50, 50.1])
    value, gradient = jax.value_and_grad(end)(p)
    assert value == pytest.approx(0.3697250, rel=1e-6)
    np.testing.assert_allclose(gradient, jax.grad(exact)(p), rtol=1e-6)


@pytest.mark.parametrize("method", ["tsit5", "rodas5p"])
def test_a_switch_in_both_directions_of_time(method):
    def end(switch, ts):
        def model(t, y, switch):
            return jnp.where(t < switch, -0.7 * y, 0)

        return ude.solve(model, 1.0, ts, switch, breaks=[switch], method=method).ys[-1]

    run = jax.value_and_grad(end)
    np.testing.assert_allclose(run(1.5, [0, 3]), [0.3499377, -0.2449564], rtol=1e-5)
    np.testing.assert_allclose(run(1.5, [3, 0]), np.exp(1.05) * np.array([1, 0.7]), rtol=1e-5)


def test_doses_per_trajectory_and_the_order_of_equal_times(engine):
    ts = np.array([0, 0, 0.1, 0.3, 0.3, 0.5])
    at = np.array([[0, 0.1, 0.2, 0.3], [0.3, 0.3, 0.5, 0.9]])
    amounts = np.array([[100.0, 100, 100, 100], [1, 2, 4, 8]])
    seen_from = np.array([[1, 3, 3, 4], [3, 5, 6, 6]])
    sol = ude.solve_ensemble(
        lambda t, y, _: -2 * y,
        np.zeros(2),
        ts,
        doses=ude.Doses(at, amounts, seen_from),
        engine=engine,
    )
    seen = np.arange(6)[:, None] >= seen_from[:, None]
    expected = np.sum(seen * amounts[:, None] * np.exp(-2 * (ts[:, None] - at[:, None])), -1)
    np.testing.assert_allclose(sol.ys, expected, rtol=1e-6)
    assert sol.ys[0, 4] == pytest.approx(303.7862, rel=1e-6)


def test_a_sample_at_a_dose_is_taken_before_it_and_one_just_after_is_not():
    doses = ude.Doses([1.0], np.ones(1, np.float32))
    sol = ude.solve(lambda t, y, _: 0 * y, np.float32(0), [0, 1, 1 + 1e-9, 2], doses=doses)
    np.testing.assert_array_equal(sol.ys, [0, 0, 1, 1])


@pytest.mark.slow("diffrax")
def test_gradients_of_doses_and_inputs(engine, assert_close):
    knots = np.array([0.0, 1, 2, 3])

    def end(amounts, at, held, ramp):
        sol = ude.solve(
            lambda t, y, args: jnp.stack([-y[0] + args[1]["held"], args[1]["ramp"]]),
            np.zeros(2),
            [0, 3],
            inputs={"held": ude.Input(knots, held), "ramp": ude.Input(knots, ramp, "linear")},
            doses=ude.Doses(at, amounts[:, None] * np.array([1, 0])),
            dt=0.02,
            engine=engine,
        )
        return sol.ys[-1].sum()

    def exact(amounts, at, held, ramp):
        infused = jnp.sum(held[:-1] * jnp.diff(jnp.exp(knots - 3)))
        return jnp.sum(amounts * jnp.exp(at - 3)) + infused + jnp.trapezoid(ramp, knots)

    point = [jnp.array(x) for x in ([2.0, 3, 1], [1.0, 2.5, 2.5], [1.0, 4, 2, 9], [3.0, 1, 4, 1])]
    expected = jax.value_and_grad(exact, range(4))(*point)
    assert_close(jax.value_and_grad(end, range(4))(*point), expected, 1e-9)
    if engine == "fused":
        assert_close(jax.jacfwd(end, (0, 1, 2, 3))(*point), expected[1], 1e-9)


def test_awkward_input_tables():
    def integral(signal, ts):
        return ude.solve(lambda t, y, args: args[1], 0.0, ts, inputs=signal).ys[-1]

    assert integral(ude.Input([0, 0, 1], [3, 3, 4], "linear"), [0, 1]) == pytest.approx(3.5)
    unsorted = ude.Input([0, 2, 1, 3], [0, 4, 1, 9], "linear")
    assert integral(unsorted, [0, 1.5]) == pytest.approx(1.375)
    assert integral(unsorted, [2.5, 0.5]) == pytest.approx(-5.5)
    with pytest.warns(ude.UdeWarning, match="outside an input's times"):
        assert integral(ude.Input([0, 1, 2], [4, 2, 1], "linear"), [0, 5]) == pytest.approx(7.5)


@pytest.mark.slow
def test_a_solver_that_remembers_its_last_state_sees_a_dose():
    options = {"doses": ude.Doses([1.0], np.array([10.0])), "method": diffrax.ReversibleHeun()}
    sol = ude.solve(lambda t, y, _: -y, 1.0, [0, 2], dt=0.01, **options)
    assert sol.ys[-1] == pytest.approx(np.exp(-2) + 10 * np.exp(-1), rel=2e-4)


@pytest.mark.promise("diffrax")
def test_a_cubic_input_of_vectors_is_scipys_spline(engine, x64):
    rng = np.random.default_rng(0)
    runs = [np.sort(rng.uniform(0, 1, 7)), [1, 1.2, 1.7], [1.7, 2], [2, 2.1, 2.5, 3]]
    runs[0][[0, -1]] = 0, 1
    knots = np.concatenate([*runs, [3, 3]])
    values = rng.normal(size=(3, len(knots), 2))
    edges = np.cumsum([0, *map(len, runs)])

    def exact(values):
        pieces = zip(runs, edges, edges[1:], strict=False)
        return sum(
            CubicSpline(t, values[:, a:b], axis=1).integrate(t[0], t[-1]) for t, a, b in pieces
        )

    def areas(values):
        options = {"inputs": ude.Input(knots, values, "cubic"), "engine": engine, "method": "tsit5"}
        return ude.solve_ensemble(lambda t, y, a: a[1], np.zeros((3, 2)), [0, 3], **options).ys[
            :, 1
        ]

    np.testing.assert_allclose(areas(values), exact(values), rtol=1e-10)
    gradient, way = jax.grad(lambda v: areas(v).sum())(values), rng.normal(size=values.shape)
    assert np.vdot(gradient, way) == pytest.approx(exact(way).sum(), 1e-10)
