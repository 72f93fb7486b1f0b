"""Timing, and achieved error against a tight float64 solution."""

import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .cases import Case

SAMPLE = 512  # trajectories on which the error is judged
BATCHES, BATCH = 16, 8  # of those, the ones whose gradients are judged too


class Route(NamedTuple):
    """One way to do a case. Both functions take a factor on the case's tolerances."""

    name: str
    prepare: Callable[[float], Callable[[], Any]]
    """Gives the task to time."""
    states: Callable[[float], np.ndarray]
    """The sampled trajectories at the judged times."""
    coarse: bool = False
    """Whether each tolerance compiles anew, so that only a few can be tried."""
    repeats: bool = False
    """Whether the task takes all of the case's training steps."""
    gradients: Callable[[float], np.ndarray] | None = None
    """Of each sampled batch's loss, with respect to the weights."""


class Exact(NamedTuple):
    states: np.ndarray
    gradients: np.ndarray | None


def timed(task: Callable[[], Any], seconds: float = 1.0) -> dict[str, float]:
    """The median of awaited calls. The first is left out, unless it is so long that compiling
    cannot matter; a route that compiles ahead of time has done so already."""

    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(task())
        return time.perf_counter() - start

    first = once()
    times = [first] if first > 20 else [once()]
    while (sum(times) < seconds or (len(times) < 3 and first < 3)) and len(times) < 2000:
        times.append(once())
    return {"seconds": float(np.median(times)), "calls": len(times)}


def in_new_process(function: Callable[..., list], *args: Any, **variables: str) -> list[float]:
    """A function's numbers, from a process that has these environment variables too."""
    program = f"from {function.__module__} import {function.__name__} as f; print(*f(*{args!r}))"
    paths = [str(Path(__file__).parents[1]), *sys.path]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    done = subprocess.run(
        [sys.executable, "-c", program], env=env | variables, stdout=-1, text=True, check=True
    )
    return [float(word) for word in done.stdout.split()]


def sample(case: Case) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The judged initial values, arguments and times."""
    chosen = np.linspace(0, case.n - 1, min(case.n, SAMPLE)).astype(int)
    y0s, ps = (np.asarray(x)[chosen] for x in case.data())
    return y0s, ps, case.ts[: case.judged]


def gradients_of(model: Any, solve: Callable[..., Any], y0s: Any, ps: Any) -> Any:
    """A row for each batch. `solve(model, y0s, ps)` gives its states."""
    size = min(BATCH, len(y0s))
    chosen = np.linspace(0, len(y0s) - 1, size * min(BATCHES, len(y0s) // size)).astype(int)

    def one(y0s: Any, ps: Any) -> Any:
        slopes = eqx.filter_grad(lambda model: jnp.mean((solve(model, y0s, ps) - 1) ** 2))(model)
        return jnp.concatenate([x.ravel() for x in jax.tree.leaves(slopes)])

    return jax.vmap(one)(*(x[chosen.reshape(-1, size)] for x in (y0s, ps)))


def reference(case: Case) -> Exact:
    ts, tight = sample(case)[2], diffrax.PIDController(1e-10, 1e-14 if case.stiff else 1e-12)

    def one(model: Any, y0: Any, p: Any) -> Any:
        return diffrax.diffeqsolve(
            diffrax.ODETerm(model),
            diffrax.Kvaerno5() if case.stiff else diffrax.Dopri8(),
            *(0, ts[-1], None, y0, p),
            saveat=diffrax.SaveAt(ts=ts),
            stepsize_controller=diffrax.ClipStepSizeController(tight, step_ts=ts),
            max_steps=10**5,
        ).ys

    return exact_by(case, one)


def exact_by(case: Case, one: Callable[..., Any]) -> Exact:
    """`one(model, y0, p)` gives a trajectory. It runs in float64, on the CPU."""
    y0s, ps, _ = sample(case)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        model = jax.device_get(case.weights("float64"))
        solve, given = jax.vmap(one, (None, 0, 0)), (y0s.astype(float), ps.astype(float))
        states = np.asarray(jax.jit(functools.partial(solve, model))(*given))
        if case.task == "solve":
            return Exact(states, None)
        return Exact(states, np.asarray(eqx.filter_jit(gradients_of)(model, solve, *given)))


def error(states: np.ndarray, exact: np.ndarray) -> float:
    """The median over trajectories of the largest error, relative to each state's largest value."""
    scale = np.abs(exact).max(axis=1, keepdims=True)
    errors = np.max(np.abs(states - exact) / np.maximum(scale, 1e-30), axis=(1, 2))
    return float(np.median(np.nan_to_num(errors, nan=np.inf)))


def errors(route: Route, factor: float, exact: Exact) -> dict[str, float]:
    """Of the states, and of the gradient if the route gives one: its median relative error."""
    found = {"error": error(route.states(factor), exact.states)}
    if route.gradients and exact.gradients is not None:
        misses = np.linalg.norm(route.gradients(factor) - exact.gradients, axis=1)
        shares = misses / np.linalg.norm(exact.gradients, axis=1)
        found["gradient_error"] = float(np.median(np.nan_to_num(shares, nan=np.inf)))
    return found


def matching_factor(
    route: Route, exact: Exact, target: dict[str, Any]
) -> tuple[float, dict[str, float]]:
    """The loosest factor near 1 at which a route's errors are within the target's, and those."""
    step = 2.0 if route.coarse else 2**0.25
    achieved = functools.cache(lambda rung: errors(route, step**rung, exact))

    def within(rung: int) -> bool:
        return all(value <= target[name] for name, value in achieved(rung).items())

    rung = 0
    while step**rung < 100 and within(rung) and within(rung + 1):
        rung += 1
    while step**rung > 1e-4 and not within(rung):
        rung -= 1
    return step**rung, achieved(rung)
