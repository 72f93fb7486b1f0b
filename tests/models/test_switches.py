import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ude
from ude.models.switches import plan_breaks

pytestmark = pytest.mark.usefixtures("x64")


def solved(model, y0, ts, **options):
    """The states at `ts`, and their derivatives with respect to the parameters."""
    breaks = plan_breaks(model, {}, ts[0], ts[-1])

    def run(parameters):
        own = eqx.tree_at(lambda m: m.parameters, model, parameters)
        times = breaks and breaks(own, None)
        ys = ude.solve(own, jnp.array(y0), np.array(ts), breaks=times, method="tsit5", **options).ys
        return ys, ys

    slopes, ys = jax.jit(jax.jacrev(run, has_aux=True))(jax.tree.map(jnp.array, model.parameters))
    return ys, slopes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("where(50 <= t < 50.1, 1, 0)", [50, 50.1]),
        ("heaviside(2*(t - 1)/T - 3)", [4]),
        ("abs(t - 50) < 0.001", [49.999, 50, 50.001]),
        ("max(0, 1 - 1000*abs(t - 7))", [6.999, 7, 7.001]),
        ("(t - 30)^2 < 1e-6", [29.999, 30, 30.001]),
        ("mod(t, 24) < 0.001", [0.001, 24, 24.001, 48, 48.001]),
        ("t*(t - 10) > 11", [5, 11]),
        ("floor(min(max(t - 7, 0)*1e4, 2.5))", [7, 7.0001, 7.0002, 7.00025]),
        ("x > T", None),
        ("sin(t)", None),
    ],
)
def test_switch_times_are_found(equations, text, expected):
    model = equations({"x": text}, T=2.0)
    breaks = plan_breaks(model, {}, 0.0, 60.0)
    found = breaks and np.sort(jax.jit(lambda: breaks(model, None))())
    assert (breaks and found[np.isfinite(found)].tolist()) == (expected and pytest.approx(expected))


@pytest.mark.slow
def test_each_trajectory_has_its_own_switches(equations):
    model, periods = equations({"x": "mod(t, P) < 0.01"}, P=1.0), np.array([30.0, 0.07])
    breaks = plan_breaks(model, {"P": periods}, 0.0, 100.0)
    times = jax.jit(jax.vmap(lambda p: breaks(model, {"P": p})))(periods)
    assert np.isfinite(times).sum(axis=1).tolist() == [7, 2 * 1428 + 1]


def test_pulses_are_not_stepped_over_and_switch_times_have_derivatives(equations):
    rates = {
        "a": "-0.1*a + where(50 <= t < 50.1, A, 0)",
        "b": "where(t < T, -0.7*b, 0)",
        "c": "mod(t, P) < w",
        "d": "exp(-((t - 33)/0.01)^2)",
        "e": "where(mod(t, P) < w, t, 0)",
    }
    model = equations(rates, A=10.0, T=1.5, P=24.0, w=0.01)
    ys, slopes = solved(model, [0.0, 1.0, 0.0, 0.0, 0.0], [0.0, 60.0])
    exact = [0.3697250, 0.3499377, 0.03, 0.01 * math.sqrt(math.pi), 0.72 + 1.5e-4]
    np.testing.assert_allclose(ys[-1], exact, rtol=1e-5)
    found = [slopes[name][-1, state] for name, state in (("A", 0), ("T", 1), ("w", 2), ("P", 4))]
    np.testing.assert_allclose(found, [0.03697250, -0.2449564, 3, 0.03], rtol=1e-4)


def test_edges_of_domains_give_the_right_values_and_derivatives(equations):
    rates = {
        "x": "1 - x",
        "hill": "(x/K)^n / (1 + (x/K)^n)",
        "branch": "-branch + where(branch > 1, -q*sqrt(branch - 1), 0)",
        "tank": "-k*sqrt(tank)",
    }
    model = equations(rates, K=0.5, n=0.5, q=1.0, k=1.0)
    ys, slopes = solved(model, [0.0, 0.0, 0.5, 1.0], [0.0, 1.0, 2.0, 3.0])
    values = [ys[2, 1], ys[1, 2], ys[1, 3] + ys[3, 3]]
    np.testing.assert_allclose(values, [0.9908645, 0.1839397, 0.25], rtol=2e-5)
    found = [slopes["K"][2, 1], slopes["n"][2, 1], slopes["q"][1, 2], slopes["k"][1::2, 3].sum()]
    np.testing.assert_allclose(found, [-0.4846366, -9.900252e-4, 0, -0.5], rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_a_model_passed_straight_to_a_solve_brings_its_own_breaks(equations):
    model, ts = equations({"x": "mod(t, P) < w"}, P=24.0, w=0.01), [0, 60]

    def end(args):
        solution = ude.solve(model, np.zeros(1), ts, args, method="tsit5")
        return solution.ys[-1, 0], solution.status

    assert end(None)[0] == pytest.approx(0.03)
    many = ude.solve_ensemble(model, np.zeros((2, 1)), ts, {"P": np.array([24, 0.07])})
    np.testing.assert_allclose(many.ys[:, -1, 0], [0.03, 8.58], rtol=1e-6)
    traced = jax.jit(jax.value_and_grad(end, has_aux=True))
    (value, _), slopes = traced({"P": 24.0, "w": 0.02})
    assert [value, slopes["w"]] == pytest.approx([0.06, 3])
    assert traced({"P": 0.07, "w": 0.02})[0][1] == ude.Status.BAD_TIMES
