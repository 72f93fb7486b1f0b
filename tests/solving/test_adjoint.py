"""The diffrax engine's reverse pass, against its forward mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ude
from ude.solving.diffrax import adjoint

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.promise
def test_a_solve_longer_than_the_tape_for_groups_of_weights(monkeypatch):
    for name, value in {"_LONGEST_TAPE": 4, "CHECKPOINTS": 3}.items():
        monkeypatch.setattr(adjoint, name, value)
    rng = np.random.default_rng(0)
    ts = np.sort(rng.uniform(0, 9, (8, 5)), axis=1) * (np.arange(8) > 0)[:, None]

    def states(weights, y0s, amounts, levels):
        def model(t, y, third):
            return jnp.tanh(weights @ y) - y + third[1] * jnp.sin(t)

        forcing = {
            "doses": ude.Doses([0, 2, 2], amounts),
            "inputs": ude.Input([0, 2, 9], levels, "linear"),
        }
        return ude.solve_ensemble(
            model, y0s, ts, t0=0, engine="diffrax", method="tsit5", rtol=1e-8, **forcing
        )

    def run(*point):
        return jax.vmap(lambda *x: states(*x).ys, (0, None, None, None))(*point)

    point, way = ([rng.normal(size=s) for s in [(2, 4, 4), (8, 4), (3, 4), (8, 3)]] for _ in "ab")
    weights = rng.normal(size=(2, 8, 5, 4))
    slopes = jax.jit(lambda *x: jax.vjp(run, *x)[1](weights))(*point)
    forward = np.sum(weights * jax.jit(lambda *x: jax.jvp(run, x, tuple(way))[1])(*point))
    np.testing.assert_allclose(sum(map(np.vdot, slopes, way)), forward, rtol=1e-5)
