"""Intervals and bands allow for other optima, for networks, and for a quantity's range."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp

import ude

TS = np.array([0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12])


class Oral(eqx.Module):
    ka: ude.Parameter
    ke: ude.Parameter
    volume: ude.Parameter

    def __call__(self, t, y, args):
        return jnp.stack([-self.ka * y[0], self.ka * y[0] - self.ke * y[1]])

    def observe(self, t, y, args):
        return y[1] / self.volume


def oral(ka, ke, volume):
    return 100 * ka / (volume * (ka - ke)) * (np.exp(-ke * TS) - np.exp(-ka * TS))


def fit_oral(data, **marks):
    model = Oral(*(ude.Parameter(guess, min=0, **marks) for guess in (1.0, 0.1, 10.0)))
    return ude.fit(model, data, y0=[100, 0], observe=model.observe, states=["gut", "body"])


def test_exchangeable_rates_give_both_optima_and_bands_stay_positive(tmp_path):
    ys = oral(1.2, 0.15, 20) + np.random.default_rng(0).normal(0, 0.15, len(TS))
    result = fit_oral(ude.Dataset(TS, ys, t0=0, columns=["c"]))
    summary, (other,) = result.summary, result.summary["other_optima"]
    ka, ke, volume = summary["parameters"].values()
    mirror = {"ka": ke, "ke": ka, "volume": volume * ke / ka}
    assert other["parameters"] == pytest.approx(mirror, rel=1e-3)
    assert other["log_likelihood_below"] == pytest.approx(0, abs=1e-3)
    low, high = summary["intervals"]["volume"]
    assert 1.5 < low < 20 * 0.15 / 1.2 and 20 < high < 25
    assert any(note.startswith("Another optimum") for note in summary["notes"])

    band = result.predict(times=[2, 30, 80], bands=True)
    assert (band.filter(like="_lower") >= 0).all(axis=None)
    for rate in (1.2, 0.15):
        assert band["gut_lower"][0] < 100 * np.exp(-2 * rate) < band["gut_upper"][0] < 100
    assert band["c_upper"][0] - band["c_lower"][0] < 0.6


@pytest.mark.slow
def test_each_subjects_own_mirror_optimum_is_in_its_interval():
    noise = np.random.default_rng(0).normal(0, 0.05, (2, len(TS)))
    ys = np.array([oral(1.2, 0.15, 20), oral(2.0, 0.2, 15)]) + noise
    intervals = fit_oral(ude.Dataset(TS, ys[..., None], t0=0), per="id").summary["intervals"]
    for (low, high), rates in zip(intervals["ka"].values(), ((0.15, 1.2), (0.2, 2)), strict=True):
        assert low < 1.05 * rates[0] and 0.95 * rates[1] < high


@pytest.mark.slow
def test_a_populations_mirror_optimum_is_in_its_interval():
    rng = np.random.default_rng(0)
    ys = np.array([oral(1.2, 0.15, v) for v in 20 * np.exp(rng.normal(0, 0.3, 12))])
    model = Oral(
        ude.Parameter(1.0, min=0), ude.Parameter(0.1, min=0), ude.Parameter(10, min=0, pool=True)
    )
    data = ude.Dataset(TS, (ys + rng.normal(0, 0.1, ys.shape))[..., None], t0=0)
    low, high = ude.fit(model, data, y0=[100, 0], observe=model.observe).summary["intervals"]["ka"]
    assert low < 0.16 and high > 1.15


class Chain(eqx.Module):
    """The first rate makes up for much of the loss that is missing from the second state."""

    feed: ude.Parameter
    spare: ude.Parameter
    missing: ude.Network

    def __call__(self, t, y, args):
        return jnp.stack([-self.feed * y[0], self.feed * y[0] + self.spare + self.missing(y)[0]])


@pytest.mark.promise
def test_a_simple_term_is_found_and_what_the_network_can_absorb_has_no_interval():
    ts = np.linspace(0, 8, 40)
    ys = solve_ivp(
        lambda t, y: [-0.9 * y[0], 0.9 * y[0] - 0.4 * y[1]], (0, 8), [5, 1], t_eval=ts, rtol=1e-9
    ).y.T
    data = ude.Dataset(ts, ys + np.random.default_rng(0).normal(0, 0.03, ys.shape))
    model = Chain(ude.Parameter(0.3, min=0), ude.Parameter(0.1), ude.Network(2))
    result = ude.fit(model, data, y0=[5, 1])
    low, high = result.summary["intervals"]["feed"]
    assert 0.85 < low < 0.9 < high < 0.95
    assert result.summary["intervals"]["spare"] is None
    assert "The network can absorb a change in spare" in str(result)
    # Far from the data, where a network's layers would be anything.
    assert result.model.missing(np.array([0.0, 20.0]))[0] == pytest.approx(-8, rel=0.05)


class Epidemic(eqx.Module):
    recovery: ude.Parameter
    force: ude.Network

    def __call__(self, t, y, args):
        new = self.force(y[2:]).sum() * y[0]
        return jnp.stack([-new, new - 0.4 * y[1], 0.4 * y[1] - self.recovery * y[2]])


@pytest.mark.promise
def test_weight_decay_does_not_move_an_interval_off_the_truth():
    """Each draw of noise comes with its negative, so that only the bias is left in the mean."""
    ts, starts = np.arange(0.0, 31, 2), [[0.98, 0.01, 0.01], [0.6, 0.02, 0.05], [0.9, 0, 0.1]]

    def rates(t, y):
        new = 0.9 * y[2] / (1 + 6 * y[2]) * y[0]
        return [-new, new - 0.4 * y[1], 0.4 * y[1] - 0.2 * y[2]]

    ys = np.array([solve_ivp(rates, (0, 30), y0, t_eval=ts, rtol=1e-9).y[2] for y0 in starts])
    draws, misses = np.random.default_rng(0).normal(0, 0.002, (3, *ys.shape)), []
    for noise in (*draws, *-draws):
        model = Epidemic(ude.Parameter(0.1, min=0), ude.Network(1))
        data = ude.Dataset(ts, (ys + noise)[..., None])
        result = ude.fit(model, data, y0=np.array(starts), observe=lambda t, y, _: y[2:])
        low, high = result.summary["intervals"]["recovery"]
        misses.append((low + high - 0.4) / (high - low))
    assert abs(np.mean(misses)) < 0.12


def test_a_band_of_measurements_is_the_prediction_interval_of_a_line():
    class Line(eqx.Module):
        slope: ude.Parameter

        def __call__(self, t, y, args):
            return self.slope * jnp.ones_like(y)

    ts = np.arange(12.0)
    ys = 3 - 0.2 * ts + np.random.default_rng(0).normal(0, 0.3, 12)
    result = ude.fit(Line(ude.Parameter(1.0)), ude.Dataset(ts, ys), y0=[ude.Parameter(1.0)])
    band = result.predict(times=[5.0, 14.0], bands="observations")
    design, new = np.vander(ts, 2), np.vander([5.0, 14.0], 2)
    line, squares, *_ = np.linalg.lstsq(design, ys)
    leverage = (new @ np.linalg.inv(design.T @ design) * new).sum(axis=1)
    reach = 2.228139 * np.sqrt(squares / 10 * (1 + leverage))  # Student's, for 10 degrees.
    expected = (new @ line)[:, None] + np.outer(reach, [-1, 1])
    np.testing.assert_allclose(band[["y0_lower", "y0_upper"]], expected, atol=5e-3)


@pytest.mark.slow
def test_the_law_of_glycolysis_is_found(shared_data):
    result = ude.train(shared_data / "glycolysis" / "ude.yaml")
    true = pd.read_csv(shared_data / "glycolysis" / "reference.csv")
    errors = (result.predict(times=true["t"].to_numpy()) - true).abs().mean() / true.mean()
    assert errors[["N2", "A3"]].mean() < 0.05
    low, high = result.summary["intervals"]["A"] or (0, np.inf)
    assert low < 4 < high
    best = ude.discover(result)[0]
    assert best.text["U"].endswith("*A3") and list(best.constants.values()) == pytest.approx(
        [-1.28], rel=0.1
    )
