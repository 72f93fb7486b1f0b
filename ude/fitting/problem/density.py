"""The joint density of a fit's data and all its unknowns, the noise and the populations included.

Its vector `u` holds the task's coordinates, each trajectory's change to its start, the logs of
factors on the noise, each pooled value's sd, and coordinates of their correlations.

A trajectory's pooled values are not taken from `u`. They are a function of it and of standard
normal `draws`, under which they would have their exact conditional law if the model were linear
in them. So few draws integrate them out (Pinheiro and Bates, 1995), and a sampler meets no funnel.
"""

import itertools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float

from ude.core.compiled import compiled
from ude.fitting.problem.inverse import Optimum
from ude.fitting.problem.parameter_layout import Layout
from ude.fitting.problem.regularisation import Regulariser, Setting
from ude.fitting.problem.task import Task, costs, noisy_starts, scoring, simulate, split
from ude.fitting.results.covariance import blocks

LEAST_SD = 1e-3


class Linearised(NamedTuple):
    """Each trajectory's cost, near `z`, as a quadratic function of its pooled coordinates."""

    z: Float[np.ndarray, " size"]
    gradient: Float[np.ndarray, "count pooled"]
    curvature: Float[np.ndarray, "count pooled pooled"]
    coupling: Float[np.ndarray, "count pooled shared"]
    bounds: Float[np.ndarray, "2 pooled"]


class Parts(NamedTuple):
    """Of `u`, or of anything that is laid out as it is."""

    z: Any
    starts: Any
    noise: Any
    sd: Any
    pairs: Any


def pairs_of(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Among the pooled coordinates, the rows and columns of those that are correlated."""
    marked = layout.each(lambda slot: slot.correlated)[layout.shared :][layout.pooled]
    return np.nonzero(np.tril(np.outer(marked, marked), -1))  # pyright: ignore[reportReturnType]


class Density(eqx.Module):
    task: Task
    setting: Setting
    """The penalties, without pooling, and the noise that `u` holds factors on."""
    near: Linearised | None

    @classmethod
    def around(cls, optimum: Optimum) -> tuple["Density", np.ndarray]:
        """With its `u` there."""
        task, z, layout = optimum.problem.task, optimum.unknowns, optimum.problem.task.layout
        pooled, near = np.flatnonzero(layout.pooled), None
        apart = optimum.setting._replace(pool=0 * optimum.setting.pool)
        if len(pooled):
            point = optimum.objective(z, apart)
            places = layout.head + np.add.outer(
                layout.per_trajectory * np.arange(task.count), pooled
            )
            coupling = point.curvature[places.ravel()][:, : layout.shared]
            coupling = coupling.toarray() if scipy.sparse.issparse(coupling) else coupling
            own = blocks(point.curvature, layout.head, task.count, layout.per_trajectory)
            own, coupling = own[:, pooled][..., pooled], coupling.reshape(*places.shape, -1)
            bounds = np.array(layout.bounds(0))[:, layout.shared + pooled]
            near = Linearised(z, point.gradient[places], own, coupling, bounds)
        made = cls(task, jax.tree.map(lambda a: np.asarray(a, float), apart), near)
        covariance = np.linalg.inv(optimum.setting.pool[np.ix_(pooled, pooled)])
        factor = np.linalg.cholesky(covariance)
        pairs = (factor / factor.diagonal()[:, None])[pairs_of(layout)]
        rest = np.zeros(made.sizes.starts + made.sizes.noise)
        return made, np.r_[z, rest, np.sqrt(covariance.diagonal()), pairs]

    @property
    def measured(self) -> np.ndarray:
        return noisy_starts(self.task)

    @property
    def sizes(self) -> Parts:
        task, loss = self.task, self.task.loss
        levels = len(loss.spread) if loss.likelihood.noise == "column" else 1
        levels *= not (loss.noise or loss.is_tempered)
        starts, pairs = task.count * len(self.measured), len(pairs_of(task.layout)[0])
        return Parts(task.size, starts, levels, int(task.layout.pooled.sum()), pairs)

    def parts(self, u: Any) -> Parts:
        edges = np.cumsum([0, *self.sizes])
        return Parts(*(u[..., a:b] for a, b in itertools.pairwise(edges)))

    @property
    def free(self) -> np.ndarray:
        """Marks the entries of `u` that the density depends on."""
        layout, found = self.task.layout, np.ones(sum(self.sizes), bool)
        found[layout.shared : layout.head] = layout.pooled
        found[layout.head : self.task.size] = np.tile(~layout.pooled, self.task.count)
        return found

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        sizes, (lower, upper) = self.sizes, self.task.layout.bounds(self.task.count)
        others = np.repeat([-np.inf, -np.inf, LEAST_SD, -np.inf], sizes[1:])
        return np.r_[lower, others], np.r_[upper, np.full(len(others), np.inf)]

    def weight(self, u: Any, xp: Any = jnp) -> Any:
        return self.setting.weight * (xp.exp(-self.parts(u).noise) if self.sizes.noise else 1.0)

    def factor(self, u: Any) -> Float[Array, "pooled pooled"]:
        """Cholesky's, of the population's covariance."""
        parts = self.parts(u)
        rows = jnp.eye(len(parts.sd)).at[pairs_of(self.task.layout)].set(parts.pairs)
        return rows * (parts.sd / jnp.linalg.norm(rows, axis=1))[:, None]

    def own(
        self, u: Array, draws: Float[Array, "count k pooled"]
    ) -> tuple[Float[Array, "count k own"], Float[Array, "count k"]]:
        """Each trajectory's coordinates, and minus the log of the prior density of `draws`."""
        task, layout, near = self.task, self.task.layout, self.near
        own = u[layout.head : task.size].reshape(task.count, 1, layout.per_trajectory)
        own = jnp.broadcast_to(own, (*draws.shape[:2], layout.per_trajectory))
        if near is None:
            return own, jnp.zeros(draws.shape[:2])
        pooled, factor = np.flatnonzero(layout.pooled), self.factor(u)
        typical = u[layout.shared + pooled]
        apart = near.z[layout.head :].reshape(task.count, -1)[:, pooled] - typical
        pull = jnp.einsum("nij,nj->ni", near.curvature, apart) - near.gradient
        pull -= near.coupling @ (u - jnp.pad(near.z, (0, len(u) - task.size)))[: layout.shared]
        root = jnp.linalg.cholesky(factor.T @ near.curvature @ factor + jnp.eye(len(pooled)))
        solve = jax.scipy.linalg.solve_triangular
        middle = solve(root, (pull @ factor)[..., None], lower=True)
        effects = solve(root, middle + draws.mT, lower=True, trans=1).mT
        volume = jnp.log(jnp.diagonal(root, axis1=1, axis2=2)).sum(axis=1, keepdims=True)
        own = own.at[..., pooled].set(jnp.clip(typical + effects @ factor.T, *near.bounds))
        return own, (effects**2 + np.log(2 * np.pi)).sum(axis=-1) / 2 + volume

    def _nodes(self, u: Array) -> Float[Array, "count n"]:
        nodes = jnp.zeros((self.task.count, len(self.task.spread)))
        return nodes.at[:, self.measured].set(
            self.parts(u).starts.reshape(len(nodes), len(self.measured))
        )

    def costs(self, u: Array, draws: Float[Array, "count k pooled"]) -> Float[Array, "count k"]:
        """Minus the log density of each trajectory's data and draws; infinite where it fails."""
        task, (own, found), k = self.task, self.own(u, draws), draws.shape[1]
        for batch in task.batches:
            rows = batch.trajectory
            nodes = jnp.repeat(self._nodes(u)[rows], k, axis=0)
            local = jnp.concatenate([own[rows].reshape(len(nodes), own.shape[-1]), nodes], axis=1)
            batch = batch.take(np.repeat(np.arange(len(rows)), k)) if k > 1 else batch
            paths = simulate(task, batch, u[: task.layout.shared], local)
            each = costs(task, batch, paths, self.weight(u)).sum(axis=(1, 2))
            found = found.at[rows].add(jnp.where(paths.ok, each, jnp.inf).reshape(-1, k))
        return found

    def penalty(self, u: Array) -> Array:
        return Regulariser(self.task, jnp).cost(u, self.setting)

    def marginal(self, u: Array, draws: Array, log_weights: Array) -> Array:
        """Minus the log-likelihood, with the pooled values integrated out by a weighted sum."""
        return -jax.nn.logsumexp(log_weights - self.costs(u, draws), axis=1).sum()

    def scoring(self, u: Array) -> tuple[Array, Array]:
        """Without pooling: residuals whose slopes give Fisher's information, and the cost."""
        task, z = self.task, jnp.concatenate([self.parts(u).z, self._nodes(u).ravel()])
        found, total = [], jnp.zeros(())
        for batch in task.batches:
            given = task, batch, simulate(task, batch, *split(task, batch, z)), self.weight(u)
            found.append(scoring(*given).ravel())
            total += jnp.where(given[2].ok.all(), costs(*given).sum(), jnp.inf)
        return jnp.concatenate(found), total

    def moved(self, optimum: Optimum, u: np.ndarray) -> Optimum:
        """With the estimates in `u`, and each trajectory near its conditional mode."""
        layout, z = self.task.layout, u[: self.task.size].copy()
        modes, factor = jax.device_get(_modes(self, u))
        z[layout.head :], pool = modes.ravel(), 0 * optimum.setting.pool
        pool[np.ix_(layout.pooled, layout.pooled)] = np.linalg.inv(factor @ factor.T)
        return optimum._replace(
            z=z, setting=optimum.setting._replace(weight=self.weight(u, np), pool=pool)
        )


@compiled
def _modes(density: Density, u: Any) -> tuple[Array, Array]:
    middle = jnp.zeros((density.task.count, 1, density.sizes.sd))
    return density.own(u, middle)[0], density.factor(u)


def importance_draws(rng: np.random.Generator, shape: tuple[int, int, int]) -> tuple[Any, Any]:
    """Opposite pairs, with unit covariance if they are enough; and the logs of their weights."""
    count, k, size = shape
    half = rng.normal(size=(count, k // 2, size))
    if k >= 8 * size:
        half = half @ np.linalg.inv(np.linalg.cholesky(half.mT @ half / (k // 2))).mT
    # A little wider than the normal approximation, whose tails a nonlinear model may outlast.
    scale, draws = 1.1 if k >= 32 else 1.0, np.concatenate([half, -half], axis=1)
    constant = size * np.log(scale * np.sqrt(2 * np.pi)) - np.log(k)
    return scale * draws, (draws**2).sum(axis=-1) / 2 + constant
