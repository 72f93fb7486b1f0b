"""Eighteen coupled fields on a four-torus, a network each, in float64.

    python examples/torus.py [--small] [--fields 180 --steps 5]

The system is made up, with a forcing that makes a known function its solution:

    -Δu[i] + u[i] + u[i]³ + u[i+1] ∂u[i+2]/∂x[i] + 0.3 ∂²u[i+3]/∂x∂y = f[i]

Fields are counted modulo their number, and coordinates modulo four.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ude

AXES = "xyzw"
DOMAIN = dict.fromkeys(AXES, (0.0, 2 * np.pi))


def exact(point: Any, count: int) -> jax.Array:
    """Each field has its own phases and order of coordinates, and depends on all four."""
    rng = np.random.default_rng(0)
    order = rng.permuted(np.tile(np.arange(4), (count, 1)), axis=1)
    a, b, c, e = (point[order] + rng.uniform(0, 2 * np.pi, (count, 4))).T
    return jnp.sin(a) * jnp.cos(b) + 0.5 * jnp.exp(0.5 * jnp.sin(c + e))


def operator(d: Callable[..., jax.Array]) -> jax.Array:
    """The left-hand side, where `d("x", "y")` is a derivative of all the fields."""
    u = d()
    along = np.arange(len(u)) % 4
    drift = sum((along == k) * jnp.roll(d(axis), -2) for k, axis in enumerate(AXES))
    laplacian = sum(d(axis, axis) for axis in AXES)
    return -laplacian + u + u**3 + jnp.roll(u, -1) * drift + 0.3 * jnp.roll(d("x", "y"), -3)


def forcing(point: jax.Array, count: int) -> jax.Array:
    def derivative(*axes: str) -> Callable[[jax.Array], jax.Array]:
        if not axes:
            return lambda x: exact(x, count)
        direction = np.eye(4)[AXES.index(axes[0])]
        return lambda x: jax.jvp(derivative(*axes[1:]), (x,), (direction,))[1]

    return operator(lambda *axes: derivative(*axes)(point))


def equations(v: Any, d: Callable[..., jax.Array]) -> jax.Array:
    point = jnp.stack([v[axis] for axis in AXES])
    return operator(lambda *axes: d("u", *axes)) - forcing(point, len(v.u))


def errors(fields: Any, count: int) -> np.ndarray:
    """Each field's relative L2 error at random points."""
    points = np.random.default_rng(1).uniform(0, 2 * np.pi, (20_000, 4))
    with jax.enable_x64():
        truth = np.asarray(jax.vmap(lambda point: exact(point, count))(points))
    found = fields("u", **dict(zip(AXES, points.T, strict=True)))
    return np.linalg.norm(found - truth, axis=0) / np.linalg.norm(truth, axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description="Coupled fields on a four-torus.")
    parser.add_argument("--small", action="store_true", help="two fields, with smaller networks")
    parser.add_argument("--fields", type=int, default=18)
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    count, times = 2 if options.small else options.fields, [time.perf_counter()]

    def report(step: int, loss: float) -> None:
        times.append(time.perf_counter())
        if step == 1 or step % 10 == 0:
            print(f"step {step}: loss {loss:.2e} after {times[-1] - times[0]:.1f} s", flush=True)

    fields = ude.collocate(
        equations,
        DOMAIN,
        {"u": np.zeros(count)},
        periodic=True,
        hidden=(16, 16) if options.small else (24, 24),
        steps=options.steps,
        progress=report,
    )
    error = errors(fields, count)
    print(f"{count} fields on {jax.devices()[0].device_kind}: {fields}")
    print(f"relative L2 error: median {np.median(error):.1e}, worst field {error.max():.1e}")


if __name__ == "__main__":
    main()
