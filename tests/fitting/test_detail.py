"""A driven body whose drag has a ripple that wide units cannot follow."""

import equinox as eqx
import jax
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import ude
from ude.fitting.detail import tile
from ude.fitting.journal import Journal, recording


class Dragged(eqx.Module):
    drag: ude.Parameter
    extra: ude.Network

    def __call__(self, t, y, args):
        return args - self.drag * y + self.extra(y)


def ripple(y):
    return 0.3 * np.sin(10 * y)


def fit(extra, **options):
    ts, pushes = np.linspace(0, 3, 600), np.linspace(1.5, 2.6, 12) * np.resize([1, -1], 12)
    ys = [
        solve_ivp(lambda _, y, u=u: u - y + extra(y), (0, 3), [-u / 2], t_eval=ts, rtol=1e-9).y.T
        for u in pushes
    ]
    noisy = ys + 0.002 * np.random.default_rng(0).normal(size=np.shape(ys)) * (ts > 0)[:, None]
    model = Dragged(ude.Parameter(0.5, min=0), ude.Network(1))
    return ude.fit(model, ude.Dataset(ts, noisy), args=pushes, **options)


def is_narrow(result):
    return any(note.startswith("Narrow units") for note in result.summary["notes"])


def test_units_turn_on_where_the_inputs_are():
    inputs = np.random.default_rng(0).exponential(size=(100_000, 1))
    network = tile(ude.Network(1, hidden=[8]), inputs, np.random.default_rng(0))
    slopes, shares = network.weights[0][:, 0], (np.arange(8) + 0.5) / 8
    np.testing.assert_allclose(-network.biases[0] / slopes, -np.log1p(-shares), rtol=0.03)
    assert (np.diff(slopes) < 0).all()


def test_an_input_that_never_moves_gives_finite_units():
    network = tile(ude.Network(2), np.zeros((10, 2)), np.random.default_rng(0))
    assert np.isfinite(network.weights[0]).all() and np.isfinite(network.biases[0]).all()


@pytest.fixture(scope="module")
def rippled():
    return fit(ripple)


@pytest.mark.slow
def test_a_ripple_is_learned_by_narrow_units(rippled):
    ys = np.linspace(-1.5, 1.5, 200)
    rates = jax.vmap(lambda y: rippled.model(0, y[None], 0.0)[0])(ys)
    assert np.sqrt(np.mean((rates + ys - ripple(ys)) ** 2)) < 0.01
    assert is_narrow(rippled)


@pytest.mark.slow
def test_they_are_not_tried_where_only_noise_is_left(rippled):
    smooth = fit(lambda y: 0.3 * np.sin(y))
    starts = [set(r.history["stage"][lambda s: s.str.match("start ")]) for r in (smooth, rippled)]
    assert starts == [{"start 1"}, {"start 1", "start 2"}] and not is_narrow(smooth)


@pytest.mark.slow
def test_a_fit_cut_off_in_the_narrow_start_resumes_to_the_last_bit(rippled):
    def cut(line):
        if (line.stage, line.step) == ("start 2", 2):
            raise KeyboardInterrupt

    with recording(journal := Journal()), pytest.raises(KeyboardInterrupt):
        fit(ripple, progress=cut)
    with recording(Journal(journal.entries(), journal.history)):
        resumed = fit(ripple)
    assert eqx.tree_equal(resumed.model, rippled.model)
    assert resumed.summary["train"] == rippled.summary["train"]
