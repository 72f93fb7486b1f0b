"""The covariance of the unknowns near an optimum, in memory proportional to their number."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from ude.fitting.marquardt import solve_damped
from ude.fitting.objective import Objective, Quadratic

_RIDGE = 1e-12  # Keeps an undetermined direction finite, and recognisably large.

Z95 = 1.959964


class Posterior(NamedTuple):
    """A trajectory's own coordinates are `gain @ head` plus an independent part, `own`."""

    head: np.ndarray
    gain: np.ndarray
    own: np.ndarray

    def variances(self) -> np.ndarray:
        through = np.einsum("nqh,nqh->nq", self.gain @ self.head, self.gain)
        own = np.diagonal(self.own, axis1=1, axis2=2) + through
        return np.r_[self.head.diagonal(), own.ravel()]


def _blocks(matrix: Any, start: int, count: int, size: int) -> np.ndarray:
    index = start + np.arange(count * size).reshape(count, size)
    rows, columns = np.broadcast_arrays(index[:, :, None], index[:, None, :])
    values = matrix[rows.ravel(), columns.ravel()] if size else np.zeros(0)
    return np.asarray(values).reshape(count, size, size)


def laplace(objective: Objective, point: Quadratic, meat: Any = None) -> Posterior:
    """The inverse of the curvature or, given the gradient's covariance `meat`, the sandwich."""
    task, curvature = objective.task, point.curvature
    head, size = task.layout.head, task.layout.own
    free = np.flatnonzero(objective.free)
    matrix, chosen = curvature[free][:, free], free[free < head]
    unit = np.eye(len(free), len(chosen))
    columns = solve_damped(matrix, _RIDGE * (1 + matrix.diagonal()), unit) if unit.size else unit
    covariance = np.zeros((head, head))
    if meat is None:
        covariance[np.ix_(chosen, chosen)] = columns[: len(chosen)]
    else:
        ridge = _RIDGE * (1 + matrix.diagonal())[:, None] * columns
        covariance[np.ix_(chosen, chosen)] = columns.T @ (meat[free][:, free] @ columns + ridge)
    blocks = _blocks(curvature, head, task.count, size)
    ridge = _RIDGE * (np.eye(size) * (1 + blocks))
    own = np.linalg.inv(blocks + ridge)
    coupling = curvature[head : task.size, :head]
    coupling = coupling.toarray() if scipy.sparse.issparse(coupling) else coupling
    gain = -own @ coupling.reshape(task.count, size, head)
    if meat is not None:
        own = own @ (_blocks(meat, head, task.count, size) + ridge) @ own
    return Posterior(covariance, gain, own)
