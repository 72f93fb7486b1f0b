"""The same problems as people fit them by hand: with diffrax and optax, or with SciPy.

Both start once from ude's guesses, fit positive values in logs, and solve each record in one go.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

ADAM_STEPS = 2000
BUDGET = 60.0
"""CPU seconds after which either method returns the best that it has found."""


@dataclass
class Problem:
    rate: Callable[..., Any]
    """`(y, p, u, net)` gives a sequence of rates."""
    start: Callable[..., Any]
    """`(p, record index)` gives a sequence of initial values."""
    ts: np.ndarray
    """`(records, T)`, padded with the last time."""
    ys: np.ndarray
    """`(records, T, C)`, NaN where missing."""
    observe: Callable[..., Any] = lambda ys: ys
    t0: float | None = None
    input: np.ndarray | None = None
    """Held between the times of the only record."""
    log: bool = False
    network: tuple[int, int, int] | None = None
    """Inputs, outputs and width."""

    def errors(self, xp: Any, predicted: Any, observed: Any) -> Any:
        seen = xp.isfinite(observed)
        predicted, observed = xp.where(seen, predicted, 1), xp.where(seen, observed, 1)
        return xp.log(xp.maximum(predicted, 1e-12) / observed) if self.log else predicted - observed


def with_scipy(problem: Problem, guess: np.ndarray) -> tuple[np.ndarray, float]:
    """`least_squares` with finite differences, around LSODA. Gives the estimates and their SSE."""
    deadline, best = time.process_time() + BUDGET, (guess, np.inf)

    def rate(t: float, y: np.ndarray, p: np.ndarray) -> Any:
        if time.process_time() > deadline:
            raise TimeoutError
        return problem.rate(y, p, None, None)

    def residuals(z: np.ndarray) -> np.ndarray:
        nonlocal best
        p, parts = np.exp(z), []
        for i, (ts, ys) in enumerate(zip(problem.ts, problem.ys, strict=True)):
            span = ts[0] if problem.t0 is None else problem.t0, ts[-1]
            start = problem.start(p, i)
            times, rows = np.unique(ts, return_inverse=True)
            path = solve_ivp(rate, span, start, "LSODA", times, args=(p,), rtol=1e-9, atol=1e-9)
            states = path.y.T[rows] if path.success else np.full((len(ts), len(start)), np.nan)
            parts.append(problem.errors(np, problem.observe(states), ys).ravel())
        r = np.nan_to_num(np.concatenate(parts), nan=1e6).clip(-1e6, 1e6)
        best = (p, float(r @ r)) if r @ r < best[1] else best
        return r

    try:
        with np.errstate(all="ignore"):
            least_squares(residuals, np.log(guess), diff_step=1e-5)
    except TimeoutError:
        pass
    return best


def predict(problem: Problem, p: Any, net: Any) -> Any:
    def one(index: Any, ts: Any) -> Any:
        def rate(t: Any, y: Any, _: Any) -> Any:
            row = jnp.searchsorted(ts, t, side="right") - 1
            u = None if problem.input is None else jnp.asarray(problem.input)[row]
            return jnp.stack(problem.rate(y, p, u, net))

        adaptive = diffrax.PIDController(rtol=1e-6, atol=1e-8)
        return diffrax.diffeqsolve(
            diffrax.ODETerm(rate),
            diffrax.Tsit5(),
            ts[0] if problem.t0 is None else problem.t0,
            ts[-1],
            None,
            jnp.array(problem.start(p, index), float),
            saveat=diffrax.SaveAt(ts=ts),
            stepsize_controller=adaptive if problem.input is None else diffrax.StepTo(ts),
            max_steps=max(4096, len(ts)),
            throw=False,
        ).ys

    return problem.observe(jax.vmap(one)(jnp.arange(len(problem.ts)), problem.ts))


def adam_for(problem: Problem) -> Callable[[np.ndarray], tuple[np.ndarray, Any, float]]:
    """Adam, at a rate that decays from 0.03. Gives the best estimates, network and SSE."""
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, ADAM_STEPS))

    @eqx.filter_jit
    def step(unknowns: Any, state: Any) -> tuple[Any, Any, Any]:
        def sse(unknowns: Any) -> Any:
            predicted = predict(problem, jnp.exp(unknowns[0]), unknowns[1])
            return jnp.sum(problem.errors(jnp, predicted, problem.ys) ** 2)

        value, gradient = eqx.filter_value_and_grad(sse)(unknowns)
        updates, state = optimizer.update(gradient, state)
        return eqx.apply_updates(unknowns, updates), state, value

    def run(guess: np.ndarray) -> tuple[np.ndarray, Any, float]:
        net = None
        if problem.network:
            net = eqx.nn.MLP(*problem.network, 1, jnp.tanh, key=jax.random.key(0))
            last = jax.tree.map(lambda w: 0.01 * w, net.layers[-1])
            net = eqx.tree_at(lambda n: n.layers[-1], net, last)
        unknowns = jnp.log(guess), net
        state, best = optimizer.init(eqx.filter(unknowns, eqx.is_array)), (unknowns, np.inf)
        deadline = time.process_time() + BUDGET
        for _ in range(ADAM_STEPS):
            following, state, value = step(unknowns, state)
            best = (unknowns, float(value)) if value < best[1] else best
            if not np.isfinite(value) or time.process_time() > deadline:
                break
            unknowns = following
        return np.exp(best[0][0]), best[0][1], best[1]

    return run
