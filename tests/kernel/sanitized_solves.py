"""Runs each kind of kernel at awkward sizes. test_sanitizers.py runs it under the sanitizers.

On a GPU: `compute-sanitizer --target-processes application-only --error-exitcode 1 python
tests/kernel/sanitized_solves.py float32`.
"""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import ude
from ude.solving.reducing import Reducer

jax.config.update("jax_enable_x64", sys.argv[1] == "float64")
TS = np.array([0.0, 0.3, 0.3, 1.0, 2.0])


class Model(eqx.Module):
    net: eqx.nn.MLP

    def __call__(self, t, y, args):
        rate, drive = args if isinstance(args, tuple) else (args, 0.0)
        # A negative rate blows up, and a large one is stiff.
        decay = jnp.where(rate < 0, 9 * y**2, -rate * y)
        return decay + 0.1 * self.net(y) * jnp.exp(-t / rate**2) + drive


MODEL = Model(eqx.nn.MLP(3, 3, 13, 2, activation=jnp.tanh, key=jax.random.key(0)))


def ensemble(n):
    rng = np.random.default_rng(n)
    rates = rng.uniform(0.5, 2, n)
    rates[1::11], rates[2::13] = 1e5, -1
    return jnp.asarray(rng.uniform(1, 2, (n, 3))), jnp.asarray(rates)


def check(n, ts=TS, **options):
    def loss(given):
        model, y0s, rates = given
        sol = ude.solve_ensemble(model, y0s, ts, rates, engine="fused", **options)
        return jnp.sum(jnp.where(sol.ok[:, None, None], sol.ys, 0) ** 2)

    arrays, rest = eqx.partition((MODEL, *ensemble(n)), eqx.is_array)

    def of_arrays(arrays):
        return loss(eqx.combine(arrays, rest))

    gradient = jax.grad(of_arrays)(arrays)
    _, slope = jax.jvp(of_arrays, (arrays,), (gradient,))
    squares = sum(jnp.sum(x**2) for x in jax.tree.leaves(gradient))
    assert (squares > 0) == (n > 0)
    np.testing.assert_allclose(slope, squares, rtol=1e-2)
    print(n, *options, flush=True)


def check_large(name, rate, size, n=3, method="tsit5", **options):
    """`rate(u, d)` has a parameter for each state."""

    def loss(y0s, d):
        problem = lambda t, u, _: rate(u, d), y0s, TS
        return jnp.sum(
            ude.solve_ensemble(*problem, method=method, engine="fused", **options).ys ** 2
        )

    given = jnp.ones((n, size)), jnp.linspace(0, 1, size)
    gradient = jax.grad(loss, (0, 1))(*given)
    squares = sum(jnp.sum(x**2) for x in gradient)
    np.testing.assert_allclose(jax.jvp(loss, given, gradient)[1], squares, rtol=1e-2)
    print(name, size, flush=True)


POINTWISE = eqx.nn.MLP(1, 1, 5, 1, activation=jnp.tanh, key=jax.random.key(0))


def stencil(u, d):
    return d * (jnp.roll(u, 3) - u[::-1]) + jnp.pad(jax.vmap(POINTWISE)(u[2:, None])[:, 0], 1)


def check_layers(size, width, n):
    net = eqx.nn.MLP(size, size, width, 2, activation=jnp.tanh, key=jax.random.key(0))

    def loss(net):
        sol = ude.solve_ensemble(lambda t, u, _: net(u) - u, y0s, TS, method="tsit5")
        return jnp.sum(sol.ys**2)

    y0s = jnp.ones((n, size))
    gradient = eqx.filter_grad(loss)(net)
    squares = sum(jnp.sum(x**2) for x in jax.tree.leaves(gradient))
    np.testing.assert_allclose(eqx.filter_jvp(loss, (net,), (gradient,))[1], squares, rtol=1e-2)
    print("layers", size, width, flush=True)


for size in (43, 259, 4101):
    check_large("field", stencil, size)
check_large("sparse", lambda u, d: 1e3 * (jnp.roll(u, 1) - u) - d * u**2, 37, method="rodas5p")
GRID = np.linspace(0.5, 1, 77)
check_large("look-up", lambda u, d: -jnp.interp(u, GRID, jnp.tile(d, 39)[:77] / 99 + GRID), 2, 19)
check_large("delay", lambda u, d: -ude.delay(u, 0.05 + d[1] / 3) - d * u, 3, 19)
check_large("constraint", lambda u, d: d + u[::-1] - u**3 - 2 * u, 3, 19, None, mass=[1, 1, 0])
noise = {"noise": lambda t, u, _: 0.1, "key": jax.random.key(0), "dt": 0.007}
check_large("noise", lambda u, d: -d * u, 3, 19, "sra1", **noise)
check_layers(11, 50, 19)
check_layers(3, 130, 5)

for n in (0, 1, 3, 17, 67):
    check(n)
check(4099, method="tsit5", max_steps=300)  # two registers of lanes
check(3, method="dopri8", max_steps=300)
forced = {
    "inputs": ude.Input(np.array([0.0, 0.5, 1.5]), np.array([1.0, 0.0, 2.0])),
    "doses": ude.Doses(np.array([0.0, 1.0]), np.ones((2, 3))),
}
for n in (1, 19):
    check(n, dt=1e-4, **forced)  # more steps than the tape holds


def rough(t, y, rate):
    """It has a layer of kinks, and a surface on which its first state slides."""
    return 0.1 * BENT(y) - rate * jnp.sign(y[0] - 0.5) * np.array([1, 0, 0]) - 0.1 * y


BENT = eqx.nn.MLP(3, 3, 13, 1, key=jax.random.key(1))
KICK = ude.Event(lambda t, y, _: jnp.sin(5 * t + y[1]), lambda t, y, _: y.at[2].multiply(0.9))
for n in (1, 19):

    def total(rates, y0s):
        options = {"events": KICK, "doses": forced["doses"], "method": "tsit5", "engine": "fused"}
        sol = ude.solve_ensemble(rough, y0s, TS, rates, **options)
        return sol.ys.sum() + jnp.nansum(sol.events.ts)

    point = (jnp.linspace(2, 3, n), ensemble(n)[0])
    gradient = jax.grad(total, (0, 1))(*point)
    squares = sum(jnp.sum(x**2) for x in gradient)
    np.testing.assert_allclose(jax.jvp(total, point, gradient)[1], squares, rtol=1e-2)
    print(n, "switches", flush=True)

for n in (1, 19, 131):
    y0s, _ = ensemble(n)
    reduce = Reducer(lambda t, y, _: -y, y0s, None)
    highest = reduce(y0s, TS, lambda t, y, s: jnp.maximum(s, y), 0 * y0s).summaries
    np.testing.assert_allclose(highest, y0s * np.exp(-0.3), rtol=1e-3)
print("done")
