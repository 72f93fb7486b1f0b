"""States at an equilibrium show no error, yet their derivatives move. Values are closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ude

TS = np.array([0, 0.02, 0.1, 1, 50])


def turnover(t, y, args):
    """The first state rests, while the second is too slow to keep the steps short."""
    supply, rate = args
    return jnp.stack([supply - rate * y[0], -0.01 * y[1]])


def spring(t, y, pull):
    return jnp.stack([y[1], 100 * (pull - y[0])])


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_a_steady_state_has_the_right_derivatives(jacobian, engine, x64):
    def first(supply, start):
        y0 = jnp.stack([start, 1.0])
        return ude.solve(turnover, y0, TS, (supply, 30.0), method="tsit5", engine=engine).ys[:, 0]

    slopes = jax.jit(jacobian(first, (0, 1)))
    for start in (1.0, 1 + 1e-15, 1 + 1e-10):
        by_supply, by_start = slopes(30.0, start)
        np.testing.assert_allclose(30 * by_supply, -np.expm1(-30 * TS), atol=2e-3)
        np.testing.assert_allclose(by_start, np.exp(-30 * TS), atol=2e-3)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_a_spring_at_rest_keeps_its_phase(dtype, engine, x64):
    def end(pull):
        y0 = np.array([1, 0], dtype)
        return ude.solve(spring, y0, [0, 5], pull, method="tsit5", engine=engine).ys[-1, 0]

    assert jax.grad(end)(1.0) == pytest.approx(1 - np.cos(50), abs=2e-3)


@pytest.mark.slow
def test_a_fast_state_at_rest_goes_to_the_stiff_method(engine, x64):
    def end(supply):
        sol = ude.solve(turnover, np.ones(2), TS, (supply, 1e6), engine=engine)
        return sol.ys[-1, 0], sol

    slope, sol = jax.grad(end, has_aux=True)(1e6)
    assert slope == pytest.approx(1e-6, rel=1e-4) and sol.steps < 100


def test_the_limit_ends_when_the_states_move(engine, x64):
    def braked(t, v, args):
        return args[1] - jnp.tanh(1e3 * v)

    push = ude.Input([0, 0.01], [0.0, 2.0])
    sol = ude.solve(braked, 0.0, [0, 100], inputs=push, method="tsit5", engine=engine)
    assert sol.ys[-1] == pytest.approx(99.99, abs=1e-3) and sol.steps < 100
