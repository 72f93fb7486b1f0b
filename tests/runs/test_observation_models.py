"""Fits of y' = -k y under each observation model, against SciPy's optimum of the closed form."""

import equinox as eqx
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import ude

TS = np.arange(1.0, 31)
DECAY = """
model:
  parameters: {k: {guess: 0.3, min: 0}, MORE}
  states: {x: {guess: 30, min: 0}}
  equations: {x: -k*x}
data: {path: d.csv, start: 0}
"""


def train(config, observe, table, *changes, more=""):
    text = DECAY.replace("MORE", more).replace("start: 0", f"start: 0, observe: {observe}")
    table = table if isinstance(table, str) else pd.DataFrame({"t": TS} | table).to_csv(index=False)
    return ude.train(config(text, d=table).document.file, changes)


def best(log_likelihood, *start):
    """The estimates, the log-likelihood, and the standard errors of the estimates' logs."""

    def cost(logs):
        return -np.sum(log_likelihood(*np.exp(logs)))

    tight = {"xatol": 1e-9, "fatol": 1e-12, "maxfev": 20_000, "maxiter": 20_000}
    found = optimize.minimize(cost, np.log(start), method="Nelder-Mead", options=tight)
    h = 1e-3 * np.eye(len(start))
    bend = [
        [
            cost(found.x + a + b)
            - cost(found.x + a - b)
            - cost(found.x - a + b)
            + cost(found.x - a - b)
            for a in h
        ]
        for b in h
    ]
    return np.exp(found.x), -found.fun, np.sqrt(np.linalg.inv(np.array(bend) / 4e-6).diagonal())


def agree(result, names, expected):
    frame = result.to_frame().set_index("name").loc[names]
    np.testing.assert_allclose(frame["estimate"], expected[0], rtol=2e-3)
    assert result.summary["log_likelihood"] == pytest.approx(expected[1], abs=1e-3)
    widths = np.log(frame["upper"] / frame["lower"]) / (2 * 1.96)
    np.testing.assert_allclose(widths[:2], expected[2][:2], rtol=0.3)


def lost(k, x0):
    return -np.diff(x0 * np.exp(-k * np.r_[0, TS]))


def test_counts_of_an_integral_are_forecast_from_the_row_before(config, tmp_path):
    y = np.random.default_rng(0).negative_binomial(9, 9 / (9 + lost(0.1, 5000)))
    observe = "{y: {integral: k*x, distribution: negative_binomial}}"
    result = train(config, observe, {"y": y}, "data.test.last=0.2")
    expected = best(
        lambda k, x0, n: stats.nbinom.logpmf(y, n, n / (n + lost(k, x0)))[:24], 0.1, 5e3, 9
    )
    agree(result, ["k", "x(0)", "y.size"], expected)
    mean = lost(*expected[0][:2])
    assert result.summary["test"]["rmse"] == pytest.approx(
        np.sqrt(np.mean((mean - y)[24:] ** 2)), rel=1e-2
    )

    reopened = ude.load(result.save(tmp_path / "run"))
    assert reopened.summary == result.summary
    band = reopened.predict(times=TS[24:], bands="observations")
    np.testing.assert_allclose(band["y"], mean[24:], rtol=2e-3)
    size = expected[0][2]
    low, high = stats.nbinom.interval(0.95, size, size / (size + mean[24:]))
    assert np.all((0.6 * low <= band["y_lower"]) & (band["y_lower"] <= low + 1))
    assert np.all((high - 1 <= band["y_upper"]) & (band["y_upper"] <= 1.3 * high))
    spread = np.sqrt(mean + mean**2 / size) * np.sqrt(24 / 22)
    np.testing.assert_allclose(
        reopened.residuals()["scaled"], ((y - mean) / spread)[:24], atol=0.02
    )


def curve(k, x0):
    return x0 * np.exp(-k * TS)


@pytest.mark.promise
def test_censored_cells_and_a_combined_error(config):
    noise = np.random.default_rng(1).normal(size=30)
    y = np.round(curve(0.2, 50) + np.hypot(0.4, 0.1 * curve(0.2, 50)) * noise, 4)

    def log_likelihood(k, x0, a, b):
        law = stats.norm(curve(k, x0), np.hypot(a, b * curve(k, x0)))
        return np.where(y < 0.5, law.logcdf(0.5), law.logpdf(y))

    expected = best(log_likelihood, 0.2, 50, 0.4, 0.1)
    more, sd = "a: {guess: 1, min: 0}, b: {guess: 0.3, min: 0}", "value: x, sd: sqrt(a^2 + (b*x)^2)"
    spellings = [
        ("", {"y": np.where(y < 0.5, "<0.5", y.astype(str))}),
        ("", {"y": np.maximum(y, 0.5), "CENS": 1 * (y < 0.5)}),
        (", lower_limit: 0.5", {"y": y}),
        (", lower_limit: 0.5", {"y": np.where(y < 0.5, "BLQ", y.astype(str))}),
        (", lower_limit: 0.5", {"y": np.where(y < 0.5, np.nan, y), "BLQ": 1 * (y < 0.5)}),
    ]
    for limit, table in spellings:
        result = train(config, f"{{y: {{{sd}{limit}}}}}", table, more=more)
        agree(result, ["k", "x(0)", "a", "b"], expected)


@pytest.mark.promise
def test_each_column_has_its_own_distribution_and_regressor(config):
    rng, n, se = np.random.default_rng(2), np.arange(20, 50), np.linspace(3, 0.2, 30)
    x = curve(0.1, 40)
    table = {"n": n, "se": se, "a": rng.binomial(n, x / (10 + x)), "b": rng.normal(x, se)}
    table |= {"c": x * np.exp(0.3 * rng.normal(size=30)), "d": x + 2 * rng.standard_t(4, 30)}
    table["e"] = rng.poisson(x)

    def log_likelihood(k, x0, c, d):
        x = curve(k, x0)
        found = stats.binom.logpmf(table["a"], n, x / (10 + x)) + stats.norm.logpdf(
            table["b"], x, se
        )
        found += stats.lognorm.logpdf(table["c"], c, scale=x) + stats.t.logpdf(table["d"], 4, x, d)
        return found + stats.poisson.logpmf(table["e"], x)

    observe = (
        "{a: {value: x/(10 + x), distribution: binomial, trials: n}, b: {value: x, sd: se}, "
        "c: {value: x, distribution: lognormal}, d: {value: x, distribution: student_t}, "
        "e: {value: x, distribution: poisson}}"
    )
    result = train(config, observe, table)
    agree(result, ["k", "x(0)", "c.sd", "d.sd"], best(log_likelihood, 0.1, 40, 0.3, 2))
    assert "RMSE of a  RMSE of b" in str(result)


class Decay(eqx.Module):
    k: ude.Parameter

    def __call__(self, t, y, args):
        return -self.k * y

    def observe(self, t, y, args):
        return {"y": ude.Observation(y[0], sd=args["se"]), "half-life": np.log(2) / self.k}


@pytest.mark.slow
def test_python_takes_regressors_and_censored_cells_in_any_order():
    se, order = np.linspace(2, 0.5, 30), np.random.default_rng(3).permutation(30)
    y = np.random.default_rng(4).normal(curve(0.1, 40), se)
    rows = {"censored": 1 * (y > 30)[order], "regressors": {"se": se[order]}}
    data = ude.Dataset(TS[order], y.clip(max=30)[order], columns=["y"], t0=0, **rows)
    model = Decay(ude.Parameter(0.3, min=0))
    result = ude.fit(
        model, data, y0=[ude.Parameter(20, min=0)], observe=model.observe, states=["x"]
    )

    def log_likelihood(k, x0):
        law = stats.norm(curve(k, x0), se)
        return np.where(y > 30, law.logsf(30), law.logpdf(y))

    agree(result, ["k", "x(0)"], best(log_likelihood, 0.1, 40))
    band = result.predict(bands=True).iloc[0]
    ends = np.log(2) / np.array(result.summary["intervals"]["k"][::-1])
    np.testing.assert_allclose(band[["half-life_lower", "half-life_upper"]], ends, rtol=0.01)


@pytest.mark.promise
def test_overdispersed_counts_do_not_keep_poisson_intervals(config):
    y = np.random.default_rng(5).negative_binomial(curve(0.1, 2000) / 25, 1 / 26)
    result = train(config, "{y: x}", {"y": y}, "fit.loss=poisson")
    (k, x0), _, errors = best(lambda k, x0: stats.poisson.logpmf(y, curve(k, x0)), 0.1, 2000)
    pearson = np.sum((y - curve(k, x0)) ** 2 / curve(k, x0)) / 28
    low, high = result.summary["intervals"]["k"]
    assert np.log(high / low) / 2 == pytest.approx(2.048 * errors[0] * pearson**0.5, rel=0.06)
    assert "negative_binomial" in str(result)
    band = result.predict(bands="observations")
    assert band["y_observed"].between(band["y_lower"], band["y_upper"]).mean() >= 0.9


@pytest.mark.parametrize(
    ("observe", "table", "message"),
    [
        ("{value: x, distribution: poison}", "1,2", 'line 6.*"poison"(.|\n)*"poisson"'),
        ("{distribution: poisson}", "1,2", "line 6.*either `value` or `integral`"),
        ("{value: x, distribution: poisson, sd: 1}", "1,2", "line 6.*`sd` belongs to"),
        ("{value: x, distribution: binomial}", "1,2", "line 6.*needs `trials`"),
        ("{value: x, sd: -1}", "1,2", "line 6.*must be above 0"),
        ("{value: x, sd: sigma}", "1,2", 'line 6.*"sigma", which is not defined'),
        ("{value: x, distribution: lognormal}", "1,0", 'above 0, but "y" is 0 at time 1'),
        ("{value: x, distribution: poisson}", "1,-2", '0 or more, but "y" is -2 at time 1'),
        ("{integral: x}", "0,2", "no time to sum over"),
        ("{value: x, sd: se}", "1,2", '"se" is empty at time 1'),
        ("{value: x, sd: t - 1}", "1,2", "at time 1, but its sd is 0"),
        ("{value: x/99, distribution: binomial, trials: 5}", "1,7", "more than its trials"),
    ],
)
def test_what_cannot_be_is_refused_with_its_place(config, observe, table, message):
    with pytest.raises(ude.InputError, match=message):
        train(config, f"{{y: {observe}}}", f"t,y,se\n{table},\n2,1,1\n3,1,1\n")


EPIDEMIC = [
    "{report_dt: 2/delay*D2}",
    "{report_dt: {integral: 2/delay*D2, distribution: negative_binomial}}",
]


@pytest.mark.slow
@pytest.mark.parametrize("observe", EPIDEMIC)
def test_the_band_of_the_swiss_epidemic_holds_its_counts(shared_data, observe):
    home = shared_data / "swiss_covid"
    result = ude.train(home / "seir.yaml", [f"data.observe={observe}"])
    band = result.predict(home / "reports.csv", bands="observations")
    inside = band["report_dt_observed"].between(band["report_dt_lower"], band["report_dt_upper"])
    assert inside[:56].mean() >= 0.85 and inside[56:].mean() >= 0.85
    assert result.summary["intervals"]["b0"] is None
