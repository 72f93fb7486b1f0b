"""Drifts from noisy paths."""

import equinox as eqx
import numpy as np
import pytest
from scipy import optimize

import ude


class Relaxing(eqx.Module):
    rate: ude.Parameter

    def __call__(self, t, y, args):
        return self.rate * (args[1]["level"] - y)


class Drift(eqx.Module):
    net: ude.Network

    def __call__(self, t, y, args):
        return self.net(y)


@pytest.mark.slow
def test_an_ornstein_uhlenbeck_rate_is_that_of_its_closed_form_transitions():
    rng = np.random.default_rng(0)
    ts, level, ys = np.cumsum(rng.uniform(0.02, 0.1, 400)), rng.normal(size=400), np.zeros(400)

    def mean(rate, y, i):
        return level[i] + (y - level[i]) * np.exp(-rate * (ts[i + 1] - ts[i]))

    for i, gap in enumerate(np.diff(ts)):
        ys[i + 1] = mean(1.5, ys[i], i) + 0.4 * np.sqrt(-np.expm1(-3 * gap) / 3) * rng.normal()
    ys[200] = np.nan
    rows = np.flatnonzero(np.isfinite(ys))

    def errors(rate):
        means = mean(rate, ys[:-1], np.arange(399))
        means[200] = mean(rate, means[199], 200)
        return means[rows[1:] - 1] - ys[rows[1:]]

    best = optimize.least_squares(lambda p: errors(p[0]) / np.sqrt(np.diff(ts[rows])), [1.0])
    data = ude.Dataset(ts, ys, inputs={"level": ude.Input(ts, level)})
    summary = ude.fit(Relaxing(ude.Parameter(10.0, min=0)), data, loss="transitions").summary
    assert summary["parameters"]["rate"] == pytest.approx(best.x[0], rel=1e-5)
    assert summary["train"]["points"] == 398
    assert summary["train"]["sse"] == pytest.approx(np.sum(errors(best.x[0]) ** 2), rel=1e-5)
    assert summary["noise"]["y0"] == pytest.approx(np.sqrt(2 * best.cost / 397), rel=1e-4)
    low, high = summary["intervals"]["rate"]
    assert low < 1.5 < high


@pytest.mark.slow
def test_a_double_well_is_learned():
    rng, ys = np.random.default_rng(0), [np.linspace(-2, 2, 100)]
    for _ in range(1000):
        ys.append(ys[-1] + 0.005 * (ys[-1] - ys[-1] ** 3) + 0.5 * rng.normal(0, 0.005**0.5, 100))
    data = ude.Dataset(np.linspace(0, 5, 101), np.array(ys[::10]).T[..., None])
    result = ude.fit(Drift(ude.Network(1, hidden=[8])), data, loss="transitions")
    grid, paths = np.linspace(-1.5, 1.5, 13), np.array(ys[::10])
    learned = [result.model.net(y)[0] for y in grid]
    regressed = np.polyfit(paths[:-1].ravel(), np.diff(paths, axis=0).ravel() / 0.05, 5)
    np.testing.assert_allclose(learned, np.polyval(regressed, grid), atol=0.2)
    np.testing.assert_allclose(learned, grid - grid**3, atol=0.4)
    assert result.summary["noise"]["y0"] == pytest.approx(0.5, rel=0.07)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"y0": [1.0], "observe": lambda t, y, a: y**2}, "no column observes"),
        ({"y0": [ude.Parameter(1.0)]}, "no estimated initial values"),
        ({"warmup": 2}, "Leave out warmup"),
    ],
)
def test_what_has_no_transitions_is_refused(given, message):
    with pytest.raises(ude.InputError, match=message):
        ude.fit(Drift(ude.Network(1)), ude.Dataset([0, 1], [1, 2]), loss="transitions", **given)
