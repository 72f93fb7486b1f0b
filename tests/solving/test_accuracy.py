"""Both engines against SciPy, closed forms and published values."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sympy
from scipy.integrate import solve_ivp
from scipy.linalg import block_diag

import ude

pytestmark = pytest.mark.usefixtures("x64")
TIGHT = {"rtol": 1e-11, "atol": 1e-13, "method": "tsit5"}


def reference(rates, states, constants, y0, c, ts):
    """The states from SciPy, and their Jacobian in (y0, c) from the sensitivity equations."""
    t, n, f = sympy.Symbol("t"), len(states), sympy.Matrix(rates)
    parts = sympy.lambdify([t, states, constants], [f, f.jacobian([*states, *constants])])

    def augmented(time, z):
        value, jacobian = parts(time, z[:n], c)
        slopes = jacobian[:, :n] @ z[n:].reshape(n, -1)
        slopes[:, n:] += jacobian[:, n:]
        return np.append(value, slopes)

    z0 = np.append(y0, np.eye(n, n + len(c)))
    zs = solve_ivp(augmented, (ts[0], ts[-1]), z0, "DOP853", ts, rtol=1e-12, atol=1e-14).y.T
    return zs[:, :n], zs[:, n:].reshape(len(ts), n, -1)


def check_systems(systems, ts, engine, assert_close):
    """Solves independent systems side by side, each from each of its starts."""
    functions = [sympy.lambdify([sympy.Symbol("t"), x, c], f, "jax") for f, x, c, *_ in systems]
    y_ends, c_ends = (np.cumsum([len(s[i]) for s in systems]) for i in (1, 2))

    def model(t, y, c):
        parts = zip(functions, jnp.split(y, y_ends[:-1]), jnp.split(c, c_ends[:-1]), strict=True)
        return jnp.stack([rate for f, y, c in parts for rate in f(t, y, c)])

    y0s = np.concatenate([np.array(s[3], float) for s in systems], axis=1)
    cs = np.tile(np.concatenate([s[4] for s in systems]), (len(y0s), 1))
    ys, pull = jax.vjp(
        lambda y0s, cs: ude.solve_ensemble(model, y0s, ts, cs, engine=engine, **TIGHT).ys, y0s, cs
    )
    weights = np.random.default_rng(0).normal(size=ys.shape)
    d_y0s, d_cs = pull(weights)
    for row in range(len(y0s)):
        cuts = [np.split(x[row], y_ends[:-1], -1) for x in (ys, weights, d_y0s)]
        for s, y, w, d_y0, d_c in zip(
            systems, *cuts, np.split(d_cs[row], c_ends[:-1]), strict=True
        ):
            expected, jacobian = reference(*s[:3], s[3][row], s[4], ts)
            assert_close(y, expected, 1e-7)
            assert_close(np.append(d_y0, d_c), np.einsum("td,tdp->p", w, jacobian), 1e-6)


def odebench(shared_data):
    for entry in json.loads((shared_data / "odebench/odebench.json").read_text()):
        rates = [sympy.sympify(part.replace("^", "**")) for part in entry["eq"].split("|")]
        rates = [f.replace(sympy.cot, lambda x: sympy.cos(x) / sympy.sin(x)) for f in rates]
        states = sympy.symbols(f"x_:{entry['dim']}")
        constants = sympy.symbols(f"c_:{len(entry['consts'][0])}")
        yield rates, states, constants, entry["init"], np.array(entry["consts"][0], float)


@pytest.mark.slow("diffrax", "fused")
def test_odebench_as_one_system(engine, shared_data, assert_close):
    systems = list(odebench(shared_data))
    assert len(systems) == 32
    check_systems(systems, np.linspace(0, 2, 9), engine, assert_close)


@pytest.mark.slow
@pytest.mark.parametrize("index", range(32))
def test_odebench_one_by_one(index, engine, shared_data, assert_close):
    check_systems(
        [list(odebench(shared_data))[index]], np.linspace(0, 10, 21), engine, assert_close
    )


def random_system(seed):
    rng = np.random.default_rng(seed)
    states, constants = sympy.symbols(f"x_:{rng.integers(1, 4)}"), sympy.symbols("c_:3")
    unary = [
        sympy.sin,
        sympy.cos,
        sympy.tanh,
        sympy.atan,
        lambda x: sympy.exp(-(x**2)),
        lambda x: sympy.log(1 + x**2),
        lambda x: sympy.sqrt(2 + sympy.sin(x)),
        lambda x: (1 + x**2) ** -constants[0],
    ]
    binary = [sympy.Add, sympy.Mul, lambda a, b: a - b, lambda a, b: a / (1 + b**2)]

    def grow(depth):
        if depth == 0:
            return rng.choice([*states, *states, *constants, sympy.Symbol("t")])
        if rng.random() < 0.4:
            return rng.choice(unary)(grow(depth - 1))
        return rng.choice(binary)(grow(depth - 1), grow(depth - 1))

    rates = [sympy.tanh(grow(3)) - rng.choice(constants) * x for x in states]
    return rates, states, constants, rng.normal(size=(2, len(states))), rng.uniform(0.3, 2, 3)


@pytest.mark.slow("diffrax-0", "fused-0")
@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (6, 12, 18))]
)
def test_random_right_hand_sides(first, engine, assert_close):
    systems = [random_system(seed) for seed in range(first, first + 6)]
    check_systems(systems, np.array([0, 0.4, 1.1, 3]), engine, assert_close)


@pytest.mark.parametrize(
    ("engine", "method", "order", "dt"),
    [
        ("fused", "tsit5", 5, 1 / 32),
        ("fused", "rodas5p", 5, 1 / 32),
        ("fused", "dopri8", 8, 1 / 8),
        ("diffrax", "tsit5", 5, 1 / 32),
    ],
)
def test_convergence_order(engine, method, order, dt):
    def model(t, y, _):  # y = 1 / (2 - sin 3t)
        return 3 * jnp.cos(3 * t) * y * y

    ts = np.arange(5.0)
    errors = []
    for step in (dt, dt / 2):
        sol = ude.solve(model, 0.5, ts, dt=step, method=method, engine=engine)
        assert sol.steps == 4 / step
        errors.append(np.max(np.abs(sol.ys - 1 / (2 - np.sin(3 * ts)))))
    # These methods have tiny leading error terms, so the next order can still show.
    assert order - 0.5 < np.log2(errors[0] / errors[1]) < order + 1.1


@pytest.mark.parametrize("method", ["tsit5", "dopri8", "rodas5p"])
def test_the_error_follows_the_tolerance(method):
    ts = np.linspace(0, 6, 14)
    rotation = block_diag([[0, 1], [-1, 0]], [[0, 3], [-3, 0]])
    exact = np.stack([np.cos(ts), -np.sin(ts), np.cos(3 * ts), -np.sin(3 * ts)], axis=1)
    for rtol in (1e-4, 1e-7, 1e-10):
        sol = ude.solve(
            lambda t, y, _: rotation @ y, exact[0], ts, rtol=rtol, atol=rtol, method=method
        )
        assert np.max(np.abs(sol.ys - exact)) < 10 * rtol
