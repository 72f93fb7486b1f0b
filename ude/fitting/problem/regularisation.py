"""Regularisation: what is added to the data's cost as weight decay, anchors, priors and pooling."""

import itertools
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Float

from ude.fitting.problem.parameter_layout import Layout, networks
from ude.fitting.problem.task import Task
from ude.models.network import Network, draw_layers


class Setting(NamedTuple):
    """What a stage may change about the objective without compiling anything."""

    weight: Float[np.ndarray, " c"]
    """One over each column's noise."""
    centre: Float[np.ndarray, " size"]
    precision: Float[np.ndarray, " size"]
    """A Gaussian pull on the coordinates: weight decay, and anchors for physical values."""
    pool: Float[np.ndarray, "own own"]
    """The population's precision matrix of the per-trajectory coordinates; 0 if not pooled."""
    horizon: Any = 1.0
    link: Any = 0.0
    """The weight of a gap between shooting segments."""
    share: Any = 1.0
    """The part of all the data that is at hand. It bears as much of the penalties."""


def first_setting(task: Task) -> Setting:
    zeros, own = np.zeros(task.size), task.layout.per_trajectory
    return Setting(task.loss.first_weight, zeros, zeros, np.zeros((own, own)))


class Regulariser:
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
            self.linear = layout.expand(layout.each(lambda s: s.linear), task.count)[self.where]

    def _priors(self, z: Any) -> tuple[Any, Any]:
        xp, z = self.xp, z[self.where]
        curved = xp.where(self.linear, 0.0, z)
        x, slope = self.unit * (xp.sinh(curved) + z - curved), self.unit * xp.cosh(curved)
        ratio = xp.where(self.log, x / xp.where(self.log, self.centre, 1.0), 1.0) + 1e-30
        r = xp.where(self.log, xp.log(ratio), x - self.centre)
        return r / self.sd, slope / xp.where(self.log, ratio * self.centre, 1.0) / self.sd

    def _deviations(self, z: Any) -> Any:
        own = z[self.head : self.size].reshape(self.task.count, self.head - self.shared)
        return own - z[self.shared : self.head]

    def cost(self, z: Any, setting: Setting) -> Any:
        cost = (setting.precision * (z[: self.size] - setting.centre) ** 2).sum()
        cost += (self._deviations(z) @ setting.pool * self._deviations(z)).sum()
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
            pull = self._deviations(z) @ setting.pool
            gradient[self.head : self.size] += pull.ravel()
            gradient[self.shared : self.head] -= pull.sum(axis=0)
            i, j = np.nonzero(setting.pool)
            starts = np.arange(self.head, self.size, len(setting.pool))[:, None]
            for a, b in itertools.product((starts, 0 * starts + self.shared), repeat=2):
                values = np.where(a == b, 1, -1) * setting.pool[i, j]
                entries.append(((a + i).ravel(), (b + j).ravel(), values.ravel()))
        return setting.share * gradient, [(i, j, setting.share * x) for i, j, x in entries]


ANCHOR = 100.0
"""How much more firmly than a weight a parameter is held at what the physics alone gave."""
_GIVE = 0.2  # The relative change at which an anchor has half of its hold.


def _replace(network: Network, weights: tuple, biases: tuple) -> Network:
    return eqx.tree_at(lambda n: (n.weights, n.biases), network, (weights, biases))


def _marked(layout: Layout, last: float, others: float) -> np.ndarray:
    """The layout's guess, with these values in the last and other layers of every Network."""

    def mark(_: int, network: Network) -> Network:
        def fill(arrays: tuple) -> tuple:
            marks = [others] * (len(arrays) - 1) + [last]
            return tuple(np.full(np.shape(a), m) for a, m in zip(arrays, marks, strict=True))

        return _replace(network, fill(network.weights), fill(network.biases))

    return layout.map_networks(mark).guess()


def draw_weights(
    layout: Layout, z: np.ndarray, rng: np.random.Generator, first: bool
) -> np.ndarray:
    """`z` with new weights. The first start keeps a user's own layers, and a fitted Network."""

    def draw(_: int, network: Network) -> Network:
        keep = first and network.is_fitted
        return network if keep else _replace(network, *draw_layers(network.sizes, rng))

    values = layout.map_networks(draw).guess()
    drawn = np.isnan(_marked(layout, np.nan, np.nan))
    for slot in layout.slots:
        if slot.role == "weight" and not (first or slot.simple or drawn[slot.span].any()):
            values[slot.span] = rng.permutation(values[slot.span])
    z = z.copy()
    kept = first and any(network.is_fitted for network in networks(layout.system))
    drawn = layout.weights if kept else layout.layers
    z[drawn] = layout.from_values(values)[drawn]
    return z


def anchors(z: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Their firmness. It fades where the data has pulled a parameter away in spite of it.

    The physics alone may have bent that one far out of shape, to make up for what it lacks.
    """
    return 1 + (ANCHOR - 1) / (1 + ((z - start) / _GIVE) ** 2)


def released(layout: Layout, start: np.ndarray) -> np.ndarray:
    """A start that draws every layer of a Network to zero, as suits one that has been trained."""
    ours = np.zeros(len(start), bool)
    ours[: layout.head] = np.isnan(_marked(layout, np.nan, np.nan))
    return np.where(ours, 0.0, start)


def silenced(layout: Layout, z: np.ndarray) -> np.ndarray:
    """With the last layer of every Network at zero."""
    last = np.zeros(len(z), bool)
    last[: layout.head] = np.isnan(_marked(layout, np.nan, 0.0))
    return np.where(last, 0.0, z)


def decayed(
    task: Task, setting: Setting, start: np.ndarray, decay: float, firmness: Any = 1.0
) -> Setting:
    """Adds `decay` times the squared distance from the start to the mean squared error.

    That error is in units of each column's spread. Last layers decay to zero. Hidden layers decay
    to their start: at zero they would have no gradient with which to come back. Parameters are
    held `firmness` times as firmly.
    """
    layout = task.layout
    held = layout.expand(layout.each(lambda slot: slot.role == "parameter"), task.count)
    counts = np.sum([batch.seen.sum(axis=(0, 1)) for batch in task.batches], axis=0)
    scale = counts @ (setting.weight * task.loss.spread) ** 2
    precision = decay * scale * np.where(held, firmness, 1.0)
    precision[layout.head :] /= task.count
    precision[: layout.head] *= layout.each(lambda slot: slot.role != "noise")
    # A typical value follows the trajectories' own values, which are held already.
    precision[layout.shared : layout.head] = 0.0
    return setting._replace(centre=silenced(layout, start), precision=precision)
