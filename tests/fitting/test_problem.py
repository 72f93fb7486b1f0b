"""`ude.Problem`, and the effort of the fit that is built on it."""

import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.optimize

import ude
from ude.fitting.stages import networks


class Decay(eqx.Module):
    k: object

    def __call__(self, t, y, args):
        return -self.k(y) if callable(self.k) else -self.k * y


def test_residuals_follow_the_data_s_order_and_suit_scipy():
    ts = [np.linspace(0, 2, rows) for rows in (40, 3, 41, 4)]
    ys = [(i + 1) * np.exp(-0.7 * t)[:, None] for i, t in enumerate(ts)]
    ys[0][5] = np.nan
    observed = np.concatenate(ys)[:, 0]
    guessed = np.concatenate([(i + 1) * np.exp(-2 * t) for i, t in enumerate(ts)])
    right = ((guessed - observed) / np.nanstd(observed))[np.isfinite(observed)]
    with jax.enable_x64():
        problem = ude.Problem(Decay(ude.Parameter(2.0)), ude.Dataset(ts, ys), rtol=1e-9)
        residuals = jax.jit(problem.residuals)
        assert residuals(problem.start) == pytest.approx(right, abs=1e-6)
        assert jax.jit(problem.loss)(problem.start) == pytest.approx(np.mean(right**2) / 2, 1e-5)
        z = scipy.optimize.least_squares(residuals, np.array(problem.start)).x
        assert problem.model(z).k == pytest.approx(0.7, 1e-5)


def both_engines(**options):
    ts = np.linspace(0, 2, 9)
    ys = np.array([[1.0], [2.0]]) / (1 + np.array([[1.0], [2.0]]) * ts)
    data = ude.Dataset(ts, (ys + np.random.default_rng(0).normal(0, 0.01, ys.shape))[..., None])
    model = Decay(ude.Network(1, hidden=[8]))
    return [ude.fit(model, data, engine=engine, **options) for engine in ("fused", "diffrax")]


@pytest.mark.promise
def test_a_fit_has_the_same_starts_with_no_compiler(monkeypatch):
    starts, make = [], networks.Training
    monkeypatch.setattr(networks, "Training", lambda *a: starts.append(make(*a)) or starts[-1])
    both_engines(progress=lambda line: line.stage == "network starts")
    fused, diffrax = ([start.z for start in each.candidates] for each in starts)
    assert len(fused) > 1
    # They begin at the best simple term, which each engine finds to the solver's tolerance.
    np.testing.assert_allclose(fused, diffrax, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_fit_has_the_same_answer_with_no_compiler():
    fused, diffrax = (result.predict()["y0"].to_numpy() for result in both_engines())
    assert diffrax == pytest.approx(fused, abs=1e-3)
