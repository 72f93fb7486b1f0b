"""Small models on which solvers commonly go wrong, from a config that sets no option."""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.integrate import quad
from scipy.optimize import curve_fit
from scipy.special import erf

import ude
from ude.api.simulate import ensemble
from ude.cli.main import main
from ude.runs import forward


class Case(NamedTuple):
    rates: dict[str, str]
    """Of y, and of x if there is one."""
    start: float
    parameters: dict[str, float]
    times: list[float]
    exact: Callable[..., float]
    """y at a time, given the parameters."""
    tolerance: float = 1e-3
    """Of the derivatives. The values are held to 1e-4."""


def area(rate, parameters, exact, times=(0, 60), tolerance=2e-3):
    return Case({"y": rate}, 0, parameters, list(times), exact, tolerance)


def pulse(t, a):
    return 10 * a * (np.exp(-0.1 * max(t - 50.1, 0)) - np.exp(-0.1 * max(t - 50, 0)))


def hill(t, K, n):
    return quad(lambda s: 1 / (1 + (K / -np.expm1(-s)) ** n), 0, t, epsabs=1e-13, epsrel=1e-13)[0]


CASES = {
    "pulse": area("-0.1*y + where(50 <= t < 50.1, a, 0)", {"a": 10}, pulse),
    "switch": Case(
        {"y": "where(t < T, -0.7*y, 0)"},
        1,
        {"T": 1.5},
        [0, 3],
        lambda t, T: np.exp(-0.7 * min(t, T)),
    ),
    "tiny": Case({"y": "-k*y"}, 1e-9, {"k": 1}, [0, 10], lambda t, k: 1e-9 * np.exp(-k * t)),
    "hill": Case(
        {"x": "1 - x", "y": "(x/K)^n/(1 + (x/K)^n)"}, 0, {"K": 0.5, "n": 0.5}, [0, 2], hill
    ),
    "branch": Case(
        {"y": "-y + where(y > 1, -k*sqrt(y - 1), 0)"},
        0.5,
        {"k": 1},
        [0, 1],
        lambda t, k: np.exp(-t) / 2,
    ),
    "integer": Case({"y": "-k*y"}, 2, {"k": 1}, [0, 2], lambda t, k: 2 * np.exp(-k * t)),
    "backward": Case({"y": "-k*y"}, 2, {"k": 0.5}, [2, 1, 0], lambda t, k: 2 * np.exp(k * (2 - t))),
    "power": Case({"y": "-k*y^1.5"}, 1, {"k": 5}, [0, 100], lambda t, k: (1 + k * t / 2) ** -2),
    "tank": Case(
        {"y": "-k*sqrt(y)"}, 1, {"k": 1}, [0, 1, 3], lambda t, k: max(1 - k * t / 2, 0) ** 2
    ),
}
KNOWN = {
    "pulse": [0.3697250, 0.03697250],
    "switch": [0.3499377, -0.2449564],
    "tiny": [4.539993e-14, -4.539993e-13],
    "hill": [0.9908645, -0.4846366, -9.900252e-4],
    "branch": [0.1839397, 0],
    "integer": [0.2706706, -0.5413411],
    "backward": [3.297443 + 5.436564, 3.297443 + 2 * 5.436564],
    "power": [1.587276e-5, -6.323810e-6],
    "tank": [0.25, -0.5],
}
KINDRED = {
    "synapse": area(
        "where(t > T, (t - T)*exp(-(t - T)/w), 0)", {"T": 33, "w": 1e-3}, lambda t, T, w: w**2
    ),
    "early burst": area("t*exp(-t/w)", {"w": 1e-5}, lambda t, w: w**2),
    "arch": area("max(0, (t - 50.01)*(50.01 + w - t))", {"w": 0.01}, lambda t, w: w**3 / 6),
    "expanded square": area("t^2 - 100*t + 2500 < w", {"w": 1e-5}, lambda t, w: 2 * w**0.5),
    "periodic peak": area(
        "exp(k*(cos(t - 2) - 1))", {"k": 1e6}, lambda t, k: 10 * (2 * np.pi / k) ** 0.5
    ),
    "sum of waves": area(
        "sin(t) + cos(t) > 1.4142 + c",
        {"c": 1e-5},
        lambda t, c: 20 * np.arccos((1.4142 + c) / 2**0.5),
    ),
    "gaussian": area(
        "exp(-((t - 33)/w)^2)", {"w": 1e-3}, lambda t, w: w * np.pi**0.5 * erf(27 / w)
    ),
    "steep sigmoid": area("sigmoid((t - T)/1e-6)", {"T": 33}, lambda t, T: t - T),
    "calendar year": area("1900 + t > 1900 + T", {"T": 0.5}, lambda t, T: t - T),
    "equal guesses": area(
        "(t > a) + 2*(t > b) + 4*(t > 10)", {"a": 10, "b": 10}, lambda t, a, b: 380 - a - 2 * b
    ),
    "duty cycle": area("sin(t) > c", {"c": 0}, lambda t, c: 2 * np.pi - 4 * np.arcsin(c), (-1, 12)),
    "backward pulses": area("mod(t, 7) < w", {"w": 0.01}, lambda t, w: -8 * w, (60, 1)),
    "lagged root": area(
        "where(t > T, sqrt(t - T), 0)", {"T": 1}, lambda t, T: (t - T) ** 1.5 / 1.5, (0, 2), 0.03
    ),
    "root at the end": area(
        "k*sqrt(0.3 - t)", {"k": 1}, lambda t, k: k * 0.2**1.5 / 1.5, (0.1, 0.3)
    ),
    "tiny from zero": area(
        "1e-12 - k*y", {"k": 1}, lambda t, k: -1e-12 * np.expm1(-k * t) / k, (0, 10)
    ),
    "huge from zero": area(
        "1e20 - k*y", {"k": 1}, lambda t, k: -1e20 * np.expm1(-k * t) / k, (0, 2)
    ),
    "entropy": Case(
        {"x": "1", "y": "x*log10(x/k) + (log(k) - log(x))*x"},
        0,
        {"k": 2},
        [0, 1],
        lambda t, k: (1 - 1 / np.log(10)) * (np.log(k) / 2 + 0.25),
    ),
    "thin tank": Case(
        {"y": "-k*y^(2/3)"}, 1, {"k": 1}, [0, 1, 4], lambda t, k: max(1 - k * t / 3, 0) ** 3
    ),
    "valve": Case(
        {"y": "where(y > c, -k, -0.1)"},
        3,
        {"k": 1, "c": 1},
        [0, 4],
        lambda t, k, c: c - 0.1 * (t - (3 - c) / k),
    ),
    "valve by quotient": Case(
        {"y": "-0.1 - k*(1 + (y - 1)/abs(y - 1))"},
        3,
        {"k": 0.45},
        [0, 4],
        lambda t, k: 1 - 0.1 * (t - 2 / (0.1 + 2 * k)),
    ),
    "friction": Case(
        {"x": "1 - k*sign(x - y)", "y": "k*sign(x - y)"},
        1,
        {"k": 1},
        [0, 3],
        lambda t, k: (1 + t) / 2,
    ),
    "wave of no height": Case(
        {"y": "a*cos(20*t)"}, 1, {"a": 0}, [0, 10], lambda t, a: 1 + a * np.sin(20 * t) / 20
    ),
    "sheer tank": Case(
        {"y": "-k*y^0.1"},
        1,
        {"k": 1},
        [0, 1, 2, 4],
        lambda t, k: max(1 - 0.9 * k * t, 0) ** (1 / 0.9),
    ),
    "huge": Case({"y": "-k*y^2"}, 1e30, {"k": 1e-30}, [0, 2], lambda t, k: 1 / (1e-30 + k * t)),
}


def model_text(case, guess=1):
    parameters = {name: {"guess": guess * value} for name, value in case.parameters.items()}
    states = dict.fromkeys(case.rates, 0) | {"y": case.start}
    return f"model: {{parameters: {parameters}, states: {states}, equations: {case.rates}}}\n"


def simulated(tmp_path, *overrides):
    """The table that `ude simulate` writes for c.yaml."""
    with pytest.raises(SystemExit, match="0"):
        main(["simulate", str(tmp_path / "c.yaml"), *overrides, "--out", str(tmp_path / "out")])
    return pd.read_csv(tmp_path / "out" / "simulation.csv")


def expected(case):
    """The sum of y over the later times, and its derivatives."""

    def total(**changes):
        return sum(case.exact(t, **case.parameters | changes) for t in case.times[1:])

    steps = {name: 1e-5 * (abs(value) or 1) for name, value in case.parameters.items()}
    ends = [[total(**{k: case.parameters[k] + s * h}) for s in (1, -1)] for k, h in steps.items()]
    return [total(), *((a - b) / (2 * h) for (a, b), h in zip(ends, steps.values(), strict=True))]


@pytest.mark.promise(*(f"fused-{name}" for name in (*CASES, "valve", "friction", "wave", "sheer")))
@pytest.mark.slow
@pytest.mark.parametrize("name", CASES | KINDRED)
def test_values_and_derivatives(name, engine, config, tmp_path, x64):
    case = (CASES | KINDRED)[name]
    keys = config(f"{model_text(case)}simulate: {{times: {case.times}}}")
    value, *slopes = KNOWN.get(name) or expected(case)
    ys = simulated(tmp_path, f"solver.engine={engine}")["y"]
    floor = 1e-8 if name == "power" else 0  # it falls from 1 to where the default atol rules
    assert ys[1:].sum() == pytest.approx(value, rel=1e-4, abs=floor)

    parts, data = ensemble(keys)
    breaks, y0 = forward.breaks_for(parts, data), parts.initial({}, data.first)[0]

    def total(values):
        model = eqx.tree_at(lambda model: model.parameters, parts.model, values)
        options = {"breaks": breaks and breaks(model, None), "engine": engine, "method": "tsit5"}
        return ude.solve(model, y0, np.array(case.times, float), **options).ys[1:, -1].sum()

    found = jax.jit(jax.grad(total))({k: np.float64(v) for k, v in case.parameters.items()})
    for key, slope in zip(case.parameters, slopes, strict=True):
        flat = 0 if slope else 2 * abs(value)  # such as the time of a pulse that lasts 1e-3
        assert found[key] == pytest.approx(slope, rel=case.tolerance, abs=flat)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name not in ("branch", "backward")])
def test_a_fit_finds_the_parameters(name, engine, config, tmp_path):
    case = CASES[name]
    rows = [f"{t},{case.exact(t, **case.parameters)}" for t in np.linspace(0, case.times[-1], 14)]
    rows[3] = rows[3].split(",")[0] + ","  # a missing observation
    text = model_text(case, 2 if name == "integer" else 1.2)
    config(f"{text}data: {{path: d.csv}}", d="\n".join(["t,y", *rows[::-1]]))
    found = ude.train(tmp_path / "c.yaml", [f"solver.engine={engine}"]).summary["parameters"]
    assert found == pytest.approx(case.parameters, rel=1e-3)


@pytest.mark.promise("fused")
@pytest.mark.slow
def test_a_threshold_is_fitted_with_scipys_intervals(engine, config, tmp_path):
    def exact(t, k, c, m):
        return np.maximum(3 - k * t, c - m * (t - (3 - c) / k))

    ts = np.linspace(0, 8, 41)
    ys = exact(ts, 1, 1, 0.1) + np.random.default_rng(0).normal(0, 0.01, 41)
    model = "parameters: {k: {guess: 0.7}, c: {guess: 1.4}, m: {guess: 0.2}}, states: {y: 3}"
    config(
        f"model: {{{model}, equations: {{y: 'where(y > c, -k, -m)'}}}}\ndata: {{path: d.csv}}",
        d=pd.DataFrame({"t": ts, "y": ys}).to_csv(index=False),
    )
    summary = ude.train(tmp_path / "c.yaml", [f"solver.engine={engine}"]).summary
    best, covariance = curve_fit(exact, ts, ys, [1, 1, 0.1])
    reach = stats.t.ppf(0.975, 38) * np.sqrt(np.diag(covariance))
    assert [summary["parameters"][name] for name in "kcm"] == pytest.approx(best, rel=1e-5)
    widths = [np.ptp(summary["intervals"][name]) / 2 for name in "kcm"]
    assert widths == pytest.approx(reach, rel=0.02)


@pytest.mark.slow
def test_a_substrate_with_a_tiny_half_saturation_stops_at_zero(engine, config, tmp_path):
    model = "model: {parameters: {K: 1}, states: {y: 1}, equations: {y: -0.5*y/(K + y)}}\n"
    vary = "vary: {K: {grid: {from: 1e-9, to: 1.00001e-4, step: 1e-5}}}"
    config(f"{model}simulate: {{times: [0, 1, 3], {vary}}}")
    ys = simulated(tmp_path, f"solver.engine={engine}")["y"].to_numpy().reshape(11, 3)
    np.testing.assert_allclose(ys[:, 1], 0.5, atol=1e-4)
    np.testing.assert_allclose(ys[:, 2], 0, atol=1e-6)


@pytest.mark.slow
def test_times_that_repeat_or_are_out_of_order(engine, config, tmp_path):
    model = "model: {states: {y: 2}, equations: {y: -0.5*y}}\n"
    for times, values in [([1, 1], [2, 2]), ([0, 1, 1, 2], [2, 1.213061, 1.213061, 0.735759])]:
        config(f"{model}simulate: {{times: {times}}}")
        table = simulated(tmp_path, f"solver.engine={engine}", "--overwrite")
        assert table["y"].tolist() == pytest.approx(values, rel=1e-6)
    config(model + "data: {path: d.csv}", d="t,y\n0,2\n2,1\n1,1")
    table = simulated(tmp_path, f"solver.engine={engine}", "--overwrite")
    assert table["y"].tolist() == pytest.approx([2, 1.213061, 0.735759], rel=1e-6)


@pytest.mark.slow
def test_a_fit_from_a_late_start_in_float32(engine, config, tmp_path):
    rows = "".join(f"\n{1_700_000_000 + t},{np.exp(-0.02 * t)}" for t in range(0, 61, 10))
    model = "model: {parameters: {k: {guess: 0.05}}, states: {y: 1}, equations: {y: -k*y}}\n"
    config(model + "data: {path: d.csv}\nsolver: {precision: float32}", d="t,y" + rows)
    found = ude.train(tmp_path / "c.yaml", [f"solver.engine={engine}"]).summary["parameters"]
    assert found["k"] == pytest.approx(0.02, rel=1e-3)


TOGETHER = """
model:
  parameters: {E: 2, k: 0.5, I: 3, beta: 2, lambda: 0.5}
  states: {S: 0, N: 0, dosed: 0, decayed: 2, fed: 0, small: 0}
  define: {on: lag <= t < lag + 0.001}
  equations:
    S: E*k
    N: I*I
    dosed: -beta*dosed
    decayed: -lambda*decayed
    fed: 1000*on
    small: 1e-15 - 100*small
data:
  path: d.csv
  doses: {amount: dosed}
  inputs: {u: linear}
  observe: {U: u, root: sqrt(1.6 - S)}
"""
TABLE = f"""t,amount,u,lag,U,root
0,100,3,0.7,,
0,,3,0.7,,
0,,,0.7,,
2,,4,0.7,,
0.1,100,,0.7,,
0.2,100,,0.7,,
{3 * 0.1},100,,0.7,,
0.3,,,0.7,0,
1,,1,0.7,,
1,,,0.7,,
1,,,0.7,,
1.5,,,0.7,,
5,,,0.7,,
"""


@pytest.mark.parametrize("engine", ["fused", pytest.param("diffrax", marks=pytest.mark.slow)])
def test_an_untidy_table_with_doses_and_inputs(engine, config, tmp_path, capsys):
    config(TOGETHER, d=TABLE)
    table = simulated(tmp_path, f"solver.engine={engine}")
    assert table["t"].is_monotonic_increasing
    at = table.groupby(table["t"].round(9)).last()
    assert at["dosed"][0.3] == pytest.approx(303.7862, rel=1e-6)
    assert at["U"][[0, 1.5, 5]].tolist() == pytest.approx([3, 2.5, 4])
    found = at.loc[1, ["S", "N", "decayed", "fed", "small"]].tolist()
    assert found == pytest.approx([1, 9, 1.213061, 1, 1e-17], rel=1e-5, abs=0)
    said = " ".join(capsys.readouterr().err.split())
    assert "takes sqrt of -3.4 at t = 5" in said and math.isnan(at["root"][5])
    assert "nearest value" in said


@pytest.mark.slow
def test_a_late_start_in_float32(engine, config, tmp_path, capsys):
    model = "model: {states: {y: 1}, equations: {y: -0.02*y}}\n"
    config(model + "simulate: {times: [1.7e9, 1700000060]}\nsolver: {precision: float32}")
    table = simulated(tmp_path, f"solver.engine={engine}")
    assert table["y"][1] == pytest.approx(0.3011942, rel=1e-4)
    assert "holds only" not in capsys.readouterr().err
    simulated(tmp_path, f"solver.engine={engine}", "model.equations.y=sin(t)", "--overwrite")
    assert "holds only to 1.3e+02" in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    "rate", ["sqrt(x)", "x^1.5", "max(log(x), 0)", "(sqrt(x) > 1)", "x/(x + 1e-6)"]
)
def test_leaving_a_domain_fails_with_the_cause(rate, engine, config, tmp_path, capsys):
    equations = {"x": "-1", "y": rate}
    config(
        f"model: {{states: {{x: 1, y: 0}}, equations: {equations}}}\nsimulate: {{times: [0, 2]}}"
    )
    with pytest.raises(SystemExit, match="1"):
        main(
            [
                "simulate",
                str(tmp_path / "c.yaml"),
                f"solver.engine={engine}",
                "--out",
                str(tmp_path / "o"),
            ]
        )
    cause = "passes its pole" if "/" in rate else "takes"
    assert f"the equation for y {cause}" in " ".join(capsys.readouterr().err.split())
