"""What each fitted network computes along the fitted paths."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ude.data.dataset import Dataset
from ude.fitting.devices import working_on
from ude.fitting.predict import Z95, place, predict
from ude.fitting.record import Fit
from ude.fitting.scaling import points_along, tap
from ude.fitting.unknowns import Layout, networks

_TRAJECTORIES = 200
_POINTS = 1000


class Term(NamedTuple):
    """One row for each call of a network at each point. The 95 % band is at fixed inputs."""

    inputs: np.ndarray
    outputs: np.ndarray
    lower: np.ndarray | None
    upper: np.ndarray | None


def learned_terms(
    fit: Fit, data: Dataset, states: list[np.ndarray] | None = None
) -> dict[str, Term]:
    """By each network's name. `states` are the fitted states at the rows of `data`, if known."""
    layout = fit.task.layout
    nets = networks(layout.system)
    if not nets:
        return {}
    rows = np.unique(np.linspace(0, len(data) - 1, _TRAJECTORIES).astype(int))
    few = data.take(rows)
    states = predict(fit, few).states if states is None else [states[i] for i in rows]
    with working_on("cpu", len(few)):
        context, z, _ = place(fit, few, None)
        points = points_along(context, z, states)
        solved = np.flatnonzero(np.isfinite(points[2]).all(axis=1))
        if not len(solved):
            return {}
        keep = solved[np.unique(np.linspace(0, len(solved) - 1, _POINTS).astype(int))]
        covariance = None
        if fit.posterior is not None and np.isfinite(fit.posterior.head).all():
            covariance = fit.posterior.head[: layout.shared, : layout.shared]
        points = jax.tree.map(lambda a: a[keep], points)
        found = jax.device_get(_evaluate(layout, z[: layout.shared], points, covariance))
    terms = {}
    for k, (net, each) in enumerate(zip(nets, found, strict=True)):
        if each is not None:
            inputs, outputs, sd = each
            ends = [
                None if sd is None else np.clip(outputs + side * Z95 * sd, net.min, net.max)
                for side in (-1, 1)
            ]
            terms[net.name or f"network {k}"] = Term(inputs, outputs, *ends)
    return terms


@eqx.filter_jit
def _evaluate(layout: Layout, shared: Any, points: Any, covariance: Any) -> list[Any]:
    unanswered = [None] * len(networks(layout.system))
    calls = jax.vmap(lambda point: tap(layout, shared, point, unanswered)[1])(points)

    def term(k: int, inputs: Any) -> tuple[Any, Any, Any]:
        def output(shared: Any, x: Any) -> Any:
            return networks(layout.fill(layout.arrays(shared, False, float)))[k](x)

        outputs = jax.vmap(output, (None, 0))(shared, inputs)
        if covariance is None:
            return inputs, outputs, None
        slopes = jax.vmap(jax.jacrev(output), (None, 0))(shared, inputs)
        return inputs, outputs, jnp.sqrt(jnp.maximum(((slopes @ covariance) * slopes).sum(-1), 0))

    return [term(k, jnp.concatenate(each)) if each else None for k, each in enumerate(calls)]
