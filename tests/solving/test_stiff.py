import json
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import ude
from ude.kernel import runtime

pytestmark = pytest.mark.usefixtures("x64")
PROBLEMS = runpy.run_path(str(Path(__file__).parents[2] / "scripts/benchmarks/stiff_problems.py"))[
    "PROBLEMS"
]


def in_tolerances(actual, expected, rtol, atol):
    return np.max(np.abs(actual - expected) / (atol + rtol * np.abs(expected)))


@pytest.mark.parametrize("name", PROBLEMS)
def test_published_end_states_with_no_method_named(name, shared_data):
    case = json.loads((shared_data / "ivp_test_set/reference.json").read_text())[name]
    y0, expected = np.array(case["y0"], float), np.array(case["y_t1"])
    for rtol in (1e-4, 1e-6, 1e-8):
        atol = rtol * np.abs(expected).min()
        sol = ude.solve(
            lambda t, y, _: PROBLEMS[name](jnp, y),
            y0,
            [case["t0"], case["t1"]],
            rtol=rtol,
            atol=atol,
            verify=name == "PLEI",  # its close encounters magnify each step's error
        )
        assert (sol.engine, sol.method) == ("fused", "tsit5" if name == "PLEI" else "rodas5p")
        assert in_tolerances(sol.ys[-1], expected, rtol, atol) < 1


def test_verify_holds_a_whole_orbit_to_the_tolerance_and_owns_up_to_chaos():
    def kepler(t, y, mass):
        return jnp.concatenate([y[2:], -mass * y[:2] / jnp.sum(y[:2] ** 2) ** 1.5])

    start = np.array([0.1, 0, 0, np.sqrt(19)])  # an eccentricity of 0.9, and a period of 2 pi

    def end(mass, verify, turns=3):
        options = {"rtol": 1e-5, "atol": 1e-5, "method": "tsit5", "verify": verify}
        return ude.solve(kepler, start, [0, 2 * np.pi * turns], mass, **options).ys[-1]

    ys, slopes = jax.jvp(lambda mass: end(mass, True), (1.0,), (1.0,))
    assert in_tolerances(ys, start, 1e-5, 1e-5) < 1
    assert in_tolerances(end(1.0, False), start, 1e-5, 1e-5) > 100
    # The period is 2 pi mass (2 mass / r - v^2)^(-3/2), so it changes by -29 times itself.
    assert slopes[1] == pytest.approx(29 * 6 * np.pi * start[3], rel=1e-4)

    def lorenz(t, u, _):
        x, y, z = u
        return jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])

    sol = ude.solve_ensemble(lorenz, np.ones((2, 3)), [[0, 1], [0, 100]], verify=True)
    assert list(sol.status) == [ude.Status.OK, ude.Status.INACCURATE]
    assert np.isnan(sol.ys[1]).all()


def relaxation(t, y, rate):
    return -rate * (y - jnp.cos(t)) - jnp.sin(t)  # y = cos t + (y0 - 1) exp(-rate t)


@pytest.mark.promise("diffrax")
def test_only_the_stiff_trajectories_change_method(engine):
    rates, ts = np.array([0.5, 1e6, 2.0, 1e4]), np.linspace(0, 5, 6)
    sol = ude.solve_ensemble(relaxation, np.full(4, 2.0), ts, rates, engine=engine)
    np.testing.assert_allclose(sol.ys, np.cos(ts) + np.exp(-rates[:, None] * ts), atol=1e-5)
    np.testing.assert_array_equal(sol.stiff, rates > 10)
    assert sol.method == {"fused": "tsit5+rodas5p", "diffrax": "tsit5+kvaerno5"}[engine]
    assert sol.steps.max() < 1000


@pytest.mark.parametrize("engine", ["fused", pytest.param("diffrax", marks=pytest.mark.slow)])
def test_gradients_of_a_partly_stiff_ensemble(engine):
    rates, ts = np.array([0.5, 1e6, 2.0, 1e4]), np.array([0, 1e-4, 5])

    def total(scale):
        def model(t, y, rate):
            return relaxation(t, y, scale * rate)

        return ude.solve_ensemble(
            model, np.full(4, 2.0), ts, rates, rtol=1e-8, engine=engine
        ).ys.sum()

    expected = np.sum(-rates[:, None] * ts * np.exp(-rates[:, None] * ts))
    assert jax.grad(total)(1.0) == pytest.approx(expected, rel=1e-5)
    assert jax.jacfwd(total)(1.0) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_rosenbrock_pivots_and_differentiates_a_larger_system(assert_close):
    rng = np.random.default_rng(0)
    matrix = np.triu(rng.normal(size=(9, 9)) * 300, 1).T - np.diag(np.logspace(2, 0, 9))
    y0, ts, weights = rng.normal(size=9), np.array([0, 0.5, 1]), rng.normal(size=(3, 9))

    def model(t, y, c):
        return matrix @ y * 1e-1 - c * jnp.tanh(y) * jnp.cos(t)

    def solve(y0, c, **options):
        return ude.solve(model, y0, ts, c, method="rodas5p", **options).ys

    rate = jax.jit(model)
    expected = solve_ivp(rate, (0, 1), y0, "DOP853", ts, args=(2.0,), rtol=1e-11, atol=1e-11).y.T
    assert_close(solve(y0, 2.0, rtol=1e-9), expected, 1e-7)

    def loss(c):
        return jnp.sum(weights * solve(y0 * c, c, dt=0.25))

    difference = float(loss(2 + 1e-6) - loss(2 - 1e-6)) / 2e-6
    assert jax.grad(loss)(2.0) == pytest.approx(difference, rel=1e-6)
    assert jax.jacfwd(loss)(2.0) == pytest.approx(difference, rel=1e-6)


def test_the_stiff_method_of_the_diffrax_engine_is_compiled_only_at_need():
    def end(k, method=None):
        return ude.solve(
            lambda t, y, k: -k * y, np.ones(2), [0, 1], k, engine="diffrax", method=method
        ).ys

    def factors(method):
        return "triangular" in str(
            jax.jit(end, static_argnums=1).lower(1.0, method).as_text(debug_info=True)
        )

    assert factors("kvaerno5") and not factors(None)


def test_the_stiff_kernel_is_begun_early_only_once_a_solve_has_needed_it(monkeypatch):
    early, register = [], runtime.register_lazily
    monkeypatch.setattr(runtime, "register_lazily", lambda *a: early.append(a[3]) or register(*a))

    def end(k):
        sol = ude.solve(lambda t, y, k: k * (jnp.arctan(t) ** 3 - y), 0.0, [0, 9], k)
        return sol.ys[-1]

    end(1.0), jax.jvp(end, (1.0,), (1.0,))
    assert early and not any(early)
    end(1e6)
    slope = jax.grad(end)(1e6)
    assert early[-1]
    # The state lags behind its target by that one's slope over k.
    np.testing.assert_allclose(slope, 3 * np.arctan(9) ** 2 / 82 / 1e12, rtol=1e-2)


@pytest.mark.slow
@pytest.mark.promise
def test_a_stiff_member_of_a_spectral_model_takes_every_type_of_array_along():
    """A wave travels, and fades at each member's own rate. A term draws from a key."""
    x, waves = np.arange(8) * np.pi / 4, np.arange(5)
    key, mask, half = jax.random.key(0), np.arange(5) < 4, jnp.ones((), jnp.bfloat16) / 2
    fast = np.array([1.0, 1e6])

    def ends(speed):
        def rates(t, y, k):
            factors = mask * (speed * waves - k * (waves > 1))
            draw = jax.random.uniform(jax.random.fold_in(key, (t < -1).astype(int)))
            return jnp.fft.irfft(factors * jnp.fft.rfft(y)) + half * draw

        sol = ude.solve_ensemble(rates, np.tile(np.cos(x) + np.cos(2 * x), (2, 1)), [0, 1], fast)
        return sol.ys[1, 1, 1], sol

    with pytest.warns(ude.UdeWarning):
        (end, sol), slope = jax.value_and_grad(ends, has_aux=True)(0.7j)
    wave = np.exp(1j * (x[1] + 0.7))
    assert list(sol.stiff) == [False, True]
    drift = jax.random.uniform(jax.random.fold_in(key, 0)) / 2
    np.testing.assert_allclose([end, slope], [wave.real + drift, wave], 1e-4)
