"""One decay model, whose optima SciPy can find from the closed form."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, stats

import ude

TS = np.array([0, 0.5, 1, 1, 1.5, 2, 2.5, 3, 3.5, 4, 5, 6.0])


class Decay(eqx.Module):
    k: ude.Parameter

    def __call__(self, t, y, args):
        return -self.k * y


def curve(p, ts=TS):
    return p[1] * np.exp(-p[0] * ts)


def noisy(seed=0, sd=1.0):
    ys = curve([0.4, 50.0]) + sd * np.random.default_rng(seed).normal(size=len(TS))
    ys[5] = np.nan
    return ys


def fit(ys, k=None, ts=TS, start=20.0, **options):
    model = Decay(k or ude.Parameter(3.0, min=0))
    return ude.fit(model, ude.Dataset(ts, ys), y0=[ude.Parameter(start, min=0)], **options)


def estimates(result):
    return [result.summary["parameters"]["k"], result.summary["initial"]["y0"]]


def minimum(cost):
    options = {"xatol": 1e-10, "fatol": 1e-13}
    return optimize.minimize(cost, [0.4, 50.0], method="Nelder-Mead", options=options).x


def quartic(predicted, observed):
    return (predicted - observed) ** 4


@pytest.mark.parametrize(
    ("loss", "cost"),
    [
        ("scaled", lambda f, y: (f - y) ** 2),
        ("gaussian", lambda f, y: (f - y) ** 2),
        ("log", lambda f, y: np.log(f / y) ** 2),
        ("poisson", lambda f, y: f - y * np.log(f)),
        (quartic, quartic),
    ],
)
def test_each_loss_reaches_its_own_optimum(loss, cost):
    ys = np.round(noisy(sd=1.5))
    ys[-1] = 0 if loss == "poisson" else ys[-1]
    expected = minimum(lambda p: np.nansum(cost(curve(p), ys)))
    np.testing.assert_allclose(estimates(fit(ys, loss=loss)), expected, rtol=1e-4)


def test_sse_noise_and_intervals_match_those_of_the_closed_form():
    ys = noisy()
    seen = np.isfinite(ys)
    logs, covariance = optimize.curve_fit(
        lambda t, *logs: curve(np.exp(logs), t), TS[seen], ys[seen], [-1, 4]
    )
    sse = np.nansum((curve(np.exp(logs)) - ys) ** 2)
    reach = stats.t.ppf(0.975, 9) * np.sqrt(covariance[0, 0])
    summary = fit(ys).summary
    assert summary["train"]["points"] == 11
    assert summary["train"]["sse"] == pytest.approx(sse, rel=1e-4)
    assert summary["noise"]["y0"] == pytest.approx(np.sqrt(sse / 9), rel=1e-4)
    np.testing.assert_allclose(summary["intervals"]["k"], np.exp(logs[0] + [-reach, reach]), 1e-4)
    assert summary["notes"] == []


def test_bands_match_the_delta_method():
    ys = noisy()
    seen = np.isfinite(ys)
    p, covariance = optimize.curve_fit(lambda t, *p: curve(p, t), TS[seen], ys[seen], [0.4, 50])
    slope = np.stack([-TS * curve(p), curve(p) / p[1]], axis=1)
    sd = np.sqrt(np.einsum("ti,ij,tj->t", slope, covariance, slope))
    frame = fit(ys).predict(bands=True)
    upper = frame[next(name for name in frame if "upper" in name)]
    reach = stats.t.ppf(0.975, seen.sum() - 2) * sd
    np.testing.assert_allclose(upper - frame["y0"], reach, rtol=1e-3)


def test_the_robust_loss_shrugs_off_an_outlier():
    ys = noisy(sd=0.2)
    ys[8] += 25
    assert estimates(fit(ys, loss="robust"))[0] == pytest.approx(0.4, rel=0.02)
    assert estimates(fit(ys))[0] < 0.35


def test_a_bound_is_reached_exactly():
    assert estimates(fit(noisy()[::-1]))[0] == 0.0


def test_a_prior_is_weighed_against_the_estimated_noise():
    ys = noisy(sd=2.0)
    result = fit(ys, ude.Parameter(3.0, min=0, prior=("normal", 0.45, 0.02)))
    expected = minimum(
        lambda p: 11 * np.log(np.nansum((curve(p) - ys) ** 2)) + ((p[0] - 0.45) / 0.02) ** 2
    )
    np.testing.assert_allclose(estimates(result), expected, rtol=1e-3)


@pytest.mark.parametrize(("size", "unit", "origin"), [(1e-9, 1, 0), (1e9, 1, 0), (1, 86400, 1.7e9)])
def test_units_change_nothing(size, unit, origin):
    k = ude.Parameter(3.0 / unit, min=0)
    found = estimates(fit(noisy() * size, k, TS * unit + origin, 20 * size))
    np.testing.assert_allclose(found, np.multiply(estimates(fit(noisy())), [1 / unit, size]), 1e-5)


def test_float32_keeps_a_late_start():
    found = estimates(fit(noisy(), ts=TS + 1.7e9, precision="float32"))
    np.testing.assert_allclose(found, estimates(fit(noisy())), rtol=1e-3)


def test_stages_can_be_replaced():
    best = estimates(fit(noisy()))
    adam = fit(noisy(), optimizer=optax.adam(0.05), steps=600, finish="none")
    assert set(adam.history["stage"]) == {"descent"}
    np.testing.assert_allclose(estimates(adam), best, rtol=1e-2)
    np.testing.assert_allclose(estimates(fit(noisy(), finish="lbfgs")), best, rtol=1e-4)


def test_a_stopped_fit_returns_the_best_so_far():
    for result in (fit(noisy(), progress=lambda _: True), fit(noisy(), seconds=0)):
        assert result.summary["stopped"]
        assert "stopped early" in result.summary["notes"][0]
        assert np.isfinite(result.summary["train"]["sse"])


def test_warmup_finds_a_new_start_and_the_naive_forecast_stands_beside_it():
    test = ude.Dataset(TS, curve([0.4, 9.0]))
    summary = fit(curve([0.4, 50.0]), test=test, warmup=2).summary
    assert summary["test"]["points"] == 10
    assert summary["test"]["rmse"] < 1e-4
    held = np.sqrt(np.mean((test.ys[0][2:] - test.ys[0][1]) ** 2))
    assert summary["baselines"]["naive"]["rmse"] == pytest.approx(held)


@pytest.mark.slow
@pytest.mark.parametrize("y0", [None, [ude.Parameter(20.0, min=0)]])
def test_intervals_cover_the_truth(y0):
    """Also from a noisy first observation, whose error then reaches every residual."""
    hits = []
    for seed in range(200):
        result = ude.fit(Decay(ude.Parameter(1.0, min=0)), ude.Dataset(TS, noisy(seed)), y0=y0)
        low, high = result.summary["intervals"]["k"]
        hits.append(low <= 0.4 <= high)
    assert 0.9 <= np.mean(hits) <= 0.99


def test_plain_arrays_are_trained_and_python_numbers_are_not():
    class Product(eqx.Module):
        a: jnp.ndarray
        b: jnp.ndarray
        half: float

        def __call__(self, t, y, args):
            return -self.half * self.a * self.b * y

    data = ude.Dataset(TS, curve([0.4, 50.0]))
    result = ude.fit(Product(jnp.array(1.0), jnp.array(2.0), 0.5), data)
    assert result.model.half == 0.5
    assert result.model.a * result.model.b == pytest.approx(0.8, rel=1e-4)
    assert result.summary["intervals"] == {"a": None, "b": None}
    assert "cannot determine a, b" in result.summary["notes"][0]


def test_a_start_lost_in_the_noise_is_pointed_out():
    def notes(rate, start):
        ys = curve([rate, start]) + 0.1 * np.random.default_rng(1).normal(size=len(TS))
        return " ".join(ude.fit(Decay(ude.Parameter(0.1)), ude.Dataset(TS, ys)).summary["notes"])

    assert "noisy first observations" in notes(-1.0, 0.5)
    assert "noisy first observations" not in notes(0.4, 50.0)


@pytest.mark.parametrize("loss", ["scaled", "robust"])
def test_the_noise_is_that_of_the_residuals_where_no_intervals_follow(loss, monkeypatch):
    ts = np.linspace(0, 3, 400)
    ys = 2 * np.exp(-0.7 * ts) + 0.01 * np.random.default_rng(0).standard_t(30, 400)
    given = (lambda t, y, k: -k * y), ude.Dataset(ts, ys)
    options = {"y0": [ude.Parameter(1.0)], "args": 0.7, "loss": loss}
    whole = ude.fit(*given, **options).summary["noise"]["y0"]
    monkeypatch.setattr("ude.fitting.stages.uncertainty._affordable", lambda *_: None)
    summary = ude.fit(*given, **options).summary
    assert any("too large" in note for note in summary["notes"])
    assert summary["noise"]["y0"] == pytest.approx(whole, rel=0.02)
    assert 0.007 < whole < 0.012
