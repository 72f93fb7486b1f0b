"""Kernels whose threads work as a team: tiles on tensor cores, and fields. They run on a GPU if
there is one, and else on an emulated one. The diffrax engine in float64 is the reference."""

import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulated_gpu import emulated_gpu
from field_models import FIELDS, mlp

import ude
from ude.kernel import engine, geometry

ON_GPU = jax.default_backend() == "gpu"
TS = np.array([0.0, 0.13, 0.3])


def neural(p, t, u):
    return jnp.roll(u, 1) - u + 3 * p(2 * u)


def sliced(p, t, u):
    """A part of a matrix, and one that is used twice."""
    hidden = jnp.tanh(p["w"][:, :9] @ u + t)
    return (jnp.tanh(hidden @ p["v"]) @ p["v"].T)[:9] - u[::-1]


def matrices():
    rng = np.random.default_rng(1)
    return {"w": rng.normal(0, 0.3, (24, 11)), "v": rng.normal(0, 0.3, (24, 40))}


def gated(p, t, u):
    """Its derivative needs a layer's input as well as its output."""
    first, second, last = p.layers
    return last(jnp.tanh(second(jax.nn.silu(first(u))))) - u


def flow(p, t, u):
    """Each layer takes three vectors."""
    return jnp.append(p(u[:2]), -jnp.trace(jax.jacfwd(p)(u[:2])))


def bent(p, t, u):
    return p(u) - u


CASES = {
    "two states": (neural, lambda: mlp(2, 2, 40, depth=2), (2,)),
    "tiles": (neural, lambda: mlp(11, 11, 50, depth=2), (11,)),
    "wide": (neural, lambda: mlp(32, 32, 250, depth=2), (32,)),
    "gated": (gated, lambda: mlp(9, 9, 40, depth=2), (9,)),
    "flow": (flow, lambda: mlp(2, 2, 24, depth=2), (3,)),
    "sliced": (sliced, matrices, (9,)),
    "relu": (bent, lambda: eqx.nn.MLP(3, 3, 24, 2, key=jax.random.key(2)), (3,)),
    **FIELDS,
}


@pytest.fixture
def targets(monkeypatch):
    found, write = [], engine.kernel_source
    monkeypatch.setattr(engine, "kernel_source", lambda *a: found.append(a[2]) or write(*a))
    engine._kernels.cache_clear()
    return found


def on_a_gpu(**which):
    return contextlib.nullcontext() if ON_GPU else emulated_gpu(**which)


def results(name, n, dtype, **options):
    """The states, a gradient and a tangent. Each trajectory has its own pace."""
    rate, make, shape = CASES[name]
    rng = np.random.default_rng(0)
    with jax.enable_x64(False):
        arrays, rest = eqx.partition(make(), eqx.is_array)
    point = (arrays, rng.uniform(0.2, 1, (n, *shape)), rng.uniform(0.5, 2, n))
    point = jax.tree.map(lambda x: jnp.asarray(np.float32(x), dtype), point)

    def solved(arrays, y0s, paces):
        model = eqx.combine(arrays, rest)
        return ude.solve_ensemble(
            lambda t, y, k: k * rate(model, t, y), y0s, TS, paces, **options
        ).ys

    def run(*point):
        ys, pull = jax.vjp(solved, *point)
        return ys, pull(jnp.cos(ys)), jax.jvp(solved, point, point)[1]

    with jax.enable_x64(dtype == np.float64):
        return jax.device_get(jax.jit(run)(*point))


def exact(name, n, **options):
    with jax.default_device(jax.devices("cpu")[0]):
        return results(name, n, np.float64, engine="diffrax", method="tsit5", **options)


@pytest.mark.slow(*(name for name in CASES if name != "tiles"))
@pytest.mark.promise("flow", "relu", "sliced", "lorenz96", "heated rod")
@pytest.mark.parametrize("name", CASES)
def test_values_and_both_derivatives(name, x64, targets, assert_close):
    n = 301 if ON_GPU else 2 if name in FIELDS or name == "wide" else 19
    options = {"engine": "fused", "method": "tsit5", "rtol": 1e-7, "atol": 1e-9}
    with on_a_gpu():
        found = results(name, n, np.float64, **options)
        if ON_GPU:
            assert_close(found, results(name, n, np.float64, **options), 0)
    assert all(target.exchange for target in targets)
    assert {target.tiled for target in targets} == {name not in FIELDS or name == "dense"}
    assert_close(found, exact(name, n, rtol=1e-9, atol=1e-11), 1e-5)


@pytest.mark.slow
@pytest.mark.promise
def test_split_products_have_the_precision_of_float32(x64, assert_close):
    """TensorFloat-32 alone would be wrong by 1e-4 or more. The steps outnumber the tape's."""
    n, dt = (301, 1e-3) if ON_GPU else (9, 0.1)
    with on_a_gpu():
        found = results("tiles", n, np.float32, engine="fused", method="tsit5", dt=dt)
    assert_close(found, exact("tiles", n, dt=dt), 3e-6)


@pytest.mark.slow
@pytest.mark.promise
def test_steps_past_the_room_for_memos_work_them_out_again(x64, monkeypatch, assert_close):
    sources, write = [], engine.kernel_source
    monkeypatch.setattr(
        engine, "kernel_source", lambda *a: sources.append(write(*a)) or sources[-1]
    )
    monkeypatch.setattr(geometry, "_REMEMBERED_STEPS", 1)
    engine._kernels.cache_clear()
    with on_a_gpu():
        found = results("gated", 5, np.float32, engine="fused", method="tsit5", dt=0.06)
    assert any("(memo + " in source for source in sources)
    assert_close(found, exact("gated", 5, dt=0.06), 3e-6)


@pytest.mark.promise
def test_a_sparse_stiff_kernel_gets_past_the_noise_on_nodal_lines(x64, targets):
    """Unlike the CPU's, its sums are not exact."""
    x = np.arange(8) * np.pi / 4
    wave, rate = np.sin(3 * x)[:, None] * np.cos(2 * x), 2 * np.cos([3 * x[1], 2 * x[1]]).sum() - 4

    def heat(t, u, _):
        return sum(jnp.roll(u, k, axis) for k in (1, -1) for axis in (0, 1)) - 4 * u

    with on_a_gpu():
        sol = ude.solve(heat, wave, [0, 1], engine="fused", method="rodas5p", max_steps=500)
    assert [target.sparse for target in targets] == [True]
    np.testing.assert_allclose(sol.ys[1], wave * np.exp(rate), atol=1e-7)
