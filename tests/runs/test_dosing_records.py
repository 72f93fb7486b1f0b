"""Dosing records against closed forms and SciPy. Mostly A' = -CL/V A, with CL = 2 and V = 25."""

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp

import ude
from ude.api.check import describe
from ude.api.simulate import ensemble
from ude.runs import forward
from ude.runs.setup import prepare

pytestmark = pytest.mark.filterwarnings("error::ude.UdeWarning")
K = 2 / 25
COLUMNS = ["ID", "TIME", "EVID", "AMT", "RATE", "ADDL", "II", "SS", "CMT", "DV"]
TIMES = np.array([0.25, 1, 2, 4, 7, 11, 13, 18, 23, 30, 44])
ONE = """
model:
  parameters: {CL: {guess: 1, min: 0}, V: {guess: 10, min: 0}}
  states: {A: 0}
  equations: {A: -CL/V*A}
data: {path: d.csv, time: TIME, id: ID, doses: {AMT: A}, observe: {DV: A/V}}
"""
TRUE = ["model.parameters.CL=2", "model.parameters.V=25"]
ORAL = """
model:
  parameters:
    CL: {guess: 1, min: 0}
    V: {guess: 10, min: 0}
    ka: {guess: 1, min: 0}
    tlag: {guess: 0.3, min: 0}
    F: {guess: 0.9, min: 0}
    D: {guess: 1.5, min: 0}
  states: {G: 0, A: 0}
  equations: {G: -ka*G, A: ka*G - CL/V*A}
data:
  path: d.csv
  time: TIME
  id: ID
  doses: {AMT: {by: CMT, to: {1: G, 2: A}, lag: {1: tlag}, fraction: {1: F}, duration: {2: D}}}
  observe: {DV: A/V}
"""


def dose(t=0, evid=1, **items):
    return [{"TIME": t, "EVID": evid, "AMT": 100} | items]


def samples(curve, ts=TIMES):
    return [{"TIME": t, "EVID": 0, "DV": curve(t)} for t in ts]


def table(*subjects):
    rows = [row | {"ID": id} for id, own in enumerate(subjects, 1) for row in own]
    return pd.DataFrame(rows, columns=COLUMNS).to_csv(index=False, na_rep=".")


def bolus(t):
    return 4 * np.exp(-K * np.abs(t)) * (t > 0)


def infusion(t, hours):
    return 100 / hours / 2 * (np.exp(-K * np.maximum(t - hours, 0)) - np.exp(-K * np.maximum(t, 0)))


def oral(t, ka=1.2):
    t = np.maximum(t, 0)
    return 4 * ka / (ka - K) * (np.exp(-K * t) - np.exp(-ka * t))


def steady(single, interval=12, more=0):
    return lambda t: single(t + interval * np.arange(-more, 2000)).sum()


def after_reset(t):
    return bolus(t) if t < 12 else bolus(t - 20)


CASES = {
    "EVID 4": [*dose(), *samples(bolus), *dose(0, 4), *samples(bolus)],
    "EVID 3": [
        *dose(),
        *samples(bolus, TIMES[:6]),
        *dose(12, 3, AMT=None),
        *dose(20),
        *samples(after_reset, TIMES[6:]),
    ],
    "ADDL": dose(ADDL=2, II=12) + samples(lambda t: bolus(t - np.array([0, 12, 24])).sum()),
    "SS": dose(SS=1, II=12) + samples(steady(bolus)),
    "RATE": dose(RATE=20) + samples(lambda t: infusion(t, 5)),
}
OTHERS = [
    dose(SS=1, II=12, ADDL=2) + samples(steady(bolus, more=2)),
    dose(SS=1, II=12, RATE=20) + samples(steady(lambda t: infusion(t, 5))),
    dose(SS=1, II=4, RATE=10, ADDL=1) + samples(steady(lambda t: infusion(t, 10), 4, 1)),
    dose(SS=1, AMT=0, RATE=6) + samples(lambda t: 3 * np.exp(-K * t)),
    dose(RATE=5, ADDL=1, II=12) + samples(lambda t: infusion(t, 20) + infusion(t - 12, 20)),
    [
        *dose(ADDL=9, II=12),
        *samples(bolus, TIMES[:6]),
        *dose(0, 4, ADDL=1, II=12),
        *samples(lambda t: bolus(t) + bolus(t - 12)),
    ],
    [
        *dose(RATE=2),
        *samples(lambda t: infusion(t, 50), TIMES[:6]),
        *dose(12, SS=1, II=8),
        *samples(lambda t: steady(bolus, 8)(t - 12), TIMES[6:]),
    ],
    [
        *samples(steady(bolus), [0]),
        *dose(SS=1, II=12),
        *samples(lambda t: steady(bolus)(0) + 4, [0]),
    ],
]


def simulated(config):
    parts, data = ensemble(config)
    run = forward.simulate(parts, data, config.keys.solver)
    return np.concatenate(run.columns), np.concatenate(data.ys), run


@pytest.mark.slow("diffrax")
def test_every_kind_of_dose_follows_its_closed_form(config, engine):
    text = table(*CASES.values(), *OTHERS)
    found, exact, _ = simulated(config(ONE, *TRUE, f"solver.engine={engine}", d=text))
    np.testing.assert_allclose(found, exact, rtol=2e-5, atol=1e-7)


@pytest.mark.slow("EVID 3", "ADDL")
@pytest.mark.promise("SS", "RATE")
@pytest.mark.parametrize("case", CASES)
def test_a_fit_finds_the_clearance_and_the_volume(config, case):
    summary = ude.train(config(ONE, d=table(CASES[case])).document.file).summary
    assert summary["parameters"] == pytest.approx({"CL": 2, "V": 25}, rel=1e-4)


def two_routes():
    def by_mouth(t):
        return 0.6 * oral(t - 0.7)

    return table(
        dose(CMT=1) + samples(by_mouth),
        dose(CMT=2, RATE=-2) + samples(lambda t: infusion(t, 3)),
        dose(CMT=2) + samples(bolus),
    )


@pytest.mark.promise
def test_a_lag_a_fraction_and_a_duration_are_estimated_and_the_run_reopens(config, tmp_path):
    result = ude.train(config(ORAL, d=two_routes()).document.file, out=tmp_path / "run")
    truth = {"CL": 2, "V": 25, "ka": 1.2, "tlag": 0.7, "F": 0.6, "D": 3}
    assert result.summary["parameters"] == pytest.approx(truth, rel=1e-4)
    frame = ude.load(tmp_path / "run").predict(times=[0.5, 9]).set_index("ID")
    np.testing.assert_allclose(frame.loc["1", "DV"], [0, 0.6 * oral(8.3)], rtol=1e-4)


def test_a_lag_and_a_fraction_hold_at_steady_state_and_for_infusions(config):
    text = table(
        dose(CMT=1, SS=1, II=12) + samples(steady(lambda t: 0.5 * bolus(t - 14.5))),
        # A fraction shortens an infusion whose rate is given.
        dose(CMT=1, RATE=10) + samples(lambda t: 0.5 * infusion(t - 14.5, 5)),
        dose(CMT=2, RATE=-1, SS=1, II=12) + samples(steady(lambda t: infusion(t, 25))),
        dose(CMT=2, RATE=-2) + samples(lambda t: infusion(t, 2)),
    )
    doses = "{by: CMT, to: {1: A, 2: A}, lag: {1: late}, fraction: {1: 1/CL}, "
    doses += "rate: {2: 2*CL}, duration: {2: CL}}"
    changes = *TRUE, f"data.doses.AMT={doses}", "model.define.late=V/2 + 2"
    found, exact, _ = simulated(config(ONE, *changes, d=text))
    np.testing.assert_allclose(found, exact, rtol=2e-5, atol=1e-7)


@pytest.mark.promise
def test_a_column_under_rates_serves_a_steady_state_too(config):
    text = table(*OTHERS[1:4]).replace("RATE", "pump")
    found, exact, _ = simulated(config(ONE, *TRUE, "data.rates.AMT=pump", d=text))
    np.testing.assert_allclose(found, exact, rtol=2e-5)


SATURATING = """
model:
  parameters: {Vmax: 12, Km: 80}
  states: {A: 0, R: 10, B: 0, AUC: 0}
  define: {binding: 0.001*A*R - 0.2*B}
  equations: {A: -Vmax*A/(Km + A) - binding, R: -binding, B: binding, AUC: A}
data: {path: d.csv, time: TIME, id: ID, doses: {AMT: A}, observe: {DV: A}}
"""


def test_a_nonlinear_steady_state_keeps_its_totals_and_one_that_is_never_reached_fails(config):
    def rate(t, y):
        binding = 0.001 * y[0] * y[1] - 0.2 * y[2]
        return [-12 * y[0] / (80 + y[0]) - binding, -binding, binding, y[0]]

    y = np.array([0, 10, 0, 0.0])
    for _ in range(150):
        start = np.r_[y[0] + 100, y[1:3], 0]
        path = solve_ivp(rate, (0, 12), start, t_eval=[3, 12], rtol=1e-9, atol=1e-9).y.T
        y = path[-1]
    text = table(*(dose(SS=1, II=gap) + samples(bolus, [3, 12]) for gap in (12, 6)))
    run = simulated(config(SATURATING, d=text))[2]
    np.testing.assert_allclose(run.states[0], path, rtol=1e-4)
    assert run.status[0] == 0 and run.status[1] != 0 and np.isnan(run.states[1]).all()


def test_the_model_sees_each_occasion_s_own_clock_and_inputs(config):
    text = "TIME,EVID,AMT,u,DV\n0,1,1,2,.\n3,0,.,2,7\n0,4,1,5,.\n1,0,.,.,3\n3,0,.,5,9\n"
    changes = "data.id=null", "data.inputs.u=hold", "model.equations.A=u*(t > 1)"
    found = simulated(config(ONE, *changes, "data.observe.DV=A + 100*t", d=text))[0]
    np.testing.assert_allclose(found.ravel(), [305, 101, 311], rtol=1e-6)


class Drug(eqx.Module):
    CL: ude.Parameter
    tlag: ude.Parameter

    def __call__(self, t, y, args):
        return -self.CL / 25 * y


@pytest.mark.promise
def test_a_python_model_s_gradient_passes_through_a_steady_state_and_a_lag(tmp_path, x64):
    late = steady(lambda t: 25 * infusion(t - 0.7, 5))
    rows = [*dose(RATE=20, SS=1, II=12), *samples(late), *dose(0, 4), *samples(bolus)]
    (tmp_path / "d.csv").write_text(table(rows))
    doses = {"AMT": {"to": 0, "lag": "tlag"}}
    data = ude.read_data(tmp_path / "d.csv", time="TIME", id="ID", doses=doses)
    model = Drug(ude.Parameter(1.5, min=0), ude.Parameter(0.4, min=0))
    problem = ude.Problem(model, data, y0=[0.0], rtol=1e-10, atol=1e-10)
    loss = jax.jit(jax.value_and_grad(problem.loss))
    steps = 1e-5 * np.eye(2)
    slopes = [(loss(problem.start + h)[0] - loss(problem.start - h)[0]) / 2e-5 for h in steps]
    np.testing.assert_allclose(loss(problem.start)[1], slopes, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", ["fit.shooting=3", "solver.precision=float32", "data.test={last: 0.3}"]
)
def test_a_record_may_be_cut_up_or_solved_in_single_precision(config, change):
    file = config(ONE, d=table(*CASES.values(), *OTHERS[:-1])).document.file
    summary = ude.train(file, [change]).summary
    assert summary["parameters"] == pytest.approx({"CL": 2, "V": 25}, rel=2e-3)
    assert (summary["test"] or summary["train"])["rmse"] < 1e-2


@pytest.mark.parametrize(
    ("doses", "message"),
    [
        ("{to: B}", 'go to "B", which is not a state'),
        ("{to: A, lag: late}", 'the lag of AMT uses "late"'),
        ("{to: A, fraction: A/V}", "depends on the state A"),
        ("{to: A, lag: -1}", "cannot be negative"),
        ("{to: {1: A}}", "by: CMT"),
        ("{to: {1: A}, by: route}", 'no column "route"'),
        ("{to: {1: A}, by: CMT}", "line 2.*sends a dose of AMT nowhere"),
        ("{to: A, alag: 1}", 'Did you mean "lag"'),
    ],
)
def test_a_fault_under_doses_is_named(config, doses, message):
    text = table(dose(CMT=2) + samples(bolus))
    with pytest.raises(ude.InputError, match=message):
        prepare(config(ONE.replace("AMT: A", f"AMT: {doses}"), d=text))


def test_check_lists_routes_and_resets(config):
    lines = describe(config(ONE.replace("AMT: A", "AMT: {to: A, lag: 1}"), d=table(*OTHERS[:2])))
    assert [next(lines) for _ in range(4)][2:] == [
        "  doses to A (lag 1): 4, adding up to 400",
        "  resets: 0; steady states: 2",
    ]


WARFARIN = """
model:
  parameters:
    ktr: {guess: 1, min: 0, pool: true}
    ka: {guess: 0.8, min: 0, pool: true}
    cl: {guess: 0.1, min: 0, pool: true}
    v: {guess: 10, min: 0, pool: true}
    emax: {guess: 0.8, min: 0, max: 1}
    ec50: {guess: 0.5, min: 0, pool: true}
    kout: {guess: 0.05, min: 0, pool: true}
    e0: {guess: 100, min: 0, pool: true}
  states: {depot: 0, gut: 0, center: 0, effect: e0}
  define: {C: center/v}
  equations:
    depot: -ktr*depot
    gut: ktr*depot - ka*gut
    center: ka*gut - cl*C
    effect: e0*kout*(1 - emax*C/(ec50 + C)) - kout*effect
data: {time: time, id: id, doses: {amt: depot}, long: {names: dvid, values: dv}}
fit: {loss: gaussian}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "observe"),
    [("warfarin", "{cp: C, pca: effect}"), ("warfarin_nonmem", "{1: C, 2: effect}")],
)
def test_warfarin_fits_as_it_is(config, shared_data, file, observe):
    changes = [f"data.path={shared_data / 'warfarin' / file}.csv", f"data.observe={observe}"]
    summary = ude.train(config(WARFARIN).document.file, changes).summary
    # Monolix's estimates and standard errors, as published with babelmixr2.
    published = {"cl": (0.1345, 0.007), "v": (7.73, 0.34), "ec50": (1.08, 0.1)}
    published |= {"kout": (0.053, 0.0014), "e0": (96.7, 1.1)}
    for name, (value, error) in published.items():
        assert summary["population"][name]["typical"] == pytest.approx(value, abs=2 * error)


@pytest.mark.slow
def test_warfarin_under_the_published_error_model(config, shared_data):
    changes = [f"data.path={shared_data / 'warfarin' / 'warfarin.csv'}"]
    changes += ["data.observe={cp: {value: C, sd: sqrt(a^2 + (b*C)^2)}, pca: effect}"]
    changes += [f"model.parameters.{name}={{guess: 0.3, min: 0}}" for name in "ab"]
    changes += ["model.parameters.emax={guess: 2, pool: true}"]
    text = WARFARIN.replace("emax*C", "sigmoid(emax)*C")
    found = ude.train(config(text).document.file, changes).to_frame()
    found = found[found["kind"] != "own"].set_index(["name", "kind"])["estimate"]
    # Monolix's typical values and sds, each with its standard error.
    published = {
        "ktr": (1.24, 0.22, 0.73, 0.14),
        "ka": (1.01, 0.12, 0.46, 0.09),
        "cl": (0.1345, 0.007, 0.279, 0.038),
        "v": (7.73, 0.34, 0.223, 0.034),
        "ec50": (1.08, 0.1, 0.454, 0.064),
        "kout": (0.053, 0.0014, 0.079, 0.029),
        "e0": (96.7, 1.1, 0.051, 0.01),
    }
    for name, (typical, error, sd, its_error) in published.items():
        # The two rates of absorption are exchangeable, so the data hardly divides them.
        room = 2 if name in ("ktr", "ka") else 1
        assert found[name, "typical"] == pytest.approx(typical, abs=room * error)
        assert found[name, "sd"] == pytest.approx(sd, abs=room * its_error)
    assert 1 / (1 + np.exp(-found["emax", "typical"])) == pytest.approx(0.989, abs=2 * 0.006)
    errors = found["a", "shared"], found["b", "shared"], found["pca.sd", "noise"]
    assert np.all(np.abs(np.subtract(errors, (0.533, 0.0986, 3.79))) < (0.063, 0.0115, 0.25))
