"""What each Network has learned, along the paths that the fitted system takes."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ude.data.dataset import Dataset
from ude.fitting.devices import working_on
from ude.fitting.predict import Z95, place
from ude.fitting.probes import tap
from ude.fitting.record import Fit
from ude.fitting.scaling import points_along
from ude.fitting.slots import name_of
from ude.fitting.unknowns import Layout, networks
from ude.models.network import Network

_POINTS = 2000


class Term(NamedTuple):
    """One row for each call of the network, at up to 2,000 rows of the data."""

    inputs: np.ndarray
    outputs: np.ndarray
    lower: np.ndarray | None
    upper: np.ndarray | None
    """With `lower`, the 95 % band."""


@eqx.filter_jit
def _evaluate(layout: Layout, shared: Any, points: Any, covariance: Any) -> Any:
    count = len(networks(layout.system))
    calls = jax.vmap(lambda point: tap(layout, shared, point, [None] * count)[1])(points)

    def term(k: int, inputs: Any) -> Any:
        def output(shared: Any, x: Any) -> Any:
            return networks(layout.fill(layout.arrays(shared, False, float)))[k](x)

        values = jax.vmap(output, (None, 0))(shared, inputs)
        if covariance is None:
            return inputs, values, None
        slope = jax.vmap(jax.jacrev(output), (None, 0))(shared, inputs)
        return inputs, values, jnp.sqrt(jnp.maximum(((slope @ covariance) * slope).sum(-1), 0))

    rows = [jnp.concatenate(each.swapaxes(0, 1)) if each.size else None for each in calls]
    return {k: term(k, each) for k, each in enumerate(rows) if each is not None}


def learned_terms(fit: Fit, data: Dataset, *, args: PyTree = None) -> dict[str, Term]:
    layout = fit.task.layout
    nodes = jax.tree.leaves_with_path(layout.system, is_leaf=lambda x: isinstance(x, Network))
    found = [(x.name or name_of(path), x) for path, x in nodes if isinstance(x, Network)]
    if not found:
        return {}
    with working_on("cpu", 0):
        context, z, _ = place(fit, data, args)
        rows = context.sample(200)
        context, z = context.subset(rows), layout.select(z, rows)
        states = context.unpad([np.asarray(run.solution.ys, float) for run in context.trace(z)])
        points = points_along(context, z, states)
        solved = np.flatnonzero(np.isfinite(points[2]).all(axis=1))
        points = jax.tree.map(lambda a: a[solved[:: len(solved) // _POINTS + 1]], points)
        shared = slice(layout.shared)
        covariance = None if fit.posterior is None else fit.posterior.head[shared, shared]
        terms = jax.device_get(_evaluate(layout, z[shared], points, covariance))

    def term(network: Network, inputs: Any, outputs: Any, sd: Any) -> Term:
        if sd is None:
            return Term(inputs, outputs, None, None)
        low = -np.inf if network.min is None else network.min
        band = (np.clip(outputs + side * Z95 * sd, low, network.max) for side in (-1, 1))
        return Term(inputs, outputs, *band)

    return {found[k][0]: term(found[k][1], *arrays) for k, arrays in terms.items()}
