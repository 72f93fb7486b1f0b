"""Noise, a delay and a constraint. Each needs a reference of its own."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import ude

from . import models
from .cases import Case
from .compare import Row, measured
from .measure import errors, exact_by, reference, sample
from .routes import jax_route, ude_route

STEPS, SIGMA = 200, 0.5


def with_a_constraint(case: Case) -> Iterator[Row]:
    exact = reference(replace(case, model=replace(case.model, rates=models.differentiated)))
    route = ude_route(case, method=None, mass=[1, 1, 0])
    yield measured(case, route, 1.0) | errors(route, 1.0, exact)


def _by_steps(model: Any, y0: Any, _: Any) -> Any:
    """Bellman's method: the five intervals are the states of one ODE, solved five times."""

    def rates(t: Any, ys: Any, _: Any) -> Any:
        earlier = jnp.concatenate([y0[None], ys[:-1]])
        return jax.vmap(functools.partial(models.mackey_glass, model.net))(ys, earlier)

    def sweep(starts: Any, _: None) -> tuple:
        ts = np.array([0.5, 1]) * models.LAG
        tight = diffrax.ClipStepSizeController(diffrax.PIDController(1e-10, 1e-12), step_ts=ts)
        ys: Any = diffrax.diffeqsolve(
            *(diffrax.ODETerm(rates), diffrax.Dopri8(), 0, models.LAG, None, starts),
            saveat=diffrax.SaveAt(ts=ts),
            stepsize_controller=tight,
        ).ys
        return jnp.concatenate([y0[None], ys[-1, :-1]]), ys

    last = jax.lax.scan(sweep, jnp.tile(y0, (5, 1)), length=5)[1][-1]
    return jnp.concatenate([y0[None], last.swapaxes(0, 1).reshape(10, 1)])


def with_a_delay(case: Case) -> Iterator[Row]:
    route = ude_route(case)
    yield measured(case, route, 1.0) | errors(route, 1.0, exact_by(case, _by_steps))


def _noisy(case: Case, model: Any, y0s: Any, ps: Any, ts: Any, *_: Any) -> Any:
    options = {"key": jax.random.key(0), "dt": case.ts[-1] / STEPS, "method": "euler"}
    return ude.solve_ensemble(
        model, y0s, ts, ps, noise=lambda *_: SIGMA, engine="fused", **options
    ).ys


def _by_diffrax(case: Case, path: Callable, model: Any, *given: Any) -> Any:
    def one(y0: Any, p: Any, key: Any) -> Any:
        noise = diffrax.ControlTerm(
            lambda *_: SIGMA * jnp.eye(2, dtype=y0.dtype), path(y0.shape, key)
        )
        return diffrax.diffeqsolve(
            *(diffrax.MultiTerm(diffrax.ODETerm(model), noise), diffrax.Euler(), 0, case.ts[-1]),
            *(case.ts[-1] / STEPS, y0, p),
            saveat=diffrax.SaveAt(ts=jnp.asarray(case.ts, y0.dtype)),
            adjoint=diffrax.RecursiveCheckpointAdjoint(STEPS + 2),
            max_steps=STEPS + 2,
        ).ys

    return jax.vmap(one)(*given[:2], jax.random.split(jax.random.key(0), len(given[0])))


def with_noise(case: Case) -> Iterator[Row]:
    """Euler-Maruyama at one step size. The reference is a loop over ude's own increments."""
    end, dt = case.ts[-1], case.ts[-1] / STEPS

    def tree(shape: tuple, key: Any) -> Any:
        return diffrax.VirtualBrownianTree(0, end, dt / 2, shape, key)

    def drawn(shape: tuple, key: Any) -> Any:
        path = jnp.cumsum(dt**0.5 * jax.random.normal(key, (STEPS + 1, *shape)), axis=0)
        return diffrax.LinearInterpolation(jnp.linspace(0, end, STEPS + 1), path)

    routes = (
        jax_route(f"diffrax ({name})", case, functools.partial(_by_diffrax, case, path))
        for name, path in {"a Brownian tree": tree, "a path drawn beforehand": drawn}.items()
    )
    baselines = [measured(case, route, 1.0) for route in routes]
    best = min(row["seconds"] for row in baselines)
    for row in baselines:
        yield row | {"ratio": best / row["seconds"], "baseline": row["seconds"] == best}

    # A path's noise goes by its place in the ensemble, so the whole sample is one batch.
    y0s, ps, ts = sample(case)
    kicks = np.diff(
        _noisy(case, lambda t, y, _: 0 * y, 0 * y0s, ps, dt * np.arange(STEPS + 1)), 1, 1
    )

    def looped(model: Any) -> Any:
        def step(ys: Any, kick: Any) -> tuple:
            return 2 * (ys + dt * jax.vmap(model, (None, 0, 0))(0, ys, ps) + kick,)

        ys = jax.lax.scan(step, y0s.astype(float), kicks.swapaxes(0, 1))[1]
        return jnp.concatenate([y0s[None], ys])[:: STEPS // (len(ts) - 1)].swapaxes(0, 1)

    def results(solve: Callable, model: Any) -> tuple:
        slopes = eqx.filter_grad(lambda model: jnp.mean((solve(model) - 1) ** 2))(model)
        return solve(model), jnp.concatenate([x.ravel() for x in jax.tree.leaves(slopes)])

    ours = eqx.filter_jit(results)(lambda model: _noisy(case, model, y0s, ps, ts), case.weights())
    with jax.enable_x64():
        exact = jax.device_get(eqx.filter_jit(results)(looped, case.weights("float64")))
    misses = (
        float(np.linalg.norm(np.asarray(a) - b) / np.linalg.norm(b))
        for a, b in zip(ours, exact, strict=True)
    )
    row = measured(case, jax_route("ude", case, functools.partial(_noisy, case)), 1.0)
    row |= dict(zip(("error", "gradient_error"), misses, strict=True))
    yield row | {"ratio": best / row["seconds"]}


PARTS = {"sde": with_noise, "delay": with_a_delay, "dae": with_a_constraint}
