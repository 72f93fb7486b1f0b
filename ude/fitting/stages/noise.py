"""Estimates the noise and the spread of pooled parameters, in turn with the fit itself."""

import numpy as np

from ude.fitting.problem.forward import ForwardProblem
from ude.fitting.problem.least_squares import minimise
from ude.fitting.problem.objective import Linearisation, Objective
from ude.fitting.problem.regularisation import Setting
from ude.fitting.problem.task import Task
from ude.fitting.results.covariance import laplace


def variances(
    objective: Objective, point: Linearisation, used: float, by_column: bool
) -> np.ndarray:
    """Each column's variance of residuals, when the fit has `used` degrees of freedom."""
    counts, squares = objective.counts, point.squares
    left = max(1 - used / objective.points, 1 / objective.points)
    squares = squares / objective.task.loss.likelihood.mean_square
    common = squares.sum() / objective.points
    return np.where(by_column & (counts > 0), squares / np.maximum(counts, 1), common) / left


def reweighted(objective: Objective, setting: Setting, variance: np.ndarray) -> Setting:
    """With weights that bring the residuals' variance to one, short of the solver's own error."""
    weight = _divided(objective.task, setting.weight, variance)
    return with_weight(setting, np.ones_like(weight) if objective.task.loss.is_tempered else weight)


def _divided(task: Task, weight: np.ndarray, variance: np.ndarray) -> np.ndarray:
    most = task.loss.first_weight * 0.1 / max(float(task.solver.rtol), 1e-9)
    return np.minimum(weight / np.sqrt(variance + 1e-300), most)


def weights_at(problem: ForwardProblem, z: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """One over each column's noise, from the residuals alone. It needs no Jacobian."""
    likelihood = problem.task.loss.likelihood
    for _ in range(20):
        runs = problem.run(z, weight)
        counts = np.sum([run.seen[run.ok].sum(axis=(0, 1)) for run in runs], axis=0)
        squares = sum(likelihood.squares(run.residuals).sum(axis=(0, 1)) for run in runs)
        variance = np.where(counts, squares / likelihood.mean_square / counts.clip(1), 1.0)
        weight, before = _divided(problem.task, weight, variance), weight
        if np.allclose(weight, before, rtol=1e-2, atol=0):
            break
    return weight


def with_weight(setting: Setting, weight: np.ndarray) -> Setting:
    # Weight decay and links were set beside the residuals, so they follow them.
    change = np.exp(np.log(weight / setting.weight).mean())
    return setting._replace(
        weight=weight, precision=setting.precision * change**2, link=setting.link * change
    )


def first_pool(objective: Objective) -> np.ndarray:
    """A population spread of about half of each pooled value, to begin with."""
    return np.diag(4.0 * objective.task.layout.pooled)


def settle(objective: Objective, z: np.ndarray, setting: Setting) -> tuple[np.ndarray, Setting]:
    """Moves an optimum to suit the noise and the pooling that it implies, where those matter."""
    by_column = objective.task.loss.likelihood.noise == "column"
    matters = by_column or setting.pool.any() or objective.penalty.has_priors
    if objective.task.loss.exact or not matters:
        return z, setting
    end, fields = objective.monitor.once("noise", z, lambda: _settle(objective, z, setting))
    return end, Setting(*fields)


def _settle(objective: Objective, z: np.ndarray, setting: Setting) -> tuple[np.ndarray, Setting]:
    task, layout, monitor = objective.task, objective.task.layout, objective.monitor
    by_column, pooled = task.loss.likelihood.noise == "column", layout.pooled
    learning = objective.free[layout.weights].any()
    done, z, fields = monitor.kept() or (0, z, setting)
    setting = Setting(*fields)
    point = objective(z, setting)
    for turn in range(done, 8 if learning or pooled.any() else 60):
        pool = before = setting.pool.diagonal()
        used = 0.0
        if monitor.should_stop() or point.failed.all() or not point.is_smooth:
            break
        if pooled.any():
            # MacKay's update: a value counts as far as its own data, not the population, set it.
            spread = np.diagonal(laplace(objective, point).own, axis1=1, axis2=2)
            counted = np.clip(1 - spread * pool, 1e-6, 1).sum(axis=0) * (1 - 1 / max(task.count, 2))
            own = point.z[layout.head : task.size].reshape(task.count, -1)
            scatter = ((own - point.z[layout.shared : layout.head]) ** 2).sum(axis=0)
            # A network's input has no effect until the network is on, and says nothing till then.
            felt = pooled & (counted > 1e-5 * task.count)
            pool = np.where(felt, np.clip(counted / (scatter + 1e-300), 1e-2, 1e6), pool)
            used = layout.physical + pooled.sum() + counted.sum()
        new = reweighted(objective, setting, variances(objective, point, used, by_column))
        change = np.r_[new.weight / setting.weight, pool[pooled] / before[pooled]]
        setting = new._replace(pool=np.diag(pool))
        effort = (15, 1e-4) if learning else (50, 1e-9)
        point = minimise(objective, point.z, setting, None, *effort).point
        monitor.report("noise", turn + 1, None, point.cost / objective.points)
        if np.abs(np.log(change)).max() < 1e-3:
            break
        monitor.keep((turn + 1, point.z, setting))
    return point.z, setting
