"""The covariance of the unknowns near an optimum, in memory proportional to their number."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from ude.fitting.problem.objective import Linearisation, Objective
from ude.fitting.problem.regularisation import Setting
from ude.optim.levenberg_marquardt import solve_damped

_RIDGE = 1e-12  # Keeps an undetermined direction finite, and recognisably large.

Z95 = 1.959963984540054


class Covariance(NamedTuple):
    """A trajectory's own coordinates are `gain @ head` plus an independent part, `own`."""

    head: np.ndarray
    gain: np.ndarray
    own: np.ndarray

    def variances(self) -> np.ndarray:
        through = np.einsum("nqh,nqh->nq", self.gain @ self.head, self.gain)
        own = np.diagonal(self.own, axis1=1, axis2=2) + through
        return np.r_[self.head.diagonal(), own.ravel()]


def blocks(matrix: Any, start: int, count: int, size: int) -> np.ndarray:
    index = start + np.arange(count * size).reshape(count, size)
    rows, columns = np.broadcast_arrays(index[:, :, None], index[:, None, :])
    values = matrix[rows.ravel(), columns.ravel()] if size else np.zeros(0)
    return np.asarray(values).reshape(count, size, size)


def solve_curvature(matrix: Any, right: np.ndarray) -> np.ndarray:
    return solve_damped(matrix, _RIDGE * (1 + matrix.diagonal()), right)


def laplace(
    objective: Objective, point: Linearisation, gradient_covariance: Any = None
) -> Covariance:
    """Laplace's approximation: the inverse of the curvature H.

    Given the gradient's covariance B, it is the sandwich H⁻¹ B H⁻¹ (White, 1980).
    """
    task, curvature = objective.task, point.curvature
    head, size = task.layout.head, task.layout.per_trajectory
    free = np.flatnonzero(objective.free)
    matrix, chosen = curvature[free][:, free], free[free < head]
    unit = np.eye(len(free), len(chosen))
    columns = solve_curvature(matrix, unit) if unit.size else unit
    covariance = np.zeros((head, head))
    if gradient_covariance is None:
        covariance[np.ix_(chosen, chosen)] = columns[: len(chosen)]
    else:
        ridge = _RIDGE * (1 + matrix.diagonal())[:, None] * columns
        covariance[np.ix_(chosen, chosen)] = columns.T @ (
            gradient_covariance[free][:, free] @ columns + ridge
        )
    each = blocks(curvature, head, task.count, size)
    ridge = _RIDGE * (np.eye(size) * (1 + each))
    own = np.linalg.inv(each + ridge)
    coupling = curvature[head : task.size, :head]
    coupling = coupling.toarray() if scipy.sparse.issparse(coupling) else coupling
    gain = -own @ coupling.reshape(task.count, size, head)
    if gradient_covariance is not None:
        own = own @ (blocks(gradient_covariance, head, task.count, size) + ridge) @ own
    return Covariance(covariance, gain, own)


def freedom(objective: Objective, point: Linearisation, setting: Setting) -> float:
    """How many of the unknowns the data, and not a penalty, has set."""
    task = objective.task
    pools = np.r_[np.zeros(task.layout.head), np.tile(setting.pool.diagonal(), task.count)]
    pull = setting.share * (setting.precision + pools)
    held = np.nan_to_num(pull * laplace(objective, point).variances()) if pull.any() else pull
    noise = task.layout.expand(task.layout.each(lambda slot: slot.role == "noise"), task.count)
    return float(np.clip(1 - held, 0, 1)[objective.free[: task.size] & ~noise].sum())
