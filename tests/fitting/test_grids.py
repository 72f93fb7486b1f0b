"""States that are arrays, as the method of lines makes them."""

import runpy
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ude


class Mixing(eqx.Module):
    rate: ude.Parameter

    def __call__(self, t, u, args):
        return self.rate * (jnp.roll(u, 1, axis=0) - u)


class Pointwise(eqx.Module):
    net: ude.Network

    def __call__(self, t, u, args):
        return jax.vmap(self.net)(u)[:, 0]


def test_each_trajectory_may_start_from_its_own_grid():
    starts, ts = np.random.default_rng(0).normal(size=(3, 1, 2, 2)), np.linspace(0, 1, 4)
    mean = starts.mean(axis=2, keepdims=True)
    grids = mean + (starts - mean) * np.exp(-2 * 0.7 * ts)[:, None, None]
    problem = ude.Problem(Mixing(ude.Parameter(0.7)), ude.Dataset(ts, grids), y0=starts[:, 0])
    loss = jax.jit(problem.loss)
    assert loss(problem.start) < 1e-7 < 1e-3 < loss(problem.start + 0.2)


@pytest.mark.slow
def test_points_that_hardly_move_do_not_cripple_a_network():
    ts, start = np.linspace(0, 3, 13), np.r_[1e-12, 1e-9, np.linspace(0.05, 0.9, 8)]
    data = ude.Dataset(ts, 1 / (1 + (1 / start - 1) * np.exp(-ts[:, None])))
    net = ude.fit(Pointwise(ude.Network(1, hidden=[4])), data, loss="squares", starts=1).model.net
    u = np.linspace(0, 0.9, 10)
    np.testing.assert_allclose(jax.vmap(net)(u)[:, 0], u * (1 - u), atol=2e-3)


@pytest.mark.slow
def test_the_fisher_kpp_example_learns_its_reaction_and_its_stencil():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fisher_kpp.py"))
    error, stencil = example["main"]()
    assert error < 0.02
    np.testing.assert_allclose(stencil, [1, -2, 1], rtol=0.01)
