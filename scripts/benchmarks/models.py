"""The models that people write for diffrax, and some that it cannot run."""

from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx

import ude

from .cases import Case, mlp

KNOTS, BODIES, LAG = np.linspace(0, 4, 21), 12, 2.0


class Model(eqx.Module):
    rates: Callable[..., Any] = eqx.field(static=True)
    net: eqx.nn.MLP

    def __call__(self, t: Any, u: Any, p: Any) -> Any:
        return self.rates(self.net, t, u, p)


def latent(net: Any, t: Any, z: Any, _: Any) -> Any:
    return 3 * net(2 * z)


def controlled(net: Any, t: Any, z: Any, samples: Any) -> Any:
    path = diffrax.CubicInterpolation(
        jnp.asarray(KNOTS, z.dtype), tuple(samples.reshape(4, len(KNOTS) - 1, 2))
    )
    return jnp.tanh(net(z)).reshape(8, 2) @ path.derivative(t)


def flow(net: Any, t: Any, u: Any, _: Any) -> Any:
    """A point and its log-density."""

    def velocity(x: Any) -> Any:
        return 3 * net(jnp.append(2 * x, t))

    return jnp.append(velocity(u[:2]), -jnp.trace(jax.jacfwd(velocity)(u[:2])))


def hamiltonian(net: Any, t: Any, u: Any, _: Any) -> Any:
    slope = jax.grad(lambda u: u @ u / 2 + net(2 * u)[0])(u)
    return jnp.concatenate([slope[2:], -slope[:2]])


def lagrangian(net: Any, t: Any, u: Any, _: Any) -> Any:
    def action(q: Any, v: Any) -> Any:
        return (v @ v - q @ q) / 2 + net(jnp.concatenate([q, v]))[0]

    q, v = u[:2], u[2:]
    mixed, mass = jax.jacfwd(jax.grad(action, 1), (0, 1))(q, v)
    return jnp.concatenate([v, jnp.linalg.solve(mass, jax.grad(action)(q, v) - mixed @ v)])


def pendulum(net: Any, t: Any, u: Any, _: Any) -> Any:
    """Two links, with a learned friction."""
    (a, b), v = u[:2], u[2:]
    mass = jnp.array([[2, jnp.cos(a - b)], [jnp.cos(a - b), 1]])
    forces = jnp.sin(a - b) * jnp.stack([-(v[1] ** 2), v[0] ** 2])
    forces -= jnp.stack([2 * jnp.sin(a), jnp.sin(b)])
    return jnp.concatenate([v, jnp.linalg.solve(mass, forces + net(v))])


def bodies(net: Any, t: Any, u: Any, _: Any) -> Any:
    x, v = u.reshape(2, BODIES, 2)
    apart = x[:, None] - x[None]
    pull = jax.vmap(jax.vmap(net))(jnp.sum(apart**2, -1, keepdims=True) / 4)
    return jnp.concatenate([v, jnp.sum((pull - 1) * apart, 1) / BODIES]).ravel()


def tabulated(net: Any, t: Any, u: Any, _: Any) -> Any:
    grid = np.linspace(-8, 8, 1001, dtype=u.dtype)
    return jnp.stack([u[1], -jnp.interp(u[0], grid, np.sin(grid)) + net(u)[0]])


def _spring(net: Any, x: Any, v: Any, force: Any) -> Any:
    return jnp.stack([v, -force + net(jnp.stack([x, v]))[0]])


def newton(net: Any, t: Any, u: Any, _: Any) -> Any:
    solver = optx.Newton(*2 * [100 * float(jnp.finfo(u.dtype).eps)])
    force = optx.root_find(lambda z, x: z**3 + z - x, solver, u[0] / 2, u[0], throw=False).value
    return _spring(net, u[0], u[1], force)


def constrained(net: Any, t: Any, u: Any, _: Any) -> Any:
    x, v, force = u
    return jnp.append(_spring(net, x, v, force), force**3 + force - x)


def differentiated(net: Any, t: Any, u: Any, _: Any) -> Any:
    """The constraint's derivative in its place."""
    x, v, force = u
    return jnp.append(_spring(net, x, v, force), v / (3 * force**2 + 1))


def mackey_glass(net: Any, y: Any, old: Any) -> Any:
    return 2 * old / (1 + old**10) - y + net(old) / 4


def delayed(net: Any, t: Any, y: Any, _: Any) -> Any:
    return mackey_glass(net, y, ude.delay(y, LAG))


def wells(net: Any, t: Any, u: Any, _: Any) -> Any:
    return u - u**3 + net(u)


def _normal(states: int, sd: float = 1.0, mean: float = 0.0) -> Callable:
    return lambda rng, n: (rng.normal(mean, sd, (n, states)), np.zeros((n, 1)))


def _paths(rng: np.random.Generator, n: int) -> tuple:
    phases, sizes = rng.uniform(0, 6, (2, n, 1, 2))
    samples = sizes / 3 * np.sin(2 * KNOTS[:, None] + phases)
    each = jax.vmap(diffrax.backward_hermite_coefficients, (None, 0))(jnp.asarray(KNOTS), samples)
    return rng.normal(0, 1, (n, 8)), np.stack(each, 1).reshape(n, -1)


def _consistent(rng: np.random.Generator, n: int) -> tuple:
    force, v = rng.normal(0, 0.7, (2, n))
    return np.stack([force**3 + force, v, force], 1), np.zeros((n, 1))


MODELS = {
    "latent": (latent, (4, 4, 32, 2), _normal(4), 10),
    "cde": (controlled, (8, 16, 32, 1), _paths, KNOTS[-1]),
    "flow": (flow, (3, 2, 32, 2), _normal(3), 4),
    "hamiltonian": (hamiltonian, (4, 1, 32, 2), _normal(4), 10),
    "lagrangian": (lagrangian, (4, 1, 32, 1), _normal(4), 10),
    "pendulum": (pendulum, (2, 2, 16, 1), _normal(4, 0.5), 10),
    "bodies": (bodies, (1, 1, 32, 1), _normal(4 * BODIES), 4),
    "table": (tabulated, (2, 1, 16, 1), _normal(2, 0.5), 10),
    "newton": (newton, (2, 1, 16, 1), _normal(2), 10),
    "sde": (wells, (2, 2, 16, 1), _normal(2), 2),
    "delay": (delayed, (1, 1, 16, 1), _normal(1, 0.2, 1), 5 * LAG),
    "dae": (constrained, (2, 1, 16, 1), _consistent, 10),
}
"""Rates; the network's inputs, outputs, width and hidden layers; the data; the end time."""


def model_case(name: str, gpu: bool) -> Case:
    rates, sizes, draw, end = MODELS[name]
    n = (10_000 if gpu else 256) // (8 if name == "bodies" else 1)
    ts = np.linspace(0, end, 11)
    return Case(name, Model(rates, mlp(*sizes)), draw, ts, n, "gradient", rtol=1e-4)
