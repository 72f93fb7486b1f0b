import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp

import ude


class Rates(eqx.Module):
    p: ude.Parameter
    law: object = eqx.field(static=True)

    def __call__(self, t, y, args):
        return jnp.stack(self.law(y, self.p))


def lotka_volterra(y, p):
    return [(p[0] - p[1] * y[1]) * y[0], (p[3] * y[0] - p[2]) * y[1]]


def lorenz(y, p):
    return [p[0] * (y[1] - y[0]), y[0] * (p[1] - y[2]) - y[1], y[0] * y[1] - p[2] * y[2]]


def pinene(y, k):
    third = k[1] * y[0] - (k[2] + k[3]) * y[2] + k[4] * y[4]
    return [-(k[0] + k[1]) * y[0], k[0] * y[0], third, k[2] * y[2], k[3] * y[2] - k[4] * y[4]]


def robertson(y, k):
    first, third = k[2] * y[1] * y[2] - k[0] * y[0], k[1] * y[1] ** 2
    return [first, -first - third, third]


def exact(law, p, y0, ts, method="DOP853"):
    span = (0, ts[-1])
    return solve_ivp(lambda _, y: law(y, p), span, y0, method, ts, rtol=1e-10, atol=1e-14).y.T


def positive(guess):
    return ude.Parameter(guess, min=0)


@pytest.mark.parametrize("seed", range(3))
def test_hare_and_lynx_reach_their_optimum_from_guesses_wrong_tenfold(shared_data, seed):
    table = pd.read_csv(shared_data / "lynx_hare" / "lynx_hare.csv")
    best = np.array([0.54016, 0.02717, 0.79639, 0.02369, 34.602, 5.8445])
    guess = best * 10.0 ** np.random.default_rng(seed).choice([-1, 1], 6)
    data = ude.Dataset(table["year"], table[["hare", "lynx"]])
    model = Rates(positive(guess[:4]), lotka_volterra)
    summary = ude.fit(model, data, y0=positive(guess[4:]), loss="log").summary
    assert summary["train"]["sse"] == pytest.approx(2.018661, rel=1e-4)
    found = [*summary["parameters"]["p"], *summary["initial"].values()]
    np.testing.assert_allclose(found, best, rtol=1e-3)


def test_an_oscillator_is_found_from_guesses_wrong_tenfold():
    truth, ts = np.array([1.3, 0.9, 1.8, 0.8]), np.linspace(0, 20, 21)
    data = ude.Dataset(ts, exact(lotka_volterra, truth, [2.0, 0.5], ts))
    model = Rates(positive(truth * [10, 0.1, 0.1, 10]), lotka_volterra)
    result = ude.fit(model, data, y0=positive([20.0, 5.0]), loss="log")
    np.testing.assert_allclose(result.model.p, truth, rtol=1e-4)


@pytest.mark.slow
def test_a_chaotic_record_is_fitted_in_segments():
    truth, ts = np.array([10, 28, 8 / 3]), np.linspace(0, 20, 401)
    ys = exact(lorenz, truth, [-8, 7, 27], ts)
    ys += 0.02 * ys.std(axis=0) * np.random.default_rng(0).normal(size=ys.shape)
    result = ude.fit(Rates(positive(truth * [2, 0.5, 2]), lorenz), ude.Dataset(ts, ys))
    np.testing.assert_allclose(result.model.p, truth, rtol=0.01)
    assert "linked segments" in result.summary["notes"][0]


class Damped(eqx.Module):
    p: ude.Parameter
    net: ude.Network

    def __call__(self, t, y, args):
        return jnp.stack(lorenz(y, self.p)).at[0].add(self.net(y[0])[0])


@pytest.mark.slow
def test_a_network_in_a_chaotic_record_is_chosen_on_held_out_segments():
    def law(y, p):
        return np.add(lorenz(y, p), [4 * np.sin(y[0] / 3), 0, 0])

    truth, ts = np.array([10, 28, 8 / 3]), np.linspace(0, 20, 401)
    ys = exact(law, truth, [-8, 7, 27], ts)
    ys += 0.01 * ys.std(axis=0) * np.random.default_rng(0).normal(size=ys.shape)
    model = Damped(positive(1.2 * truth), ude.Network(1, hidden=[6]))
    result = ude.fit(model, ude.Dataset(ts, ys))
    grid = np.linspace(-12, 12, 9)
    learned = [result.model.net(x)[0] for x in grid]
    np.testing.assert_allclose(learned, 4 * np.sin(grid / 3), atol=0.8)
    held_out = result.history.query("stage == 'segments'")["held_out"]
    assert held_out.min() < 0.9 * held_out.iloc[0]


@pytest.mark.slow
@pytest.mark.parametrize("factor", [0.1, 10])
def test_alpha_pinene_reaches_its_published_optimum(shared_data, factor):
    table = pd.read_csv(shared_data / "alpha_pinene" / "alpha_pinene.csv")
    model = Rates(positive(factor * np.array([6e-5, 3e-5, 2e-5, 3e-4, 4e-5])), pinene)
    data = ude.Dataset(table["t"], table.iloc[:, 1:], t0=0)
    result = ude.fit(model, data, y0=[100, 0, 0, 0, 0], loss="squares")
    assert result.summary["train"]["sse"] == pytest.approx(19.8721, rel=1e-4)


@pytest.mark.slow
def test_a_stiff_model_needs_no_option():
    truth, ts = np.array([0.04, 3e7, 1e4]), np.geomspace(1e-3, 1e4, 15)
    data = ude.Dataset(ts, exact(robertson, truth, [1, 0, 0], ts, "Radau"), t0=0)
    result = ude.fit(Rates(positive(truth * [10, 0.1, 10]), robertson), data, y0=[1, 0, 0])
    np.testing.assert_allclose(result.model.p, truth, rtol=1e-3)
