"""What is added to the data's cost: weight decay, anchors, priors and pooling."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ude.fitting.task import Task


class Setting(NamedTuple):
    """What a stage may change about the objective without compiling anything."""

    weight: Float[np.ndarray, " c"]
    """One over each column's noise."""
    centre: Float[np.ndarray, " size"]
    precision: Float[np.ndarray, " size"]
    """A Gaussian pull on the coordinates: weight decay, and anchors for physical values."""
    pool: Float[np.ndarray, " own"]
    """One over the population variance of each per-trajectory coordinate; 0 if not pooled."""
    horizon: Any = 1.0
    link: Any = 0.0
    """The weight of a gap between shooting segments."""
    share: Any = 1.0
    """The part of all the data that is at hand. It bears as much of the penalties."""
    inertia: Any = 1.0
    """A factor on Levenberg-Marquardt's damping of each coordinate. It moves no optimum."""


def first_setting(task: Task) -> Setting:
    zeros = np.zeros(task.size)
    return Setting(task.loss.first_weight, zeros, zeros, np.zeros(task.layout.own))


class Penalty:
    """The cost, gradient and Gauss-Newton curvature of the penalties, in NumPy or in JAX."""

    def __init__(self, task: Task, xp: Any = np) -> None:
        layout, self.xp, self.task = task.layout, xp, task
        self.head, self.shared, self.size = layout.head, layout.shared, task.size
        self.has_priors = any(slot.prior for slot in layout.slots)
        if self.has_priors:
            kind, centre, sd = (
                layout.expand(
                    layout.each(lambda s, i=i: (s.prior or ("", 1.0, np.inf))[i]), task.count
                )
                for i in range(3)
            )
            # A pooled parameter's prior is on its typical value; otherwise it is on each value.
            pooled = layout.expand(layout.each(lambda slot: slot.pool), task.count)
            sd = np.where(pooled & (np.arange(task.size) >= self.head), np.inf, sd)
            self.where = np.flatnonzero(np.isfinite(sd))
            self.log, self.centre, self.sd = (
                a[self.where] for a in (kind == "lognormal", centre, sd)
            )
            self.unit = layout.expand(layout.unit, task.count, xp)[self.where]

    def _priors(self, z: Any) -> tuple[Any, Any]:
        xp, z = self.xp, z[self.where]
        x, slope = self.unit * xp.sinh(z), self.unit * xp.cosh(z)
        ratio = xp.where(self.log, x / xp.where(self.log, self.centre, 1.0), 1.0) + 1e-30
        r = xp.where(self.log, xp.log(ratio), x - self.centre)
        return r / self.sd, slope / xp.where(self.log, ratio * self.centre, 1.0) / self.sd

    def _deviations(self, z: Any) -> Any:
        own = z[self.head : self.size].reshape(self.task.count, self.head - self.shared)
        return own - z[self.shared : self.head]

    def cost(self, z: Any, setting: Setting) -> Any:
        cost = (setting.precision * (z[: self.size] - setting.centre) ** 2).sum()
        cost += (setting.pool * self._deviations(z) ** 2).sum()
        cost += (self._priors(z)[0] ** 2).sum() if self.has_priors else 0.0
        return 0.5 * setting.share * cost

    def quadratic(self, z: np.ndarray, setting: Setting) -> tuple[np.ndarray, list[tuple]]:
        """The gradient, and the curvature as (rows, columns, values)."""
        gradient, diagonal = np.zeros(len(z)), setting.precision.copy()
        gradient[: self.size] = setting.precision * (z[: self.size] - setting.centre)
        if self.has_priors:
            r, slope = self._priors(z)
            gradient[self.where] += r * slope
            diagonal[self.where] += slope**2
        entries = [(np.arange(self.size), np.arange(self.size), diagonal)]
        if setting.pool.any():
            pull = setting.pool * self._deviations(z)
            gradient[self.head : self.size] += pull.ravel()
            gradient[self.shared : self.head] -= pull.sum(axis=0)
            own, pool = np.arange(self.head, self.size), np.tile(setting.pool, self.task.count)
            typical = np.tile(np.arange(self.shared, self.head), self.task.count)
            entries += [(own, own, pool), (typical, typical, pool)]
            entries += [(own, typical, -pool), (typical, own, -pool)]
        return setting.share * gradient, [(i, j, setting.share * x) for i, j, x in entries]
