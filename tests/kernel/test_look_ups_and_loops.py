"""Small matrices, long tables and loops run fused, and give JAX's own values and derivatives."""

import contextlib

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
import pytest
from emulated_gpu import emulated_gpu
from jax import lax
from jax.scipy import linalg

import ude

RNG = np.random.default_rng(0)
KNOTS = np.sort(RNG.uniform(-2, 2, 300))
MIXING = RNG.normal(size=(4, 4, 4))


def solves(p, x):
    a = MIXING @ x + p["table"][:16].reshape(4, 4)
    inner = a @ a.T + jnp.eye(4)
    factor = jnp.linalg.cholesky(inner)
    return [
        jnp.linalg.solve(a, x),
        jnp.linalg.solve(a[:2, :2], a[2:, 1:]),
        jnp.linalg.inv(a[1:, 1:]),
        jnp.stack([jnp.linalg.det(a), jnp.linalg.det(a[:3, :3]), jnp.linalg.slogdet(inner)[1]]),
        linalg.cho_solve((factor, True), x),
        linalg.solve_triangular(factor.T, x, trans="T"),
        linalg.solve_triangular(factor, x, lower=True, unit_diagonal=True),
    ]


def spectra(p, x):
    a = (MIXING @ x)[:3]
    values, vectors = jnp.linalg.eigh(a @ a.T)
    return [
        values,
        vectors @ (jnp.sqrt(values) * vectors[0]),
        jnp.linalg.pinv(a[:2, :2] + p["table"][0]),
        jnp.linalg.pinv(a[:2]),
        jnp.linalg.svd(a, compute_uv=False),
        jnp.sort(x),
    ]


def tables(p, x):
    i, j = (jnp.floor(9 * v).astype(int) for v in x[:2])
    grid = p["table"].reshape(10, 30)
    return [
        jnp.interp(x[0], KNOTS, p["table"]) * jnp.interp(x[1], KNOTS, p["own"]),
        jnp.interp(x[2], jnp.linspace(-1, 1, 150), jnp.cumsum(p["table"][::2]) ** 2),
        p["table"][::-1][i] * x[3] + p["own"][5:].at[7 * j].get(mode="fill", fill_value=2.0),
        grid[jnp.abs(j) % 10, jnp.abs(i)] * x[0] + grid.T[jnp.abs(i), 2:5] * x[1],
        jnp.asarray(np.arange(100) % 7)[jnp.stack([i, j])] * x[2:],
        jnp.zeros(20).at[jnp.stack([i, j])].add(x[2:]).at[j].max(x[0])[3:6],
    ]


def controls(p, x):
    ys = jnp.stack([p["own"], p["table"]], axis=1)
    cubic = diffrax.CubicInterpolation(KNOTS, diffrax.backward_hermite_coefficients(KNOTS, ys))
    linear = diffrax.LinearInterpolation(jnp.asarray(KNOTS), ys)
    return [cubic.evaluate(x[0] / 2), cubic.derivative(x[1] / 2), linear.evaluate(x[2] / 2)]


def loops(p, x):
    def excess(z, level):
        return z**3 + (1 + p["table"][0] ** 2) * z - level

    def newton(f, z):
        def turn(carry):
            value, slope = jax.value_and_grad(f)(carry[1])
            return carry[0] + 1, carry[1] - value / slope

        return lax.while_loop(lambda c: (c[0] < 50) & (abs(f(c[1])) > 1e-13), turn, (0, z))[1]

    def spread(carry):
        return carry[0] - 1, jnp.tanh(weights.T @ jnp.tanh(weights @ carry[1])) + x

    weights = p["table"][:48].reshape(12, 4) / 3
    rooted = lax.custom_root(lambda z: excess(z, x[1]), 1.0, newton, lambda g, y: y / g(1.0))
    return [
        newton(lambda z: excess(z, x[0]), x[1]),
        rooted,
        optx.root_find(excess, optx.Newton(1e-12, 1e-12), jnp.ones(()), x[3]).value,
        lax.while_loop(lambda c: c[0] > 0, spread, (jnp.ceil(3 * x[2]).astype(int), x))[1],
    ]


def results(function, n, solve):
    """A state that does not move is integrated exactly in one step."""
    rng = np.random.default_rng(1)
    point = rng.normal(size=300), rng.normal(size=(n, 300)), rng.uniform(-1, 1, (n, 4))

    def values(table, own, x):
        return jnp.concatenate([jnp.ravel(v) for v in function({"table": table, "own": own}, x)])

    def ends(table, own, xs):
        if not solve:
            return jax.vmap(values, (None, 0, 0))(table, own, xs)
        size = jax.eval_shape(values, table, own[0], xs[0]).size
        given = np.zeros((n, size)), np.array([0.0, 1.0]), (own, xs)
        options = {"engine": "fused", "method": "euler", "dt": 1.0}
        return ude.solve_ensemble(lambda t, y, a: values(table, *a), *given, **options).ys[:, 1]

    def run(*point):
        found, slope = jax.jvp(ends, point, jax.tree.map(jnp.cos, point))
        transposed = jax.grad if solve or function is not loops else jax.jacfwd
        return found, slope, transposed(lambda x: jnp.sin(ends(*x)).sum())(point)

    return jax.jit(run)(*point)


@pytest.mark.slow("spectra", "controls", "one", "emulated")
@pytest.mark.promise("tables-emulated", "loops-emulated", "controls-many")
@pytest.mark.parametrize("where", ["many", "one", "emulated"])
@pytest.mark.parametrize("function", [solves, spectra, tables, controls, loops])
def test_values_and_both_derivatives(function, where, x64, assert_close):
    n = 1 if where == "one" else 11
    emulate = where == "emulated" and jax.default_backend() == "cpu"
    with emulated_gpu() if emulate else contextlib.nullcontext():
        found = jax.device_get(results(function, n, True))
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(found, results(function, n, False), 1e-9)


def test_a_changed_global_inside_a_root_is_seen():
    settings = {}

    def model(t, y, _):
        def excess(z):
            return settings["slope"] * z - y

        return -lax.custom_root(
            excess, y, lambda f, z: y / settings["slope"], lambda g, x: x / g(1.0)
        )

    for slope in (2.0, 4.0):
        settings["slope"] = slope
        end = jax.value_and_grad(lambda y0: ude.solve(model, y0, [0, 1], engine="fused").ys[1])
        np.testing.assert_allclose(end(1.0), np.exp(-1 / slope), rtol=1e-3)


def test_a_loop_that_never_ends_fails():
    def model(t, y, k):
        return lax.while_loop(lambda z: z < 1, lambda z: 2 * z, k) - y

    sol = ude.solve_ensemble(model, np.ones(2), [0, 1], np.array([0.3, 0.0]), engine="fused")
    assert list(sol.status) == [ude.Status.OK, ude.Status.NOT_FINITE]
    assert sol.ys[0, 1] == pytest.approx(1.2 - 0.2 / np.e, 1e-4)


@pytest.mark.slow("PRNGKey")
@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey], ids=["key", "PRNGKey"])
def test_draws_from_a_fixed_key_are_fused(make):
    def drawn(key):
        mask = jax.random.bernoulli(make(1), 0.7, (5,))
        return jax.random.normal(key, (5,)), mask

    def solved(k):
        def model(t, y, key):
            rates, mask = drawn(key)
            return jnp.where(mask, k * rates * y, 0)

        return ude.solve_ensemble(model, np.ones((3, 5)), [0, 1], keys, engine="fused").ys[:, 1]

    def exact(k):
        rates, mask = jax.vmap(drawn)(keys)
        return jnp.exp(k * rates * mask)

    keys = jax.random.split(make(0), 3)
    np.testing.assert_allclose(solved(0.8), exact(0.8), rtol=1e-3)
    slopes = (jax.grad(lambda k, f=f: f(k).sum())(0.8) for f in (solved, exact))
    np.testing.assert_allclose(*slopes, rtol=1e-3)


def test_the_reason_for_a_fallback_names_the_users_call():
    def model(t, y, key):
        return jax.random.poisson(key, y) - y

    reason = (
        r"random numbers have no fused form, in jax.random.poisson\(key, y\) \(.*loops.py, line"
    )
    with pytest.raises(ude.InputError, match=reason):
        ude.solve(model, np.ones(2), [0, 1], jax.random.PRNGKey(0), engine="fused")
