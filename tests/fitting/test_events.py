"""A ball whose gravity and bounce are estimated, against the closed form of its flight."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ude

TS = np.linspace(0, 2.5, 26)


class Ball(eqx.Module):
    gravity: ude.Parameter
    bounce: ude.Parameter

    def __call__(self, t, y, args):
        return jnp.stack([y[1], -self.gravity])

    def rebound(self, t, y, args):
        return jnp.stack([y[0], -self.bounce * y[1]])


def height(t, y, args):
    return y[0]


def flight(gravity, bounce):
    start, heights = np.sqrt(4 / gravity), 2 - gravity * TS**2 / 2
    for speed in gravity * start * bounce ** np.arange(1, 20):
        since = TS - start
        heights = np.where(since > 0, speed * since - gravity * since**2 / 2, heights)
        start += 2 * speed / gravity
    return heights


@pytest.mark.slow("False")
@pytest.mark.parametrize("slope", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_loss_and_its_gradient_pass_through_the_impacts(x64, slope):
    def events(ball):
        return ude.Event(height, ball.rebound, direction="down")

    observed, ball = flight(9.81, 0.8), Ball(ude.Parameter(9.0), ude.Parameter(0.75))
    data = ude.Dataset(TS, observed)
    problem = ude.Problem(ball, data, y0=[2.0, 0.0], observe=height, events=events)

    def exact(z):
        ball = problem.model(z)
        return np.mean((flight(ball.gravity, ball.bounce) - observed) ** 2) / observed.var() / 2

    z = problem.start
    if slope:
        slopes = [(exact(z + step) - exact(z - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
        np.testing.assert_allclose(jax.jit(jax.grad(problem.loss))(z), slopes, rtol=1e-4)
    else:
        assert jax.jit(problem.loss)(z) == pytest.approx(exact(z), rel=1e-6)


@pytest.mark.slow
def test_both_are_found_from_poor_guesses():
    ball = Ball(ude.Parameter(3.0, min=0), ude.Parameter(0.3, min=0, max=1))
    events = [ude.Event(height, ball.rebound, direction="down")]
    data = ude.Dataset(TS, flight(9.81, 0.8))
    result = ude.fit(ball, data, y0=[2.0, 0.0], observe=height, events=events)
    np.testing.assert_allclose([result.model.gravity, result.model.bounce], [9.81, 0.8], 1e-5)
