"""The generated CUDA compiles anywhere, and on a GPU gives the CPU's results."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ude
from ude.kernel import engine, runtime
from ude.kernel.graph import Unsupported
from ude.kernel.nvrtc import nvrtc
from ude.kernel.target import Gpu

TS = np.linspace(0, 0.5, 6)


def everything(model, y0s, ps, **options):
    weights, rest = eqx.partition(model, eqx.is_array)

    def solve(weights, y0s, ps):
        return ude.solve_ensemble(eqx.combine(weights, rest), y0s, TS, ps, **options).ys

    def run(*point):
        ys, pull = jax.vjp(solve, *point)
        return ys, pull(jnp.cos(ys)), jax.jvp(solve, point, point)[1]

    return jax.jit(run), (weights, y0s, ps)


@pytest.fixture
def compiler(monkeypatch):
    """NVRTC, with solves lowered as for an H100."""
    monkeypatch.setattr(runtime, "obstacle", lambda platform: None)
    monkeypatch.setattr(runtime, "gpu", lambda: Gpu(90, 132))
    try:
        return nvrtc(13)
    except Unsupported as error:
        pytest.skip(str(error))


@pytest.mark.slow("12-2-rodas5p-75", "50-2-tsit5-80")
@pytest.mark.parametrize(
    ("width", "depth", "method", "architecture"),
    [(32, 1, "tsit5", 90), (12, 2, "rodas5p", 75), (50, 2, "tsit5", 80)],
)
def test_the_generated_cuda_compiles(
    width, depth, method, architecture, compiler, lorenz_ude, monkeypatch
):
    sources = set()
    monkeypatch.setattr(runtime, "_kernels", {})
    monkeypatch.setattr(runtime, "register", lambda source, cuda: sources.add(source) or 1)
    monkeypatch.setattr(engine, "_kernels", engine._kernels.__wrapped__)
    function, point = everything(*lorenz_ude(3, width, depth), method=method)
    function.trace(*point).lower(lowering_platforms=("cuda",))
    jax.clear_caches()
    assert len(sources) == 3
    for source in sources:
        image, log = compiler.compile(source, architecture, "--ptxas-options=-v", "--no-cache")
        assert image.startswith(b"\x7fELF")
        # With its probe, the backward kernel fills a thread's registers. Only a few values spill.
        spilt = int(re.search(r"(\d+) bytes spill stores", log)[1])
        assert depth > 1 or spilt <= (64 if "#define BACKWARD 1" in source else 0), log


@pytest.mark.promise
def test_the_cuda_for_switches_events_and_sliding_compiles(compiler, monkeypatch):
    sources, net = [], eqx.nn.MLP(2, 2, 16, 1, key=jax.random.key(0))
    monkeypatch.setattr(
        engine,
        "_kernels",
        lambda tiers: sources.append(engine.kernel_source(*tiers[-1])) or [1] * 2,
    )

    def total(k):
        def model(t, y, k):
            return net(y) - jnp.where(y[0] > 0, k, -k)

        kick = ude.Event(lambda t, y, k: y[1] - k, lambda t, y, k: y / 2)
        options = {"events": kick, "doses": ude.Doses([0.2], np.ones((1, 2))), "method": "tsit5"}
        return ude.solve(model, np.ones(2), TS, k, **options).ys.sum()

    both = jax.jit(lambda k: (jax.value_and_grad(total)(k), jax.jacfwd(total)(k)))
    both.trace(1.0).lower(lowering_platforms=("cuda",))
    jax.clear_caches()
    assert len(set(sources)) == 3
    assert all(compiler.compile(source, 90)[0].startswith(b"\x7fELF") for source in set(sources))


@pytest.mark.gpu
def test_the_gpus_own_float64_functions(x64):
    rng, big = np.random.default_rng(0), np.finfo(float).max
    special = [0, 1, -1, 49, np.inf, -np.inf, np.nan, big, big / 3, 1e-300]
    sizes = np.exp(rng.uniform(-300, 300, (2**14, 2))) * rng.choice([-1, 1], (2**14, 2))
    ps = np.vstack([[[a, b] for a in special for b in special], sizes, rng.normal(0, 9, (999, 2))])

    def values(p, xp=jnp):
        a, b = p[..., 0], p[..., 1]
        return xp.stack([a / b, xp.exp(a), xp.tanh(a)], axis=-1)

    def errors(t, y, args):
        found, exact = values(args[0]), args[1]
        same = (found == exact) | (jnp.isnan(found) & jnp.isnan(exact))
        return jnp.where(same | (abs(found - exact) < 1e-306), 0, abs(found / exact - 1))

    with np.errstate(all="ignore"):
        given = (np.zeros((len(ps), 3)), [0, 1], (ps, values(ps, np)))
    sol = ude.solve_ensemble(errors, *given, dt=1, engine="fused")
    assert sol.ok.all(), ps[~np.asarray(sol.ok)]
    np.testing.assert_array_less(sol.ys[:, 1].max(axis=0), np.array([1.1, 3.1, 6.1]) * 2.0**-52)


@pytest.mark.gpu
def test_the_gpus_own_float32_quotients():
    rng, info = np.random.default_rng(0), np.finfo(np.float32)
    special = [0, 1, -1, 49, np.inf, -np.inf, np.nan, info.max, info.max / 3, 1e-37, 3e-33]
    sizes = np.exp(rng.uniform(-87, 88, (2**14, 2))) * rng.choice([-1, 1], (2**14, 2))
    pairs = [[a, b] for a in special for b in special]
    ps = np.vstack([pairs, sizes, sizes[:, [0, 0]]]).astype(np.float32)
    with np.errstate(all="ignore"):
        exact = ps[:, 0] / ps[:, 1]

    def error(t, y, args):
        found, exact = args[0][0] / args[0][1], args[1]
        same = (found == exact) | (jnp.isnan(found) & jnp.isnan(exact))
        return jnp.where(same | (abs(exact) < 1e-30), 0, abs((found - exact) / exact))

    sol = ude.solve_ensemble(error, np.zeros(len(ps)), [0, 1], (ps, exact), dt=1, engine="fused")
    assert sol.ok.all(), ps[~np.asarray(sol.ok)]
    assert sol.ys[:, 1].max() < 2.1 * info.eps
    assert not sol.ys[-(2**14) :, 1].any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "depth", "n", "method"),
    [
        (32, 1, 20_001, None),
        (5, 1, 33, "dopri8"),
        (50, 2, 19, None),
        (100, 2, 3, None),
        (16, 2, 70, "rodas5p"),
    ],
)
def test_the_gpu_agrees_with_the_cpu(width, depth, n, method, x64, lorenz_ude, assert_close):
    results = []
    for platform in ("gpu", "gpu", "cpu"):
        with jax.default_device(jax.devices(platform)[0]):
            problem = lorenz_ude(n, width, depth)
            function, point = everything(
                *problem, method=method, rtol=1e-10, atol=1e-10, engine="fused"
            )
            results.append(function(*point))
            assert results[-1][0].device.platform == platform
    assert_close(results[0], results[1], 0)
    assert_close(results[0], results[2], 1e-7)
