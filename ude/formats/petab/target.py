"""A fitted PEtab problem, as a sampler and a profile take it."""

import collections
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ude.analysis.inference.target import Target
from ude.formats.petab.posterior import Posterior
from ude.formats.petab.search import Descent, patient
from ude.optim.levenberg_marquardt import Quadratic
from ude.optim.monitor import Monitor


def target_of(posterior: Posterior, vector: np.ndarray) -> Target:
    """A parameter with no prior is uniform on its scale, and a weight with none standard normal."""
    space, table = posterior.space, posterior.table
    descent = Descent(posterior, patient(posterior, vector), Monitor())
    start = np.clip(space.point(vector[table.free]), space.lower, space.upper)
    # Which priors are densities of a coordinate's log, and which of its value.
    change, given = np.zeros(len(start)), np.zeros(len(start), bool)
    for prior, positions in table.priors:
        at = np.searchsorted(table.free, positions)
        of_value = prior.of_parameter or not prior.base
        change[at], given[at] = space.logs[at] * 1.0 - (not of_value), True
    loose = space.is_weight & ~given
    precision = loose / max(np.mean(start[loose] ** 2) if loose.any() else 1.0, 1.0)
    named = {table.scalars[k]: i for i, k in enumerate(table.free) if k < len(table.scalars)}

    def cost(z: Array, _: Array) -> Array:
        point = space.vector(z)
        volume = jnp.log(jnp.abs(point[table.free[change != 0]])) @ change[change != 0]
        return posterior.terms(point, descent.options).objective - volume + precision @ z**2 / 2

    def values(z: Array, _: Array) -> dict[str, Array]:
        point = space.vector(z)[table.free]
        weights = {"weights": point[space.is_weight]} if space.is_weight.any() else {}
        return collections.OrderedDict({name: point[i] for name, i in named.items()} | weights)

    def quadratics(points: Sequence[np.ndarray]) -> list[Quadratic]:
        return [
            Quadratic(
                z,
                q.cost + float(precision @ z**2) / 2,
                q.gradient + precision * z,
                q.curvature + np.diag(precision),
            )
            for z, q in zip(points, descent.quadratics(list(points), looseness), strict=True)
        ]

    def width(wanted: int) -> int:
        descent.width = min(wanted, 64)
        return descent.width

    looseness = max(1e-7 / descent.options.rtol, 1.0) if descent.options.rtol else 1.0
    bounds = space.lower, space.upper
    return Target(start, *bounds, quadratics, width, cost, values, named, 0, (), bool(loose.any()))
