"""Estimates populations by their marginal likelihood, with adaptive importance sampling.

Each round finds every trajectory's conditional mode, and draws around it. With the draws held, the
likelihood is a smooth function, which L-BFGS maximises (Pinheiro and Bates, 1995).
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from ude.core.compiled import compiled
from ude.fitting import budget
from ude.fitting.problem.density import Density, importance_draws, pairs_of
from ude.fitting.problem.inverse import Optimum
from ude.fitting.problem.least_squares import minimise
from ude.fitting.problem.objective import Objective, on_device
from ude.fitting.results.covariance import laplace
from ude.fitting.stages.state import FitState, Marginal
from ude.optim.gradient_methods import Slope, lbfgs
from ude.optim.monitor import Monitor

_ROUNDS = 10
_SETTLED = 0.05  # A gain in log-likelihood that is not worth another round.
_REACH = 8.0  # Rough standard errors. Further away, the draws lie in the wrong place.


def has_population(state: FitState) -> bool:
    problem = state.best.problem
    if callable(state.problem.options.loss) or state.best.objective.nodes:
        return False
    return bool(problem.task.layout.pooled.any()) and problem.task.count > 1


@compiled
def marginal_slope(density: Density, u: Any, draws: Any) -> tuple[Any, Any]:
    """The cost and the likelihood's own part of it, and the cost's gradient."""

    def cost(u: Any) -> tuple[Any, Any]:
        own = density.marginal(u, *draws)
        return own + density.penalty(u), own

    return jax.value_and_grad(cost, has_aux=True)(u)


def draws_for(optimum: Optimum) -> tuple[Any, Any]:
    problem = optimum.problem
    steps = sum(int(run.solution.steps.sum()) for run in problem.run(optimum.unknowns))
    effects = int(problem.task.layout.pooled.sum())
    # By the power of two above, so that similar data share one compiled program.
    steps = 1 << max(steps, problem.data.points).bit_length()
    shape = problem.task.count, budget.importance_draws(steps, effects), effects
    return on_device(importance_draws(problem.rng(12), shape))


def integrate_out(state: FitState) -> FitState:
    best, monitor = state.best, state.problem.monitor
    task, layout = best.problem.task, best.problem.task.layout
    own = Objective(task, monitor, weights=False)
    typical, own.free = own.free.copy(), own.free & (np.arange(own.size) >= layout.head)
    best, draws = best._replace(objective=own), draws_for(best)
    for turn in range(_ROUNDS):
        best = best._replace(z=minimise(own, best.z, best.setting, None, 30, 1e-7).point.z)
        density, u = Density.around(best)
        scale = scales(best, density, u, typical)
        work = functools.partial(_maximise, density, u, scale, draws, monitor)
        u, cost, gain = monitor.once("population", u, work)
        best = density.moved(best, u)
        monitor.reached(task, best.z, best.setting)
        monitor.report("population", turn + 1, None, cost / own.points)
        if not gain > _SETTLED or monitor.should_stop():
            break
    best = best._replace(z=minimise(own, best.z, best.setting, None, 30, 1e-9).point.z)
    marginal = _marginal(best, draws, typical)
    return state._replace(optimum=best._replace(objective=state.best.objective), marginal=marginal)


def _maximise(
    density: Density, u: np.ndarray, scale: np.ndarray, draws: Any, monitor: Monitor
) -> tuple[np.ndarray, float, float]:
    """The new `u`, its cost, and by how much that has fallen."""
    moving = np.flatnonzero(scale)

    def at(step: np.ndarray) -> np.ndarray:
        return u + np.bincount(moving, step, len(u)) * scale

    def slope(step: np.ndarray) -> Slope:
        with monitor.running("marginal"):
            (cost, _), gradient = jax.device_get(marginal_slope(density, at(step), draws))
        return (0, float(cost)), (gradient * scale)[moving]

    start = np.zeros(len(moving))
    lower, upper = ((bound - u)[moving] / scale[moving] for bound in density.bounds)
    bounds = np.clip(lower, -_REACH, 0), np.clip(upper, 0, _REACH)
    end = lbfgs(slope, start, bounds, 50, monitor, lambda *_: None, unitless=True, flat=0.02)
    return at(end.z), end.cost, slope(start)[0][1] - end.cost


def scales(best: Optimum, density: Density, u: np.ndarray, free: np.ndarray) -> np.ndarray:
    """A rough standard error of each entry of `u` that the population's stage moves, or else 0."""
    objective, count, layout = best.objective, density.task.count, density.task.layout
    held, objective.free = objective.free, free
    variance = laplace(objective, objective(best.z, best.setting)).head.diagonal()
    objective.free, scale = held, np.zeros(len(u))
    parts = density.parts(scale)
    parts.z[: layout.head] = free[: layout.head] * np.sqrt(
        np.nan_to_num(variance, nan=1).clip(1e-12, 0.04)
    )
    parts.noise[:], parts.pairs[:] = objective.points**-0.5, count**-0.5
    parts.sd[:] = density.parts(u).sd * count**-0.5 + 0.005
    return scale


def curvature(
    gradient: Callable[[np.ndarray], Any], u: np.ndarray, scale: np.ndarray, upper: Any
) -> Any:
    """Among the entries with a scale, and in units of it, by differences of the gradient."""
    moving, here, rows = np.flatnonzero(scale), gradient(u), []
    for i in moving:
        step = 0.02 if u[i] + 0.02 * scale[i] < upper[i] else -0.02
        there = gradient(u + step * scale * (np.arange(len(u)) == i))
        rows.append(((there - here) * scale)[moving] / step)
    return (np.array(rows) + np.transpose(rows)) / 2


def _marginal(best: Optimum, draws: Any, free: np.ndarray) -> Marginal | None:
    """The likelihood at the estimate, and what its curvature says."""
    (density, u), monitor = Density.around(best), best.problem.monitor
    layout, scale = density.task.layout, scales(best, density, u, free)

    def gradient(u: np.ndarray) -> np.ndarray:
        with monitor.running("marginal"):
            return np.asarray(marginal_slope(density, u, draws)[1])

    matrix = monitor.once("curvature", u, lambda: curvature(gradient, u, scale, density.bounds[1]))
    if not np.isfinite(matrix).all():
        return None
    # At a bound the cost may bend either way, so only the size of its curvature counts.
    (sizes, axes), moving = np.linalg.eigh(matrix), np.flatnonzero(scale)
    root = scale[moving, None] * axes / np.sqrt(np.maximum(np.abs(sizes), 1e-6))
    head, places = np.zeros((layout.head, layout.head)), moving[moving < layout.head]
    head[np.ix_(places, places)] = root[: len(places)] @ root[: len(places)].T

    (sd, fisher), slopes = jax.device_get(_spreads(density, u))
    quantile = scipy.special.stdtrit(density.task.count - 1, 0.975)
    reach = [quantile * np.linalg.norm(each[:, moving] @ root, axis=1) for each in slopes]
    # Maximum likelihood takes a variance for smaller than it is, by the degree that the mean used.
    sides, centre = np.array([[-1.0], [1.0]]), sd / (1 - 1 / density.task.count) ** 0.5
    curved = centre * np.exp(sides * np.minimum(reach[0] / sd, 1))
    limits = np.full((2, layout.per_trajectory, layout.per_trajectory), np.nan)
    pooled = np.flatnonzero(layout.pooled)
    limits[:, pooled, pooled] = np.where(reach[0] < sd, curved, (sd + sides * reach[0]).clip(0))
    i, j = (pooled[each] for each in pairs_of(layout))
    limits[:, i, j] = limits[:, j, i] = np.tanh(fisher + sides * reach[1])
    return Marginal(-float(marginal_slope(density, u, draws)[0][1]), head, limits)


@compiled
def _spreads(density: Density, u: Any) -> Any:
    """The sds and Fisher's transforms of the correlations, and their slopes."""

    def both(u: Any) -> Any:
        sd = density.parts(u).sd
        rows = density.factor(u) / sd[:, None]
        return ((sd, jnp.arctanh((rows @ rows.T)[pairs_of(density.task.layout)])),) * 2

    return jax.jacrev(both, has_aux=True)(u)[::-1]
