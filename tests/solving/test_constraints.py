"""Mass matrices and algebraic constraints. The references are SciPy's solves of equivalent ODEs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.optimize import brentq

import ude

pytestmark = pytest.mark.usefixtures("x64")
TIGHT = {"rtol": 1e-12, "atol": 1e-14}


def check(solved, exact, point, tolerance=1e-6):
    way = np.cos(np.arange(len(point))) * point
    slope = (exact(point + 1e-5 * way) - exact(point - 1e-5 * way)) / 2e-5
    values, tangent = jax.jit(lambda p: jax.jvp(solved, (p,), (way,)))(point)
    np.testing.assert_allclose(values, exact(point), rtol=tolerance, atol=1e-13)
    np.testing.assert_allclose(tangent, slope, rtol=30 * tolerance, atol=3e-8 * abs(slope).max())
    gradient = jax.jit(jax.grad(lambda p: jnp.sum(solved(p) ** 2)))(point)
    assert gradient @ way == pytest.approx(2 * np.vdot(values, slope), 30 * tolerance)


@pytest.mark.promise("diffrax")
def test_robertson_with_its_conservation_law(engine):
    ts = np.array([0, 1e-3, 1, 1e2, 1e5])

    def rates(t, y, k):
        slow, fast = k[0] * y[0] - k[1] * y[1] * y[2], k[2] * y[1] ** 2
        return [-slow, slow - fast, fast]

    def solved(k):
        def model(t, y, k):
            return jnp.stack([*rates(t, y, k)[:2], y.sum() - 1])

        guess = np.array([1, 0, 0.3])
        return ude.solve(model, guess, ts, k, mass=[1, 1, 0], rtol=1e-8, engine=engine).ys

    def exact(k):
        return solve_ivp(
            rates, ts[[0, -1]], [1, 0, 0], "LSODA", ts, args=(k,), rtol=1e-12, atol=1e-18
        ).y.T

    check(solved, exact, np.array([0.04, 1e4, 3e7]), 3e-6)


def root(y, c):
    return brentq(lambda z: z**3 + c * z - y, -99, 99, xtol=1e-15)


@pytest.mark.slow("diffrax")
@pytest.mark.promise("fused-event", "diffrax-dose")
@pytest.mark.parametrize("jump", ["dose", "event"])
def test_a_state_is_made_consistent_at_the_start_and_after_a_jump(jump, engine):
    def solved(p):
        c, y0, amount, time = p

        def model(t, y, _):
            return jnp.stack([-y[1], y[1] ** 3 + c * y[1] - y[0]])

        kick = jnp.stack([amount, 0])
        given = {"doses": ude.Doses(time[None], kick[None])}
        if jump == "event":
            given = {"events": ude.Event(lambda t, y, _: y[1] - time, lambda t, y, _: y + kick)}
        options = {"mass": [1, 0], "rtol": 1e-9, "engine": engine}
        return ude.solve(model, jnp.stack([y0, -40.0]), [0, 2], **given, **options).ys

    def exact(p):
        c, y0, amount, time = p

        def rate(t, y):
            return [-root(y[0], c)]

        def reached(t, y):
            return t - time if jump == "dose" else root(y[0], c) - time

        reached.terminal = True
        first = solve_ivp(rate, (0, 2), [y0], "DOP853", events=reached, **TIGHT)
        end = solve_ivp(rate, (first.t[-1], 2), first.y[:, -1] + amount, "DOP853", **TIGHT).y[0, -1]
        return np.array([[y, root(y, c)] for y in (y0, end)])

    check(solved, exact, np.array([0.7, 2.0, 30.0, 0.8]))


@pytest.mark.promise
@pytest.mark.parametrize("singular", [False, True])
def test_a_full_mass_matrix(singular):
    """A linear system, seen through a change of variables and of equations."""
    rng = np.random.default_rng(0)
    left, right, matrix = rng.normal(size=(3, 3, 3))
    matrix, kept = matrix - 3 * np.eye(3), np.array([1, 1, not singular])
    mass, y0, ts = left @ np.diag(kept) @ right, np.array([1.0, 2, 3]), np.array([0, 0.5, 1])

    def solved(p):
        return ude.solve(
            lambda t, y, _: left @ (p * matrix) @ right @ y, y0, ts, mass=mass, rtol=1e-9
        ).ys

    def exact(p):
        a, x0 = p * matrix, right @ y0
        lift = np.vstack([np.eye(2), -a[2, :2] / a[2, 2]]) if singular else np.eye(3)
        size = lift.shape[1]
        return np.array(
            [np.linalg.solve(right, lift @ expm(t * a[:size] @ lift) @ x0[:size]) for t in ts]
        )

    check(solved, exact, np.array([0.9, 1.1, 1.3]))


def test_a_higher_index_and_other_faults_are_refused():
    def pendulum(t, y, _):
        x, z, u, v, force = y
        return jnp.stack([u, v, -force * x, -force * z - 9.8, x**2 + z**2 - 1])

    y0 = np.array([1.0, 0, 0, 0, 0])
    with pytest.raises(ude.InputError, match="index above 1: the constraint in row 4"):
        jax.jit(lambda y0: ude.solve(pendulum, y0, [0, 1], mass=[1, 1, 1, 1, 0]))(y0)
    with pytest.raises(ude.InputError, match="a square of side 5"):
        ude.solve(pendulum, y0, [0, 1], mass=[1, 0])
    with pytest.raises(ude.InputError, match="tsit5 cannot keep to constraints"):
        ude.solve(lambda t, y, _: -y, y0, [0, 1], mass=[1, 1, 1, 1, 0], method="tsit5")


def test_a_constraint_with_no_solution_fails_and_one_with_a_flat_guess_does_not():
    def model(t, y, level):
        return jnp.stack([-y[1], y[1] ** 2 - level])

    sol = ude.solve_ensemble(model, np.zeros((2, 2)), [0, 1], np.array([4.0, -1]), mass=[1, 0])
    assert list(sol.status) == [ude.Status.OK, ude.Status.NOT_FINITE]
    np.testing.assert_allclose(abs(sol.ys[0, 1]), 2)
