"""Estimates the noise and the spread of pooled parameters, in turn with the fit itself."""

import numpy as np

from ude.fitting.marquardt import Outcome, minimise
from ude.fitting.objective import Objective, Quadratic
from ude.fitting.penalty import Setting
from ude.fitting.posterior import laplace

_BY_COLUMN = ("gaussian", "lognormal", "robust")
_CLIPPED_SQUARE = 0.7102  # The mean of min(r^2, HUBER^2) for standard normal r.


def column_counts(objective: Objective) -> np.ndarray:
    return np.sum([np.sum(batch.seen, axis=(0, 1)) for batch in objective.task.batches], axis=0)


def variances(objective: Objective, point: Quadratic, used: float, by_column: bool) -> np.ndarray:
    """Each column's variance of residuals, when the fit has `used` degrees of freedom."""
    counts, squares = column_counts(objective), point.squares
    left = max(1 - used / objective.points, 1 / objective.points)
    squares = squares / (_CLIPPED_SQUARE if objective.task.loss.kind == "robust" else 1)
    common = squares.sum() / objective.points
    return np.where(by_column & (counts > 0), squares / np.maximum(counts, 1), common) / left


def reweighted(objective: Objective, setting: Setting, variance: np.ndarray) -> Setting:
    """With weights that bring the residuals' variance to one, short of the solver's own error."""
    task = objective.task
    if task.loss.kind == "poisson":
        return setting
    most = task.loss.first_weight * 0.1 / max(float(task.solver.rtol), 1e-9)
    return setting._replace(weight=np.minimum(setting.weight / np.sqrt(variance + 1e-300), most))


def first_pool(objective: Objective) -> np.ndarray:
    """A population spread of about half of each pooled value, to begin with."""
    layout = objective.task.layout
    return 4.0 * layout.each(lambda slot: slot.pool)[layout.shared :]


def settle(
    objective: Objective, z: np.ndarray, setting: Setting, stage: str
) -> tuple[Outcome, Setting]:
    """Fits to convergence, with the noise and the pooling that the fit itself implies."""
    task, layout = objective.task, objective.task.layout
    by_column, pooled = task.loss.kind in _BY_COLUMN, setting.pool > 0
    outcome = minimise(objective, z, setting, stage, 200, 1e-9)
    if not (by_column or pooled.any() or objective.penalty.has_priors):
        return outcome, setting
    for turn in range(60):
        point, pool, used = outcome.point, setting.pool, 0.0
        if objective.monitor.should_stop() or point.failed.all():
            break
        if pooled.any():
            # MacKay's update: a value counts as far as its own data, not the population, set it.
            spread = np.diagonal(laplace(objective, point).own, axis1=1, axis2=2)
            counted = np.clip(1 - spread * pool, 1e-6, 1).sum(axis=0) * (1 - 1 / max(task.count, 2))
            own = point.z[layout.head : task.size].reshape(task.count, -1)
            scatter = ((own - point.z[layout.shared : layout.head]) ** 2).sum(axis=0)
            pool = pooled * np.clip(counted / (scatter + 1e-300), 1e-2, 1e6)
            used = layout.physical + pooled.sum() + counted.sum()
        new = reweighted(objective, setting, variances(objective, point, used, by_column))
        change = np.r_[new.weight / setting.weight, pool[pooled] / setting.pool[pooled]]
        setting = new._replace(pool=pool)
        outcome = minimise(objective, point.z, setting, None, 50, 1e-9)
        objective.monitor.report("noise", turn + 1, None, outcome.point.cost / objective.points)
        if np.abs(np.log(change)).max() < 1e-3:
            break
    return outcome, setting
