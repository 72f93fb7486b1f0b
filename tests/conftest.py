import gc
import os
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ude.core import compiled

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
compiled.MOST_PROGRAMS = 2000  # tests share their compiled programs


def pytest_addoption(parser):
    parser.addoption("--promises", action="store_true", help="run only the tests marked promise")
    parser.addoption("--slow", action="store_true", help="run every test")


def pytest_configure(config):
    # These tests spend their time tracing and compiling. XLA's own rewrites still run.
    if not config.getoption("--slow"):
        flags = (f"--{name}={str(value).lower()}" for name, value in compiled._HASTY.items())
        os.environ.setdefault("XLA_FLAGS", " ".join(flags))
    gc.set_threshold(100_000, 50, 100)


def is_marked(item, name):
    """A mark with arguments holds for the cases whose id contains one of them."""
    case = item.name.partition("[")[2]
    return any(not m.args or any(a in case for a in m.args) for m in item.iter_markers(name))


def pytest_collection_modifyitems(config, items):
    # The notebooks take longest. Left to the end, they would keep one worker waiting for another.
    items.sort(key=lambda item: "test_notebooks" not in item.nodeid)
    if config.getoption("--promises"):
        items[:] = [item for item in items if is_marked(item, "promise")]
    quick = not (config.getoption("--slow") or config.getoption("--promises"))
    for item in items:
        if quick and (is_marked(item, "slow") or is_marked(item, "promise")):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))
        if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def few_memory_maps(request):
    """Compiled programs each take some, and XLA aborts at Linux's usual limit of 65,530."""
    yield
    maps = Path("/proc/self/maps")
    slow = request.config.getoption("--slow") or request.config.getoption("--promises")
    if slow and maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="session")
def shared_data():
    """Reference data that is kept beside the checkout, not in it."""
    if not SHARED_DATA.is_dir():
        pytest.skip("the reference data is absent")
    return SHARED_DATA


@pytest.fixture(params=["fused", "diffrax"])
def engine(request):
    return request.param


class Lorenz(eqx.Module):
    net: eqx.nn.MLP

    def __call__(self, t, u, p):
        x, y, z = u
        return jnp.stack([p[0] * (y - self.net(u)[0]), x * (p[1] - z) - y, x * y - p[2] * z])


@pytest.fixture
def lorenz_ude():
    """Makes the Lorenz system with a network in it, and `n` starts and parameter sets."""

    def make(n, width=32, depth=1, seed=0):
        rng = np.random.default_rng(seed)
        net = eqx.nn.MLP(3, 3, width, depth, activation=jnp.tanh, key=jax.random.key(seed))
        y0s = rng.uniform([-15, -20, 5], [15, 20, 40], (n, 3))
        ps = np.array([10, 28, 8 / 3]) * rng.uniform(0.8, 1.2, (n, 3))
        return Lorenz(net), jnp.asarray(y0s), jnp.asarray(ps)

    return make


@pytest.fixture
def assert_close():
    """Compares two pytrees, leaf by leaf, relative to each leaf's largest entry."""

    def check(actual, expected, tolerance):
        leaves = [jax.tree.leaves(tree) for tree in (actual, expected)]
        assert leaves[1]
        for a, b in zip(*leaves, strict=True):
            atol = tolerance * np.max(np.abs(b), initial=0)
            np.testing.assert_allclose(a, b, rtol=0, atol=atol, equal_nan=False)

    return check
