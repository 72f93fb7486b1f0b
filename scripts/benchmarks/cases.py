"""The benchmark's models and data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

LORENZ = np.array([10, 28, 8 / 3])


class LorenzUde(eqx.Module):
    net: eqx.nn.MLP

    def __call__(self, t: Any, u: Any, p: Any) -> Any:
        x, y, z = u
        return jnp.stack([p[0] * (y - self.net(u)[0]), x * (p[1] - z) - y, x * y - p[2] * z])


def lorenz(t: Any, u: Any, p: Any) -> Any:
    x, y, z = u
    return jnp.stack([10 * (y - x), x * (p[0] - z) - y, x * y - 8 / 3 * z])


class LotkaVolterra(eqx.Module):
    net: eqx.nn.MLP

    def __call__(self, t: Any, u: Any, p: Any) -> Any:
        return p * u + self.net(u)


class Robertson(eqx.Module):
    net: eqx.nn.MLP

    def __call__(self, t: Any, u: Any, p: Any) -> Any:
        learned = p[1] * u[1] * jax.nn.softplus(self.net(u * np.array([1, 3e4, 1]))[0])
        slow, fast = p[0] * u[0] - learned, p[2] * u[1] ** 2
        return jnp.stack([-slow, slow - fast, fast])


class NeuralOde(eqx.Module):
    net: eqx.nn.MLP

    def __call__(self, t: Any, u: Any, p: Any) -> Any:
        return jnp.roll(u, 1) - jnp.roll(u, -1) - p[0] * u + 3 * self.net(2 * u)


class Lorenz96(eqx.Module):
    net: eqx.nn.MLP

    def __call__(self, t: Any, u: Any, p: Any) -> Any:
        advection = (jnp.roll(u, -1) - jnp.roll(u, 2)) * jnp.roll(u, 1)
        return advection - u + p[0] + jax.vmap(self.net)(u[:, None] / 5)[:, 0]


NETWORKS = {
    "2x64-few": (2, 64, 2, 256),
    "2x64": (8, 64, 2, 10_000),
    "3x64": (8, 64, 3, 4096),
    "2x128": (16, 128, 2, 4096),
    "2x256": (32, 256, 2, 1024),
    "l96-40": (40, 16, 1, 4096),
    "l96-400": (400, 16, 1, 1024),
}
"""States, width, hidden layers, and trajectories on a GPU."""


@dataclass(frozen=True)
class Case:
    name: str
    model: Callable[..., Any]
    draw: Callable[[np.random.Generator, int], tuple[np.ndarray, np.ndarray]]
    """Initial values and arguments."""
    ts: np.ndarray
    n: int
    task: str = "solve"
    """"solve", "gradient" (with the loss), or "step" (with an Adam update too)."""
    dtype: str = "float32"
    rtol: float = 1e-3
    atol: float = 1e-6
    stiff: bool = False
    steps: int = 1
    """Training steps in one call. Times are given for one."""
    judged: int | None = None
    """How many of the save times count towards the error, where chaos would swamp later ones."""

    def data(self) -> tuple[jax.Array, jax.Array]:
        y0s, ps = self.draw(np.random.default_rng(0), self.n)
        return jnp.asarray(y0s, self.dtype), jnp.asarray(ps, self.dtype)

    def weights(self, dtype: str | None = None) -> Any:
        cast = dtype or self.dtype
        return jax.tree.map(lambda x: x.astype(cast) if eqx.is_array(x) else x, self.model)


def mlp(*sizes: int) -> eqx.nn.MLP:
    with jax.enable_x64(False):
        return eqx.nn.MLP(*sizes, activation=jnp.tanh, key=jax.random.key(0))


def _from_rest(rng: np.random.Generator, n: int) -> tuple:
    return np.tile([1.0, 0, 0], (n, 1)), LORENZ * rng.random((n, 3))


def _scattered(rng: np.random.Generator, n: int) -> tuple:
    return rng.uniform([-15, -20, 5], [15, 20, 40], (n, 3)), LORENZ * rng.uniform(0.8, 1.2, (n, 3))


def _rho_sweep(rng: np.random.Generator, n: int) -> tuple:
    return np.tile([1.0, 0, 0], (n, 1)), np.linspace(0, 21, n + 1)[1:, None]


def _hares(rng: np.random.Generator, n: int) -> tuple:
    return np.tile([0.44249296, 4.6280594], (n, 1)), np.tile([1.3, -1.8], (n, 1))


def _reactions(rng: np.random.Generator, n: int) -> tuple:
    return np.tile([1.0, 0, 0], (n, 1)), np.array([0.04, 1e4, 3e7]) * rng.uniform(0.5, 1.5, (n, 3))


def case(name: str) -> Case:
    ude = LorenzUde(mlp(3, 3, 32, 1))
    exact = {"dtype": "float64", "rtol": 1e-6}
    match name:
        case "A":
            return Case(name, ude, _from_rest, np.arange(101.0), 10_000, judged=3)
        case "B":
            return Case(name, ude, _scattered, np.linspace(0, 1, 11), 10_000, "gradient")
        case "C":
            return Case(name, lorenz, _rho_sweep, np.ones(1), 2**20)
        case "D":
            model = LotkaVolterra(mlp(2, 2, 16, 1))
            return Case(name, model, _hares, np.linspace(0, 3, 31), 1, "step", atol=1e-8, **exact)
        case "D100":
            return replace(case("D"), name=name, steps=100)
        case "E":
            model, ts = Robertson(mlp(3, 1, 16, 1)), np.logspace(-5, 5, 11)
            return Case(
                name, model, _reactions, ts, 1024, "gradient", atol=1e-10, stiff=True, **exact
            )
    raise ValueError(f"There is no case {name}.")


def wide_case(width: int, n: int) -> Case:
    return replace(case("B"), name="F", model=LorenzUde(mlp(3, 3, width, 2)), n=n)


def network_case(name: str, gpu: bool) -> Case:
    """On a CPU it has a small batch, in float64."""
    states, width, depth, n = NETWORKS[name]
    if name.startswith("l96"):
        model, (mean, sd, p, end) = Lorenz96(mlp(1, 1, width, depth)), (2, 3, 8.0, 0.5)
    else:
        model, (mean, sd, p, end) = NeuralOde(mlp(states, states, width, depth)), (0, 1, 0.1, 10)

    def draw(rng: np.random.Generator, n: int) -> tuple:
        return rng.normal(mean, sd, (n, states)), np.full((n, 1), p)

    size = (n, "gradient", "float32") if gpu else (64, "gradient", "float64")
    return Case(name, model, draw, np.linspace(0, end, 11), *size, rtol=1e-4)
