"""Lines with random intercepts and slopes, whose marginal likelihood has a closed form."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import ude

TS = np.arange(5.0)
DESIGN = np.vander(TS, 2)


class Line(eqx.Module):
    slope: ude.Parameter

    def __call__(self, t, y, args):
        return self.slope * jnp.ones_like(y)


def law(x):
    slope, start, a, b, fisher, noise = x
    shared = np.tanh(fisher) * a * b
    covariance = DESIGN @ [[a * a, shared], [shared, b * b]] @ DESIGN.T + noise**2 * np.eye(5)
    return stats.multivariate_normal(DESIGN @ [slope, start], covariance)


@pytest.fixture(scope="module")
def study():
    ys = law([0.1, 2, 0.4, 1, 0.6, 0.5]).rvs(40, random_state=0)
    best = optimize.minimize(lambda x: -law(x).logpdf(ys).sum(), [0.1, 2, 0.4, 1, 0.6, 0.5])
    unknowns = [ude.Parameter(guess, correlated=True) for guess in (1.0, 1.0)]
    data = ude.Dataset(TS, ys[..., None], columns=["y"])
    return ys, best, ude.fit(Line(unknowns[0]), data, y0=unknowns[1:])


@pytest.mark.promise
def test_correlated_effects_their_likelihood_and_their_checks(study, tmp_path):
    ys, best, result = study
    summary, x = result.summary, best.x
    slope, start = summary["population"]["slope"], summary["population"]["y"]
    pair = slope["correlations"]["y"]
    found = [
        slope["typical"],
        start["typical"],
        slope["sd"],
        start["sd"],
        np.arctanh(pair["estimate"]),
    ]
    np.testing.assert_allclose([*found, summary["noise"]["y"]], x, atol=0.01)
    assert summary["log_likelihood"] == pytest.approx(-best.fun, abs=0.3)
    # The mean's variance is that of each subject's own least squares, over their number.
    own = np.linalg.lstsq(DESIGN, ys.T)[0]
    error = own[0].std() / np.sqrt(40)
    assert np.ptp(slope["interval"]) / 2 == pytest.approx(2.023 * error, rel=0.02)
    assert (
        slope["sd_interval"][0] < 0.85 * x[2] and 1.2 * x[2] < slope["sd_interval"][1] < 1.5 * x[2]
    )
    assert 0 < pair["interval"][0] < pair["estimate"] < pair["interval"][1] < 1

    residuals, model = result.residuals(), law(x)
    weighted = np.linalg.solve(np.linalg.cholesky(model.cov), (ys - model.mean).T).T
    assert np.std(residuals["weighted"] - weighted.ravel()) < 0.2
    np.testing.assert_allclose(residuals["typical"], np.tile(model.mean, 40), atol=0.03)
    slopes = list(summary["parameters"]["slope"].values())
    assert slope["shrinkage"] == pytest.approx(1 - np.std(slopes, ddof=1) / slope["sd"])

    result.save(tmp_path / "run")
    assert "visual predictive check" in (tmp_path / "run" / "report.html").read_text()
    median = ude.plot_vpc(tmp_path / "run").collections[1].get_paths()[0].vertices
    for t, mean, sd in zip(TS, model.mean, np.sqrt(model.cov.diagonal()), strict=True):
        ends = median[median[:, 0] == t, 1]
        reach = 1.96 * 1.2533 * sd / np.sqrt(40)
        np.testing.assert_allclose(
            [ends.min(), ends.max()], mean + reach * np.r_[-1, 1], atol=0.3 * reach
        )

    new = result.predict(ude.Dataset([TS], ids=["new"], columns=["y"]), bands="observations")
    np.testing.assert_allclose(
        new["y_upper"] - new["y"], 2.0 * np.sqrt(model.cov.diagonal()), rtol=0.04
    )


@pytest.mark.slow
def test_the_profile_and_the_posterior_of_a_population(study):
    ys, best, result = study

    def loss(sd):
        held = optimize.minimize(
            lambda x: -law(np.insert(x, 2, sd)).logpdf(ys).sum(), np.delete(best.x, 2)
        )
        return held.fun - best.fun - 1.92073

    expected = [optimize.brentq(loss, best.x[2], end) for end in (0.2, 0.9)]
    assert ude.profile(result, "slope.sd").intervals["slope.sd"] == pytest.approx(
        expected, rel=0.01
    )
    drawn = ude.sample(result, draws=400).summary
    assert drawn["parameters"]["slope.sd"]["interval"] == pytest.approx(expected, rel=0.08)
    assert drawn["divergences"] == 0 and drawn["parameters"]["slope.sd"]["r_hat"] < 1.02


class Individual(eqx.Module):
    trait: ude.Parameter
    loss: ude.Network

    def __call__(self, t, y, args):
        return -self.loss(y, self.trait)


@pytest.mark.slow
def test_a_network_tells_subjects_apart_by_a_random_effect():
    rng, ts = np.random.default_rng(0), np.linspace(0, 4, 12)
    rates = 0.5 * np.exp(0.4 * rng.normal(size=16))
    ys = 2 / (1 + 2 * rates[:, None] * ts) + rng.normal(0, 0.02, (16, 12))
    model = Individual(ude.Parameter(0.0, pool=True), ude.Network(2, hidden=[8]))
    result = ude.fit(model, ude.Dataset(ts, ys[..., None]), y0=[2.0])
    assert result.summary["train"]["rmse"] < 0.025
    assert abs(stats.spearmanr(result.model.trait, rates).statistic) > 0.95
