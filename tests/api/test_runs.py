"""Runs with a network or a Python model, and the examples at full size."""

import re
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import ude
from ude.api.result import outcome_of, view_of

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
TS = np.linspace(0, 3, 7)


class Decay(eqx.Module):
    k: ude.Parameter

    def __call__(self, t, y, args):
        return -self.k * y


@pytest.mark.promise
def test_a_python_fit_reopens_only_with_its_model(tmp_path):
    model = Decay(ude.Parameter(1.0, min=0))
    result = ude.fit(model, ude.Dataset(TS, 2 * np.exp(-0.4 * TS)))
    result.save(tmp_path / "run")
    with pytest.raises(ude.InputError, match="model="):
        ude.load(tmp_path / "run")
    again = ude.load(tmp_path / "run", model=model)
    assert again.summary == result.summary
    assert again.model.k.dtype == np.float32
    np.testing.assert_allclose(again.predict(2 * TS)["y0"], 2 * np.exp(-0.8 * TS), rtol=1e-4)
    table = ude.compare({"folder": tmp_path / "run", "loaded": again, "live": result}).to_frame()
    assert len(table.drop(columns="rank").drop_duplicates()) == 1
    # The rate, and the start that is copied from the first row.
    assert table.loc["folder", ["parameters", "k"]].tolist() == pytest.approx([2, 0.4], rel=1e-4)
    (tmp_path / "run" / "report.safetensors").write_text("x")
    with pytest.raises(ude.InputError, match="damaged"):
        ude.compare(tmp_path / "run")
    assert ude.compare(ude.load(tmp_path / "run", model=model)).best is None


@pytest.mark.slow
def test_a_config_can_point_to_python(tmp_path):
    source = "import equinox as eqx, ude\nclass Decay(eqx.Module):\n    k: ude.Parameter\n"
    source += "    def __call__(self, t, y, args): return -self.k * y\n"
    source += "def make(key): return Decay(ude.Parameter(1.0, min=0))\ndef bad(): return 1 / 0\n"
    (tmp_path / "m.py").write_text(source)
    (tmp_path / "d.csv").write_text("t,x\n" + "".join(f"{t},{np.exp(-0.4 * t)}\n" for t in TS))
    (tmp_path / "c.yaml").write_text("model: {python: 'm.py:make'}\ndata: {path: d.csv}")
    result = ude.train(tmp_path / "c.yaml", ["fit.cross_validate.folds=1"], out=tmp_path / "run")
    (fold,) = ude.load(tmp_path / "run", model=f"{tmp_path}/m.py:make").summary["cross_validation"][
        "folds"
    ]
    assert fold["points"] == 3 and fold["rmse"] < 1e-4 < fold["naive"]
    assert result.summary["parameters"] == pytest.approx({"k": 0.4}, rel=1e-4)
    with pytest.raises(ude.InputError, match=r"m\.py, line 6: ZeroDivisionError"):
        ude.train(tmp_path / "c.yaml", ["model.python=m.py:bad"])


@pytest.mark.slow
def test_a_learned_term_is_recovered_saved_and_shown(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "model:\n  states: {x: 0.1}\n  networks: {U: {hidden: [4]}}\n  equations: {x: x - U(2*x)}\n"
        "data:\n  generate:\n    model: {equations: {x: x - x^2}}\n"
        "    times: {from: 0, to: 6, step: 0.1}\n    noise: 0.002\nfit: {starts: 1}"
    )
    result = ude.train(tmp_path / "c.yaml", out=tmp_path / "run")
    outcome = outcome_of(ude.load(tmp_path / "run"))
    prediction = outcome.predict(outcome.data)
    assert prediction.columns[0][:, 0].tolist() == result.predict()["x"].tolist()
    (term,) = view_of(ude.load(tmp_path / "run")).terms
    x, value, lower, upper, _ = term.sweeps[0][:, term.sweeps[0, -1] > 0]
    truth = (x / 2) ** 2
    assert (term.name, term.labels) == ("U", ["2*x"]) and np.abs(value - truth).max() < 0.02
    assert x[[0, -1]] == pytest.approx([0.2, 2 / (1 + 9 * np.exp(-6))], abs=0.06)
    covered = np.interp(term.train[:, 0], x, (lower <= truth) & (truth <= upper))
    assert covered.mean() > 0.6 and np.median(upper - lower) < 0.02
    size = ude.compare(result).to_frame().iloc[0]
    assert size["parameters"] == 14 and 0.9 < size["effective_parameters"] < 9
    assert "Learned terms" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.slow
def test_lotka_volterra_reaches_the_known_optimum(shared_data):
    path = shared_data / "lynx_hare" / "lynx_hare.csv"
    summary = ude.train(CONFIGS / "lotka_volterra.yaml", [f"data.path={path}"]).summary
    assert summary["train"]["sse"] == pytest.approx(2.018661, rel=1e-5)


@pytest.mark.slow
def test_the_three_methods_of_the_reference_script_agree(shared_data):
    command = [sys.executable, CONFIGS.parent / "scripts/fits/reproduce.py", shared_data, "gause"]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    sses = [float(sse) for sse in re.findall(r"SSE ([\d.]+)", table)]
    assert sses == pytest.approx([sses[-1]] * 3, rel=1e-4)


@pytest.mark.slow
def test_the_hare_and_lynx_network_finds_lotka_and_volterras_term(tmp_path):
    plain = ude.train("example:lotka_volterra").summary["train"]["sse"]
    result = ude.train("example:hare_lynx", out=tmp_path / "run")
    assert result.summary["train"]["sse"] == pytest.approx(plain, rel=1e-3)
    assert "U as a multiple of hare times lynx" in str(result)
    assert "Learned terms" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.slow
def test_the_lorenz_network_learns_x():
    network, rng = ude.train("example:lorenz_train").model.networks["U"], np.random.default_rng(1)

    def lorenz(t, u, a, b, c):
        return a * (u[1] - u[0]), u[0] * (b - u[2]) - u[1], u[0] * u[1] - c * u[2]

    starts = rng.uniform([-15, -20, 5], [15, 20, 40], (200, 3))
    ps = rng.uniform(0.8, 1.2, (200, 3)) * [10, 28, 8 / 3]
    options = {"t_eval": np.linspace(0, 1, 11), "rtol": 1e-8}
    paths = [
        solve_ivp(lorenz, (0, 1), u, args=p, **options).y.T for u, p in zip(starts, ps, strict=True)
    ]
    states = np.concatenate(paths)
    error = jax.vmap(network)(states)[:, 0] - states[:, 0]
    assert np.linalg.norm(error) < 0.02 * np.linalg.norm(states[:, 0])
