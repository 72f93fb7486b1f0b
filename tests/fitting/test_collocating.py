import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import ude


class Spring(eqx.Module):
    p: ude.Parameter

    def __call__(self, t, y, third):
        return jnp.stack([y[1], self.p[2] * third[1]["u"] - self.p[0] * y[0] - self.p[1] * y[1]])


class Lorenz(eqx.Module):
    p: ude.Parameter

    def __call__(self, t, y, args):
        return jnp.stack(lorenz(y, self.p))


def lorenz(y, p):
    return [p[0] * (y[1] - y[0]), y[0] * (p[1] - y[2]) - y[1], y[0] * y[1] - p[2] * y[2]]


@pytest.mark.slow
def test_the_stage_alone_finds_a_driven_oscillator_from_its_position():
    truth, ts = np.array([9.0, 0.2, 4.0]), np.linspace(0, 30, 301)

    def position(y0):
        """A force is switched on at t = 10, and a kick of 5 comes at t = 20."""
        parts, y = [], np.array(y0)
        for start, force, kick in [(0, 0, 0), (10, truth[2], 0), (20, truth[2], 5)]:
            ys = solve_ivp(
                lambda _, y, force=force: [y[1], force - truth[0] * y[0] - truth[1] * y[1]],
                (start, start + 10),
                y + np.array([0, kick]),
                t_eval=np.linspace(start, start + 10, 101),
                rtol=1e-9,
            ).y
            parts, y = [*parts, ys[0, :-1]], ys[:, -1]
        return np.r_[np.concatenate(parts), y[0]][:, None]

    data = ude.Dataset(
        ts,
        [position([2.0, 3.0]), position([-1.0, 3.0])],
        inputs={"u": ude.Input([0, 10, 30], [0.0, 1.0, 1.0])},
        doses={1: ude.Doses([20.0], np.array([5.0]))},
    )
    result = ude.fit(
        Spring(ude.Parameter(truth * [100, 30, 0.01], min=0)),
        data,
        y0=[ude.Parameter(1.0, per="id"), ude.Parameter(1.0)],
        states=["x", "v"],
        observe=lambda t, y, args: y[:1],
        collocation=True,
        steps=0,
        finish="none",
    )
    np.testing.assert_allclose(result.model.p, truth, rtol=0.01)
    initial = result.summary["initial"]
    np.testing.assert_allclose([*initial["x"].values(), initial["v"]], [2, -1, 3], rtol=0.01)


@pytest.mark.slow
def test_it_rescues_a_chaotic_record_from_guesses_wrong_250_fold():
    truth, ts, rng = np.array([10, 28, 8 / 3]), np.linspace(0, 20, 400), np.random.default_rng(1)
    ys = solve_ivp(lambda _, y: lorenz(y, truth), (0, 20), [-8, 7, 27], "DOP853", ts, rtol=1e-9).y.T
    data = ude.Dataset(ts, ys + 0.05 * ys.std(axis=0) * rng.normal(size=ys.shape))
    model = Lorenz(ude.Parameter(truth * [250, 350, 250], min=0))
    np.testing.assert_allclose(
        ude.fit(model, data, y0=ude.Parameter(np.ones(3))).model.p, truth, rtol=0.02
    )
