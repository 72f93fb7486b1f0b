"""From a config to a config: a hidden state, doses, subjects and a saturating clearance."""

import json

import numpy as np
import pandas as pd
import pytest
import sympy
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import ude
from ude.cli.main import main

TIMES, DOSES, TRUE = np.linspace(0.5, 12, 24), (3.0, 10.0, 25.0), (1.5, 2.0, 4.0)
CONFIG = """
model:
  parameters: {ka: {guess: 1, min: 0}}
  states: {gut: 0, E: 0}
  networks: {out: {hidden: [4]}}
  equations:
    gut: -ka*gut
    E: ka*gut - out(E)
data: {path: drug.csv, id: subject, doses: {dose: gut}}
fit: {starts: 1}
"""


def curves(ka, top, half):
    def rates(t, y):
        return [-ka * y[0], ka * y[0] - top * y[1] / (half + y[1])]

    options = dict(t_eval=TIMES, rtol=1e-10, atol=1e-12, method="DOP853")
    return np.array([solve_ivp(rates, (0, 12), [dose, 0], **options).y[1] for dose in DOSES])


@pytest.fixture(scope="module")
def measured():
    return curves(*TRUE) + np.random.default_rng(0).normal(0, 0.03, (3, len(TIMES)))


@pytest.fixture(scope="module")
def config(tmp_path_factory, measured):
    folder = tmp_path_factory.mktemp("drug")
    rows = [{"subject": i, "t": 0, "dose": dose} for i, dose in enumerate(DOSES)]
    rows += [{"subject": i, "t": TIMES[j], "E": y} for (i, j), y in np.ndenumerate(measured)]
    pd.DataFrame(rows).to_csv(folder / "drug.csv", index=False)
    (folder / "drug.yaml").write_text(CONFIG)
    return folder / "drug.yaml"


@pytest.fixture(scope="module")
def fit(config):
    return ude.train(config)


@pytest.fixture(scope="module")
def found(fit):
    return ude.discover(fit)


def test_the_law_its_constants_and_their_intervals_are_scipys(found, measured):
    best = found[0]
    assert (best.form, found.verdict) == ({"out": "c1*E/(c2 + E)"}, "found")
    optimum = least_squares(lambda p: (curves(*p) - measured).ravel(), TRUE)
    np.testing.assert_allclose([best.parameters["ka"], *best.constants.values()], optimum.x, 1e-3)
    variance = 2 * optimum.cost / (measured.size - 3)
    sd = np.sqrt(np.linalg.inv(optimum.jac.T @ optimum.jac).diagonal() * variance)
    np.testing.assert_allclose(
        np.ptp(list(best.intervals.values()), axis=1), 2 * 1.995 * sd[1:], 0.01
    )
    assert best.rmse == pytest.approx(np.sqrt(np.mean(optimum.fun**2)), 1e-4)


def test_candidates_are_ranked_and_no_term_is_among_them(found):
    table = found.to_frame()
    assert table.criterion.is_monotonic_increasing and table.criterion[1] == 0
    assert table.out.is_unique and table.out.iloc[-1] == "0"
    assert found[0].text["out"] in found._repr_html_()
    assert found[0].latex["out"].startswith(r"\frac")


def test_the_files_hold_the_model_and_are_not_replaced_unasked(found, tmp_path):
    found.save(tmp_path)
    gut, level = sympy.symbols("gut E")
    text = json.loads((tmp_path / "discovered.json").read_text())["equations"]["E"]
    rate = sympy.sympify(text, {"E": level}).subs({gut: 2, level: 4})
    assert float(rate) == pytest.approx(1.5 * 2 - 1, 0.02)
    assert "network" not in (tmp_path / "discovered.yaml").read_text()
    with pytest.raises(ude.InputError, match="exists"):
        found.save(tmp_path)
    (tmp_path / "data.csv").write_text("mine")
    with pytest.raises(ude.InputError, match="other data"):
        found.save(tmp_path, overwrite=True)


def test_the_config_runs_to_the_same_constants(found, fit):
    summary = found.result.summary
    assert summary["parameters"] == pytest.approx(found[0].parameters | found[0].constants, 1e-3)
    with pytest.raises(ude.InputError, match="no network"):
        ude.discover(found.result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"families": ["sines"]}, 'Did you mean "sine"'),
        ({"families": []}, "no candidates"),
        ({"max_terms": 0}, "max_terms"),
        ({"terms": [np.sin]}, "list of strings"),
        ({"terms": ["ka*E"]}, '"ka", a name in the model'),
    ],
)
def test_bad_options_are_refused(fit, options, message):
    with pytest.raises(ude.InputError, match=message):
        ude.discover(fit, **options)


@pytest.mark.slow
def test_a_library_that_lacks_the_law_is_reported_and_a_users_term_mends_it(fit):
    poor = ude.discover(fit, families=["polynomial"], max_terms=2)
    assert poor.verdict == "poor fit" and "No formula fits as well" in poor.notes[0]
    mended = ude.discover(fit, families=["polynomial"], terms=["Vmax*E/(Km + E)"])
    assert mended[0].constants == pytest.approx({"c1": 2, "Km": 4}, 0.05)


@pytest.mark.slow
def test_the_command_writes_a_config_that_trains(fit, tmp_path, capsys):
    run = fit.save(tmp_path / "run")
    for command in (["discover", run], ["train", run / "discovered.yaml", "--out", tmp_path / "b"]):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, command)))
        assert stop.value.code == 0
    assert ude.load(tmp_path / "b").summary["parameters"]["c2"] == pytest.approx(4, 0.05)
