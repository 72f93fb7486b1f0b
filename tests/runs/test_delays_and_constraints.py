"""Configs and fits of models with delays, constraints and cubic inputs."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import brentq

import ude
from ude.api.simulate import ensemble


def mackey_glass(ts, tau=17.0, step=0.01):
    """By Heun's method, on a grid that holds the delay."""
    lag, ys = round(tau / step), [1.2]

    def rate(i, y):
        old = ys[max(i - lag, 0)]
        return 0.2 * old / (1 + old**10) - 0.1 * y

    for i in range(round(ts[-1] / step)):
        first = rate(i, ys[i])
        ys.append(ys[i] + step / 2 * (first + rate(i + 1, ys[i] + step * first)))
    return np.interp(ts, step * np.arange(len(ys)), ys)


def trained(tmp_path, text, **columns):
    pd.DataFrame(columns).to_csv(tmp_path / "data.csv", index=False)
    (tmp_path / "model.yaml").write_text(text)
    return ude.train(tmp_path / "model.yaml", out=tmp_path / "run")


@pytest.mark.promise
def test_a_delay_and_the_term_that_it_feeds_are_learned(tmp_path):
    ts = np.arange(0, 201.0)
    xs = mackey_glass(ts)
    text = """
model:
  parameters: {tau: {guess: 15, min: 5, max: 30}}
  states: {x: 1.2}
  networks: {U: {hidden: [6]}}
  equations: {x: "U(delay(x, tau)) - 0.1*x"}
data: {path: data.csv, test: {last: 0.25}}
"""
    result = trained(tmp_path, text, t=ts, x=xs + np.random.default_rng(0).normal(0, 0.01, len(ts)))
    assert result.summary["parameters"]["tau"] == pytest.approx(17, abs=0.1)
    old = np.linspace(0.5, 1.25, 9)[:, None]
    learned = [result.model.networks["U"](x) for x in old]
    np.testing.assert_allclose(learned, 0.2 * old / (1 + old**10), atol=0.005)
    with pytest.raises(ude.InputError, match="with a delay"):
        ude.discover(ude.load(tmp_path / "run"))


def implicit_decay(ts, k):
    def root(y):
        return brentq(lambda z: z**3 + z - y, -9, 9, xtol=1e-14)

    path = solve_ivp(lambda t, y: [-k * root(y[0])], (0, ts[-1]), [5.0], t_eval=ts, rtol=1e-10)
    return np.array([root(y) for y in path.y[0]])


@pytest.mark.promise
def test_a_config_with_a_constraint_is_fitted_and_opens_again(tmp_path):
    ts = np.linspace(0, 6, 25)
    text = """
model:
  parameters: {k: {guess: 0.3, min: 0}}
  states: {y: {guess: 2}, z: 0}
  equations: {y: -k*z}
  constraints: {z: z^3 + z - y}
data: {path: data.csv}
"""
    result = trained(tmp_path, text, t=ts, z=(zs := implicit_decay(ts, 1.3)))
    assert result.summary["parameters"]["k"] == pytest.approx(1.3, 1e-4)
    np.testing.assert_allclose(ude.load(tmp_path / "run").predict(ts)["z"], zs, atol=1e-4)


class Implicit(eqx.Module):
    k: ude.Parameter

    def __call__(self, t, y, _):
        return jnp.stack([-self.k * y[1], y[1] ** 3 + y[1] - y[0]])


@pytest.mark.slow
def test_fit_takes_a_mass_matrix():
    ts = np.linspace(0, 6, 25)
    data = ude.Dataset(ts, implicit_decay(ts, 1.3), columns=["z"])
    result = ude.fit(Implicit(ude.Parameter(0.3)), data, y0=[5.0, 0.0], states="yz", mass=[1, 0])
    assert result.summary["parameters"]["k"] == pytest.approx(1.3, 1e-4)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("equations: {y: z}, constraints: {z: y - 1}", "constraint of z .* index is above 1"),
        ("equations: {y: z, z: 1}, constraints: {z: z}", "both an equation and a constraint"),
        ("equations: {y: z, z: 1}, constraints: {w: z}", '"w" is not a state'),
        ("equations: {y: 'delay(y, z)', z: 1}", "a delay that changes during the solve"),
        ("equations: {y: 'delay(y)', z: 1}", "gives delay 1 arguments"),
        (
            "equations: {y: 1, z: 1}, events: {e: {when: 'delay(y, 1) > 2', stop: true}}",
            "of its own",
        ),
    ],
)
def test_faults_are_named(config, lines, message):
    with pytest.raises(ude.InputError, match=message):
        ensemble(config(f"model: {{states: {{y: 1, z: 0}}, {lines}}}\nsimulate: {{times: [0, 1]}}"))


@pytest.mark.promise
def test_a_fit_says_when_a_smooth_input_needs_a_spline(tmp_path):
    """A first-order lag, driven by a sine of ten samples a period."""
    ts, w = np.arange(0, 60.0), np.pi / 5
    ys = 2 * (np.sin(w * ts) - w * np.cos(w * ts) + w * np.exp(-ts)) / (1 + w**2)
    text = """
model: {parameters: {gain: {guess: 1}}, states: {y: 0}, equations: {y: gain*u - y}}
data: {path: data.csv, inputs: {u: KIND}}
"""
    columns = {"t": ts, "u": np.sin(w * ts), "y": ys + np.random.default_rng(0).normal(0, 0.01, 60)}
    results = {}
    for kind in ("linear", "cubic"):
        (tmp_path / kind).mkdir()
        results[kind] = trained(tmp_path / kind, text.replace("KIND", kind), **columns).summary
    assert results["linear"]["parameters"]["gain"] > 2.04
    assert results["cubic"]["parameters"]["gain"] == pytest.approx(2, abs=0.006)
    said = [any("between its samples" in note for note in x["notes"]) for x in results.values()]
    assert said == [True, False]
