"""The sampler and the profiles, against the closed forms of a straight line."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ude
from ude.cli.main import main

TS = np.arange(14.0)
YS = 3 + 0.5 * TS + np.random.default_rng(0).normal(0, 0.8, 14)
DESIGN = np.vander(TS, 2)
LINE, (SQUARES,), *_ = np.linalg.lstsq(DESIGN, YS)
UNSCALED = np.linalg.inv(DESIGN.T @ DESIGN).diagonal()
CONFIG = """
model: {parameters: {b: {guess: 1}}, states: {y: {guess: 1}}, equations: {y: b}}
data: {path: d.csv}
"""


def train(folder, *changes):
    pd.DataFrame({"t": TS, "y": YS}).to_csv(folder / "d.csv", index=False)
    (folder / "c.yaml").write_text(CONFIG)
    return ude.train(folder / "c.yaml", changes, out=folder / "run")


def run(*arguments):
    with pytest.raises(SystemExit) as exit:
        main(list(map(str, arguments)))
    return exit.value.code


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("line"))
    return folder / "run"


def matches(draws, law):
    levels = np.array([0.025, 0.25, 0.5, 0.75, 0.975])
    shares = law.cdf(np.quantile(draws, levels))
    np.testing.assert_array_less(abs(shares - levels), 4 * np.sqrt(levels * (1 - levels) / 1500))


@pytest.mark.promise
def test_the_commands_give_students_posterior_and_the_exact_profile(home, capsys):
    assert run("profile", home) == run("sample", home) == 0
    draws, facts = (
        pd.read_csv(home / "posterior.csv"),
        json.loads((home / "posterior.json").read_text()),
    )
    for name, centre, unscaled in zip(["b", "y(0)"], LINE, UNSCALED, strict=True):
        matches(draws[name], stats.t(12, centre, np.sqrt(SQUARES / 12 * unscaled)))
        assert facts["parameters"][name]["r_hat"] < 1.01 and facts["parameters"][name]["ess"] > 1000
    matches(draws["y.sd"] ** 2, stats.invgamma(6, scale=SQUARES / 2))
    assert facts["divergences"] == 0

    profiles = json.loads((home / "profiles.json").read_text())["parameters"]
    reach = np.sqrt(SQUARES * UNSCALED[0] * np.expm1(1.959964**2 / 14))
    assert profiles["b"]["interval"] == pytest.approx(
        LINE[0] + reach * np.r_[-1, 1], abs=0.01 * reach
    )
    report = (home / "report.html").read_text()
    assert "<h2>Posterior</h2>" in report and "<h2>Profile likelihoods</h2>" in report

    capsys.readouterr()
    assert run("sample", home) == run("profile", home, "c", "--overwrite") == 2
    assert "posterior.json exists" in (said := capsys.readouterr().err) and '"c" is not' in said


@pytest.mark.slow
def test_a_bound_and_a_prior_shape_the_posterior(tmp_path):
    changes = ["model.states.y=3", "data.observe={y: {value: y, sd: 8}}"]
    changes += ["model.parameters.b={guess: 1, min: 0.4, prior: {normal: [0.2, 0.5]}}"]
    seen = []
    found = ude.sample(train(tmp_path, *changes), progress=lambda line: seen.append(line.stage))
    precision = TS @ TS / 64 + 4
    mean, sd = (TS @ (YS - 3) / 64 + 0.2 * 4) / precision, precision**-0.5
    matches(found.draws["b"], stats.truncnorm((0.4 - mean) / sd, np.inf, mean, sd))
    assert set(seen) == {"warm-up", "sampling"}
    data = found.to_arviz()
    assert data.posterior["b"].shape == data.sample_stats["diverging"].shape == (4, 1000)


@pytest.mark.slow
def test_a_network_is_drawn_with_the_parameters(tmp_path):
    changes = "model.networks={U: {hidden: [2]}}", "model.equations.y=b + U(t)"
    found = ude.sample(train(tmp_path, *changes), draws=200, warmup=150)
    assert found.draws["weights"].shape[:2] == (4, 200)
    # The network can stand in for the slope, and can hardly move the start.
    assert found.draws["b"].std() > 5 * np.sqrt(SQUARES / 12 * UNSCALED[0])
    assert found.draws["y(0)"].mean() == pytest.approx(LINE[1], abs=0.5)


@pytest.mark.slow
def test_a_petab_run_is_profiled_and_sampled(tmp_path):
    result = ude.train("example:petab", out=tmp_path / "run")
    assert run("profile", tmp_path / "run") == 0
    profiles = json.loads((tmp_path / "run" / "profiles.json").read_text())["parameters"]
    drawn = ude.sample(ude.load(tmp_path / "run"), draws=500).summary["parameters"]
    for name, each in profiles.items():
        low, high = each["interval"]
        assert low < drawn[name]["median"] < high
        assert low < result.summary["parameters"][name] < high
        assert np.ptp(drawn[name]["interval"]) == pytest.approx(high - low, rel=0.6)
