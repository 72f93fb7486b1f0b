"""Problems around a reversible conversion, whose solution has a closed form."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import curve_fit

import ude
from ude.cli.main import main
from ude.formats.petab.experiments import read_experiments
from ude.formats.petab.files import read_files
from ude.formats.petab.hybrid import read_wiring
from ude.formats.petab.parameters import ParameterTable


def flow(a, b, k1, k2, t):
    settled = (a + b) * k2 / (k1 + k2)
    now = settled + (a - settled) * np.exp(-(k1 + k2) * t)
    return now, a + b - now


def slopes(function, at):
    def moved(name, by):
        return function(**at | {name: at[name] + by})

    return {name: (moved(name, 1e-6) - moved(name, -1e-6)) / 2e-6 for name in at}


def command(*arguments):
    with pytest.raises(SystemExit) as end:
        main([str(argument) for argument in arguments])
    return end.value.code


V1 = {
    "parameter": """
        parameterId|parameterScale|lowerBound|upperBound|nominalValue|estimate|objectivePriorType|objectivePriorParameters
        k2    | log10 | 0.01 | 10 | 0.5 | 1 | parameterScaleNormal | -1; 2
        fast  | log   | 0.01 | 10 | 2   | 1 | logNormal            | 0; 1
        dose  | lin   | 0    | 10 | 3   | 1
        gain  | lin   | 0    | 10 | 1.5 | 1
        sd    | log10 | 0.01 | 10 | 0.3 | 1
        blank | lin   |      |    | 0.1 | 0""",
    "condition": """
        conditionId | conditionName | k1   | A    | b0
        rest        | at rest       | 0.2  |      | 2
        kick        |               | fast | dose | NaN
        plain       |               |      |      | dose""",
    "observable": """
        observableId|observableFormula|noiseFormula|observableTransformation|noiseDistribution
        a | observableParameter1_a*A + observableParameter2_a | noiseParameter1_a*(1 + a)
        b | B**2 | 0.4 | log10
        c | fwd + time | sd | log | laplace""",
    "measurement": """
        observableId|preequilibrationConditionId|simulationConditionId|time|measurement|observableParameters|noiseParameters
        a | rest | kick  | 2   | 1.0 | gain;blank | sd
        b | rest | kick  | 0   | 0.7
        a |      | plain | 1   | 2.0 | 2; 0       | 0.2
        a | rest | kick  | 2   | 1.2 | 1; blank   | 0.5
        c |      | plain | 0.5 | 1.1
        b | rest | plain | inf | 3.0""",
}


def v1_truth(k2, fast, dose, gain, sd):
    rest = flow(1, 2, 0.2, k2, np.inf)
    kicked = flow(dose, rest[1], fast, k2, 2)[0]
    y = np.array(
        [
            gain * kicked + 0.1,
            rest[1] ** 2,
            2 * flow(1, dose, 0.8, k2, 1)[0],
            kicked + 0.1,
            0.8 * flow(1, dose, 0.8, k2, 0.5)[0] + 0.5,
            flow(*rest, 0.8, k2, np.inf)[1] ** 2,
        ]
    )
    a, b = [0, 2, 3], [1, 5]
    log = stats.norm.logpdf([1, 2, 1.2], y[a], np.array([sd, 0.2, 0.5]) * (1 + y[a])).sum()
    log += stats.lognorm.logpdf([0.7, 3], 0.4 * np.log(10), scale=y[b]).sum()
    log += stats.loglaplace.logpdf(1.1, 1 / sd, scale=y[4])
    prior = stats.norm.logpdf(np.log10(k2), -1, 2) + stats.lognorm.logpdf(fast, 1)
    return y, -log, -log - prior


def test_version_1_matches_the_closed_form(conversion, petab):
    conversion()
    problem = ude.read_petab(petab(1, **V1))
    at = {"k2": 0.5, "fast": 2, "dose": 3, "gain": 1.5, "sd": 0.3}
    assert problem.nominal == at | {"blank": 0.1}
    for values in ({}, {"k2": 0.9, "dose": 1.0}):
        y, nll, objective = v1_truth(**at | values)
        np.testing.assert_allclose(problem.simulate(values)["simulation"], y, rtol=1e-7)
        score = problem.score(values)
        np.testing.assert_allclose([score["nll"], score["objective"]], [nll, objective], 1e-6)

    data = problem.data
    assert data.ids == ("rest:kick", "plain", "rest:plain") and data.points == 5
    np.testing.assert_allclose(problem.y0[1], [1, 3])
    args = {name: values[0] for name, values in data.covariates.items()}
    np.testing.assert_allclose(problem.model(0, np.array([1.0, 1]), args), [-1.5, 1.5], 1e-6)


@pytest.mark.slow
def test_version_1_has_its_gradient_on_both_scales(conversion, petab):
    conversion()
    problem = ude.read_petab(petab(1, **V1))
    at = {"k2": 0.9, "fast": 2, "dose": 1.0, "gain": 1.5, "sd": 0.3}
    expected = slopes(lambda **values: v1_truth(**values)[2], at)
    assert problem.gradient(at) == pytest.approx(expected, rel=1e-5)
    factors = {"k2": 0.9 * np.log(10), "fast": 2, "sd": 0.3 * np.log(10)}
    scaled = {name: slope * factors.get(name, 1) for name, slope in expected.items()}
    assert problem.gradient(at, scaled=True) == pytest.approx(scaled, rel=1e-5)


V2 = {
    "parameter": """
        parameterId|lowerBound|upperBound|nominalValue|estimate|priorDistribution|priorParameters
        k2    | 0.1 | 2 | 0.5 | true | normal | 1;0.5
        bolus | 0   | 4 | 3   | true""",
    "condition": """
        conditionId | targetId | targetValue
        low         | a0       | bolus/2
        add         | A        | A + bolus
        swap        | A        | B
        swap        | B        | A
        faster      | k1       | 2*k1 + time/10""",
    "experiment": """
        experimentId | time | conditionId
        course       | 3    | swap
        course       | -1   | low
        course       | 1    | add
        course       | 1    | faster
        rested       | -inf |
        rested       | 5    | add""",
    "observable": """
        observableId | observableFormula | observablePlaceholders | noiseFormula | noiseDistribution
        a | piecewise(scale*A, k2 && !(B < 0), -1) | scale | 0.5 | log-normal""",
    "measurement": """
        observableId | experimentId | time | measurement | observableParameters
        a | course | 0 | 1 | 1
        a | course | 1 | 1 | 1
        a | course | 4 | 1 | bolus
        a | rested | 6 | 1 | 1
        a |        | 2 | 1 | 1""",
}


def v2_truth(k2, bolus):
    a, b = flow(bolus / 2, 0, 0.8, k2, 2)
    late = flow(*flow(a + bolus, b, 1.7, k2, 2)[::-1], 1.7, k2, 1)
    rest = flow(1, 0, 0.8, k2, np.inf)
    y = [flow(bolus / 2, 0, 0.8, k2, 1)[0], a + bolus, bolus * late[0]]
    y += [flow(rest[0] + bolus, rest[1], 0.8, k2, 1)[0], flow(1, 0, 0.8, k2, 2)[0]]
    prior = stats.truncnorm.logpdf(k2, -1.8, 2, 1, 0.5) - np.log(4)
    return y, -stats.lognorm.logpdf(1, 0.5, scale=y).sum() - prior


@pytest.mark.promise
def test_version_2_matches_the_closed_form(conversion, petab, x64):
    conversion()
    problem, at = ude.read_petab(petab(2, **V2)), {"k2": 0.5, "bolus": 3.0}
    np.testing.assert_allclose(problem.simulate()["simulation"], v2_truth(**at)[0], rtol=1e-7)
    value, gradient = jax.jit(jax.value_and_grad(problem.objective))(at)
    assert value == pytest.approx(v2_truth(**at)[1], rel=1e-7)
    assert gradient == pytest.approx(slopes(lambda **values: v2_truth(**values)[1], at), rel=1e-5)


@pytest.mark.slow
def test_a_state_that_starts_steady_still_has_the_steady_state_s_gradient(conversion, petab):
    conversion()
    path = petab(
        1,
        parameter="parameterId|nominalValue|estimate\nk2|0.6|1",
        condition="conditionId|a0|b0|k1\nc|0.6|0.8|0.8",
        observable="observableId|observableFormula|noiseFormula\na|A|1",
        measurement="observableId|simulationConditionId|time|measurement\na|c|inf|0",
    )
    assert ude.read_petab(path).gradient()["k2"] == pytest.approx(0.6 * 0.8 / 1.4, rel=1e-6)


@pytest.mark.slow
def test_a_species_that_nothing_changes_keeps_its_value_from_the_pre_equilibration(sbml, petab):
    sbml(
        species={"A": 0, "L": {"InitialConcentration": 1, "BoundaryCondition": True}},
        reactions=[("r", "L -> A", "L - A")],
    )
    path = petab(
        1,
        parameter="parameterId|estimate",
        condition="conditionId|L\nbefore|3\nsame|NaN\nwashed|0",
        observable="observableId|observableFormula|noiseFormula\na|A|1",
        measurement="observableId|preequilibrationConditionId|simulationConditionId|time|measurement"
        "\na|before|same|1|0\na|before|washed|1|0\na||same|1|0",
    )
    simulated = ude.read_petab(path).simulate()["simulation"]
    np.testing.assert_allclose(simulated, [3, 3 / np.e, 1 - 1 / np.e], rtol=1e-7)


@pytest.fixture
def noisy(conversion, petab):
    """Its optimum is that of least squares, with the noise at the RMS residual."""
    conversion()
    ts = np.linspace(0.25, 4, 16)
    ys = flow(1, 0, 1.3, 0.4, ts)[0] + np.random.default_rng(0).normal(0, 0.01, 16)
    rows = "".join(f"\na|c|{t}|{y}" for t, y in zip(ts, ys, strict=True))
    path = petab(
        1,
        parameter="parameterId|parameterScale|lowerBound|upperBound|nominalValue|estimate\n"
        "k1|log10|1e-2|1e1|0.8|1\nk2|lin|0|5|0.6|1\nsd|log|1e-4|10|0.1|1",
        condition="conditionId\nc",
        observable="observableId|observableFormula|noiseFormula\na|A|sd",
        measurement=f"observableId|simulationConditionId|time|measurement{rows}",
    )
    return path, ts, ys


def test_the_commands_simulate_train_and_reopen(noisy, tmp_path):
    path, ts, ys = noisy
    assert command("simulate", path, "--gradient", "--out", tmp_path / "sim") == 0
    train, nominal = json.loads((tmp_path / "sim/summary.json").read_text())["train"], {"sd": 0.1}

    def nll(k1=0.8, k2=0.6, sd=0.1):
        return -stats.norm.logpdf(ys, flow(1, 0, k1, k2, ts)[0], sd).sum()

    assert train["nll"] == pytest.approx(nll())
    assert train["chi2"] == pytest.approx(np.sum((ys - flow(1, 0, 0.8, 0.6, ts)[0]) ** 2) / 0.01)
    gradient = pd.read_csv(tmp_path / "sim/gradient.tsv", sep="\t", index_col=0)["value"]
    assert gradient["sd"] == pytest.approx(slopes(nll, nominal)["sd"], rel=1e-5)

    run = tmp_path / "run"
    assert command("train", path, "fit.starts=8", "fit.nominal=false", "--out", run) == 0
    for file in tmp_path.glob("*.*"):
        file.unlink()
    result = ude.load(run)
    best, covariance = curve_fit(lambda t, *k: flow(1, 0, *k, t)[0], ts, ys, [1, 1])
    sd = np.sqrt(np.mean((flow(1, 0, *best, ts)[0] - ys) ** 2))
    summary = result.summary
    assert list(summary["parameters"].values()) == pytest.approx([*best, sd], rel=1e-4)
    assert summary["train"]["nll"] == pytest.approx(nll(*best, sd), abs=1e-5)
    assert summary["engine"] == "fused" and not any(s["nominal"] for s in summary["starts"])
    width = 2 * 1.96 * np.sqrt(covariance[1, 1] * 14 / 16)
    assert np.ptp(summary["intervals"]["k2"]) == pytest.approx(width, rel=0.02)
    predicted = result.predict(times=[0, 9])["simulation"]
    np.testing.assert_allclose(predicted, flow(1, 0, *best, np.array([0, 9]))[0], rtol=1e-4)
    assert "<img" in (run / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [["fit.finish=lbfgs"], ["fit.optimizer=adam", "fit.steps=900", "fit.finish=none"]]
)
def test_the_other_optimisers_reach_the_same_optimum(noisy, keys):
    best, other = (ude.train(noisy[0], ["fit.starts=1", *k]).summary["train"] for k in ([], keys))
    assert other["nll"] == pytest.approx(best["nll"], abs=0.05)


@pytest.mark.slow
def test_a_missing_steady_state_is_reported(sbml, petab, tmp_path, capsys):
    sbml(parameters={"x": 0}, rules={"x'": "1"})
    path = petab(
        2,
        parameter="parameterId|estimate",
        observable="observableId|observableFormula|noiseFormula\na|x|1",
        measurement="observableId|time|measurement\na|inf|0",
    )
    assert command("simulate", path, "--out", tmp_path / "sim") == 1
    assert "reaches no steady state" in capsys.readouterr().err
    assert json.loads((tmp_path / "sim/summary.json").read_text())["train"]["nll"] is None


@pytest.mark.slow
def test_a_concentration_outlasts_a_change_of_its_compartment(sbml, petab):
    sbml(species={"S": 2}, rules={"cell'": "1"})
    path = petab(
        2,
        parameter="parameterId|estimate",
        condition="conditionId|targetId|targetValue\nbig|cell|10\nfill|S|5",
        experiment="experimentId|time|conditionId\ne|0|fill\ne|1|big\ne|11|fill",
        observable="observableId|observableFormula|noiseFormula\ns|S|1",
        measurement="observableId|experimentId|time|measurement\ns|e|1|0\ns|e|6|0\ns|e|31|0",
    )
    simulated = ude.read_petab(path).simulate()["simulation"]
    np.testing.assert_allclose(simulated, [2.5, 2.5 * 10 / 15, 2.5])


@pytest.mark.slow
def test_events_come_after_a_change_and_before_a_measurement(sbml, petab):
    events = [
        ("time >= 0", {"x": "x + 1"}, {"eager": True}),
        ("time > 2", {"x": "2*x"}),
        ("x > limit", {"speed": "3"}),
        ("time >= 4", {"x": "x + 100"}),
    ]
    sbml(parameters={"x": 0, "speed": 1, "limit": 7}, rules={"x'": "speed"}, events=events)
    times = "".join(f"\nx_|{e}|{t}|0" for e in ("", "e") for t in (0, 2, 3.5, 4))
    path = petab(
        2,
        parameter="parameterId|nominalValue|estimate\nlimit|7|true",
        condition="conditionId|targetId|targetValue\nset|x|5",
        experiment="experimentId|time|conditionId\ne|0|\ne|2|set",
        observable="observableId|observableFormula|noiseFormula\nx_|x|1",
        measurement=f"observableId|experimentId|time|measurement{times}",
    )
    problem = ude.read_petab(path, method="tsit5")
    expected = [1, 6, 8.5, 110, 1, 10, 14.5, 116]
    np.testing.assert_allclose(problem.simulate()["simulation"], expected, rtol=1e-7)
    assert problem.gradient()["limit"] == pytest.approx(-2 * (8.5 + 110), rel=1e-6)


@pytest.mark.promise
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_events_at_the_start_and_together_and_without_end(sbml, petab):
    events = [
        ("time <= 0", {"x": "1"}, {"eager": True}),
        ("x > limit", {"x": "0"}),
        ("x > limit", {"z": "x^2"}),
        ("flip > 0", {"flip": "-1"}, {"eager": True}),
        ("flip < 0", {"flip": "1"}),
    ]
    parameters = {"x": 0, "z": 0, "limit": 3, "first": 0, "flip": 0}
    sbml(parameters=parameters, starts={"flip": "first"}, rules={"x'": "1"}, events=events)
    path = petab(
        2,
        parameter="parameterId|nominalValue|estimate\nlimit|3|true\nfirst|0|false",
        observable="observableId|observableFormula|noiseFormula\nsum|x + z|1",
        measurement="observableId|experimentId|time|measurement\nsum||4|0",
    )
    problem = ude.read_petab(path, method="tsit5")
    assert problem.simulate()["simulation"][0] == pytest.approx(11)  # 5 - limit + limit^2
    assert problem.gradient()["limit"] == pytest.approx(11 * 5)
    assert problem.score({"first": 1})["nll"] is None


@pytest.mark.slow
def test_a_time_of_equality_fires_once_where_a_period_starts_or_ends(sbml, petab):
    events = [("time == 1 || time == 2 || time == 3", {"x": "x + 1"}), ("time > 0", {"x": "100"})]
    sbml(parameters={"x": 0, "k": 1}, events=events)
    petab_rows = "".join(f"\nx_|{e}|{t}|0" for e in ("", "e") for t in (2, 3, "inf"))
    path = petab(
        2,
        parameter="parameterId|nominalValue|estimate\nk|1|true",
        condition="conditionId|targetId|targetValue\nset|x|10",
        experiment="experimentId|time|conditionId\ne|0|\ne|2|set",
        observable="observableId|observableFormula|noiseFormula\nx_|k*x|1",
        measurement=f"observableId|experimentId|time|measurement{petab_rows}",
    )
    found = ude.read_petab(path, method="tsit5").simulate()["simulation"]
    np.testing.assert_allclose(found, [102, 103, 103, 11, 12, 12])


def test_a_change_and_then_an_event_resize_around_a_rate_rule(sbml, petab):
    events = [("time >= 2", {"cell": "3*cell"})]
    sbml(species={"S": 1}, parameters={"p": 1}, rules={"S'": "p"}, events=events)
    path = petab(
        2,
        parameter="parameterId|nominalValue|estimate\np|2|true",
        condition="conditionId|targetId|targetValue\nbig|cell|5\nbig|S|S + cell",
        experiment="experimentId|time|conditionId\ne|0|\ne|2|big",
        observable="observableId|observableFormula|noiseFormula\ns|S|1\nn|S*cell|1",
        measurement="observableId|experimentId|time|measurement\nn|e|2|0\ns|e|2|0\ns|e|3|0",
    )
    simulated = ude.read_petab(path, method="tsit5").simulate()["simulation"]
    np.testing.assert_allclose(simulated, [6 * 5, 6 / 3, 6 / 3 + 2], rtol=1e-7)


@pytest.mark.slow("rested")
@pytest.mark.parametrize("before", ["", "small"], ids=["plain", "rested"])
def test_a_number_from_a_table_may_divide(sbml, petab, before):
    starts, rules = {"x": "k/N"}, {"x'": "-x/N"}
    sbml(parameters={"x": 0, "k": 1, "N": 1}, starts=starts, rules=rules)
    path = petab(
        1,
        parameter="parameterId|parameterScale|nominalValue|estimate\nk|lin|3|1",
        condition="conditionId|N|x\nsmall|2|k\nlarge|4|k",
        observable="""observableId|observableFormula|noiseFormula
            o | x/observableParameter1_o | sqrt(noiseParameter1_o)""",
        measurement=f"""
            observableId|preequilibrationConditionId|simulationConditionId|time|measurement|observableParameters|noiseParameters
            o | {before} | small | 1 | 0 | 5  | 4
            o | {before} | large | 1 | 0 | 10 | 9""",
    )
    if not before:
        (path.parent / "condition.tsv").write_text("conditionId\tN\nsmall\t2\nlarge\t4\n")
    problem, sizes = ude.read_petab(path, method="tsit5"), np.array([2, 4])
    expected = 3 / (1 if before else sizes) * np.exp(-1 / sizes) / [5, 10]
    np.testing.assert_allclose(problem.simulate()["simulation"], expected, rtol=1e-7)
    assert problem.gradient()["k"] == pytest.approx(np.sum(expected**2 / [4, 9]) / 3, rel=1e-6)


@pytest.mark.parametrize(
    ("version", "table", "column"),
    [
        (1, "measurement", "experimentId"),
        (1, "measurement", "modelId"),
        (1, "parameter", "priorDistribution"),
        (2, "measurement", "simulationConditionId"),
        (2, "parameter", "objectivePriorType"),
    ],
)
def test_an_extra_column_is_left_alone(conversion, petab, tmp_path, version, table, column):
    def read():
        files = read_files(path)
        priors = ParameterTable(files, read_wiring(files)).priors
        return [(e.id, e.rows) for e in read_experiments(files)], len(priors)

    conversion()
    path, file = petab(version, **(V1, V2)[version - 1]), tmp_path / f"{table}.tsv"
    plain, (header, *rows) = read(), file.read_text().splitlines()
    file.write_text("\n".join([f"{column}\t{header}", *(f"mine\t{row}" for row in rows)]))
    assert read() == plain


EXTENSION = "extensions: {x: {version: '1', required: true}}\n"


@pytest.mark.parametrize(
    ("version", "file", "old", "new", "message"),
    [
        (1, "observable.tsv", "laplace", "cauchy", r'observable.tsv, line 4: .*"cauchy" is not'),
        (1, "observable.tsv", "B**2", "gamma(B)", 'calls the function "gamma"'),
        (1, "observable.tsv", "B**2", "__import__('os')", "is not a PEtab expression"),
        (1, "observable.tsv", "B**2", "Bb", r'(?s)line 3.*"Bb", which is not defined'),
        (1, "measurement.tsv", "gain;blank", "gain", "has 1 values, but a has 2"),
        (1, "measurement.tsv", "0.7", "-0.7", "line 3: a measurement on a log scale"),
        (1, "measurement.tsv", "\t0.7", "\t0,7", 'must be a finite number, not "0,7"'),
        (1, "measurement.tsv", "plain\t0.5", "plan\t0.5", 'no condition "plan"'),
        (1, "condition.tsv", "\tb0", "\tb_0", '"b_0" is not in the model'),
        (1, "condition.tsv", "\tb0", "\tk2", "both by a condition and by the parameter"),
        (1, "condition.tsv", "\tb0", "\tfwd", "a condition cannot set it"),
        (1, "parameter.tsv", "0.1\t0", "\t0", "needs a nominalValue"),
        (1, "parameter.tsv", "logNormal", "beta", '"beta" is not supported'),
        (1, "problem.yaml", "- model.xml", "- model.xml\n  - model.xml", "several models"),
        (1, "problem.yaml", "model.xml", "file:///model.xml", "fetches nothing"),
        (2, "problem.yaml", "language: sbml", "language: pysb", '"pysb" is not supported'),
        (2, "problem.yaml", "2.0.0", "3.0.0", "only PEtab 1 and 2"),
        (2, "problem.yaml", "condition_files", "conditions", "'conditions' was unexpected"),
        (2, "problem.yaml", "format_v", EXTENSION + "format_v", 'extension "x" is not'),
        (2, "measurement.tsv", "experimentId", "simulationConditionId", "as in PEtab 1"),
        (1, "parameter.tsv", "objectivePriorType", "priorDistribution", "how PEtab 1 gives a"),
        (2, "experiment.tsv", "faster", "swap", "two conditions set A"),
        (2, "measurement.tsv", "rested\t6", "rested\t4", "before its experiment starts"),
        (2, "condition.tsv", "bolus/2", "a0 + 1", "depends on itself"),
    ],
)  # fmt: skip
def test_a_fault_is_named(conversion, petab, tmp_path, version, file, old, new, message):
    conversion()
    path = petab(version, **(V1, V2)[version - 1])
    text = (tmp_path / file).read_text()
    assert old in text
    (tmp_path / file).write_text(text.replace(old, new))
    with pytest.raises(ude.InputError, match=message):
        ude.read_petab(path)


def test_a_key_that_does_not_apply_is_refused(noisy):
    with pytest.raises(ude.InputError, match=r"fit\.loss does not apply to a PEtab problem"):
        ude.train(noisy[0], ["fit.loss=log"])


@pytest.mark.slow
def test_an_interval_spans_an_optimum_that_fits_as_well(conversion, petab):
    conversion()
    rows = [f"y | {t} | {flow(1, 0, 0.8, 0.6, t)[0]}" for t in (0.5, 1.0, 2.0, 4.0)]
    path = petab(
        2,
        observable="observableId | observableFormula | noiseFormula\ny | A*(p - 3)^2 | 0.01",
        measurement="\n".join(["observableId | time | measurement", *rows]),
        parameter="parameterId | lowerBound | upperBound | nominalValue | estimate\n"
        "p | 1 | 5 | 2.2 | true",
    )
    result = ude.train(path, ["fit.starts=8"])
    assert result.summary["intervals"]["p"] == pytest.approx([2, 4], abs=0.02)
    assert "Another optimum" in str(result)
