"""States on a grid, whose kernels keep them as one vector. SciPy and diffrax are the references."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from field_models import FIELDS
from scipy.integrate import solve_ivp

import ude
from ude.kernel import engine
from ude.kernel.fields import _runs

TS = np.array([0.0, 0.13, 0.3])


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def sources(monkeypatch):
    found, write = [], engine.kernel_source
    monkeypatch.setattr(engine, "kernel_source", lambda *a: found.append(write(*a)) or found[-1])
    engine._kernels.cache_clear()
    return found


@pytest.mark.slow("burgers", "heated rod", "particles", "dense")
@pytest.mark.promise("burgers", "heated rod", "particles", "dense")
@pytest.mark.parametrize("name", FIELDS)
def test_values_and_both_derivatives(name, sources):
    rate, make, shape = FIELDS[name]
    arrays, rest = eqx.partition(make(), eqx.is_array)
    rng = np.random.default_rng(0)
    y0s, weights = rng.uniform(0.2, 1, (3, *shape)), rng.normal(size=(3, 3, *shape))
    direction = jax.tree.map(lambda a: rng.normal(size=a.shape), (arrays, y0s))

    def solved(arrays, y0s):
        model = eqx.combine(arrays, rest)
        options = {"rtol": 1e-9, "atol": 1e-11, "method": "tsit5", "engine": "fused"}
        return ude.solve_ensemble(lambda t, y, _: rate(model, t, y), y0s, TS, **options).ys

    flat = jax.jit(lambda a, t, y: rate(eqx.combine(a, rest), t, y.reshape(shape)).ravel())

    def scipy_s(step):
        moved, starts = jax.tree.map(lambda a, d: a + step * d, (arrays, y0s), direction)
        ends = [
            solve_ivp(
                lambda t, y: flat(moved, t, y),
                (0, 0.3),
                y0.ravel(),
                "DOP853",
                TS,
                rtol=1e-12,
                atol=1e-13,
            )
            for y0 in starts
        ]
        return np.array([end.y.T for end in ends]).reshape(weights.shape)

    slope = (scipy_s(1e-5) - scipy_s(-1e-5)) / 2e-5
    ys, tangent = jax.jvp(solved, (arrays, y0s), direction)
    np.testing.assert_allclose(ys, scipy_s(0), atol=1e-7)
    np.testing.assert_allclose(tangent, slope, atol=2e-6 * np.abs(slope).max())
    gradient = jax.grad(lambda *x: jnp.vdot(solved(*x), weights), (0, 1))(arrays, y0s)
    along = sum(jax.tree.leaves(jax.tree.map(jnp.vdot, gradient, direction)))
    assert along == pytest.approx(np.vdot(slope, weights), 1e-5)
    assert len(sources) == 3 and all("#define FIELD 1" in source for source in sources)


def ring(t, u, d):
    return d * (jnp.roll(u, 1) - 2 * u + jnp.roll(u, -1))


def wave(n, k):
    """An eigenvector of the ring, and its rate of decay."""
    return np.cos(2 * np.pi * k * np.arange(n) / n), 4 * np.sin(np.pi * k / n) ** 2


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
def test_twenty_thousand_states_with_a_dose_and_a_rate_for_each_trajectory(dtype):
    (u0, decay), ds = wave(20_003, 2000), np.array([0.5, 2.0], dtype)
    y0s = np.tile(u0, (2, 1)).astype(dtype)

    def total(ds, amount):
        doses = ude.Doses(np.array([0.4]), amount * y0s[:1])
        sol = ude.solve_ensemble(ring, y0s, np.array([0.0, 1.0]), ds, doses=doses, engine="fused")
        return jnp.sum(sol.ys[:, -1] @ y0s[0]) / (u0 @ u0)

    value, (by_rate, by_dose) = jax.value_and_grad(total, (0, 1))(ds, dtype(3))
    whole, late = np.exp(-decay * ds), np.exp(-0.6 * decay * ds)
    assert value == pytest.approx(np.sum(whole + 3 * late), 1e-3)
    assert by_rate == pytest.approx(-decay * (whole + 1.8 * late), 1e-3)
    assert by_dose == pytest.approx(late.sum(), 1e-3)


@pytest.mark.slow
@pytest.mark.promise
def test_a_stiff_member_of_a_large_field_is_handed_over():
    (u0, decay), ds = wave(260, 1), jnp.array([3.0, 3e4])
    y0s, ts = np.tile(1 + u0, (2, 1)), np.array([0.0, 1e-2, 1.0])

    def solved(ds):
        return ude.solve_ensemble(ring, y0s, ts, ds)

    sol = solved(ds)
    assert sol.engine == "fused" and sol.ok.all() and list(sol.stiff) == [False, True]
    left = np.exp(-decay * ds * 1e-2)
    np.testing.assert_allclose(sol.ys[:, 1], 1 + left[:, None] * u0, atol=1e-4)
    for derivative in (jax.grad, jax.jacfwd):
        found = jax.jit(derivative(lambda ds: solved(ds).ys[:, 1, 0].sum()))(ds)
        assert np.array(found) == pytest.approx(np.array(-decay * 1e-2 * left), 1e-2)


def test_a_field_that_blows_up_fails_alone():
    y0s = np.array([[0.1], [1.0]]) * np.linspace(0.5, 1, 300)
    sol = ude.solve_ensemble(lambda t, y, _: y**2, y0s, np.array([0, 0.5, 2]), method="tsit5")
    assert sol.engine == "fused" and list(sol.ok) == [True, False] and np.isnan(sol.ys[1, 2]).all()
    np.testing.assert_allclose(sol.ys[:, 1], y0s / (1 - 0.5 * y0s), 1e-5)


def test_runs_give_back_any_gather():
    rng = np.random.default_rng(0)
    for _ in range(200):
        places = np.flatnonzero(rng.random(40) < rng.choice([0.5, 0.9, 1]))
        elements = np.cumsum(np.repeat(rng.integers(-2, 3, 10), 4))[: len(places)]
        runs = list(_runs(places, elements))
        pairs = [(p + i, e + i * stride) for p, e, length, stride in runs for i in range(length)]
        assert pairs == list(zip(places, elements, strict=True))
    assert len(list(_runs(np.arange(9), np.roll(np.arange(9), 4)))) == 2
